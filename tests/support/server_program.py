"""Stands in for the `vllm` and `sglang` programs.

The server itself runs in the test's process, which has imported torch already. This program tells that
process its arguments and its environment, and then stays alive with a child, as the real one does.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

order = Path(os.environ["SAPWOOD_TEST_ORDER"])
child = subprocess.Popen(["sleep", "999"], start_new_session=True)
if "--fail" in sys.argv:
    print("ValueError: no room for the cache\n" + "a frame of a traceback\n" * 50)
    sys.exit(3)
pids = [os.getpid(), child.pid]
order.with_suffix(".part").write_text(
    json.dumps({"words": sys.argv[1:], "env": dict(os.environ), "pids": pids})
)
order.with_suffix(".part").rename(order)
print("Loading the weights", flush=True)
time.sleep(999)
