"""The ledger, which records what a run spends and holds it to its budget.

Work reserves its worst-case cost before it starts, and settles its real cost when it ends.
"""

import asyncio
import threading
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from sapwood.errors import BudgetReached, RunFailed
from sapwood.runs.files import append_line, drop_torn_line, read_lines
from sapwood.settings import Config

Cost = Mapping[str, float]  # An amount for each unit, such as "sampled_tokens" or "dollars".

_RETRY_SECONDS = 0.02


class BudgetConfig(Config):
    """The recipe's `[budget]` section, which caps what the whole run may spend in each unit."""

    sampled_tokens: PositiveInt | None = None
    judge_requests: PositiveInt | None = None
    judge_tokens: PositiveInt | None = None
    teacher_requests: PositiveInt | None = None
    teacher_tokens: PositiveInt | None = None
    minutes: PositiveFloat | None = None
    dollars: PositiveFloat | None = None


@dataclass
class Account:
    """The state that a ledger's lines add up to: what was spent, and the reservations that are still open."""

    spent: Counter[str] = field(default_factory=Counter)
    open: dict[int, Cost] = field(default_factory=dict)
    last_id: int = 0

    @classmethod
    def read(cls, path: Path) -> "Account":
        account = cls()
        for line in read_lines(path):
            account.apply(line)
        return account

    def apply(self, line: Mapping[str, Any]) -> None:
        """Updates the account with one line, whose event is "reserve", "settle", "forfeit" or "spend"."""
        if line["event"] == "reserve":
            self.open[line["id"]] = line["cost"]
            self.last_id = line["id"]
            return
        if line["event"] != "spend":
            if line["id"] not in self.open:
                raise RunFailed(f"the ledger settles reservation {line['id']}, which is not open")
            del self.open[line["id"]]
        self.spent.update(line["cost"])

    def reserved(self, unit: str) -> float:
        """Returns how much of the unit the open reservations hold."""
        return sum(cost.get(unit, 0) for cost in self.open.values())


@dataclass
class Reservation:
    """A part of the budget that is set aside for one piece of work, which `what` describes."""

    id: int
    what: str
    cost: Cost  # This is the worst case, until the work puts its real cost here.


class Ledger:
    """Keeps a run's account, and refuses work that could exceed the budget.

    It is safe to use from any thread. Without a path, it keeps the account only in memory.
    """

    def __init__(self, path: Path | None = None, budget: BudgetConfig | None = None) -> None:
        self.caps: Cost = budget.model_dump(exclude_none=True) if budget else {}
        self.kept: Cost = {}  # No reservation may take this, since it is kept for the last evaluation.
        self.metered = {"sampled_tokens", "minutes"}  # These are the units that this run spends.
        self._path: Path | None = None
        self._lock = threading.RLock()
        self.account = Account()
        if path is not None:
            self.open(path)

    def open(self, path: Path) -> None:
        """Continues the account in that file. Only the process that has locked the run folder may call it."""
        drop_torn_line(path)
        self._path = path
        self.account = Account.read(path)
        # A crash left these reservations open. Their real cost is unknown, so they count in full.
        for reservation_id, cost in list(self.account.open.items()):
            self._write({"event": "forfeit", "id": reservation_id, "what": "left open", "cost": cost})

    def room(self, unit: str) -> float:
        """Returns what is left of the unit's cap, without subtracting the open reservations."""
        return self.caps.get(unit, float("inf")) - self.kept.get(unit, 0) - self.account.spent[unit]

    def try_reserve(self, what: str, worst_case: Cost) -> Reservation | None:
        """Reserves the worst-case cost, or returns None if it fits only once other reservations are settled.

        It raises `BudgetReached` if the cost cannot fit at all.
        """
        with self._lock:
            for unit, amount in worst_case.items():
                if amount > self.room(unit):
                    raise BudgetReached(
                        f"budget.{unit} = {self.caps[unit]:g}: {what} may need {amount:g}, "
                        f"and {max(self.room(unit), 0):g} is left for it"
                    )
            if any(
                amount + self.account.reserved(unit) > self.room(unit) for unit, amount in worst_case.items()
            ):
                return None
            reservation_id = self.account.last_id + 1
            self._write({"event": "reserve", "id": reservation_id, "what": what, "cost": dict(worst_case)})
            return Reservation(reservation_id, what, worst_case)

    def settle(self, reservation: Reservation) -> None:
        """Closes the reservation, and charges the cost that it now holds."""
        with self._lock:
            if reservation.id not in self.account.open:
                raise RunFailed(f"reservation {reservation.id} ({reservation.what}) was settled twice")
            self._write(
                {
                    "event": "settle",
                    "id": reservation.id,
                    "what": reservation.what,
                    "cost": dict(reservation.cost),
                }
            )

    @asynccontextmanager
    async def reserve(self, what: str, worst_case: Cost) -> AsyncIterator[Reservation]:
        """Waits until the worst-case cost fits, yields the reservation, and settles it after the block.

        Work that fails before it sets the reservation's `cost` is charged its worst case.
        """
        # The wait is bounded, because the work behind every open reservation has a deadline.
        while (reservation := self.try_reserve(what, worst_case)) is None:
            await asyncio.sleep(_RETRY_SECONDS)
        try:
            yield reservation
        finally:
            self.settle(reservation)

    def spend(self, what: str, cost: Cost) -> None:
        """Records a cost that is known only afterwards and needs no reservation, such as forward passes."""
        with self._lock:
            self._write({"event": "spend", "what": what, "cost": dict(cost)})

    def _write(self, line: Mapping[str, Any]) -> None:
        """Appends a line to the ledger's file, and then applies it to the account."""
        try:
            if self._path is not None:
                append_line(self._path, line)
        except OSError as error:
            if line["event"] == "settle":
                # The reservation is closed anyway, or other work would wait for its room for ever.
                self.account.apply({**line, "event": "forfeit", "cost": self.account.open[line["id"]]})
            # An OSError would pass for the failure of one reward, and the run would go on.
            raise RunFailed(f"{self._path}: cannot be written: {error.strerror or error}") from None
        self.account.apply(line)
