"""Compares the memory that `sapwood check` estimates with the peak of a run of 3 steps, on the CPU.

python benchmarks/memory_estimate.py RECIPE [KEY=VALUE]...
"""

import os
import re
import subprocess
import sys
import tempfile

with tempfile.TemporaryDirectory() as folder:
    sapwood = [sys.executable, "-m", "sapwood"]
    words = [*sys.argv[1:], "steps=3", "device=cpu", f"out={folder}/run"]
    report = subprocess.run([*sapwood, "check", *words], capture_output=True, text=True, timeout=3600).stdout
    estimate = float(re.search(r"peak at about (\S+) GB", report)[1])
    run = subprocess.Popen([*sapwood, "train", *words], stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(run.pid, 0)
    if status:
        sys.exit("The run failed.")
    peak = usage.ru_maxrss * 1024 / 1e9
    print(f"Estimated {estimate:.1f} GB, measured {peak:.2f} GB: {estimate / peak - 1:+.0%}")
