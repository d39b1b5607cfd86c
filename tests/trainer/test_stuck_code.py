"""Whatever a reward, a tool or an environment does, it costs at most its own call, or ends the run well."""

import asyncio
import contextlib
import itertools
import subprocess
import sys
import threading
import time
from concurrent.futures import Future

import psutil
import pytest

import sapwood
from sapwood.utils.background import BackgroundLoop, _fulfil
from sapwood.utils.user_calls import call_user
from sapwood.utils.user_loop import CallTimeoutError
from support.runs import episodes, letters, lines


@pytest.fixture
def background():
    with contextlib.closing(BackgroundLoop()) as loop:
        yield loop


@pytest.fixture
def forever():
    """Blocks outside Python, where no interrupt reaches, until the test ends."""
    event = threading.Event()
    yield event.wait
    event.set()


def spin():
    while True:
        with contextlib.suppress(Exception):
            sum(range(100))


def cancel():
    raise asyncio.CancelledError


def interrupt():
    raise KeyboardInterrupt


def as_async(function):
    async def wrapped():
        return function()

    return wrapped


async def in_a_task(function):
    await asyncio.gather(as_async(function)())


@pytest.mark.parametrize("form", [lambda function: function, as_async], ids=["sync", "async"])
@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (spin, CallTimeoutError, ""),
        (lambda: sys.exit(3), RuntimeError, r"sys.exit\(3\)"),
        (cancel, RuntimeError, "CancelledError"),
        (interrupt, RuntimeError, "KeyboardInterrupt"),
        (lambda: next(iter(())), RuntimeError, "StopIteration"),
    ],
)
def test_a_fault_fails_the_call_and_the_next_one_works(background, form, fault, error, message):
    with pytest.raises(error, match=message or None):
        background.run(call_user(form(fault), 0.1))
    assert background.run(call_user(form(lambda: 7), 5)) == 7
    time.sleep(0.1)
    started = time.process_time()
    time.sleep(0.2)
    assert time.process_time() - started < 0.1  # Nothing is left spinning.


@pytest.mark.parametrize("in_subtask", [False, True])
def test_a_blocked_event_loop_is_replaced(background, forever, in_subtask):
    has_begun = asyncio.Event()

    async def stuck():
        if not in_subtask:
            forever()
        await has_begun.wait()
        await in_a_task(forever)

    async def waits():
        has_begun.set()
        await asyncio.sleep(60)

    async def both():
        calls = [call_user(stuck, 0.1), call_user(waits, 0.5)]
        return await asyncio.gather(*calls, return_exceptions=True)

    first, second = background.run(both())
    assert isinstance(first, CallTimeoutError)
    if in_subtask:  # The second call had begun by then, so its own time ran out.
        assert isinstance(second, CallTimeoutError)
    else:
        assert "`stuck` blocked the event loop" in str(second)
    assert background.run(call_user(as_async(lambda: 7), 5)) == 7


def test_exit_in_a_task_of_the_users_does_not_end_the_loop(background):
    with pytest.raises(RuntimeError, match=r"sys\.exit"):
        background.run(call_user(lambda: in_a_task(sys.exit), 5))
    assert background.run(call_user(as_async(lambda: 7), 5)) == 7


def test_waiting_behind_other_blocking_calls_does_not_count_as_time(background):
    async def many():
        return await asyncio.gather(*(call_user(as_async(lambda: time.sleep(0.1)), 0.5) for _ in range(10)))

    assert background.run(many()) == [None] * 10


def test_async_code_shares_one_loop_and_a_timeout_runs_its_finally_blocks(background):
    loops, cleaned = set(), []

    async def slow():
        loops.add(asyncio.get_running_loop())
        try:
            await asyncio.sleep(60)
        finally:
            await asyncio.sleep(0.01)
            cleaned.append(True)

    for count in (1, 2):
        with pytest.raises(CallTimeoutError):
            background.run(call_user(slow, 0.05))
        assert len(cleaned) == count
    assert len(loops) == 1


def test_a_run_goes_on_after_a_stuck_reward_and_says_so(settings_for, forever):
    calls = itertools.count()

    async def reward(completion):
        number = next(calls)
        if number == 10:
            forever()
        await asyncio.sleep(0.3 if number > 10 else 0)
        return letters(completion)

    run = sapwood.train(**settings_for(steps=10, rewards={reward: {"timeout": 0.5}})).path
    assert any("no result within 0.5 s" in str(episode["notes"]) for episode in episodes(run))
    assert lines(run)[0]["unscored"] and not lines(run)[-1]["unscored"]
    (warning,) = [line["message"] for line in lines(run, "warnings.jsonl") if line["kind"] == "abandoned"]
    assert "`reward` ran out of time and cannot be stopped" in warning


def test_the_time_budget_ends_a_run_whose_environment_blocks(settings_for, forever):
    class Stuck:
        async def reset(self, task):
            forever()

        def outcome(self):
            return 0

    started = time.monotonic()
    settings = settings_for(env=Stuck, budget={"minutes": 0.06}, data={"eval": None, "eval_fraction": 0})
    assert sapwood.train(**settings).status == "budget" and time.monotonic() - started < 20


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which thread started a process")
def test_a_rewards_children_end_with_their_call_or_with_the_run(settings_for):
    calls, pids, alive_in_time = itertools.count(), {}, []

    def reward(completion):
        number = next(calls)
        if number == 4:
            pids["left"] = subprocess.Popen(["sleep", "600"]).pid
            pids["orphan"] = int(subprocess.check_output("sleep 600 >/dev/null & echo $!", shell=True))
        if number == 5:
            child = subprocess.Popen(["sleep", "600"])
            pids["awaited"] = child.pid
            child.wait()
        return letters(completion)

    class Watch:
        def on_stage_end(self, event):
            alive_in_time.extend(name for name, pid in pids.items() if is_alive(pid))
            pids["callback's"] = int(subprocess.check_output("sleep 600 >/dev/null & echo $!", shell=True))

    sapwood.train(**settings_for(steps=2, rewards={reward: {"timeout": 0.3}}, callbacks=[Watch()]))
    time.sleep(0.1)
    alive = [name for name, pid in pids.items() if is_alive(pid)]
    psutil.Process(pids["callback's"]).kill()
    assert alive_in_time == ["left", "orphan"] and alive == ["callback's"]


@pytest.mark.parametrize("where", ["tool_output", "reset", "error"])
def test_a_huge_observation_is_neither_tokenized_nor_written_whole(settings_for, monkeypatch, where):
    from sapwood.chat.template import Template

    huge, lengths, encode = "start " + "word " * 2_000_000 + "end", [], Template.encode
    monkeypatch.setattr(
        Template, "encode", lambda template, text: lengths.append(len(text)) or encode(template, text)
    )

    class Big:
        def reset(self, task):
            if where == "error" and task.seed % 2:
                raise ValueError(huge)
            return huge if where == "reset" and task.seed % 2 else None

        def step(self, action):
            return sapwood.Step(huge)

    rollout = {"prompts": 4, "group_size": 2, "stop": [*map(chr, range(32, 127)), "\ufffd"]}
    run = sapwood.train(
        **settings_for(steps=1, env=Big, rollout=rollout, data={"eval": None, "eval_fraction": 0})
    ).path
    assert max(lengths) < 100_000 and (run / "episodes/train-000001.jsonl").stat().st_size < 300_000
    assert ("tool_output" if where == "tool_output" else "error") in lines(run)[0]["stops"]
    shown = next(one for one in episodes(run) if one["stop"] == "tool_output")["last_observation"][0][
        "content"
    ]
    assert (
        shown.startswith("start word") and "characters are left out" in shown and shown.endswith("word end")
    )


def test_ctrl_c_while_a_result_is_handed_over_stays_an_interrupt():
    def interrupt(_):
        raise KeyboardInterrupt

    future = Future()
    future.add_done_callback(interrupt)
    with pytest.raises(KeyboardInterrupt):
        _fulfil(future, lambda: 42)
    assert future.result() == 42
