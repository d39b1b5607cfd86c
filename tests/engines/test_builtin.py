import asyncio
import math
from collections import Counter

import numpy as np
import pytest
import torch

from sapwood.engines import linear
from sapwood.engines.base import Request
from sapwood.engines.cache import PAGE_SIZE
from sapwood.engines.decoding import SequenceState, extend
from sapwood.engines.local import LocalSampler
from sapwood.models.config import LoraConfig
from support import tiny
from support.batches import episode, policy_for, turn

SYSTEM = list(range(10, 30))


def requests(count=12, max_tokens=9, temperature=0.6, **options):
    prompts = [np.array(SYSTEM + [40 + number // 4] * (1 + number // 4)) for number in range(count)]
    return [
        Request(prompt, max_tokens - seed % 3, temperature, seed, **options)
        for seed, prompt in enumerate(prompts)
    ]


def generate(sampler, *waves):
    async def run():
        return [reply for wave in waves for reply in await asyncio.gather(*sampler.submit(wave))]

    return asyncio.run(run())


def assert_sampled_by(model, asked, replies, tolerance=1e-4):
    for request, reply in zip(asked, replies, strict=True):
        expected = tiny.plain_logprobs(model, request.prompt, reply.tokens, request.temperature or 1)
        assert np.abs(expected.detach().numpy() - reply.logprobs).max() < tolerance


def nudge(policy):
    torch.manual_seed(0)
    trainable = {name: p for name, p in policy.model.named_parameters() if p.requires_grad}
    for parameter in trainable.values():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    return trainable


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_logprobs_are_the_plain_models(models, architecture, monkeypatch):
    monkeypatch.setattr(linear, "_SMALLEST_FOR_ONEDNN", 1024)
    asked = requests()
    replies = generate(LocalSampler(policy_for(models(architecture)), max_batch=5), asked)
    assert_sampled_by(tiny.plain_model(models(architecture)), asked, replies)
    assert [len(reply.tokens) for reply in replies] == [request.max_tokens for request in asked]
    assert not any(reply.stopped for reply in replies)
    assert len({tuple(reply.tokens) for reply in replies}) == len(asked)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("processor", ["intel", "amd"])
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("mistral", {"sliding_window": 5}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
        ("qwen3", {}),
    ],
)
def test_the_short_block_is_used_and_equals_the_models_own(
    tmp_path, monkeypatch, kind, changes, processor, precision
):
    monkeypatch.setattr(linear, "_SMALLEST_FOR_ONEDNN", 1024)
    monkeypatch.setattr(linear, "_IS_INTEL", processor == "intel")
    monkeypatch.setitem(tiny.ARCHITECTURES, kind, (kind, tiny.SHAPE))
    policy = policy_for(tiny.save_model(tmp_path / "base", kind, **changes), precision=precision)
    nudge(policy)  # so that the norms have weights other than 1
    policy.export(tmp_path / "nudged")
    sampler, asked = LocalSampler(policy, 8), requests(temperature=1.0)
    assert all("forward" in vars(block) for block in sampler.engine.runner.network.model.model.layers)
    tolerance = 1e-4 if precision == "float32" else 0.1
    assert_sampled_by(tiny.plain_model(tmp_path / "nudged"), asked, generate(sampler, asked), tolerance)


def test_a_block_that_does_more_than_its_name_says_is_left_as_it_is(models, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaMLP

    usual = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: 1.1 * usual(self, x))
    replies = generate(LocalSampler(policy_for(models()), 8), asked := requests())
    assert_sampled_by(tiny.plain_model(models()), asked, replies)


def test_greedy_is_transformers_greedy(models):
    asked = requests(temperature=0.0)[::4]
    for request, reply in zip(asked, generate(LocalSampler(policy_for(models()), 8), asked), strict=True):
        ids = torch.tensor(request.prompt)[None]
        theirs = tiny.plain_model(models()).generate(
            ids, do_sample=False, max_new_tokens=request.max_tokens, eos_token_id=None
        )
        assert reply.tokens.tolist() == theirs[0, ids.shape[1] :].tolist()


def test_each_distinct_token_is_computed_once_also_across_turns(models):
    sampler, asked = LocalSampler(policy_for(models()), 64), requests(temperature=0.05)
    replies = generate(sampler, asked)
    second = [
        Request(np.array([*q.prompt, *r.tokens, 50, 51]), 3, 1.0, 0)
        for q, r in zip(asked, replies, strict=True)
    ]
    replies += generate(sampler, second)
    paths = [(*q.prompt, *r.tokens[:-1]) for q, r in zip(asked + second, replies, strict=True)]
    distinct = len({path[:length] for path in paths for length in range(1, len(path) + 1)})
    # A prompt that is wholly cached costs one token, for its logits.
    assert distinct <= sampler.engine.tokens_computed <= distinct + len(second)
    assert_sampled_by(tiny.plain_model(models()), second, replies[len(asked) :])


@pytest.mark.parametrize(("max_batch", "capacity"), [(1, 10_000), (64, 300), (64, 1)])
def test_replies_do_not_depend_on_batching_or_on_a_small_cache(models, max_batch, capacity):
    policy = policy_for(models())
    expected = generate(LocalSampler(policy, 64), requests())
    sampler = LocalSampler(policy, max_batch, cache_tokens=capacity)
    replies = generate(sampler, requests())
    assert [reply.tokens.tolist() for reply in replies] == [reply.tokens.tolist() for reply in expected]
    assert sampler.engine.cache.page_count <= max(capacity // PAGE_SIZE, 3)


def test_tokens_follow_the_distribution():
    drafts = [SequenceState(Request(np.array([1]), 1, 0.5, seed), str) for seed in range(4000)]
    extend(drafts, torch.tensor([[-math.inf, 2.0, 0.0, 1.5, -math.inf]]).repeat(4000, 1), 0)
    weights = {1: math.exp(4), 2: 1, 3: math.exp(3)}
    shares = {token: count / 4000 for token, count in Counter(draft.tokens[-1] for draft in drafts).items()}
    assert shares == pytest.approx({t: w / sum(weights.values()) for t, w in weights.items()}, abs=0.02)


def test_any_stop_id_or_stop_string_ends_a_reply(models):
    sampler = LocalSampler(policy_for(models()), 8)
    free = generate(sampler, requests(1, 40))[0].tokens.tolist()
    (reply,) = generate(sampler, requests(1, 40, stop_ids=frozenset({999, free[3]})))
    assert reply.stopped and reply.tokens.tolist() == free[: free.index(free[3]) + 1]
    words = tiny.tokenizer()
    end = next(i for i in range(2, 40) if len(text := words.decode(free[i - 2 : i])) == 2 and text.isascii())
    (reply,) = generate(sampler, requests(1, 40, stop_strings=(words.decode(free[end - 2 : end]),)))
    assert reply.stopped and reply.tokens.tolist() == free[:end]


def test_a_head_wider_than_the_tokenizer_has_one_support(models):
    policy, asked = policy_for(models(vocab_size=1024)), requests(temperature=1.0)
    for request, reply in zip(asked, generate(LocalSampler(policy, 8), asked), strict=True):
        assert reply.tokens.max() < len(tiny.tokenizer())
        learned = policy.score(policy.pack([episode(turn(request.prompt, reply.tokens))])[0]).logprobs
        assert learned.tolist() == pytest.approx(reply.logprobs, abs=1e-4)


@pytest.mark.parametrize(
    ("architecture", "lora"),
    [("qwen3", None), ("head_bias", LoraConfig()), ("gpt2", LoraConfig()), ("hybrid", None)],
)
@pytest.mark.parametrize("overlap", [False, True])
def test_after_an_update_nothing_of_the_old_weights_is_left(
    models, tmp_path, architecture, lora, overlap, monkeypatch
):
    monkeypatch.setattr(linear, "_SMALLEST_FOR_ONEDNN", 1024)
    policy = policy_for(models(architecture), lora=lora)
    sampler, asked = LocalSampler(policy, 8, overlap), requests(4)
    generate(sampler, asked)
    weights = nudge(policy)
    if overlap:  # the learner's step must not reach the sampler before it is told
        assert_sampled_by(tiny.plain_model(models(architecture)), asked, generate(sampler, asked))
    sampler.load(weights, 1)
    policy.export(tmp_path)
    replies = generate(sampler, asked)
    sampler.close()
    assert_sampled_by(tiny.plain_model(tmp_path), asked, replies)
    assert {int(version) for reply in replies for version in reply.versions} == {1}


@pytest.mark.parametrize("architecture", ["llama", "hybrid"])
def test_an_update_in_mid_reply_records_both_versions(models, tmp_path, architecture):
    policy = policy_for(models(architecture))
    sampler, draft = LocalSampler(policy, 8, overlap=True), SequenceState(requests(1, 6)[0], str)
    sampler._step([draft], False)
    sampler._step([], False)
    sampler.load(nudge(policy), 1)
    while not draft.done:
        sampler._step([], False)
    sampler.close()
    policy.export(tmp_path)
    reply = draft.reply()
    old, new = (
        tiny.plain_logprobs(tiny.plain_model(f), draft.request.prompt, reply.tokens, 0.6).tolist()
        for f in (models(architecture), tmp_path)
    )
    assert reply.versions.tolist() == [0, 0, 1, 1, 1, 1]
    assert reply.logprobs.tolist() == pytest.approx(old[:2] + new[2:], abs=1e-4)


def test_bfloat16_stays_near_float32(models):
    folder, asked = models(dtype=torch.bfloat16), requests(temperature=1.0)
    replies = generate(LocalSampler(policy_for(folder, lora=LoraConfig(), precision="bfloat16"), 8), asked)
    assert_sampled_by(tiny.plain_model(folder), asked, replies, tolerance=0.05)


def test_the_learner_gets_the_samplers_memory_and_sampling_goes_on_without_an_update(models):
    policy, asked = policy_for(models(), precision="bfloat16"), requests(4)
    sampler = LocalSampler(policy, 8)
    before = generate(sampler, asked)
    policy.score(policy.pack([episode(turn([5, 6], [7]))])[0])
    copies = [one.matrix for one in sampler.engine.runner.network.modules() if hasattr(one, "matrix")]
    assert copies and not any(copy.numel() for copy in copies)
    assert not sampler.engine.cache.page_count and not sampler.engine.cache._layers
    after = generate(sampler, asked)
    assert [reply.logprobs.tolist() for reply in after] == [reply.logprobs.tolist() for reply in before]


def test_no_room_is_reserved_for_tokens_that_are_never_sampled(models):
    asked = [Request(np.array([5, number]), 900, 1.0, 0, frozenset(range(999))) for number in range(8)]
    sampler = LocalSampler(policy_for(models()), 8, cache_tokens=20 * PAGE_SIZE)
    assert len(generate(sampler, asked)) == 8 and sampler.forward_passes == 1


def test_a_full_cache_sends_sequences_back_and_they_sample_the_same(models):
    policy, asked = policy_for(models()), requests(4, max_tokens=200)
    roomy, tight = LocalSampler(policy, 8), LocalSampler(policy, 8, cache_tokens=8 * PAGE_SIZE)
    expected, replies = generate(roomy, asked), generate(tight, asked)
    assert [reply.tokens.tolist() for reply in replies] == [reply.tokens.tolist() for reply in expected]
    assert tight.engine.cache.page_count <= 8 < roomy.engine.cache.page_count
    assert tight.engine.tokens_computed > roomy.engine.tokens_computed
