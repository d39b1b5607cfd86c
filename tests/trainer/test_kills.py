"""Real processes, which are killed, signalled and denied the disk."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter

import psutil
import pytest

from support.launcher import Launcher
from support.runs import (
    assert_same_run,
    checkpoints,
    command,
    contents,
    episodes,
    has_a_step,
    lines,
    summary,
    write_recipe,
)


@pytest.fixture(scope="module")
def shared_launcher(tmp_path_factory):
    with contextlib.closing(Launcher(tmp_path_factory.mktemp("launcher") / "output")) as launcher:
        yield launcher


@pytest.fixture
def launcher(shared_launcher):
    yield shared_launcher
    shared_launcher.end_command()


@pytest.fixture
def recipe(models, tmp_path):
    return write_recipe(tmp_path, models())


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_twenty_kills_leave_no_trace_in_the_result(launcher, recipe, tmp_path):
    run, rng = tmp_path / "run", random.Random(0)
    words = ["train", recipe, "steps=56", "checkpoint.every=2", "eval.every=7", "algorithm.kl=0.05"]
    words += ["optimizer.schedule=cosine", "optimizer.name=muon", "rollout.refill=1"]
    step_written, saving = r"train-\d+\.jsonl\.partial$", r"\.step-\d+\.partial/"
    # Three uses of the file write one step, so a timed kill comes after a new checkpoint on any machine.
    moments = [(step_written, 7, rng.uniform(0.001, 0.03)) for _ in range(7)]
    moments += [(f"^{run}/", rng.randint(1, 120), 0) for _ in range(7)]
    moments += [(saving, rng.randint(1, 6), 0) for _ in range(6)]
    rng.shuffle(moments)
    progress = set()
    for moment in moments:
        # The second kill only keeps a fast machine from finishing.
        assert launcher.run(*words, kills=[moment, (step_written, 12, 0)]) == -signal.SIGKILL, launcher.output
        if moment[0] == saving:
            assert list(run.glob("checkpoints/.step-*.partial/*.safetensors"))
        progress.add(max(run.glob("checkpoints/step-*"), default=None))
    assert len(progress) > 4
    for moment in [(r"\.model\.partial/", 2, 0), (r"\.manifest\.json\.partial$", 4, 0)]:
        assert launcher.run(*words, kills=[moment]) == -signal.SIGKILL, launcher.output
        assert len(lines(run)) == 56
    assert launcher.run(*words) == 0, launcher.output

    assert command(*words, f"out={tmp_path / 'unbroken'}") == 0
    assert_same_run(run, tmp_path / "unbroken")
    assert episodes(run) == episodes(tmp_path / "unbroken")
    assert summary(run)["eval"] == summary(tmp_path / "unbroken")["eval"]
    assert checkpoints(run) == checkpoints(tmp_path / "unbroken")
    assert summary(run)["spent"]["sampled_tokens"] > summary(tmp_path / "unbroken")["spent"]["sampled_tokens"]
    assert command("verify", run) == 0


def test_a_killed_async_run_trains_each_task_once(launcher, recipe, tmp_path):
    (tmp_path / "tasks.jsonl").write_text("".join(f'"task {n}"\n' for n in range(24)))
    words = ["train", recipe, "steps=12", "checkpoint.every=2", "rollout.max_staleness=2"]
    words += ["data.eval_fraction=0"]
    for uses in (9, 15):
        assert launcher.run(*words, kills=[(r"train-\d+\.jsonl\.partial$", uses, 0)]) == -signal.SIGKILL
    assert command(*words) == 0
    attempts = Counter(episode["task"] for episode in episodes(tmp_path / "run"))
    assert attempts == {f"tasks.jsonl line {n}": 4 for n in range(1, 25)}


@pytest.mark.parametrize(
    ("largest_file", "extra", "place"),
    [
        (2500, [], "metrics.jsonl"),
        (4200, [], "train-000005.jsonl"),
        (150_000, [], "step-000006"),
        (60_000, ["lora.rank=1"], "model"),
    ],
)
def test_a_full_disk_loses_only_the_steps_since_the_checkpoint(
    launcher, recipe, tmp_path, largest_file, extra, place
):
    run, words = tmp_path / "run", ["train", recipe, "checkpoint.every=2", *extra]
    assert command(*words) == 0
    before = contents(run / "model")
    assert launcher.run(*words, "steps=7", largest_file=largest_file) == 1
    complaint = launcher.output.rpartition("failed: ")[2]
    assert place in complaint and "too large" in complaint and "Traceback" not in launcher.output
    assert contents(run / "model") == before and checkpoints(run)[-1] >= 4
    assert not list(run.rglob("*.partial"))

    assert command(*words, "steps=7") == command(*words, "steps=7", f"out={tmp_path / 'unbroken'}") == 0
    assert_same_run(run, tmp_path / "unbroken")


BUSY = '''
import pathlib
import sapwood

class Busy:
    """From the second step on, it keeps a program and its child running in the sandbox."""
    sandbox = sapwood.Sandbox(seconds=100)

    async def reset(self, task):
        return None

    async def step(self, action):
        here = pathlib.Path(__file__).parent
        if (here / "run/metrics.jsonl").exists() and (here / "busy").exists():
            await self.sandbox.run_async("import os, time\\nos.fork()\\ntime.sleep(100)")
        return sapwood.Step(done=True)
'''


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name)
def test_no_child_outlives_a_signal(launcher, recipe, tmp_path, capsys, number):
    (tmp_path / "busy.py").write_text(BUSY)
    (tmp_path / "busy").touch()
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "Half of one?", "answer": "\\\\frac{1}{2}"}\n')
    run = tmp_path / "run"
    words = ["train", recipe, f"env={tmp_path}/busy.py:Busy", "rewards.math=1", "data.eval_fraction=0"]
    words += ["steps=2", "rollout.max_turns=1"]
    launcher.start(*words)
    trainer = psutil.Process(launcher.pid)
    wait_until(lambda: has_a_step(run) and any(child.children() for child in trainer.children()))
    time.sleep(0.3)
    children = trainer.children(recursive=True)
    assert any("math/worker.py" in " ".join(child.cmdline()) for child in children) and len(children) >= 4

    assert command(*words) == 2
    assert "another process is using" in capsys.readouterr().err

    os.kill(launcher.pid, number)
    assert launcher.wait() == (-number if number == signal.SIGKILL else 130), launcher.output
    wait_until(lambda: all(map(is_gone, children)), seconds=5)
    if number != signal.SIGKILL:
        assert (summary(run)["status"], checkpoints(run)) == ("interrupted", [1])
    (tmp_path / "busy").unlink()
    assert command(*words) == 0 and summary(run)["status"] == "finished"
    if number == signal.SIGKILL:
        forfeits = [line["cost"] for line in lines(run, "ledger.jsonl") if line["event"] == "forfeit"]
        assert forfeits == [{"sampled_tokens": 2 * 4 * 6}]


def test_a_later_signal_ends_a_run_that_is_slow_to_stop():
    program = (
        "import signal, time; from sapwood.trainer.stopping import Signals\n"
        "with Signals():\n"
        "    signal.raise_signal(signal.SIGINT); print('saving', flush=True); time.sleep(1.1)\n"
        "    signal.raise_signal(signal.SIGINT); print('still here')"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (-signal.SIGINT, "saving\n") and "Ctrl-C again" in done.stderr


PRINTING = "def letters(completion):\n    print(completion, flush=True)\n    return len(set(completion))\n"


def test_a_closed_pipe_changes_nothing_and_costs_no_checkpoint(launcher, recipe, tmp_path):
    (tmp_path / "mine.py").write_text(PRINTING)
    assert launcher.run("train", recipe, f"out={tmp_path / 'whole'}") == 0
    assert launcher.run("train", recipe, closed_pipe=True) == 0
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    assert launcher.run("train", recipe, "steps=0", closed_pipe=True) == 2

    for number in (signal.SIGINT, signal.SIGHUP):
        run = tmp_path / number.name
        launcher.start("train", recipe, f"out={run}", "steps=9999", "checkpoint.every=0", closed_pipe=True)
        wait_until(lambda run=run: has_a_step(run))
        os.kill(launcher.pid, number)
        assert launcher.wait() == 130 and checkpoints(run) == [len(lines(run))]


def test_code_that_keeps_the_interpreter_lock_ends_the_run_with_its_place(launcher, recipe, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os, re\n"
        "def letters(completions, trainer_state):\n"
        "    if trainer_state.global_step == 2 and os.path.exists(__file__ + '.stuck'):\n"
        "        re.match('(a+)+b', 'a' * 99)\n"
        "    return [len(set(completion)) for completion in completions]\n"
    )
    (tmp_path / "mine.py.stuck").touch()
    words = ["train", recipe, "checkpoint.every=1", "rewards.mine.py:letters.timeout=0.5"]
    assert launcher.run(*words, frozen_seconds=0.5) == -signal.SIGVTALRM
    assert (
        "kept Python's interpreter lock" in launcher.output
        and 'mine.py", line 4 in letters' in launcher.output
    )
    (tmp_path / "mine.py.stuck").unlink()
    assert launcher.run(*words) == 0 and "Resuming at step 2" in launcher.output


def test_a_suspended_run_does_not_count_as_frozen(launcher, recipe, tmp_path):
    launcher.start("train", recipe, "steps=9999", "rewards.mine.py:letters.timeout=0.5", frozen_seconds=0.5)
    wait_until(lambda: has_a_step(tmp_path / "run"))
    os.kill(launcher.pid, signal.SIGSTOP)
    time.sleep(2.5)
    os.kill(launcher.pid, signal.SIGCONT)
    os.kill(launcher.pid, signal.SIGTERM)
    assert launcher.wait() == 130


def test_a_rewards_children_do_not_outlive_a_killed_run(launcher, recipe, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import subprocess\n"
        "def letters(completion):\n    subprocess.run(['sleep', '600'], start_new_session=True)\n"
    )
    launcher.start("train", recipe)
    wait_until(lambda: any(child.name() == "sleep" for child in psutil.Process(launcher.pid).children()))
    children = psutil.Process(launcher.pid).children()
    launcher.end_command()

    def all_ended():
        with contextlib.suppress(psutil.NoSuchProcess):
            return all(not child.is_running() or child.status() == psutil.STATUS_ZOMBIE for child in children)

    wait_until(all_ended, 10)
