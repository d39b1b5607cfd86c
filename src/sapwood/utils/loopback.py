"""The `Host` headers that Sapwood's own servers accept."""

import re

# Any port is allowed, since an SSH tunnel may change it. Any other name is refused, against DNS rebinding.
LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
