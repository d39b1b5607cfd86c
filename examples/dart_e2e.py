"""Makes a row of each E2E text in a file of DART (Nan et al. 2021; Novikova, Dušek and Rieser 2017).

python examples/dart_e2e.py dart-v1.1.1-full-dev.json train > e2e_train.jsonl

The splits `train`, `validation` and `test` share no graph, and the last two have one row for each of theirs.
With no split, every text is written.
"""

import json
import sys
import zlib
from pathlib import Path

MOST_WORDS = 24  # so that a text fits a reply of 40 tokens
SPLITS = ["test"] * 4 + ["validation"] + ["train"] * 19


def prompt(triples: list[list[str]]) -> str:
    """Names each subject once. Every denoising pass reads the whole prompt, so a short one saves time."""
    facts: dict[str, list[str]] = {}
    for subject, relation, value in triples:
        facts.setdefault(subject, []).append(f"{relation}: {value}")
    return " ; ".join(" | ".join([subject, *about]) for subject, about in facts.items())


wanted, seen = sys.argv[2:], set()
for graph in json.loads(Path(sys.argv[1]).read_bytes()):
    key = json.dumps(sorted(graph["tripleset"]))
    split = SPLITS[zlib.crc32(key.encode()) % len(SPLITS)]
    for annotation in graph["annotations"]:
        is_usable = annotation["source"] == "e2e" and len(annotation["text"].split()) <= MOST_WORDS
        if is_usable and (not wanted or (split in wanted and (split == "train" or key not in seen))):
            seen.add(key)
            triples = graph["tripleset"]
            print(
                json.dumps({"prompt": prompt(triples), "triples": triples, "reference": annotation["text"]})
            )
