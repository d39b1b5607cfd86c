"""Whole runs that sample from a server."""

import re
import zlib
from contextlib import ExitStack

import pytest
import torch

import sapwood
from sapwood.errors import RunFailed
from sapwood.learner.local import LocalLearner
from support import runs, tiny
from support.inference_server import KEY, KEY_ENV, Sglang, Vllm

ROLLOUT = {"prompts": 1, "group_size": 4, "max_tokens": 6, "context": 512}
NO_EVALUATION = {"eval": None, "eval_fraction": 0}


def checksum(completion):
    """Differs between any two replies, so every step has signal whatever the server draws."""
    return zlib.crc32(completion.encode()) / 2**32


@pytest.fixture(params=[Vllm, Sglang], ids=["vllm", "sglang"])
def serve(request, models, monkeypatch):
    """Starts a server that holds other weights than the run's."""
    monkeypatch.setenv(KEY_ENV, KEY)
    with ExitStack() as stack:

        def start():
            server = request.param(models(seed=1))
            stack.callback(server.close)
            return server

        yield start


@pytest.fixture
def on(settings_for):
    def settings(server, rollout=None, **changes):
        rollout = ROLLOUT | (rollout or {})
        return settings_for(engine=server.engine, rewards=[checksum], rollout=rollout, **changes)

    return settings


@pytest.fixture
def command(models, tmp_path):
    recipe = runs.write_recipe(tmp_path, models())
    (tmp_path / "mine.py").write_text(
        "import zlib\ndef letters(completion):\n    return zlib.crc32(completion.encode()) / 2**32\n"
    )

    def run(name, server, *words):
        sections = {"engine": server.engine, "rollout": ROLLOUT}
        keys = [f"{part}.{key}={value}" for part, keys in sections.items() for key, value in keys.items()]
        return runs.command(name, recipe, *keys, *words)

    return run


def printed(capsys):
    return " ".join("".join(capsys.readouterr()).split())


def assert_holds_the_export(server, run):
    held = server.model.state_dict()
    for name, weight in runs.exported(run).items():
        assert torch.equal(weight, held[name]), name
    assert not server.paused and not list(run.glob(".weights*"))


def test_a_run_with_lora_trains_on_what_the_server_sampled_and_writes_no_key(serve, on, capsys):
    server = serve()
    settings = on(server, {"temperature": 0.6}, steps=2, lora={"rank": 2})
    assert sapwood.train(**settings).status == "finished"
    lines = runs.lines(settings["out"])
    assert [(line["optimizer_steps"], line["staleness"]) for line in lines] == [(1, 0), (1, 0)]
    assert max(line[gap] for line in lines for gap in ("logprob_gap", "probe_gap")) < 1e-4
    assert_holds_the_export(server, settings["out"])
    assert not any(KEY.encode() in data for data in runs.contents(settings["out"]).values())
    assert KEY not in printed(capsys)


def test_at_staleness_1_a_reply_that_spans_an_update_counts_as_old(serve, on, monkeypatch):
    server, update = serve(), LocalLearner.update

    def update_when_ready(*arguments):
        if len(server.loaded) == 1:
            server.wait_until(lambda: server.replies == 8)
            server.hold_at = 1  # which stops the third batch
        elif len(server.loaded) == 2:
            server.wait_until(lambda: server.replies + sum(len(job.tokens) for job in server.running) == 12)
        return update(*arguments)

    def let_go(path, _):
        if path == server.LOAD and len(server.loaded) == 2:
            server.hold_at = None

    monkeypatch.setattr(LocalLearner, "update", update_when_ready)
    server.before = let_go
    settings = on(server, {"max_staleness": 1}, steps=3, data=NO_EVALUATION)
    sapwood.train(**settings)
    lines = runs.lines(settings["out"])
    assert [line["staleness"] for line in lines] == [0, 1, 1] and lines[1]["requests_interrupted"]
    versions = [episode["turns"][0]["versions"] for episode in runs.episodes(settings["out"])[8:]]
    assert all(own == [1] + [2] * (len(own) - 1) for own in versions) and max(map(len, versions)) > 1


def test_a_stalled_update_fails_the_command_and_the_same_command_resumes(serve, command, tmp_path, capsys):
    run, server = tmp_path / "run", serve()
    words = ["steps=2", "checkpoint.every=1", "data.eval_fraction=0"]

    def stall_the_second_update(path, _):
        if path == server.LOAD and len(server.loaded) == 2:
            server.stalled.add(path)

    server.before = stall_the_second_update
    assert command("train", server, *words, "engine.timeout=5") == 1
    assert re.search(r"while loading new weights.*no answer within 5 s", printed(capsys))
    assert runs.checkpoints(run) == [1] and not server.paused

    restarted = serve()
    assert command("train", restarted, *words) == 0
    assert [line["logprob_gap"] < 1e-4 for line in runs.lines(run)] == [True, True]
    assert_holds_the_export(restarted, run)


def test_a_server_that_dies_while_sampling_fails_the_run(serve, on):
    server = serve()
    server.before = lambda *_: server.close() if server.replies > 4 else None
    settings = on(server, data=NO_EVALUATION)
    settings["engine"] = server.engine | {"concurrency": 1}
    with pytest.raises(RunFailed, match=r"while sampling.*Is the server running"):
        sapwood.train(**settings)
    assert runs.summary(settings["out"])["status"] == "failed"
    assert runs.checkpoints(settings["out"]) == [1]


def test_check_tries_the_server_and_leaves_no_files(serve, command, tmp_path, capsys):
    server, before = serve(), set(tmp_path.rglob("*"))
    assert command("check", server, f"out={tmp_path}/runs/new", "rollout.group_size=2") == 0
    assert "Sampler and learner agree" in printed(capsys)
    assert len(server.loaded) == 1 and not server.paused
    assert set(tmp_path.rglob("*")) == before


def test_a_server_samples_an_evaluation_at_its_own_temperature(serve, on, models):
    run = sapwood.train(**on(serve(), steps=1, eval={"samples": 2, "temperature": 0.5})).path
    turns = [episode["turns"][0] for episode in runs.lines(run, "episodes/eval-000000-held_out.jsonl")]
    assert len({tuple(turn["decisions"]) for turn in turns}) == 6
    prompt = tiny.tokenizer().apply_chat_template(turns[0]["observation"], add_generation_prompt=True)
    expected = tiny.plain_logprobs(
        tiny.plain_model(models()), prompt["input_ids"], turns[0]["decisions"], 0.5
    )
    assert turns[0]["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
