"""Makes the conversations for recipe.toml, in the current folder.

python examples/remember/prepare.py corpus.jsonl

The corpus has rows of `text`, as HotpotQA's has. Its proper nouns become the names and the values, and no
word is in two of the files.
"""

import json
import random
import re
import sys
import zlib
from collections import Counter
from pathlib import Path

# Each kind of fact has the ways to tell it, the ways to ask for it, and the first word of its answer.
KINDS = [
    (
        ["My friend {} lives in {}.", "Last year {} moved to {}.", "I hear that {} has a flat in {} now."],
        ["Where does {} live?", "In which town is {} living?"],
        "In",
    ),
    (
        ["These days {} works for {}.", "My cousin {} got a job at {}.", "So {} was hired by {} in May."],
        ["Who does {} work for?", "Which firm employs {}?"],
        "For",
    ),
    (
        ["Our neighbour {} is married to {}.", "On Sunday {} married {}.", "I saw {} wed {} last spring."],
        ["Who is {} married to?", "Whom did {} marry?"],
        "To",
    ),
    (
        ["My niece {} studies at {}.", "Now {} is a student at {}.", "I think {} chose {} for her degree."],
        ["Where does {} study?", "Which college is {} at?"],
        "At",
    ),
    (
        ["The new coach {} comes from {}.", "Old {} grew up in {}.", "They say {} left {} as a child."],
        ["Where is {} from?", "Where did {} grow up?"],
        "From",
    ),
]
TURNS_BETWEEN, MOST_FACTS = 4, 7


def proper_nouns(corpus: Path) -> dict[str, list[str]]:
    """Returns the words that are capitalised inside a sentence, and never written in lower case."""
    text = " ".join(json.loads(line)["text"] for line in corpus.read_bytes().splitlines())
    counts = Counter(re.findall(r"(?<=[a-z] )[A-Z][a-z]{2,11}\b", text))
    common = set(re.findall(r"\b[a-z]+\b", text))
    words = {"train": [], "validation": [], "test": []}
    for word in sorted(counts):
        if word.lower() not in common:
            split = {0: "test", 1: "validation"}.get(zlib.crc32(word.encode()) % 10, "train")
            words[split].append(word)
    return words


def facts(words: list[str], count: int, draw: random.Random) -> list[tuple[dict, dict]]:
    """Returns the interaction that tells each fact, and the one that asks for it."""
    chosen, pairs = draw.sample(words, 2 * count), []
    for name, value in zip(chosen[:count], chosen[count:], strict=True):
        statements, questions, opening = draw.choice(KINDS)
        told = {"query": draw.choice(statements).format(name, value)}
        pairs.append((told, {"query": draw.choice(questions).format(name), "answer": f"{opening} {value}"}))
    return pairs


def quiz(words: list[str], draw: random.Random) -> list[dict]:
    told, asked = zip(*facts(words, draw.randint(1, MOST_FACTS), draw), strict=True)
    return [*told, *draw.sample(asked, len(asked))]


def recall(words: list[str], draw: random.Random) -> list[dict]:
    """The fact that is asked for comes after up to two others, so that its place does not give it away."""
    before = draw.randint(0, 2)
    told, asked = zip(*facts(words, before + 1 + TURNS_BETWEEN, draw), strict=True)
    return [*told, asked[before]]


def write(name: str, conversations: list[list[dict]]) -> None:
    rows = [first | {"interactions": later} for first, *later in conversations]
    Path(f"remember_{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def main(corpus: Path) -> None:
    words, draw = proper_nouns(corpus), random.Random(0)
    write("validation", [recall(words["validation"], draw) for _ in range(100)])
    write("test", [recall(words["test"], draw) for _ in range(300)])
    write("train", [quiz(words["train"], draw) for _ in range(5000)])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
