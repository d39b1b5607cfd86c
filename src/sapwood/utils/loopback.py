"""The names under which Sapwood's own servers answer."""

import re

# Any port, since an SSH tunnel may change it. Another name means a site that points its DNS at loopback.
LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
