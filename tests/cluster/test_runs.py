"""Whole runs that join a real Ray cluster."""

import os
import signal
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import closing, nullcontext
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import ray
import torch

import sapwood
from sapwood.cluster import consistency
from sapwood.cluster.learner import ClusterLearner
from sapwood.cluster.player import ClusterPlayer
from sapwood.cluster.samplers import ClusterSamplers
from sapwood.cluster.worker import Worker
from sapwood.cluster.worker_group import WorkerGroup
from sapwood.cluster.worker_setup import WorkerSetup
from sapwood.errors import BadInput, RunFailed
from sapwood.runs.ledger import Account
from support import masked, remembering, runs, searching
from support.inference_server import KEY, KEY_ENV, Vllm
from support.judge_server import JudgeServer
from support.mixed import REWARD_FLOORS, write_mix
from support.scripts import AGENT

GAME = """
import os, signal
import sapwood

class Game:
    def reset(self, task):
        self.said, self.lock = "", __import__("threading").Lock()  # The lock keeps it from being pickled.

    def step(self, action):
        self.said += action["content"]
        return sapwood.Step("Go on.")

def letters(env, level):
    from game_rules import share  # The launcher never imports this sibling module.

    signal.alarm(0)  # Sapwood runs a reward that uses signals on the main thread.
    return {"score": share(env.said), "process": os.getpid(), "has_level": level is not None}
"""
RULES = "def share(text):\n    return sum(c.isascii() and c.isalpha() for c in text) / 12\n"

ALGORITHM = """
from sapwood.algorithms.grpo import Grpo
from loss_helpers import scaled

def loss(logprobs, reference_logprobs, advantages):
    return -scaled(advantages) * logprobs + 0.1 * (logprobs - reference_logprobs) ** 2

def advantage(rewards):
    return rewards - rewards.min()

class Halved(Grpo):
    def compute_loss(self, targets, scores):
        loss, metrics = super().compute_loss(targets, scores)
        return loss / 2, metrics
"""
LOSS_HELPERS = "def scaled(advantages):\n    return 3 * advantages\n"


@pytest.fixture
def settings_on(connection, settings_for):
    """Returns a function that makes a run's settings. Afterwards, no worker may be left on the cluster."""

    def settings(cluster, **changes):
        return settings_for(cluster={"address": connection, "timeout": 200, **cluster}, **changes)

    yield settings
    deadline = time.monotonic() + 30
    while ray.available_resources().get("CPU") != 4 or worker_processes():
        assert time.monotonic() < deadline, f"left behind: {worker_processes()}"
        time.sleep(0.1)


@pytest.fixture(scope="module")
def kept_actors(connection):
    """The actors that `warm_workers` reuses, by their index in the group. They end with the cluster."""
    return {}


@pytest.fixture
def warm_workers(kept_actors, monkeypatch):
    """Gives a run the processes of earlier runs, since a new one spends seconds on importing torch.

    The run still reserves its resources and loads its model again. Tests of how workers start, die or are
    cleaned up do not use this.
    """

    class Kept(Worker):  # Its processes have another name, so they do not count as left behind.
        pass

    def start_actor(group, worker):
        index = group.handles.index(worker)
        actor = kept_actors.pop(index, None) or ray.remote(num_cpus=0)(Kept).remote()
        ray.get(actor.close.remote(), timeout=60)  # A dead actor fails this test, and is not kept.
        worker.actor = kept_actors[index] = actor

    monkeypatch.setattr(WorkerGroup, "start_actor", start_actor)


on_warm_workers = pytest.mark.usefixtures("warm_workers")


def worker_processes():
    found = []
    for process in psutil.Process().children(recursive=True):
        try:
            if process.cmdline()[0].startswith("ray::Worker"):
                found.append(process)
        except (psutil.Error, IndexError):
            continue
    return found


def process_of(worker):
    return ray.get(worker.actor.__ray_call__.remote(lambda _: os.getpid()), timeout=60)


def before_call(monkeypatch, owner, method, number, action):
    """Calls `action` with the worker group just before the `number`-th call of a method of class `owner`."""
    real, calls = getattr(owner, method), []

    def watched(self, *arguments):
        calls.append(None)
        if len(calls) == number:
            action(self._workers)
        return real(self, *arguments)

    monkeypatch.setattr(owner, method, watched)


def in_one_process(settings, out, **changes):
    sapwood.train(**settings | {"cluster": None, "out": out} | changes)
    return out


def tokens(line):
    return tuple(token for turn in line["turns"] for token in turn["decisions"])


def played(run):
    return [(line["step"], line["task"], tokens(line), line["reward"]) for line in runs.episodes(run)]


def assert_same_model(one, other):
    weights = runs.exported(other)
    for name, weight in runs.exported(one).items():
        torch.testing.assert_close(weight, weights[name], atol=1e-3, rtol=0)


def account(run):
    return Account.read(run / "ledger.jsonl")


def test_a_dead_learner_is_named_and_the_same_command_ends_as_one_process_would(
    settings_on, tmp_path, monkeypatch
):
    (tmp_path / "the game.py").write_text(GAME)
    (tmp_path / "game_rules.py").write_text(RULES)
    settings = settings_on(
        {"learners": 2},
        data={"train": [{"prompt": f"task {n}"} | ({"level": n} if n % 2 else {}) for n in range(8)]},
        env=f"{tmp_path}/the game.py:Game",
        rewards={f"{tmp_path}/the game.py:letters": 1.0},
        rollout={"prompts": 3, "group_size": 5, "max_turns": 2},
        optimizer={"name": "muon"},
        checkpoint={"every": 1},
    )
    run, killed = settings["out"], []

    def kill(workers):
        os.kill(process_of(workers.learners[1]), signal.SIGKILL)
        killed.append(time.monotonic())

    before_call(monkeypatch, ClusterLearner, "begin", 3, kill)
    with pytest.raises(RunFailed, match=r"learner 1 on 127\.0\.0\.1 died while updating the policy"):
        sapwood.train(**settings)
    assert time.monotonic() - killed[0] < 60
    assert (runs.summary(run)["status"], runs.checkpoints(run)[-1], account(run).open) == ("failed", 2, {})

    assert sapwood.train(**settings).status == "finished"
    assert len(list(run.glob("checkpoints/step-000004/weights-*"))) == 2
    assert all(line["logprob_gap"] < 1e-4 for line in runs.lines(run))
    assert runs.command("verify", run) == 0
    alone = in_one_process(settings, tmp_path / "alone")
    assert played(run) == played(alone)
    assert_same_model(run, alone)

    groups = defaultdict(list)
    for line in runs.episodes(run):
        groups[line["step"], line["group"]].append(line)
    processes = {key: {line["parts"]["letters/process"] for line in lines} for key, lines in groups.items()}
    assert all(len(own) == 1 and os.getpid() not in own for own in processes.values())
    assert len(processes[1, 0] | processes[1, 1] | processes[1, 2]) == 2
    assert all(len(set(map(tokens, lines))) == 5 for lines in groups.values())


def test_a_dead_sampler_is_replaced_as_often_as_allowed_and_then_ends_the_run(settings_on, tmp_path, capfd):
    launcher = os.getpid()

    def letters(completions, trainer_state):
        step = trainer_state.global_step + 1
        if step in (2, 4) and os.getpid() != launcher and not (tmp_path / f"died {step}").exists():
            (tmp_path / f"died {step}").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return [runs.letters(completion) for completion in completions]

    settings = settings_on({"learners": 2, "samplers": 1, "sampler_restarts": 1}, rewards=[letters])
    run = settings["out"]
    with pytest.raises(
        RunFailed, match=r"(?s)sampler 0 .* died while sampling.*sampler_restarts are used up"
    ):
        sapwood.train(**settings)
    assert "It is being replaced (1 of" in " ".join("".join(capfd.readouterr()).split())
    assert [line["samplers_replaced"] for line in runs.lines(run)] == [0, 1, 0]
    assert all(line["logprob_gap"] < 1e-4 and line["staleness"] == 0 for line in runs.lines(run))
    assert runs.checkpoints(run)[-1] == 3  # The learners were alive, so they saved a checkpoint.

    # One process resumes from the checkpoint that two ranks wrote.
    in_one_process(settings, run)
    alone = in_one_process(settings, tmp_path / "alone")
    assert played(run) == played(alone)
    assert_same_model(run, alone)
    evaluation = 3 * 6  # The runs may differ by one evaluation, of at most this many tokens.
    lost = account(run).spent["sampled_tokens"] - account(alone).spent["sampled_tokens"]
    assert lost in range(2 * (2 * 4 * 6), 2 * (2 * 4 * 6) + evaluation) and not account(run).open


def test_a_sampler_runs_ahead_under_one_ledger_and_a_stalled_update_ends_the_run(settings_on, monkeypatch):
    def stall(workers):
        os.kill(process_of(workers.rollout_workers[0]), signal.SIGSTOP)
        time.sleep(1)  # This lets a poll that is being made start with the long deadline.
        workers.timeout = 5

    def kill(workers):
        os.kill(process_of(workers.rollout_workers[0]), signal.SIGKILL)

    before_call(monkeypatch, ClusterSamplers, "load", 2, kill)
    before_call(monkeypatch, ClusterSamplers, "load", 5, stall)
    with JudgeServer() as judge:
        settings = settings_on(
            {"samplers": 1, "sampler_restarts": 1},
            steps=8,
            lora={"rank": 2},
            rollout={"max_staleness": 1},
            rewards={"judge": {"url": judge.url, "model": "grader", "rubric": "Good?"}, runs.letters: 2.0},
        )
        with pytest.raises(RunFailed, match=r"sampler 0 .* stalled while sending new weights .* in 5 s"):
            sapwood.train(**settings)
    run = settings["out"]
    assert [line["step"] for line in runs.lines(run)] == [1, 2, 3, 4]
    assert all(line["staleness"] <= 1 for line in runs.lines(run))
    assert [line["samplers_replaced"] for line in runs.lines(run)] == [0, 1, 0, 0]
    for line in runs.episodes(run):
        assert line["reward"] == pytest.approx(0.7 + 2 * line["parts"]["letters"])
    assert account(run).spent["judge_requests"] >= len(judge.requests) > 32 and not account(run).open


@on_warm_workers
def test_samplers_beside_the_learners_run_ahead_until_the_budget_is_spent(settings_on):
    settings = settings_on(
        {"learners": 2}, steps=50, rollout={"max_staleness": 1}, budget={"sampled_tokens": 300}
    )
    run = settings["out"]
    assert sapwood.train(**settings).status == "budget"
    assert len(runs.lines(run)) >= 3 and max(line["staleness"] for line in runs.lines(run)) == 1
    assert (
        sum(line["tokens_sampled"] for line in runs.lines(run)) < account(run).spent["sampled_tokens"] <= 300
    )
    assert account(run).spent["forward_passes"] > 6 * len(runs.lines(run)) and runs.exported(run)


@on_warm_workers
def test_a_sampler_beside_a_learner_outlasts_an_update_that_was_skipped(settings_on, monkeypatch):
    """The sampler frees its weights while the learner computes, and needs them back even if none changed.

    The run then ends in a reward that fails on the workers.
    """
    real = ClusterLearner.update

    def without_gradient_at_first(self, objective, targets, *rest):
        monkeypatch.setattr(ClusterLearner, "update", real)
        return real(self, objective, [replace(target, weight=0.0) for target in targets], *rest)

    def letters(completions, trainer_state):
        if trainer_state.global_step > 1:
            raise ValueError("out of letters")
        return [runs.letters(completion) for completion in completions]

    monkeypatch.setattr(ClusterLearner, "update", without_gradient_at_first)
    settings = settings_on({"learners": 2}, rewards=[letters], rollout={"prompts": 16, "group_size": 8})
    with pytest.raises(RunFailed, match=r"the reward `letters` failed on .*out of letters"):
        sapwood.train(**settings)
    first, second = runs.lines(settings["out"])
    assert (first["optimizer_steps"], second["optimizer_steps"]) == (0, 1) and second["logprob_gap"] < 1e-4
    assert runs.checkpoints(settings["out"])[-1] == 2


def test_a_learner_that_dies_during_sampling_is_noticed_before_the_batch_ends(settings_on, monkeypatch):
    def slow(completion):
        time.sleep(150)

    def kill(workers):
        os.kill(process_of(workers.learners[0]), signal.SIGKILL)

    before_call(monkeypatch, ClusterPlayer, "_play_round", 1, kill)
    with pytest.raises(RunFailed, match=r"learner 0 on 127\.0\.0\.1 died while waiting for episodes"):
        sapwood.train(**settings_on({"samplers": 1}, rewards=[slow]))


@on_warm_workers
def test_learners_and_environments_on_the_cluster_sample_from_a_server(settings_on, models, monkeypatch):
    monkeypatch.setenv(KEY_ENV, KEY)
    with closing(Vllm(models(seed=1))) as server:
        engine = {"name": server.name, "url": server.url, "key_env": KEY_ENV}
        settings = settings_on(
            {"learners": 2, "samplers": 1}, engine=engine, steps=2, rollout={"context": 512}, lora={"rank": 2}
        )
        assert sapwood.train(**settings).status == "finished"
        held = server.model.state_dict()
    for line in runs.lines(settings["out"]):
        assert line["logprob_gap"] < 1e-4 and line["probe_gap"] < 1e-4 and line["optimizer_steps"] == 1
    assert all(torch.equal(weight, held[name]) for name, weight in runs.exported(settings["out"]).items())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cluster": {"learners": 60}}, "learners = 60 need 60 CPUs, and the cluster has 4 CPUs"),
        (
            {"cluster": {"samplers": 2}, "device": "cuda"},
            r"learners = 1 and samplers = 2 need 3 CPUs and 3 GPUs, and the cluster has 4 CPUs and \d+ GPU",
        ),
    ],
)
def test_a_cluster_that_is_too_small_says_what_is_needed_and_what_there_is(settings_on, changes, message):
    if torch.cuda.device_count() > 2 and "device" in changes:
        pytest.skip("this machine has enough GPUs")
    settings = settings_on(**changes)
    with pytest.raises(BadInput, match=message):
        sapwood.train(**settings)
    assert not settings["out"].exists()


def test_a_cluster_that_is_busy_is_not_waited_for(settings_on):
    others = ray.util.placement_group([{"CPU": 3}])
    assert others.wait(60)
    try:
        with pytest.raises(BadInput, match=r"need 2 CPUs\. The cluster has 4 CPUs, with \d CPUs? free"):
            sapwood.train(**settings_on({"learners": 2, "timeout": 0.5}))
    finally:
        ray.util.remove_placement_group(others)


def test_a_worker_whose_code_or_versions_differ_is_refused(settings_on, tmp_path, monkeypatch):
    """The launcher's versions are faked, because the worker is a real process that cannot be patched."""
    (tmp_path / "__init__.py").write_text("# another Sapwood\n")
    monkeypatch.setattr(consistency, "sapwood", SimpleNamespace(__file__=tmp_path / "__init__.py"))
    version = consistency.metadata.version
    older = SimpleNamespace(version=lambda name: "0.1" if name == "peft" else version(name))
    monkeypatch.setattr(consistency, "metadata", older)
    monkeypatch.setattr(consistency, "_hash_module", lambda name: "edited")
    with pytest.raises(BadInput, match=r"learner 0 on 127\.0\.0\.1 is refused") as refusal:
        sapwood.train(**settings_on({}, tools=["shlex:quote"]))
    differences = [line.split(":")[0].strip() for line in str(refusal.value).splitlines()[1:-1]]
    assert differences == ["peft", "Sapwood's code", "the code of shlex"]
    assert f"peft: {version('peft')} there, 0.1 here" in str(refusal.value)


def test_a_learner_with_another_version_of_an_installed_loss_is_refused(settings_on, monkeypatch):
    """The learner does no rollouts here, so the loss is the only reason to compare that module."""
    monkeypatch.setattr(consistency, "_hash_module", lambda name: "edited")
    monkeypatch.setattr(torch.nn.functional, "my_loss", lambda logprobs: -logprobs, raising=False)
    settings = settings_on({"samplers": 1}, algorithm={"loss": "torch.nn.functional:my_loss"})
    with pytest.raises(BadInput, match=r"(?s)learner 0 .* is refused.*the code of torch\.nn\.functional"):
        sapwood.train(**settings)


def test_a_learner_that_cannot_see_the_run_folder_is_refused_at_the_start(settings_on, tmp_path, monkeypatch):
    unseen = nullcontext(SimpleNamespace(name=str(tmp_path / "only on the launcher")))
    monkeypatch.setattr(tempfile, "NamedTemporaryFile", lambda **_: unseen)
    with pytest.raises(BadInput, match=r"out: learner 0 on 127\.0\.0\.1 does not see"):
        sapwood.train(**settings_on({}))


def test_a_reward_that_cannot_be_pickled_says_what_to_do(settings_on):
    lock = threading.Lock()
    with pytest.raises(BadInput, match=r"rewards: cannot be sent .* name it as file\.py:name"):
        sapwood.train(**settings_on({}, rewards=[lambda completion: lock.locked()]))


@on_warm_workers
def test_stages_on_two_learners_give_the_run_of_one_process(settings_on, settings_for, tmp_path):
    rows = [{"prompt": f"task {number}", "completion": "ab"} for number in range(4)]
    data = {"train": rows[1:], "eval": rows[:1]}
    stages = [
        {"steps": 1, "algorithm": {"name": "sft"}, "data": data, "rewards": "none", "freeze": ["layers.1"]},
        {"steps": 2, "algorithm": {"name": "ppo"}, "freeze": ["layers.0"]},
    ]
    ours = sapwood.train(**settings_on({"learners": 2}, stages=stages))
    theirs = sapwood.train(**settings_for(out=tmp_path / "alone", stages=stages))
    compared = [["loss"], *[["reward", "loss", "value_loss"]] * 2]  # A supervised step has only a loss.
    for line, other, keys in zip(runs.lines(ours.path), runs.lines(theirs.path), compared, strict=True):
        assert line.keys() == other.keys()
        for key in keys:
            assert line[key] == pytest.approx(float(other[key]), rel=1e-2, abs=1e-4), key
    assert ours.summary["stages"][0]["eval"]["after"] == pytest.approx(
        theirs.summary["stages"][0]["eval"]["after"], rel=1e-3
    )


def hide_from_workers(monkeypatch, folder):
    """Moves the folder away while the workers start or train, as if it were only on the launcher's node."""
    hidden = folder.with_name("hidden")

    def while_hidden(method):
        def call(*arguments):
            folder.rename(hidden)
            try:
                return method(*arguments)
            finally:
                hidden.rename(folder)

        return call

    monkeypatch.setattr(WorkerSetup, "build", while_hidden(WorkerSetup.build))
    monkeypatch.setattr(ClusterLearner, "_call_ranks", while_hidden(ClusterLearner._call_ranks))


def assert_same_run(run, alone):
    assert played(run) == played(alone)
    for line, other in zip(runs.lines(run), runs.lines(alone), strict=True):
        assert line["optimizer_steps"] == 1
        for key in ("loss", "grad_norm"):
            assert line[key] == pytest.approx(other[key], rel=1e-3), key
    assert_same_model(run, alone)


def first_gradient_norm(run):
    return runs.lines(run)[0]["grad_norm"]


@on_warm_workers
def test_a_custom_algorithm_loss_and_advantage_in_a_file_give_the_run_of_one_process(
    settings_on, tmp_path, monkeypatch
):
    folder = tmp_path / "code"
    folder.mkdir()
    (folder / "mine.py").write_text(ALGORITHM)
    (folder / "loss_helpers.py").write_text(LOSS_HELPERS)
    algorithm = {
        "name": f"{folder}/mine.py:Halved",
        "loss": f"{folder}/mine.py:loss",
        "advantage": f"{folder}/mine.py:advantage",
    }
    settings = settings_on({"learners": 2}, steps=2, algorithm=algorithm, rollout={"group_size": 8})
    run = settings["out"]
    hide_from_workers(monkeypatch, folder)
    assert sapwood.train(**settings).status == "finished"
    assert_same_run(run, in_one_process(settings, tmp_path / "alone"))

    # Each of the three settings has an effect: with the default in its place, the gradient is another.
    for left_out in algorithm:
        others = {key: value for key, value in algorithm.items() if key != left_out}
        with_default = in_one_process(settings, tmp_path / left_out, steps=1, algorithm=others)
        assert first_gradient_norm(run) != pytest.approx(first_gradient_norm(with_default), rel=0.1), left_out


@on_warm_workers
def test_a_loss_and_an_advantage_given_as_functions_give_the_run_of_one_process(settings_on, tmp_path):
    scale = 3

    def loss(logprobs, advantages):
        return -scale * advantages * logprobs

    algorithm = {"loss": loss, "advantage": lambda rewards: rewards - rewards.min()}
    settings = settings_on({"learners": 2}, steps=2, algorithm=algorithm, rollout={"group_size": 8})
    assert sapwood.train(**settings).status == "finished"
    assert_same_run(settings["out"], in_one_process(settings, tmp_path / "alone"))


@on_warm_workers
def test_an_outside_agent_on_two_learners_gives_the_run_of_one_process(settings_on, tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)
    settings = settings_on({"learners": 2}, steps=2, agent=f"{tmp_path}/agent.py:run")
    run, alone = sapwood.train(**settings).path, in_one_process(settings, tmp_path / "alone")
    assert played(run) == played(alone) and runs.lines(run)[0]["turns"] == 2
    assert first_gradient_norm(run) == pytest.approx(first_gradient_norm(alone), rel=1e-3)
    assert_same_model(run, alone)


@on_warm_workers
def test_a_memory_policy_on_two_learners_gives_the_run_of_one_process(settings_on, models, tmp_path):
    settings = remembering.settings(models(), tmp_path / "alone", steps=3, memory={"reset_probability": 0.3})
    theirs = sapwood.train(**settings)
    ours = sapwood.train(**settings | {key: settings_on({"learners": 2})[key] for key in ("out", "cluster")})
    for line, other in zip(runs.lines(ours.path), runs.lines(theirs.path), strict=True):
        for key in ("reward", "loss", "value_loss", "grad_norm"):
            assert line[key] == pytest.approx(other[key], rel=1e-2, abs=1e-4)
    weights = remembering.exported(theirs.path)
    for name, weight in remembering.exported(ours.path).items():
        assert (weight - weights[name]).abs().mean() < 1e-4, name


@on_warm_workers
def test_a_diffusion_policy_on_two_learners_gives_the_run_of_one_process(settings_on, tmp_path):
    settings = masked.settings(masked.save_model(tmp_path / "model"), tmp_path / "alone", steps=2)
    settings |= {
        "algorithm": {"kl": 0.1},
        "rollout": settings["rollout"] | {"group_size": 32},  # Even a random model gets a signal.
        "rewards": {"length": {"max_tokens": 6}, "format": {"pattern": ".*a.*"}},
    }
    theirs = sapwood.train(**settings)
    ours = sapwood.train(**settings | {key: settings_on({"learners": 2})[key] for key in ("out", "cluster")})
    for line, other in zip(runs.lines(ours.path), runs.lines(theirs.path), strict=True):
        assert line["reward"] == other["reward"] and line["optimizer_steps"]
        assert line["grad_norm"] == pytest.approx(other["grad_norm"], rel=1e-2)


@on_warm_workers
def test_demonstrations_and_dpo_on_two_learners_give_the_run_of_one_process(
    settings_on, settings_for, tmp_path
):
    rows = [
        {
            **searching.ROW,
            "question": f"Where {n}?",
            "demonstration": [searching.search("Mira"), searching.answer("x")],
        }
        for n in range(3)
    ]
    pairs = [{"prompt": f"task {n}", "chosen": "ab", "rejected": "c" * (n + 1)} for n in range(3)]
    search = {"env": "search", "env_options": {"corpus": searching.CORPUS}, "rewards": ["search"]}
    stages = [
        {"steps": 1, "algorithm": {"name": "sft", "min_reward": 0.2}, "data": {"train": rows}, **search},
        {"steps": 2, "algorithm": {"name": "dpo"}, "data": {"train": pairs}},
    ]
    shared = {"stages": stages, "data": {"eval_fraction": 0}}
    ours = sapwood.train(**settings_on({"learners": 2}, **shared))
    theirs = sapwood.train(**settings_for(out=tmp_path / "alone", **shared))
    for line, other in zip(runs.lines(ours.path), runs.lines(theirs.path), strict=True):
        assert line["optimizer_steps"] and line["loss"] == pytest.approx(other["loss"], rel=1e-2)


@on_warm_workers
def test_a_cluster_samples_an_evaluation_and_measures_the_policy_as_one_process_does(
    settings_on, settings_for, tmp_path
):
    changes = {"eval": {"samples": 2, "temperature": 0.5}, "optimizer": {"lr": 1e-8}}
    run = sapwood.train(**settings_on({"learners": 2}, **changes)).path
    alone = sapwood.train(**settings_for(out=tmp_path / "alone", **changes)).path
    ours, theirs = (runs.lines(path, "episodes/eval-000000-held_out.jsonl") for path in (run, alone))
    assert [one["turns"][0]["decisions"] for one in ours] == [one["turns"][0]["decisions"] for one in theirs]
    reserved = next(line for line in runs.lines(run, "ledger.jsonl") if line["event"] == "reserve")
    assert (len(ours), reserved["what"], reserved["cost"]) == (6, "evaluation", {"sampled_tokens": 36})
    assert "lr_too_small" in {line["kind"] for line in runs.lines(run, "warnings.jsonl")}


@on_warm_workers
def test_a_mix_with_adaptive_sampling_and_top_p_gives_the_run_of_one_process(settings_on, models, tmp_path):
    recipe = write_mix(tmp_path, models())
    changes = {"steps": 2, "data": {"sampling": "adaptive"}, "rollout": {"top_p": 0.9}}
    here = sapwood.train(recipe, out=tmp_path / "here", **changes)
    there = sapwood.train(
        recipe, out=tmp_path / "there", cluster=settings_on({"samplers": 2})["cluster"], **changes
    )
    ours, theirs = (
        [(one["source"], one["reward"], one["turns"][0]["decisions"]) for one in runs.episodes(run.path)]
        for run in (there, here)
    )
    assert ours == theirs and {source for source, _, _ in ours} == REWARD_FLOORS.keys()


@on_warm_workers
def test_two_learners_distil_in_minibatches_at_a_held_kl_as_one_process_does(settings_on, models, tmp_path):
    algorithm = {"name": "distill", "teacher": models(seed=1), "hint": "Psst", "minibatches": 2}
    settings = settings_on(
        {"learners": 2}, steps=2, rewards={}, algorithm=algorithm, optimizer={"update_kl": 0.01}
    )
    there = sapwood.train(**settings)
    here = sapwood.train(**settings | {"cluster": None, "out": tmp_path / "here"})
    for ours, theirs in zip(runs.lines(there.path), runs.lines(here.path), strict=True):
        for key in ("teacher_kl", "update_kl", "lr", "grad_norm"):
            assert ours[key] == pytest.approx(theirs[key], rel=5e-3), key
    assert there.summary["eval"]["after"] == pytest.approx(here.summary["eval"]["after"], rel=5e-3)
    assert all(one["turns"][0]["teacher"] for one in runs.episodes(there.path))
