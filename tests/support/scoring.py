"""Scores written replies as a run would: on the background event loop."""

import asyncio
from contextlib import contextmanager

import numpy as np

from sapwood.episode import Episode, Task, Turn
from sapwood.rewards.scorer import Scorer
from sapwood.runs.ledger import Ledger
from sapwood.sandbox import SandboxConfig
from sapwood.utils.background import BackgroundLoop


def make_scorer(rewards):
    return Scorer(rewards, sandbox=SandboxConfig(), ledger=Ledger())


def task_with(answer="4", **columns):
    return Task("tasks.jsonl line 1", "What is 2 + 2?", answer, {"answer": answer, **columns})


def attempt(reply, task=None, tokens=3, **fields):
    task = task or task_with()
    turn = Turn(task.messages, {"role": "assistant", "content": reply}, np.arange(tokens), np.zeros(tokens))
    return Episode(task, (turn,), **fields)


@contextmanager
def scoring(rewards):
    """Gives a function that scores groups at the same time."""
    scorer, background = make_scorer(rewards), BackgroundLoop()

    async def score(groups):
        return await asyncio.gather(*map(scorer.score, groups))

    try:
        yield lambda *groups: background.run(score(groups))
    finally:
        background.cancel_all()
        background.run(scorer.close())
        background.close()


def scored(rewards, *replies, task=None):
    with scoring(rewards) as score:
        return score([attempt(reply, task) for reply in replies])[0]


def rewards_of(rewards, *replies, task=None):
    return [episode.reward for episode in scored(rewards, *replies, task=task)]
