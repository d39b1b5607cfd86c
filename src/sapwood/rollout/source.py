"""The source of groups for reinforcement learning: it samples, scores, refills and runs ahead."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from sapwood.episode import Group
from sapwood.features.memory.carry_over import MemoryCarryOver
from sapwood.protocols import Batch
from sapwood.rollout.collector import GroupCollector
from sapwood.rollout.config import RolloutConfig
from sapwood.rollout.order import TaskOrder
from sapwood.rollout.player import Timers
from sapwood.utils.background import BackgroundLoop


class RolloutSource:
    """Each batch belongs to one step, and starts no more than `max_staleness` steps before it.

    So the bound holds by construction, and nothing is thrown away to keep it.
    """

    def __init__(
        self,
        config: RolloutConfig,
        order: TaskOrder,
        collector: GroupCollector,
        background: BackgroundLoop,
        last_step: int,
        check: Callable[[], None],
        inheritance: MemoryCarryOver | None = None,
    ) -> None:
        self._inheritance, self._taken = inheritance, Batch(())
        self._config, self._order, self._collector = config, order, collector
        self._background, self._last_step, self._check = background, last_step, check
        self._under_way: dict[int, Future[Batch]] = {}
        self._draws: dict[int, list[int]] = {}

    def batch(self, step: int) -> Batch:
        for coming in range(step, min(step + self._config.max_staleness, self._last_step) + 1):
            if coming not in self._under_way:
                self._under_way[coming] = self._background.start(self._collect(coming))
        self._taken = self._background.wait(self._under_way.pop(step), self._check)
        return self._taken

    async def _collect(self, step: int) -> Batch:
        config, times = self._config, Timers()
        self._draws[step] = []
        useful: list[Group] = []
        flat: list[Group] = []
        for _ in range(1 + config.refill):
            draws = self._order.draw(config.prompts - len(useful))
            self._draws[step] += draws
            tasks = [self._order.task(draw) for draw in draws]
            if self._inheritance:
                tasks = self._inheritance.hand_on(tasks, step)
            for group in await self._collector.groups(tasks, times):
                (useful if group.has_signal or not config.refill else flat).append(group)
            if len(useful) == config.prompts:
                break
        # Where refilling ran out, flat groups keep their places, and with them the step's denominator.
        missing = config.prompts - len(useful)
        seconds = {f"seconds_{name}": watch.seconds for name, watch in vars(times).items()}
        return Batch(useful + flat[:missing], flat[missing:], seconds)

    def trained(self, step: int) -> None:
        self._order.finish(self._draws.pop(step))
        if self._inheritance:
            self._inheritance.keep(self._taken.groups)

    def state(self) -> Mapping[str, Any]:
        return self._order.state() | (self._inheritance.state() if self._inheritance else {})
