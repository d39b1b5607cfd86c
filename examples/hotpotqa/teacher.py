"""A teacher that knows the titles of each training question's gold passages, and costs nothing to ask."""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path


@cache
def gold_titles() -> dict[str, list[str]]:
    rows = map(json.loads, Path(__file__).with_name("hotpot_train.jsonl").read_bytes().splitlines())
    return {row["question"].strip(): row["titles"] for row in rows}


def next_title(question: str, rounds: Sequence[Mapping[str, str]]) -> str | None:
    """Returns a gold title that the agent has read, and whose own passage it has not been shown."""
    results = [earlier["result"].removeprefix("<result>").casefold() for earlier in rounds[:-1]]
    seen = " ".join([question.casefold(), *results])
    for title in gold_titles()[question.strip()]:
        was_shown = any(
            result.startswith((f"{title.casefold()}:", f"{title.casefold()} (")) for result in results
        )
        if title.casefold() in seen and not was_shown:
            return title
    return None
