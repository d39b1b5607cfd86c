import asyncio
import contextlib
import errno
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sapwood.errors import BudgetReached, RunFailed
from sapwood.runs.ledger import Account, BudgetConfig, Ledger

CAPS = {"judge_requests": 60, "judge_tokens": 100}
costs = st.dictionaries(st.sampled_from(sorted(CAPS)), st.integers(0, 45), min_size=1)
actions = st.tuples(st.sampled_from(["reserve"] * 3 + ["settle"] * 2 + ["crash"]), costs, st.integers(0, 9))


@given(st.lists(actions, max_size=40))
def test_no_order_of_reservations_settlements_and_crashes_passes_a_cap(actions):
    spent, held = dict.fromkeys(CAPS, 0), []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "ledger.jsonl")
        ledger = Ledger(path, BudgetConfig(**CAPS))
        for action, cost, number in [*actions, ("crash", {}, 0)]:
            ended = []
            if action == "reserve":
                try:
                    reservation = ledger.try_reserve("work", cost)
                except BudgetReached:
                    assert any(spent[unit] + amount > CAPS[unit] for unit, amount in cost.items())
                    continue
                needed = {unit: spent[unit] + sum(one.cost.get(unit, 0) for one in held) for unit in cost}
                assert bool(reservation) == all(needed[unit] + cost[unit] <= CAPS[unit] for unit in cost)
                held += filter(None, [reservation])
            elif action == "settle" and held:
                ended = [held.pop(number % len(held))]
                ended[0].cost = {unit: amount * number // 9 for unit, amount in ended[0].cost.items()}
                ledger.settle(ended[0])
            elif action == "crash":
                ended, held, ledger = held, [], Ledger(path, BudgetConfig(**CAPS))
            for unit, cap in CAPS.items():
                spent[unit] += sum(one.cost.get(unit, 0) for one in ended)
                assert ledger.account.spent[unit] == spent[unit] <= cap
        assert Account.read(path) == ledger.account and not ledger.account.open


def test_threads_that_wait_for_room_use_all_of_it_and_no_more(tmp_path):
    ledger = Ledger(tmp_path / "ledger.jsonl", BudgetConfig(judge_tokens=100))

    async def work():
        with contextlib.suppress(BudgetReached):
            while True:
                async with ledger.reserve("work", {"judge_tokens": 10}) as held:
                    await asyncio.sleep(0.001)
                    held.cost = {"judge_tokens": 1}

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda _: asyncio.run(work()), range(16)))
    assert Account.read(tmp_path / "ledger.jsonl").spent == {"judge_tokens": 91}


def test_work_that_fails_is_charged_in_full_and_nothing_is_settled_twice():
    ledger = Ledger()

    async def fail():
        with pytest.raises(ConnectionError):
            async with ledger.reserve("work", {"dollars": 2}) as held:
                raise ConnectionError
        return held

    with pytest.raises(RunFailed, match="settled twice"):
        ledger.settle(asyncio.run(fail()))
    assert ledger.account.spent == {"dollars": 2}


def test_a_settlement_that_cannot_be_written_stops_the_run_and_keeps_nobody_waiting(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    ledger = Ledger(tmp_path / "ledger.jsonl", BudgetConfig(dollars=3))
    held = ledger.try_reserve("work", {"dollars": 2})
    held.cost = {"dollars": 1}
    with monkeypatch.context() as patch, pytest.raises(RunFailed, match=r"ledger\.jsonl.*No space left"):
        patch.setattr("sapwood.runs.ledger.append_line", full)
        ledger.settle(held)
    with pytest.raises(BudgetReached):
        ledger.try_reserve("work", {"dollars": 2})
    assert Ledger(tmp_path / "ledger.jsonl").account.spent == ledger.account.spent == {"dollars": 2}
