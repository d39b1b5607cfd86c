"""Makes a row of each E2E text in a file of DART (Nan et al. 2021; Novikova, Dušek and Rieser 2017).

python examples/dart_e2e.py dart-v1.1.1-full-dev.json > e2e.jsonl
"""

import json
import sys
from pathlib import Path

MOST_WORDS = 30  # so that a text fits a reply of 48 tokens

for graph in json.loads(Path(sys.argv[1]).read_bytes()):
    for annotation in graph["annotations"]:
        if annotation["source"] == "e2e" and len(annotation["text"].split()) <= MOST_WORDS:
            print(json.dumps({"triples": graph["tripleset"], "reference": annotation["text"]}))
