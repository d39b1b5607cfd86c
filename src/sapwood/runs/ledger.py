"""One account for the whole run. Work reserves its worst case first and settles its real cost once."""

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

Cost = Mapping[str, float]

_RETRY_SECONDS = 0.02


class BudgetConfig(Config):
    sampled_tokens: PositiveInt | None = None
    judge_requests: PositiveInt | None = None
    judge_tokens: PositiveInt | None = None
    teacher_requests: PositiveInt | None = None
    teacher_tokens: PositiveInt | None = None
    minutes: PositiveFloat | None = None
    dollars: PositiveFloat | None = None


@dataclass
class Account:
    """The sum of a ledger's lines."""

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
        if line["event"] == "reserve":
            self.open[line["id"]] = line["cost"]
            self.last_id = line["id"]
            return
        if line["event"] != "spend" and self.open.pop(line["id"], None) is None:
            raise RunFailed(f"the ledger settles reservation {line['id']}, which is not open")
        self.spent.update(line["cost"])

    def reserved(self, unit: str) -> float:
        return sum(cost.get(unit, 0) for cost in self.open.values())


@dataclass
class Reservation:
    id: int
    what: str
    cost: Cost  # the worst case, until the work puts its real cost here


class Ledger:
    """Safe to use from any thread. Without a path it keeps the account in memory alone."""

    def __init__(self, path: Path | None = None, budget: BudgetConfig | None = None) -> None:
        self.caps: Cost = budget.model_dump(exclude_none=True) if budget else {}
        self.kept: Cost = {}  # room that no reservation may take, for the last evaluation
        self.metered = {"sampled_tokens", "minutes"}  # the units that something in this run spends
        self._path: Path | None = None
        self._lock = threading.RLock()
        self.account = Account()
        if path is not None:
            self.open(path)

    def open(self, path: Path) -> None:
        """Takes up the account of a run. Only the process that holds the run's folder may."""
        drop_torn_line(path)
        self._path, self.account = path, Account.read(path)
        # Nobody knows what the work behind these cost before the crash, so they count in full.
        for number, cost in list(self.account.open.items()):
            self._write({"event": "forfeit", "id": number, "what": "left open", "cost": cost})

    def room(self, unit: str) -> float:
        """What is left under the cap, were every open reservation to cost nothing."""
        return self.caps.get(unit, float("inf")) - self.kept.get(unit, 0) - self.account.spent[unit]

    def try_reserve(self, what: str, worst: Cost) -> Reservation | None:
        """None means that there may be room once other reservations are settled."""
        with self._lock:
            for unit, amount in worst.items():
                if amount > self.room(unit):
                    raise BudgetReached(
                        f"budget.{unit} = {self.caps[unit]:g}: {what} may need {amount:g}, "
                        f"and {max(self.room(unit), 0):g} is left for it"
                    )
            if any(amount + self.account.reserved(unit) > self.room(unit) for unit, amount in worst.items()):
                return None
            number = self.account.last_id + 1
            self._write({"event": "reserve", "id": number, "what": what, "cost": dict(worst)})
            return Reservation(number, what, worst)

    def settle(self, held: Reservation) -> None:
        with self._lock:
            if held.id not in self.account.open:
                raise RunFailed(f"reservation {held.id} ({held.what}) was settled twice")
            self._write({"event": "settle", "id": held.id, "what": held.what, "cost": dict(held.cost)})

    @asynccontextmanager
    async def reserve(self, what: str, worst: Cost) -> AsyncIterator[Reservation]:
        """Work that fails before it sets the reservation's `cost` is charged its worst case."""
        # The wait is bounded, because the work behind every open reservation has a deadline.
        while (held := self.try_reserve(what, worst)) is None:
            await asyncio.sleep(_RETRY_SECONDS)
        try:
            yield held
        finally:
            self.settle(held)

    def spend(self, what: str, cost: Cost) -> None:
        """Records what is only known afterwards, such as forward passes."""
        with self._lock:
            self._write({"event": "spend", "what": what, "cost": dict(cost)})

    def _write(self, line: Mapping[str, Any]) -> None:
        try:
            if self._path is not None:
                append_line(self._path, line)
        except OSError as error:  # as an OSError it would pass for one reward's failure, and the run go on
            if line["event"] == "settle":  # or others would wait for its room for ever
                self.account.apply({**line, "event": "forfeit", "cost": self.account.open[line["id"]]})
            raise RunFailed(f"{self._path}: cannot be written: {error.strerror or error}") from None
        self.account.apply(line)
