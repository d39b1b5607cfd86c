"""One contract for both clients. The reference is always transformers' own forward pass."""

import _thread
import asyncio
import copy
import logging
import os
import re
import threading
import traceback
from contextlib import ExitStack, closing

import numpy as np
import pytest
import torch

from sapwood.engines.base import Request
from sapwood.engines.servers.config import EngineConfig
from sapwood.engines.servers.connection import Connection
from sapwood.engines.servers.sampler import ServerSampler
from sapwood.errors import BadInput, RunFailed
from sapwood.learner.local import LocalLearner
from sapwood.models.files import ModelFiles
from sapwood.models.policy import CausalPolicy
from sapwood.settings import parse
from sapwood.utils.background import BackgroundLoop
from support import tiny
from support.inference_server import KEY, KEY_ENV, Refusal, Sglang, Vllm

PROMPT = np.arange(10, 50, dtype=np.int32)
VOCABULARY = 261
TEMPERATURE = 0.6


def request(max_tokens=6, temperature=TEMPERATURE, seed=0, **stops):
    return Request(PROMPT, max_tokens, temperature, seed, **stops)


class Rig:
    """A learner, a server that starts with other weights, and the event loop of a run."""

    def __init__(self, kind, models, out, stack):
        self._kind, self._models, self.out, self._stack = kind, models, out, stack
        self.events = stack.enter_context(closing(BackgroundLoop()))

    def serve(self, *faults, shape=None, precision="float32", **options):
        shape = shape or {}
        self.folder = self._models(**shape)
        self.policy = CausalPolicy(
            ModelFiles.read(self.folder), torch.device("cpu"), temperature=TEMPERATURE, precision=precision
        )
        self.learner = LocalLearner(self.policy, torch.optim.SGD(self.policy.model.parameters()), 1.0)
        self.reference = tiny.plain_model(self.folder)
        self.server = self._kind(self._models(seed=1, **shape), *faults, dtype=self.policy.dtype, **options)
        self._stack.callback(self.server.close)
        return self

    def connect(self, context=None, **keys):
        config, policy = EngineConfig(**self.server.engine | {"timeout": 20} | keys), self.policy
        self.sampler = ServerSampler(
            config, policy.files, self.learner, self.out, TEMPERATURE, policy.gap_tolerance, context
        )
        self._stack.callback(self.sampler.close)
        return self

    def start(self, *requests):
        async def ask():
            return await asyncio.gather(*self.sampler.submit(requests))

        return self.events.start(ask())

    def ask(self, *requests):
        return self.start(*requests).result(20)

    @torch.no_grad()
    def step(self, size=0.02, version=1):
        """Moves every weight of the learner and of the reference alike, and tells the sampler."""
        random = torch.Generator().manual_seed(version)
        self.reference = copy.deepcopy(self.reference)
        own = dict(self.policy.model.model.named_parameters())
        for name, weight in self.reference.named_parameters():
            weight += size * torch.randn(weight.shape, generator=random)
            own[name].copy_(weight)
        return self.sampler.load(self.learner.weights(), version)

    @torch.no_grad()
    def expected(self, reply, temperature=TEMPERATURE):
        return tiny.plain_logprobs(self.reference, PROMPT, reply.tokens, temperature, VOCABULARY).numpy()

    @torch.no_grad()
    def greedy(self, count):
        ids = PROMPT.tolist()
        for _ in range(count):
            ids.append(int(self.reference(torch.tensor([ids])).logits[0, -1, :VOCABULARY].argmax()))
        return ids[len(PROMPT) :]

    def hold(self, tokens, *requests):
        """Starts replies, and gives their future once each has stopped after so many tokens."""
        server = self.server
        server.hold_at = tokens
        future = self.start(*requests)
        server.wait_until(lambda: [len(job.tokens) for job in server.running] == [tokens] * len(requests))
        return future

    def on(self, path, action):
        self.server.before = lambda seen, _: action() if seen == path else None


@pytest.fixture(params=[Vllm, Sglang], ids=["vllm", "sglang"])
def rig(request, models, tmp_path, monkeypatch):
    monkeypatch.setenv(KEY_ENV, KEY)
    with ExitStack() as stack:
        yield Rig(request.param, models, tmp_path / "runs" / "one", stack)


def test_samples_the_learners_policy_whatever_the_server_held_or_prefers(rig):
    rig.serve().server.pause()  # as a killed run may leave it
    replies = rig.connect(concurrency=3).ask(*(request(seed=seed) for seed in range(6)))
    for reply in replies:
        assert reply.logprobs == pytest.approx(rig.expected(reply), abs=1e-4)
        assert (len(reply.tokens), reply.stopped, set(reply.versions)) == (6, False, {0})
    assert len({tuple(reply.tokens) for reply in replies}) == 6
    assert rig.server.most_running <= 3


def test_prompts_arrive_as_the_same_ids_with_no_bos_added(rig):
    bodies = []
    rig.serve().connect().server.before = lambda _, body: bodies.append(body)
    spelled_in_letters = [tiny.BOS, *rig.server.tokenizer.convert_tokens_to_ids(list("the"))]
    rig.ask(Request(np.array(spelled_in_letters), 1, 1.0, 0))
    assert [body.get("prompt") or body["input_ids"] for body in bodies] == [spelled_in_letters]


def test_greedy_replies_stop_where_asked_and_keep_the_stopping_tokens(rig):
    tokens = rig.serve().connect().greedy(12)
    decode = rig.server.tokenizer.decode
    end = next(
        n for n in range(3, 12) if tokens[n - 1] not in tokens[: n - 1] and decode(tokens[n - 1]).isascii()
    )
    string = decode(tokens[end - 1])
    unmet = tuple(f"never {number}" for number in range(40))  # more than either server takes
    whole, *stopped = rig.ask(
        request(12, 0),
        request(12, 0, stop_ids=frozenset({tiny.END, tokens[end - 1]})),
        request(end, 0, stop_ids=frozenset({tokens[end - 1]})),
        request(12, 0, stop_strings=(string,)),
        request(12, 0, stop_strings=(*unmet, string)),
    )
    assert (whole.tokens.tolist(), whole.stopped) == (tokens, False)
    assert whole.logprobs == pytest.approx(rig.expected(whole, 1.0), abs=1e-4)
    assert [(reply.tokens.tolist(), reply.stopped) for reply in stopped] == [(tokens[:end], True)] * 4
    (thought,) = rig.ask(request(12, 0, stop_strings=(string,), in_reasoning=True))
    assert (thought.tokens.tolist(), thought.stopped) == (tokens, False)
    assert rig.sampler.load({}, 1)["requests_continued"] == 0


def test_ids_that_the_tokenizer_lacks_are_never_sampled(rig):
    rig.serve(shape={"vocab_size": 400}).connect()
    (reply,) = rig.ask(request(20))
    assert reply.logprobs == pytest.approx(rig.expected(reply), abs=1e-4)
    assert rig.sampler.load({}, 1)["requests_continued"] == 0

    rig.server.faults.add("ignore_bias")
    (reply,) = rig.ask(request(20))
    rig.server.faults.clear()
    assert len(reply.tokens) == 20 and reply.tokens.max() < VOCABULARY
    assert rig.sampler.load({}, 2)["requests_continued"] > 0


def test_too_many_unused_ids_to_bias_do_not_break_the_server(rig):
    with pytest.raises(RunFailed, match="differ from the learner's"):  # random rows, unlike a real model's
        rig.serve(shape={"vocab_size": 1400}).connect()
    assert not rig.server.broken


def test_logprobs_from_before_temperature_are_refused(rig):
    with pytest.raises(BadInput, match=r"before temperature.*(processed_logprobs|ORIGINAL_LOGPROB)"):
        rig.serve("raw_logprobs").connect()


def test_an_update_replaces_the_weights_and_the_cache_and_leaves_no_files(rig, tmp_path):
    left_over = rig.out / ".weights-0"
    rig.serve().connect()
    assert not list(tmp_path.iterdir())
    left_over.mkdir(parents=True)
    rig.ask(request())
    hits = rig.server.cache_hits
    (before,) = rig.ask(request())
    assert rig.server.cache_hits == hits + 1

    metrics = rig.step()
    (after,) = rig.ask(request())
    assert after.logprobs == pytest.approx(rig.expected(after), abs=1e-4)
    assert before.logprobs != pytest.approx(rig.expected(before), abs=1e-2)
    assert set(after.versions) == {1} and metrics["probe_gap"] < 1e-4
    assert not list(rig.out.iterdir())
    for load in rig.server.loaded:
        assert load["paused"] and load["folder"].parent == rig.out and load["folder"].name.startswith(".")
        assert load["mode"] & 0o666 == rig.out.stat().st_mode & 0o666

    assert rig.sampler.load({}, 2)["probe_gap"] is None
    assert set(rig.ask(request())[0].versions) == {2} and len(rig.server.loaded) == 2


def test_an_update_in_mid_reply_gives_each_token_its_own_version(rig):
    future = rig.serve().connect().hold(3, request(8), request(8, seed=1))
    old = rig.reference
    rig.on(rig.server.LOAD, lambda: setattr(rig.server, "hold_at", None))
    assert rig.step()["requests_interrupted"] == 2
    for reply in future.result(20):
        assert reply.versions.tolist() == [0] * 3 + [1] * 5
        before = tiny.plain_logprobs(old, PROMPT, reply.tokens[:3], TEMPERATURE).tolist()
        assert reply.logprobs == pytest.approx([*before, *rig.expected(reply)[3:]], abs=1e-4)


def test_a_request_that_the_pause_overtakes_is_repeated(rig, monkeypatch):
    monkeypatch.setattr("sapwood.engines.servers.traffic._DRAIN_SECONDS", 0.01)
    server, arrived = rig.serve().connect().server, threading.Event()

    def delay(path, body):
        if path == server.GENERATE and not arrived.is_set():
            arrived.set()
            server.wait_until(lambda: server.paused)
        elif path == server.RESUME:
            server.wait_until(lambda: server.overtaken)
        elif path == server.LOAD:
            server.hold_at = None

    server.before, server.hold_at = delay, 0
    future = rig.start(request())
    assert arrived.wait(10)
    assert rig.step()["requests_interrupted"] == 1
    (reply,) = future.result(20)
    assert reply.versions.tolist() == [1] * 6
    assert reply.logprobs == pytest.approx(rig.expected(reply), abs=1e-4)


def test_replies_that_the_server_aborts_are_continued_and_counted(rig, caplog):
    rig.serve().connect().server.abort_at = 2
    (reply,) = rig.ask(request(6, 0))
    assert reply.tokens.tolist() == rig.greedy(6)
    assert rig.sampler.load({}, 1)["requests_continued"] == 2
    assert caplog.text.count("ended a reply early") == 1

    rig.server.abort_at = 0
    with pytest.raises(RunFailed, match="while sampling: it ended a request 8 times"):
        rig.ask(request())


@pytest.mark.parametrize("fault", ["ignore_update", "half_update", "keep_cache"])
def test_the_probe_finds_what_is_stale_after_a_step_far_below_the_tolerance(rig, fault):
    rig.serve().connect()
    rig.server.faults.add(fault)
    assert rig.step(0)["probe_gap"] < 1e-5  # fills the cache that will be kept
    with pytest.raises(RunFailed, match=r"testing its new weights.*old weights.*differ by (0\.000|.*e-0)"):
        rig.step(1e-5, version=2)


def test_the_probe_finds_an_ignored_step_that_is_barely_above_rounding(rig):
    rig.serve().connect().server.faults.add("ignore_update")
    with pytest.raises(RunFailed, match=r"old weights.* by [\d.]+e-06 and the server's by 0,"):
        rig.step(3e-7)


def test_the_probe_passes_steps_of_every_size(rig):
    rig.serve().connect()
    for version, size in enumerate((1e-8, 1e-5, 0.1), 1):
        assert rig.step(size, version)["probe_gap"] < 1e-4


def test_in_bfloat16_the_probe_allows_rounding_but_not_unchanged_weights(rig):
    rig.serve(precision="bfloat16").connect()
    for version, size in enumerate((1e-6, 1e-4, 1e-2, 0), 1):
        assert 1e-3 < rig.step(size, version)["probe_gap"] < 0.1
    rig.server.faults.add("ignore_update")
    with pytest.raises(RunFailed, match="old weights"):
        rig.step(1e-4, version=5)


def test_the_first_weights_are_proved_too(rig):
    with pytest.raises(RunFailed, match="testing its new weights: its log-probabilities differ"):
        rig.serve("ignore_update").connect()


def test_weights_that_changed_behind_the_runs_back_are_noticed(rig, models):
    rig.serve().connect().server.load(models(seed=1))
    for update in (lambda: rig.sampler.load({}, 1), rig.step):
        with pytest.raises(RunFailed, match=r"before an update.*restarted"):
            update()


@pytest.mark.parametrize(
    ("fault", "message"),
    [("refuse_reset", "clearing its cache|cache was not flushed"), ("blind", "able to read .*runs/one")],
)
def test_a_failed_update_names_its_cause_and_resumes_the_server(rig, fault, message):
    rig.serve().connect().server.faults.add(fault)
    with pytest.raises(RunFailed, match=message):
        rig.step()
    assert not rig.server.paused and not rig.out.exists()


@pytest.mark.parametrize(
    ("stalled", "phase"),
    [
        ("GENERATE", "testing its weights before"),
        ("PAUSE", "pausing"),
        ("LOAD", "loading new weights"),
        ("RESUME", "resuming"),
    ],
)
def test_a_stalled_update_ends_at_the_deadline(rig, monkeypatch, stalled, phase):
    server, call = rig.serve().connect().server, Connection.call
    path = getattr(server, stalled)
    server.stalled.add(path)

    def hurried(self, phase, route, body, read, seconds=None):
        """Only the request that stalls is short of time, so that a slow machine fails no other."""
        return call(self, phase, route, body, read, 0.2 if route.startswith(path) else seconds)

    monkeypatch.setattr(Connection, "call", hurried)
    with pytest.raises(RunFailed, match=rf"while {phase}.*no answer within 0\.2 s") as failure:
        rig.step()
    assert server.paused == ("may still be paused" in str(failure.value)) == (stalled == "RESUME")


def test_an_interrupted_update_resumes_the_server(rig):
    server = rig.serve().connect().server
    server.stalled.add(server.LOAD)
    rig.on(server.LOAD, _thread.interrupt_main)
    with pytest.raises(KeyboardInterrupt):
        rig.step()
    rig.sampler.close()
    assert not server.paused and not rig.out.exists()


def test_a_server_that_dies_in_mid_reply_is_reported(rig):
    future = rig.serve().connect().hold(2, request())
    rig.server.close()
    with pytest.raises(RunFailed, match=rf"{rig.server.url}, while sampling.*Is the server running"):
        future.result(20)


def test_errors_are_quoted_and_never_retried(rig):
    server = rig.serve(context=64).connect().server
    with pytest.raises(RunFailed, match=r"HTTP 400.*maximum context length is 64"):
        rig.ask(request(30))
    for status, body, message in [
        (503, "busy", "HTTP 503"),
        (200, b"<html>\x1b", r"unexpected.*<html>\\x1b"),
    ]:

        def refuse(status=status, body=body):
            raise Refusal(status, body)

        rig.on(server.GENERATE, refuse)
        server.paths.clear()
        with pytest.raises(RunFailed, match=message):
            rig.ask(request())
        assert server.paths == [server.GENERATE]


def test_output_that_is_not_a_number_is_not_passed_off_as_a_reply(rig):
    rig.serve().connect().server.faults.add("nan")
    (reply,) = rig.ask(request())
    assert np.isnan(reply.logprobs[-1])


def test_requests_end_in_the_server_when_cancelled_or_closed(rig):
    server = rig.serve().connect().server
    rig.hold(1, request(), request()).cancel()
    server.wait_until(lambda: not server.running)
    rig.hold(1, request())
    rig.sampler.close()
    server.wait_until(lambda: not server.running)
    assert server.hang_ups == 3


def test_the_key_is_sent_but_never_shown_and_no_proxy_is_used(rig, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    proxy = rig.serve().server
    rig.serve()
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("all_proxy", proxy.url)
    rig.connect()
    monkeypatch.setenv(KEY_ENV, "wrong-secret")
    with pytest.raises(RunFailed, match=r"while connecting.*HTTP 401.*key_env") as refusal:
        rig.connect()
    monkeypatch.delenv(KEY_ENV)
    with pytest.raises(BadInput, match=r"key_env.*not set"):
        rig.connect()
    assert "-secret" not in caplog.text + "".join(traceback.format_exception_only(refusal.value))
    assert refusal.value.__context__ is None and not proxy.paths


def test_a_server_that_takes_no_weights_is_refused_before_any_are_written(rig):
    rig.serve("no_control").learner.export = pytest.fail
    hint = {"vllm": "VLLM_SERVER_DEV_MODE=1", "sglang": "with an admin key"}[rig.server.name]
    with pytest.raises(RunFailed, match=f"while connecting.*{hint}"):
        rig.connect()


def test_too_short_a_context_is_refused_and_the_advised_one_works(rig):
    with pytest.raises(BadInput, match=r"rollout\.context.*may reach 65") as refusal:
        rig.serve(context=64).connect(context=65)
    assert not rig.server.loaded
    context = int(re.search(r"rollout\.context = (\d+)", str(refusal.value))[1])
    (reply,) = rig.connect(context).ask(Request(np.arange(context - 1), 1, 1.0, 0))
    assert len(reply.tokens) == 1


def test_the_wrong_kind_of_server_is_named(rig):
    other = {"vllm": "sglang", "sglang": "vllm"}[rig.serve().server.name]
    with pytest.raises(RunFailed, match=r"HTTP 404.*engine\.name"):
        rig.connect(name=other)
    assert not rig.out.exists()


@pytest.mark.parametrize(
    "keys",
    [
        {"url": "127.0.0.1:8000"},
        {"url": "http://127.0.0.1:secret"},
        {"url": "http://me:secret@127.0.0.1"},
        {"url": "http://127.0.0.1/?key=secret"},
        {"key_env": "sk-secret"},
    ],
)
def test_bad_keys_are_refused_without_repeating_them(keys):
    with pytest.raises(BadInput, match=next(iter(keys))) as refusal:
        parse(EngineConfig, {"name": "vllm", "url": "http://127.0.0.1"} | keys, "recipe")
    assert "secret" not in str(refusal.value)
