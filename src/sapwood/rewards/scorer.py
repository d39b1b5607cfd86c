"""Scores groups of episodes with all of a recipe's rewards, and takes their weighted sum."""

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

Verdicts = Mapping[str, Sequence[Verdict]]  # For each reward's name, a verdict for each episode.

# The run stops once a reward has failed on this many (episodes, groups) in a row. The limit is lower for a
# reward that has never given a score.
_FAILURE_LIMIT_AT_FIRST = (16, 2)
_FAILURE_LIMIT = (64, 4)
_POLL_SECONDS = 0.02


@dataclass
class _RewardHealth:
    """Counts a reward's consecutive failures, to tell a broken reward from one that fails now and then."""

    has_worked: bool = False
    failed_episodes: int = 0
    failed_groups: int = 0
    running_calls: set[object] = field(default_factory=set)

    def record(self, verdicts: Sequence[Verdict]) -> None:
        if all(_is_failure(verdict) for verdict in verdicts):
            self.failed_episodes += len(verdicts)
            self.failed_groups += 1
        elif any(verdict.value is not None for verdict in verdicts):
            self.has_worked = True
            self.failed_episodes = 0
            self.failed_groups = 0

    async def is_broken(self) -> bool:
        # Failures come back sooner than scores, so it waits to see whether a call in progress succeeds.
        in_progress = set(self.running_calls)
        while self._is_at_limit() and in_progress & self.running_calls:
            await asyncio.sleep(_POLL_SECONDS)
        return self._is_at_limit()

    def _is_at_limit(self) -> bool:
        episodes, groups = _FAILURE_LIMIT if self.has_worked else _FAILURE_LIMIT_AT_FIRST
        return self.failed_episodes >= episodes and self.failed_groups >= groups


def _is_failure(verdict: Verdict) -> bool:
    return verdict.value is None and not isinstance(verdict, Abstention)


def _finite_or_none(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


def _failed_unless_finite(verdict: Verdict) -> Verdict:
    if verdict.value is not None and _finite_or_none(verdict.value) is None:
        return Verdict(None, verdict.parts, f"the reward was {verdict.value}")
    return verdict


class Scorer:
    """Builds the rewards of a `[rewards]` table, and scores episodes with them.

    An episode's reward is the weighted sum of their values, plus what its environment gave. If one of them
    fails, the episode is unscored. If one keeps failing, the scorer raises RunFailed.
    """

    def __init__(
        self,
        rewards: Mapping[Any, Any],
        *,
        sandbox: "SandboxConfig",
        ledger: Ledger,
        turns: int = 1,
        needs_reward: bool = True,
    ) -> None:
        """`turns` is the most turns of an episode. Without `needs_reward`, one that nothing pays gets 0."""
        self._needs_reward = needs_reward
        self.progress = TrainerState()  # Reward functions read it, and the trainer keeps it up to date.
        self.pinned_hashes: dict[str, str] = {}  # A resume puts these in place of `fingerprint`'s own.
        context = RewardContext(sandbox, ledger, turns)
        self._weighted_rewards: dict[str, WeightedReward] = {}
        for key, entry in rewards.items():
            part = build_reward(key, entry, context, self.progress)
            if part.name in self._weighted_rewards:
                is_named_by_user = isinstance(key, str) or (isinstance(entry, Mapping) and "name" in entry)
                if is_named_by_user:
                    raise BadInput(f"rewards: two rewards are called `{part.name}`; give one another `name`")
                part = replace(part, name=f"{part.name}_{len(self._weighted_rewards) + 1}")
            self._weighted_rewards[part.name] = part
        self.rewards = {name: part.reward for name, part in self._weighted_rewards.items()}
        self.weights = {name: part.weight for name, part in self._weighted_rewards.items()}
        self._health = {name: _RewardHealth() for name in self._weighted_rewards}

    def set_progress(self, progress: TrainerState) -> None:
        vars(self.progress).update(vars(progress))  # In place, since the rewards share the object.

    def _applies(self, part: WeightedReward, task: Task) -> bool:
        """Returns false if the row lacks what this reward grades against, but has what another one needs.

        For example, a row with tests and no answer is scored by `unit_tests`, and `math` skips it.
        """
        if part.reward.has_reference(task) is not False:
            return True
        return not any(reward.has_reference(task) for reward in self.rewards.values())

    def check_tasks(self, tasks: Sequence[Task]) -> None:
        """Raises BadInput for a task that a reward could never score.

        Pass the tasks of all sets together, because a reward that applies to none of the tasks is refused.
        """
        for part in self._weighted_rewards.values():
            if isinstance(part.reward, FunctionReward):
                part.reward.check_tasks(tasks)
            else:
                applicable = [task for task in tasks if self._applies(part, task)]
                for task in applicable or tasks:  # With none applicable, the reward says what they lack.
                    part.reward.check_task(task)

    async def prepare(self, tasks: Sequence[Task]) -> None:
        """Runs the rewards' slower checks of the tasks, which need a helper process."""
        for part in self._weighted_rewards.values():
            await part.reward.prepare([task for task in tasks if self._applies(part, task)])

    def worst_cost(self, task: Task, reply_tokens: int) -> dict[str, float]:
        """Returns the most that scoring one episode of the task can charge to the ledger."""
        total: Counter[str] = Counter()
        for part in self._weighted_rewards.values():
            if self._applies(part, task):
                total.update(part.reward.worst_cost(task, reply_tokens))
        return dict(total)

    def reward_range(self, episodes: Sequence[Episode]) -> tuple[float, float] | None:
        """Returns the lowest and the highest reward that the tasks of these episodes could get.

        It is None if a reward declares no range, or if an environment or a tool paid any of the episodes.
        """
        weighted = {}
        for name, part in self._weighted_rewards.items():
            if not part.weight:
                weighted[name] = [0.0, 0.0]
            elif part.reward.value_range is not None:
                weighted[name] = sorted(part.weight * bound for bound in part.reward.value_range)
        if not weighted or len(weighted) < len(self.rewards) or any(one.env_parts for one in episodes):
            return None
        lowest, highest = math.inf, -math.inf
        for task in {id(episode.task): episode.task for episode in episodes}.values():
            terms = [
                weighted[name] for name, part in self._weighted_rewards.items() if self._applies(part, task)
            ]
            lowest = min(lowest, sum(low for low, _ in terms))
            highest = max(highest, sum(high for _, high in terms))
        return (lowest, highest) if lowest < highest else None

    def fingerprint(self) -> dict[str, str]:
        """Returns a hash of each reward's weight and definition, by which a resume notices a change."""
        hashes = {}
        for name, part in self._weighted_rewards.items():
            description = json.dumps([part.weight, part.identity], sort_keys=True, default=str)
            hashes[name] = hashlib.sha256(description.encode()).hexdigest()
        return hashes | self.pinned_hashes

    def user_functions(self) -> list[WeightedReward]:
        return [part for part in self._weighted_rewards.values() if part.key is not None]

    async def close(self) -> None:
        """Closes every reward, even if one of them raises, and then raises the first error."""
        results = await asyncio.gather(
            *(reward.close() for reward in self.rewards.values()), return_exceptions=True
        )
        for result in results:
            if isinstance(result, BaseException):
                raise result

    async def verdicts(self, episodes: Sequence[Episode], known: Verdicts | None = None) -> Verdicts:
        """Runs each reward that applies to the group's task, on the episodes that did not end in an error.

        A reward whose verdicts are already in `known` is not run again.
        """
        known = known or {}
        scorable = [episode for episode in episodes if episode.stop is not Stop.ERROR]
        if not scorable:
            return {}
        parts = [part for part in self._weighted_rewards.values() if self._applies(part, scorable[0].task)]
        to_run = [part for part in parts if part.name not in known]
        results = iter(await gather([self._run_reward(part, scorable) for part in to_run]))
        return {part.name: known[part.name] if part.name in known else next(results) for part in parts}

    async def score(self, episodes: Sequence[Episode], known: Verdicts | None = None) -> list[Episode]:
        """Returns the episodes of one task with their rewards. One that ended in an error is unscored."""
        verdicts_by_reward = await self.verdicts(episodes, known)
        scored = []
        index = 0  # The verdicts skip the episodes that ended in an error.
        for episode in episodes:
            if episode.stop is Stop.ERROR:
                scored.append(replace(episode, reward=None, env=None))
                continue
            episode_verdicts = [
                (self._weighted_rewards[name], verdicts[index])
                for name, verdicts in verdicts_by_reward.items()
            ]
            scored.append(_with_total_reward(episode, episode_verdicts, self._needs_reward))
            index += 1
        return scored

    async def _run_reward(self, part: WeightedReward, episodes: Sequence[Episode]) -> list[Verdict]:
        """Returns one reward's verdicts on a group. Raises RunFailed if the reward has failed too often."""
        health = self._health[part.name]
        call = object()
        health.running_calls.add(call)
        try:
            verdicts = await part.reward.score(episodes)
        except (BudgetReached, RunFailed, BadInput):
            raise
        except Exception as error:
            verdicts = [FailedVerdict.of(error)] * len(episodes)
        finally:
            health.running_calls.discard(call)
        verdicts = [_failed_unless_finite(verdict) for verdict in verdicts]
        health.record(verdicts)
        last = verdicts[-1]
        if _is_failure(last) and await health.is_broken():
            raise RunFailed(
                f"the reward `{part.name}` failed on {health.failed_episodes} replies in a row, "
                f"last at {episodes[-1].task.place}: {last.note}\n{getattr(last, 'trace', '')}".strip()
            )
        if any(verdict.value is not None for verdict in verdicts):
            # The reward does apply to this task, so an abstention is a failure. Leaving it out of the sum
            # would count it as 0, and rank that episode against the others.
            note = "it returned None for this reply, but a number for others to the same task"
            return [
                Verdict(None, verdict.parts, note) if isinstance(verdict, Abstention) else verdict
                for verdict in verdicts
            ]
        return verdicts


def _with_total_reward(
    episode: Episode, verdicts: Sequence[tuple[WeightedReward, Verdict]], needs_reward: bool
) -> Episode:
    """Returns the episode with its total reward, and with each reward's unweighted value and note."""
    reward_names = {part.name for part, _ in verdicts}
    # So far `episode.parts` holds what the environment gave. A name that a reward also has gets a prefix.
    parts = {
        f"env/{name}" if name in reward_names else name: _finite_or_none(value)
        for name, value in episode.parts.items()
    }
    notes = {name: "the environment gave no finite reward" for name, value in parts.items() if value is None}
    notes |= episode.notes
    env_parts, terms = list(parts), list(parts.values())
    turns = list(episode.turns)
    for part, verdict in verdicts:
        for index, turn_verdict in verdict.turns.items():
            turn_reward = turns[index].reward + part.weight * turn_verdict.credit
            turns[index] = replace(turns[index], reward=turn_reward, verdict=turn_verdict.facts)
        parts[part.name] = _finite_or_none(verdict.value)
        parts |= {f"{part.name}/{name}": _finite_or_none(value) for name, value in verdict.parts.items()}
        if verdict.note or _is_failure(verdict):
            notes[part.name] = verdict.note or "it gave no score"
        if not isinstance(verdict, Abstention):
            terms.append(None if verdict.value is None else part.weight * verdict.value)

    reward = None
    if not terms and needs_reward:
        notes["reward"] = "no reward applies to this task"
    elif None not in terms:
        reward = _finite_or_none(sum(term for term in terms if term))
    missing = [part.name for part, verdict in verdicts if verdict.value is None]
    return replace(
        episode,
        turns=tuple(turns),
        reward=reward,
        parts=parts,
        notes=notes,
        env=None,
        missing_rewards=missing,
        env_parts=env_parts,
    )
