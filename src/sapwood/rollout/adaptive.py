"""Adaptive sampling, which spends a step's rollouts on the tasks whose rewards differ.

A step has the usual number of rollouts, `prompts` times `group_size`. It probes many tasks with a few
rollouts each, and completes the groups only of those whose rewards differ. The tasks to probe are picked from
a larger draw, by how often they, and tasks with the same words, have given a signal.
"""

import math
import re
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sapwood.episode import Group, Task
from sapwood.protocols import Batch
from sapwood.rollout.player import Timers
from sapwood.rollout.source import RolloutSource
from sapwood.utils.seeds import keyed_seed

_CANDIDATES = 4  # Tasks that are drawn for each one that is probed.
_FLAT_WEIGHT = 0.2  # For a task whose last probe had no signal. It is above 0, so none is dropped for good.
_MOST_WORD_WEIGHT = 5.0  # Words raise or lower a task's weight by at most this factor.
_WORD_BUCKETS = 4096
_PRIOR_PROBES = 4.0  # A word starts as if this many probes had given the average rate of signal.
_DECAY = 0.9  # At each step, since what is hard for the policy changes.
_WORD = re.compile(r"[^\W\d]+")


def probe_size(group_size: int) -> int:
    return max(2, group_size // 4)


def _buckets(task: Task) -> list[int]:
    words = _WORD.findall(task.messages[-1]["content"].lower())
    return sorted({zlib.crc32(f"{task.source} {word}".encode()) % _WORD_BUCKETS for word in words})


class SignalHistory:
    """Remembers which probes gave a signal, and predicts that for other tasks."""

    def __init__(self, state: Mapping[str, Any] | None = None) -> None:
        # The probes that gave a signal, and all probes: for each bucket of words, and last for all tasks.
        self._counts = np.zeros((_WORD_BUCKETS + 1, 2))
        self._flat_tasks: set[str] = set(state["flat_tasks"]) if state else set()
        for bucket, *counts in state["counts"] if state else ():
            self._counts[bucket] = counts

    @property
    def rate(self) -> float:
        """The share of recent probes that gave a signal."""
        signals, probes = self._counts[-1]
        return float((signals + 1) / (probes + 4))

    def weight(self, task: Task) -> float:
        signals, probes = self._counts[_buckets(task)].T
        ratios = (signals / self.rate + _PRIOR_PROBES) / (probes + _PRIOR_PROBES)
        # A prompt's words come together, so their evidence does not simply add up.
        evidence = float(np.log(ratios).sum()) / math.sqrt(max(1, len(ratios)))
        limit = math.log(_MOST_WORD_WEIGHT)
        weight = math.exp(min(max(evidence, -limit), limit))
        return weight * (_FLAT_WEIGHT if task.place in self._flat_tasks else 1.0)

    def add(self, probes: Sequence[tuple[Task, bool]]) -> None:
        self._counts *= _DECAY
        for task, had_signal in probes:
            self._counts[[*_buckets(task), -1]] += (had_signal, 1)
            (self._flat_tasks.discard if had_signal else self._flat_tasks.add)(task.place)

    def state(self) -> dict[str, Any]:
        counts = [[bucket, *row] for bucket, row in enumerate(self._counts.tolist()) if row[1]]
        return {"counts": counts, "flat_tasks": sorted(self._flat_tasks)}


class AdaptiveSource(RolloutSource):
    """Its groups have `group_size` episodes. The probes that had no signal are logged, and not trained on."""

    def __init__(self, *arguments: Any, state: Mapping[str, Any] | None) -> None:
        super().__init__(*arguments)
        self._history = SignalHistory(state.get("adaptive") if state else None)
        self._probes: dict[int, list[tuple[Task, bool]]] = {}  # By step, until it has been trained.

    async def _collect(self, step: int) -> Batch:
        config, collector, timers = self._config, self._collector, Timers()
        first = probe_size(config.group_size)
        rest = config.group_size - first
        count = round(config.prompts * config.group_size / (first + self._history.rate * rest))
        self._draws[step] = self._order.draw(_CANDIDATES * count)
        tasks = self._pick([self._order.task(draw) for draw in self._draws[step]])

        probes = await collector.play(tasks, first, timers)
        self._probes[step] = [(task, probe.has_signal) for task, probe in zip(tasks, probes, strict=True)]
        mixed = [index for index, probe in enumerate(probes) if probe.has_signal]
        # This bounds a step's cost. A probe with a signal that is left over is trained as a small group.
        completed = mixed[: config.prompts]
        remainders = await collector.play([tasks[index] for index in completed], rest, timers, first)
        for index, remainder in zip(completed, remainders, strict=True):
            probes[index] = Group(probes[index].episodes + remainder.episodes)

        metrics = self._metrics(probes, timers) | {"probed": len(tasks)}
        if not mixed:
            return Batch(probes, (), metrics)
        return Batch(
            [probes[index] for index in mixed], [one for one in probes if not one.has_signal], metrics
        )

    def _pick(self, candidates: Sequence[Task]) -> list[Task]:
        """Draws a share of the candidates by weight. Each entry of a mix keeps its proportion."""
        random = np.random.default_rng(keyed_seed(candidates[0].seed, "adaptive"))
        by_source = defaultdict(list)
        for task in candidates:
            by_source[task.source].append(task)
        picked: list[Task] = []
        owed = random.random()  # Rounding at random gives a small entry its share on average.
        for tasks in by_source.values():
            count, owed = divmod(owed + len(tasks) / _CANDIDATES, 1)
            weights = np.array([self._history.weight(task) for task in tasks])
            indices = random.choice(len(tasks), int(count), replace=False, p=weights / weights.sum())
            picked += [tasks[index] for index in indices]
        return [picked[index] for index in random.permutation(len(picked))]

    def trained(self, step: int) -> None:
        super().trained(step)
        self._history.add(self._probes.pop(step))

    def state(self) -> Mapping[str, Any]:
        return {**super().state(), "adaptive": self._history.state()}
