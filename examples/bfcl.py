"""Turns the `live` files of the Berkeley Function Calling Leaderboard into rows for the recipe `functions`.

    pip install --no-deps --target downloaded bfcl-eval
    python examples/bfcl.py downloaded/bfcl_eval/data bfcl

It writes train.jsonl, validation.jsonl and test.jsonl, of which no two share a tool's name, and
other_kinds.jsonl, whose rows choose among several tools that training does not have.

BFCL is by Patil et al. (2025) and the people who contributed its questions, under Apache-2.0. These files are
its test sets, so a model that is trained on them has no place on its leaderboard.
"""

import hashlib
import json
import sys
from collections import Counter
from pathlib import Path

from scipy.cluster.hierarchy import DisjointSet

TRAINED_KINDS = ("live_simple", "live_parallel", "live_irrelevance")
OTHER_KINDS = ("live_multiple", "live_parallel_multiple")
JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}
SPLITS = ["train"] * 5 + ["validation"] * 2 + ["test"] * 3
# These keep a run on a CPU short, and keep a few popular tools from deciding a held-out score.
MOST_CHARACTERS, MOST_ROWS_OF_A_TOOL = 3000, 6


def json_schema(value):
    """Replaces BFCL's Python type names with JSON Schema's."""
    if not isinstance(value, dict):
        return value
    schema = {key: json_schema(member) for key, member in value.items()}
    if isinstance(schema.get("type"), str):
        schema["type"] = JSON_TYPES.get(schema["type"], schema["type"])
    return schema


def read(folder: Path, kind: str) -> list[dict]:
    def lines(subfolder: str) -> list[dict]:
        [path] = (folder / subfolder).glob(f"BFCL_v?_{kind}.json")
        return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]

    questions = lines(".")
    expects_none = kind.endswith("irrelevance")
    answers = {} if expects_none else {line["id"]: line["ground_truth"] for line in lines("possible_answer")}
    return [
        {
            "id": question["id"],
            "kind": kind,
            "messages": question["question"][0],
            "tools": [{"type": "function", "function": json_schema(one)} for one in question["function"]],
            "ground_truth": [] if expects_none else answers[question["id"]],
        }
        for question in questions
        if question["function"]
    ]


def tool_names(row: dict) -> list[str]:
    return [tool["function"]["name"] for tool in row["tools"]]


def stable_hash(text: str) -> int:
    return int(hashlib.sha256(text.encode()).hexdigest(), 16)


def short_rows(folder: Path, kinds: tuple[str, ...]) -> list[dict]:
    rows = [row for kind in kinds for row in read(folder, kind)]
    rows = [row for row in rows if len(json.dumps([row["messages"], row["tools"]])) <= MOST_CHARACTERS]
    return sorted(rows, key=lambda row: stable_hash(row["id"]))


def split_by_tool(rows: list[dict]) -> dict[str, list[dict]]:
    """Tools that any row offers together go to the same split."""
    families = DisjointSet(name for row in rows for name in tool_names(row))
    for row in rows:
        for name in tool_names(row):
            families.merge(name, tool_names(row)[0])
    splits = {split: [] for split in SPLITS}
    for row in rows:
        family = min(families.subset(tool_names(row)[0]))
        splits[SPLITS[stable_hash(family) % len(SPLITS)]].append(row)
    return splits


def few_of_each_tool(rows: list[dict]) -> list[dict]:
    seen, kept = Counter(), []
    for row in rows:
        seen[tool_names(row)[0]] += 1
        if seen[tool_names(row)[0]] <= MOST_ROWS_OF_A_TOOL:
            kept.append(row)
    return kept


def half_and_half(rows: list[dict]) -> list[dict]:
    """As many rows expect calls as expect none, so that always doing either scores at most a half."""
    calling = few_of_each_tool([row for row in rows if row["ground_truth"]])
    declining = few_of_each_tool([row for row in rows if not row["ground_truth"]])
    return [row for pair in zip(calling, declining, strict=False) for row in pair]


def main(folder: Path, out: Path) -> None:
    splits = split_by_tool(short_rows(folder, TRAINED_KINDS))
    trained = {name for row in splits["train"] for name in tool_names(row)}
    others = [row for row in short_rows(folder, OTHER_KINDS) if trained.isdisjoint(tool_names(row))]
    files = {
        "train": splits["train"],
        "validation": half_and_half(splits["validation"]),
        "test": half_and_half(splits["test"]),
        "other_kinds": few_of_each_tool(others),
    }
    out.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        (out / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        print(f"{name}.jsonl: {dict(Counter(row['kind'] for row in rows))}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
