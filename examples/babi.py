"""Trains the model of the recipe `memory` on bAbI (Weston et al. 2015), told one sentence a turn.

python examples/babi.py qa1_single-supporting-fact_train.txt qa1_single-supporting-fact_test.txt
"""

import sys
from pathlib import Path

import sapwood


def stories(path):
    found = []
    for line in filter(str.strip, Path(path).read_text(encoding="utf-8-sig").splitlines()):
        number, _, text = line.partition(" ")
        query, *answer = (cell.strip() for cell in text.split("\t"))
        if number == "1":
            found.append({"query": query, "interactions": []})
        else:  # with no answer, it is told and not asked
            found[-1]["interactions"].append(
                {"query": query} | ({"answer": f"the {answer[0]}"} if answer else {})
            )
    return found


if __name__ == "__main__":
    train, test = map(stories, sys.argv[1:3])
    warm = {"epochs": 4, "algorithm": {"name": "sft"}, "optimizer": {"lr": 5e-3}, "memory": {"lr": 5e-3}}
    ppo = {"epochs": 1, "optimizer": {"lr": 2e-4}, "memory": {"lr": 5e-4}}
    stages = [stage | {"data": {"train": train, "eval": test, "extra_eval": {}}} for stage in (warm, ppo)]
    sapwood.train("memory", stages=stages, out="runs/babi")
