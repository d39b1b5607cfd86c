"""The source of batches for reinforcement learning. It draws tasks, refills groups and samples ahead."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from sapwood.episode import Group, Task
from sapwood.protocols import Batch, Metrics
from sapwood.rollout.collector import GroupCollector
from sapwood.rollout.config import RolloutConfig
from sapwood.rollout.order import TaskOrder
from sapwood.rollout.player import Timers
from sapwood.utils.background import BackgroundLoop


class CarryOver(Protocol):
    """Passes a policy's state from the episodes of one step to the tasks of the next."""

    def keep(self, groups: Sequence[Group]) -> None:
        """Takes the state that a step's groups ended with."""

    def hand_on(self, tasks: list[Task], step: int) -> list[Task]:
        """Returns the step's tasks, with the kept state attached to those that should begin with it."""

    def state(self) -> dict[str, Any]:
        """Returns the kept state as JSON, for a checkpoint."""


class RolloutSource:
    """Each batch belongs to one step, and its sampling starts at most `max_staleness` steps before that.

    So the bound on staleness holds by construction, and no episode is thrown away to keep it.
    """

    def __init__(
        self,
        config: RolloutConfig,
        order: TaskOrder,
        collector: GroupCollector,
        background: BackgroundLoop,
        last_step: int,
        check_stop: Callable[[], None],
        carry_over: CarryOver | None = None,
    ) -> None:
        self._config, self._order, self._collector = config, order, collector
        self._background, self._last_step, self._check_stop = background, last_step, check_stop
        self._carry_over = carry_over
        self._latest = Batch(())
        self._pending: dict[int, Future[Batch]] = {}
        self._draws: dict[int, list[int]] = {}

    def batch(self, step: int) -> Batch:
        for coming in range(step, min(step + self._config.max_staleness, self._last_step) + 1):
            if coming not in self._pending:
                self._pending[coming] = self._background.start(self._collect(coming))
        self._latest = self._background.wait(self._pending.pop(step), self._check_stop)
        return self._latest

    async def _collect(self, step: int) -> Batch:
        config, timers = self._config, Timers()
        self._draws[step] = []
        useful: list[Group] = []
        flat: list[Group] = []  # With `refill`, the groups whose rewards are all equal.
        for _ in range(1 + config.refill):
            draws = self._order.draw(config.prompts - len(useful))
            self._draws[step] += draws
            tasks = [self._order.task(draw) for draw in draws]
            if self._carry_over:
                tasks = self._carry_over.hand_on(tasks, step)
            for group in await self._collector.groups(tasks, timers):
                if group.has_signal or not config.refill:
                    useful.append(group)
                else:
                    flat.append(group)
            if len(useful) == config.prompts:
                break
        # If refilling ran out, flat groups fill the batch, so that the loss keeps its denominator.
        missing = config.prompts - len(useful)
        return Batch(useful + flat[:missing], flat[missing:], self._metrics(useful + flat, timers))

    def _metrics(self, groups: Sequence[Group], timers: Timers) -> Metrics:
        seconds = {f"seconds_{name}": timer.seconds for name, timer in vars(timers).items()}
        return self._collector.metrics(groups) | seconds

    def trained(self, step: int) -> None:
        self._order.finish(self._draws.pop(step))
        if self._carry_over:
            self._carry_over.keep(self._latest.groups)

    def state(self) -> Mapping[str, Any]:
        return self._order.state() | (self._carry_over.state() if self._carry_over else {})
