"""Splits MBPP (Austin et al. 2021) by task id, as its makers do, into the current folder.

python examples/mbpp/split.py mbpp.jsonl

Each row gains a `reference` for supervised training, which is its solution with tidier white space.
"""

import json
import sys
from pathlib import Path

SPLITS = {"train": [*range(1, 11), *range(601, 975)], "validation": range(511, 601), "test": range(11, 511)}

rows = [json.loads(line) for line in Path(sys.argv[1]).read_bytes().splitlines()]
for row in rows:
    row["reference"] = "\n".join(line.rstrip().expandtabs(4) for line in row["code"].strip().splitlines())
for name, ids in SPLITS.items():
    kept = [json.dumps(row) + "\n" for row in rows if row["task_id"] in ids]
    Path(f"mbpp_{name}.jsonl").write_text("".join(kept))
