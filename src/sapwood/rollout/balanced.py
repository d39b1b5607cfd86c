"""`data.sampling = "balanced"`: draws rows that expect tool calls, and rows that expect none, in set shares.

Otherwise the quickest gain is to do more often whatever most rows want. Rows with one tool and rows with
several are balanced apart, so that the number of tools does not give the answer away either.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sapwood.data.expected_calls import expected_calls
from sapwood.data.row_tools import row_tools
from sapwood.episode import Task
from sapwood.errors import BadInput
from sapwood.rollout.mix import turn_of
from sapwood.rollout.order import TaskOrder
from sapwood.utils.seeds import keyed_seed

_LOPSIDED = 10  # A side with this many times the other's rows is reported, since each is seldom drawn.


@dataclass
class _Sides:
    calling: list[Task] = field(default_factory=list)
    declining: list[Task] = field(default_factory=list)

    @property
    def pairs(self) -> int:
        return min(len(self.calling), len(self.declining))


def _sort(tasks: Sequence[Task]) -> dict[str, _Sides]:
    """Returns the tasks by what they offer and what they expect."""
    by_offer: dict[str, _Sides] = defaultdict(_Sides)
    for task in tasks:
        expected = expected_calls(task)
        if expected is None:
            raise BadInput(f'{task.place}: data.sampling = "balanced" needs the calls that each row expects')
        sides = by_offer["several tools" if len(row_tools(task)) > 1 else "at most one tool"]
        (sides.calling if expected else sides.declining).append(task)
    return dict(sorted(by_offer.items()))


def balance_warnings(tasks: Sequence[Task]) -> Iterator[str]:
    """Says which rows are seldom or never drawn, or that there is nothing to balance."""
    by_offer = _sort(tasks)
    can_balance = any(sides.pairs for sides in by_offer.values())
    for offer, sides in by_offer.items():
        calling, declining = len(sides.calling), len(sides.declining)
        if max(calling, declining) > _LOPSIDED * sides.pairs:
            effect = (
                f"so balanced sampling {'seldom' if sides.pairs else 'never'} draws them"
                if can_balance
                else "so they cannot be balanced, and the model may learn to treat all such rows alike"
            )
            yield f"Of the rows with {offer}, {calling:,} expect calls and {declining:,} do not, {effect}."


class BalancedOrder(TaskOrder):
    """Hands out tasks of which `call_share` expect calls. With one side alone, the order is uniform."""

    def __init__(
        self, tasks: Sequence[Task], seed: int, state: Mapping[str, Any] | None, call_share: float = 0.5
    ) -> None:
        super().__init__(tasks, seed, state)
        self._shares = [call_share, 1 - call_share]
        by_offer = {offer: sides for offer, sides in _sort(tasks).items() if sides.pairs}
        self._weights = [sides.pairs for sides in by_offer.values()]
        self._orders = [
            [TaskOrder(rows, keyed_seed(seed, offer, side)) for side, rows in vars(sides).items()]
            for offer, sides in by_offer.items()
        ]

    def task(self, draw: int) -> Task:
        if not self._orders:
            return super().task(draw)
        side, side_draw = turn_of(draw, self._shares)
        offer, own_draw = turn_of(side_draw, self._weights)
        return self._orders[offer][side].task(own_draw)
