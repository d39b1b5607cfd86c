"""Makes rows for the `qa` recipe from questions that name their passages by id.

python examples/join_passages.py questions.jsonl corpus.jsonl > xquad.jsonl
"""

import json
import sys
from pathlib import Path


def rows(path):
    return map(json.loads, Path(path).read_bytes().splitlines())


passages = {row["id"]: row["text"] for row in rows(sys.argv[2])}
for row in rows(sys.argv[1]):
    print(json.dumps(row | {"context": "\n\n".join(passages[key] for key in row["gold_ids"])}))
