"""The tasks of the learning benchmarks, each as the settings of a recipe.

`split` is "validation" for tuning, and "test" for the figures that are reported.
"""

import json
import re
import tomllib
from pathlib import Path

from sapwood.recipes import bundled, quickstart, support

TEAMS = {"damaged": "broken", "unwanted": "cancel", "moved": "address"}
EVAL_TASKS = {"validation": 48, "test": 60}


def calculator(split: str) -> dict:
    """The quickstart's word problems. Held-out ones have new names and numbers."""
    train = list(quickstart.problems())
    seen = {row["question"] for row in train}
    fresh = quickstart.generate(200, quickstart.TRAINED, seed={"validation": 100, "test": 200}[split])
    example = {"user": "Kim has 9 pens and loses 4. How many pens does Kim have?", "assistant": "calc(9 - 4)"}
    return {
        "data": {
            "train": train,
            "eval": [row for row in fresh if row["question"] not in seen][: EVAL_TASKS[split]],
            "system": "Write one calculator call that solves the problem.",
            "examples": [example],
        },
        "rewards": [quickstart.right_call],
        "rollout": {"max_tokens": 14, "stop": [")"]},
    }


def right_team(completion: str, kind: str) -> float:
    """1 if the reply names the ticket's team, and no other."""
    return float(set(re.findall("|".join(TEAMS.values()), completion.lower())) == {TEAMS[kind]})


def routing(split: str) -> dict:
    """Sends the tickets of `support` to one of three teams. Held-out ones have new wordings.

    Always naming one team earns a third, so a policy that collapses is easy to see.
    """
    held_out = support.validation() if split == "validation" else support.held_out()
    examples = [
        {"user": "The screen is cracked.", "assistant": "broken"},
        {"user": "I never needed it.", "assistant": "cancel"},
        {"user": "Deliver it to Rome.", "assistant": "address"},
    ]
    return {
        "data": {
            "train": list(support.tickets()),
            "eval": list(held_out)[: EVAL_TASKS[split]],
            "system": "Label the message with one word: broken, cancel or address.",
            "examples": examples,
        },
        "rewards": [right_team],
        "rollout": {"max_tokens": 3},
    }


def xquad(split: str) -> dict:
    """Short answers from a passage, scored by F1. Each split has passages of its own."""
    rows = [json.loads(line) for line in Path("xquad.jsonl").read_text().splitlines()]
    for row in rows:  # The whole passage would only make a step slower.
        sentences = re.split(r"(?<=\.) (?=[A-Z])", row["context"])
        row["sentence"] = next((one for one in sentences if row["answers"][0] in one), row["context"])
    rows = [row for row in rows if len(row["sentence"]) < 160]
    passages = list(dict.fromkeys(row["context"] for row in rows))
    parts = {"validation": [0, 1], "test": [2, 3, 4], "train": range(5, 10)}

    def part(name: str) -> list[dict]:
        return [row for row in rows if passages.index(row["context"]) % 10 in parts[name]]

    return {
        "data": {
            "train": part("train"),
            "eval": part(split)[: EVAL_TASKS[split]],
            "prompt": "{sentence}\n\nQuestion: {question}",
            "system": "Answer the question from the passage.",
            "examples": [
                {"user": "The bridge opened in 1932.\n\nQuestion: When did it open?", "assistant": "1932"}
            ],
        },
        "rewards": ["f1"],
        "rollout": {"max_tokens": 10},
    }


def whole_passages(split: str) -> dict:
    """The recipe `qa`: XQuAD with its whole passages, which makes a prompt about 300 tokens long."""
    rows = [json.loads(line) for line in Path("xquad.jsonl").read_text().splitlines()]
    passages = {
        context: number for number, context in enumerate(dict.fromkeys(row["context"] for row in rows))
    }
    parts = {"validation": [0], "test": [1], "train": range(2, 10)}

    def part(name: str) -> list[dict]:
        return [row for row in rows if passages[row["context"]] % 10 in parts[name]]

    qa = tomllib.loads(bundled()["qa"].read_text())
    data = qa["data"] | {"train": part("train"), "eval": part(split)[: EVAL_TASKS[split]]}
    return {"data": data, "rewards": qa["rewards"], "rollout": qa["rollout"]}


TASKS = {"calculator": calculator, "routing": routing, "xquad": xquad}
