"""Scores groups of episodes with all of a recipe's rewards, and adds the parts up."""

import asyncio
import hashlib
import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from sapwood.episode import Episode, Stop, Task
from sapwood.errors import BadInput, BudgetReached, RunFailed
from sapwood.rewards.base import RewardContext, Verdict
from sapwood.rewards.catalog import WeightedReward, build_reward
from sapwood.rewards.functions import FunctionReward, TrainerState
from sapwood.rewards.verdicts import Abstention, FailedVerdict
from sapwood.runs.ledger import Ledger
from sapwood.utils.background import gather

if TYPE_CHECKING:
    from sapwood.sandbox import SandboxConfig

Verdicts = Mapping[str, Sequence[Verdict]]  # by the name of the reward

# How many replies, over how many groups, must fail in a row to stop the run.
_PATIENCE_AT_FIRST = (16, 2)
_PATIENCE = (64, 4)
_POLL_SECONDS = 0.02


@dataclass
class _Health:
    """Tells a reward that is broken from one that fails on some replies."""

    has_worked: bool = False
    replies: int = 0
    groups: int = 0
    running: set[object] = field(default_factory=set)

    def record(self, verdicts: Sequence[Verdict]) -> None:
        if all(map(_failed, verdicts)):
            self.replies, self.groups = self.replies + len(verdicts), self.groups + 1
        elif any(verdict.value is not None for verdict in verdicts):
            self.has_worked, self.replies, self.groups = True, 0, 0

    async def is_broken(self) -> bool:
        # Failures come back sooner than results, so the calls that are under way get their say.
        under_way = set(self.running)
        while self._out_of_patience() and under_way & self.running:
            await asyncio.sleep(_POLL_SECONDS)
        return self._out_of_patience()

    def _out_of_patience(self) -> bool:
        replies, groups = _PATIENCE if self.has_worked else _PATIENCE_AT_FIRST
        return self.replies >= replies and self.groups >= groups


def _failed(verdict: Verdict) -> bool:
    return verdict.value is None and not isinstance(verdict, Abstention)


def _finite(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


class Scorer:
    def __init__(
        self, rewards: Mapping[Any, Any], *, sandbox: "SandboxConfig", ledger: Ledger, turns: int = 1
    ) -> None:
        """`turns` is the most that an episode can have."""
        self.progress = TrainerState()
        context = RewardContext(sandbox, ledger, turns)
        self._parts: dict[str, WeightedReward] = {}
        for key, entry in rewards.items():
            part = build_reward(key, entry, context, self.progress)
            if part.name in self._parts:
                if isinstance(key, str) or (isinstance(entry, Mapping) and "name" in entry):
                    raise BadInput(f"rewards: two rewards are called `{part.name}`; give one another `name`")
                part = replace(part, name=f"{part.name}_{len(self._parts) + 1}")
            self._parts[part.name] = part
        self.rewards = {name: part.reward for name, part in self._parts.items()}
        self.weights = {name: part.weight for name, part in self._parts.items()}
        self._health = {name: _Health() for name in self._parts}

    def _applies(self, part: WeightedReward, task: Task) -> bool:
        """A row with tests and no answer is left to `unit_tests`, and the other way round."""
        if part.reward.has_reference(task) is not False:
            return True
        return not any(reward.has_reference(task) for reward in self.rewards.values())

    def check_tasks(self, tasks: Sequence[Task]) -> None:
        """Give it the tasks of all sets together: a reward that applies to none of them is refused."""
        for part in self._parts.values():
            if isinstance(part.reward, FunctionReward):
                part.reward.check_tasks(tasks)
            else:
                for task in [task for task in tasks if self._applies(part, task)] or tasks:
                    part.reward.check_task(task)

    async def prepare(self, tasks: Sequence[Task]) -> None:
        """The checks that need a helper process."""
        for part in self._parts.values():
            await part.reward.prepare([task for task in tasks if self._applies(part, task)])

    def worst_cost(self, task: Task, reply_tokens: int) -> dict[str, float]:
        total: Counter[str] = Counter()
        for part in self._parts.values():
            if self._applies(part, task):
                total.update(part.reward.worst_cost(task, reply_tokens))
        return dict(total)

    def fingerprint(self) -> dict[str, str]:
        return {
            name: hashlib.sha256(
                json.dumps([part.weight, part.identity], sort_keys=True, default=str).encode()
            ).hexdigest()
            for name, part in self._parts.items()
        }

    async def close(self) -> None:
        results = await asyncio.gather(
            *(one.close() for one in self.rewards.values()), return_exceptions=True
        )
        for result in results:
            if isinstance(result, BaseException):
                raise result

    async def verdicts(self, episodes: Sequence[Episode], known: Verdicts | None = None) -> Verdicts:
        """Of each reward that applies, on the attempts that did not fail. Those `known` are not asked."""
        known = known or {}
        played = [episode for episode in episodes if episode.stop is not Stop.ERROR]
        parts = [part for part in self._parts.values() if played and self._applies(part, played[0].task)]
        asked = iter(await gather([self._ask(part, played) for part in parts if part.name not in known]))
        return {part.name: known[part.name] if part.name in known else next(asked) for part in parts}

    async def score(self, episodes: Sequence[Episode], known: Verdicts | None = None) -> list[Episode]:
        """Scores the attempts at one task."""
        columns = await self.verdicts(episodes, known)
        totals = (
            _total(episode, [(self._parts[name], column[number]) for name, column in columns.items()])
            for number, episode in enumerate(one for one in episodes if one.stop is not Stop.ERROR)
        )
        return [
            replace(episode, reward=None, env=None) if episode.stop is Stop.ERROR else next(totals)
            for episode in episodes
        ]

    async def _ask(self, part: WeightedReward, episodes: Sequence[Episode]) -> list[Verdict]:
        health, call = self._health[part.name], object()
        health.running.add(call)
        try:
            verdicts = await part.reward.score(episodes)
        except (BudgetReached, RunFailed, BadInput):
            raise
        except Exception as error:
            verdicts = [FailedVerdict.of(error)] * len(episodes)
        finally:
            health.running.discard(call)
        verdicts = [
            Verdict(None, verdict.parts, f"the reward was {verdict.value}")
            if verdict.value is not None and _finite(verdict.value) is None
            else verdict
            for verdict in verdicts
        ]
        health.record(verdicts)
        if _failed(last := verdicts[-1]) and await health.is_broken():
            raise RunFailed(
                f"the reward `{part.name}` failed on {health.replies} replies in a row, "
                f"last at {episodes[-1].task.place}: {last.note}\n{getattr(last, 'trace', '')}".strip()
            )
        if any(verdict.value is not None for verdict in verdicts):
            # It does apply to this row. Counting its None as 0 would rank that reply against the others.
            note = "it returned None for this reply, but a number for others to the same task"
            return [Verdict(None, v.parts, note) if isinstance(v, Abstention) else v for v in verdicts]
        return verdicts


def _total(episode: Episode, verdicts: Sequence[tuple[WeightedReward, Verdict]]) -> Episode:
    taken = {part.name for part, _ in verdicts}
    parts = {f"env/{name}" if name in taken else name: _finite(paid) for name, paid in episode.parts.items()}
    notes = {name: "the environment gave no finite reward" for name, paid in parts.items() if paid is None}
    notes |= episode.notes
    terms, turns = list(parts.values()), list(episode.turns)
    for part, verdict in verdicts:
        for at, own in verdict.turns.items():
            turns[at] = replace(
                turns[at], reward=turns[at].reward + part.weight * own.credit, verdict=own.facts
            )
        parts[part.name] = _finite(verdict.value)
        parts |= {f"{part.name}/{name}": _finite(value) for name, value in verdict.parts.items()}
        if verdict.note or _failed(verdict):
            notes[part.name] = verdict.note or "it gave no score"
        if not isinstance(verdict, Abstention):
            terms.append(None if verdict.value is None else part.weight * verdict.value)
    reward = _finite(sum(filter(None, terms))) if terms and None not in terms else None
    if not terms:
        notes["reward"] = "no reward applies to this task"
    missing = [part.name for part, verdict in verdicts if verdict.value is None]
    return replace(
        episode,
        turns=tuple(turns),
        reward=reward,
        parts=parts,
        notes=notes,
        env=None,
        missing_rewards=missing,
    )
