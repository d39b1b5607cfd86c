"""Splits MBPP (Austin et al. 2021) by task id, as its makers do, into the current folder.

python examples/mbpp/split.py mbpp.jsonl
"""

import json
import sys
from pathlib import Path

SPLITS = {"train": [*range(1, 11), *range(601, 975)], "validation": range(511, 601), "test": range(11, 511)}

lines = Path(sys.argv[1]).read_bytes().splitlines()
for name, ids in SPLITS.items():
    kept = [line + b"\n" for line in lines if json.loads(line)["task_id"] in ids]
    Path(f"mbpp_{name}.jsonl").write_bytes(b"".join(kept))
