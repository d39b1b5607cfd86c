"""Makes the files for recipe.toml from HotpotQA (Yang et al. 2018), in the current folder.

python examples/hotpotqa/prepare.py questions.jsonl corpus.jsonl

A question has `question`, `answers`, `gold_ids`, `type` and `split`, and a passage has `id`, `title` and
`text`. The first 100 questions of the split `dev` are for validation, and its others are trained on.
"""

import json
import re
import shutil
import sys
import tomllib
from pathlib import Path

from sapwood.features.search.corpus import Corpus
from sapwood.features.search.index import Bm25Index
from sapwood.features.search.protocol import write_result, write_search

OPTIONS = tomllib.loads(Path(__file__).with_name("recipe.toml").read_text())["env_options"]
VALIDATION_QUESTIONS = 100


def demonstration(index: Bm25Index, row: dict) -> list[str] | None:
    """Returns replies that find every gold passage and then answer, or None if these queries cannot.

    A query is the question, or a title that the agent has already read. A title that it has not read would
    teach it to make names up.
    """
    question, missing = row["question"].strip(), set(row["gold_ids"])
    seen, replies = question, []
    while missing:
        titles = [title for title in row["titles"] if title.casefold() in seen.casefold()]
        titles.sort(key=lambda title: seen.casefold().index(title.casefold()))
        begins_with_question = row["type"] == "bridge" and not replies
        for query in [question] if begins_with_question else titles:
            passages = index.search(query, OPTIONS["top_k"])
            if found := missing & {passage.id for passage in passages}:
                break
        else:
            return None
        missing -= found
        seen += write_result(passages, "result", OPTIONS["passage_characters"])
        replies.append(write_search(query))
    return [*replies, f"<answer>{row['answers'][0]}</answer>"]


def main(questions: Path, corpus: Path) -> None:
    rows = [json.loads(line) for line in questions.read_bytes().splitlines()]
    passages = Corpus(str(corpus))
    # "Mercury (planet)" is called Mercury in other passages.
    titles = {passage.id: re.sub(r" \(.*\)$", "", passage.title) for passage in passages.passages()}
    train, dev, test = ([row for row in rows if row["split"] == name] for name in ("train", "dev", "test"))
    train = [
        row | {"titles": [titles[gold_id] for gold_id in row["gold_ids"]]}
        for row in train + dev[VALIDATION_QUESTIONS:]
    ]
    index = Bm25Index(passages)
    shown = [row | {"demonstration": replies} for row in train if (replies := demonstration(index, row))]
    files = {"train": train, "demonstrations": shown, "validation": dev[:VALIDATION_QUESTIONS], "test": test}
    for name, kept in files.items():
        Path(f"hotpot_{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in kept))
    shutil.copyfile(corpus, "hotpot_corpus.jsonl")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
