"""Models with recurrent layers, in the update and in sampling, against their own forward pass."""

import functools

import numpy as np
import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sapwood.engines import delta_net, hybrid_engine
from sapwood.engines.base import Request
from sapwood.engines.decoding import SequenceState
from sapwood.engines.hybrid_engine import HybridEngine
from sapwood.engines.linear import Linear
from sapwood.engines.local import LocalSampler
from sapwood.engines.plain_engine import PlainEngine
from sapwood.models import recurrent
from sapwood.models.config import LoraConfig
from sapwood.models.tree import Tree
from support import tiny
from support.batches import episode, plain_scores, policy_for, random_groups, turn

DELTA = {
    **tiny.SHAPE,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
FAMILIES = {
    "qwen3_5_text": DELTA,
    "qwen3_next": {**DELTA, "mlp_only_layers": [0, 1, 2]},
    "lfm2": {**tiny.SHAPE, "layer_types": ["conv", "full_attention"]},
    "nemotron_h": {
        **{key: value for key, value in tiny.SHAPE.items() if key != "num_hidden_layers"},
        "hybrid_override_pattern": "M-*M",
        "mamba_num_heads": 4,
        "mamba_head_dim": 8,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 8,
    },
    "granitemoehybrid": {
        **tiny.SHAPE,
        **MAMBA2,
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 0,
        "shared_intermediate_size": 48,
    },
    "falcon_h1": {
        **tiny.SHAPE,
        **MAMBA2,
        "mamba_d_ssm": 64,
        "ssm_in_multiplier": 0.5,
        "lm_head_multiplier": 0.5,
    },
    "jamba": {
        **tiny.SHAPE,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "num_experts": 1,
        "num_experts_per_tok": 1,
        "mamba_d_state": 8,
    },
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def build(family="qwen3_5_text"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(tiny.ARCHITECTURES, family, (family, FAMILIES[family]))
            folder = tiny.save_model(tmp_path_factory.mktemp(family), family)
        model = tiny.plain_model(folder)
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):  # As initialised, a state fades so fast that losing it would not show.
                weight.data.fill_(-3)
            elif "conv" in name and weight.ndim == 3:
                weight.data.normal_(std=0.5)
        model.save_pretrained(folder)
        return folder

    return build


def run(engine, requests):
    """Returns the finished sequences, and the number of forward passes."""
    sequences = [SequenceState(request, str) for request in requests]
    engine.waiting.extend(sequences)
    passes = 0
    while engine.busy:
        engine.step(0)
        passes += 1
    return sequences, passes


def engine_for(folder, max_batch=64):
    return LocalSampler(policy_for(folder), max_batch).engine


def unlike_prompts(count, replies=2, tokens=6):
    """They share five tokens, and each has a length of its own."""
    prompts = [np.array([*range(10, 15), *[20 + index] * (1 + index)]) for index in range(count)]
    return [Request(prompts[seed // replies], tokens, 1.0, seed) for seed in range(count * replies)]


@torch.no_grad()
def assert_sampled_by(plain, sequences, tolerance=1e-4):
    for sequence in sequences:
        expected = tiny.plain_logprobs(plain, sequence.request.prompt, sequence.reply().tokens)
        assert sequence.logprobs == pytest.approx(expected.tolist(), abs=tolerance)


def assert_same_gradient(policy, plain, episodes):
    (pack,) = policy.pack(episodes)
    ours = policy.score(pack).logprobs
    theirs = torch.cat([plain_scores(plain, episodes[index]) for index in pack.members])
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    ((ours + theirs) @ torch.randn(len(ours), generator=torch.Generator().manual_seed(0))).backward()
    trained = [[p for p in model.parameters() if p.requires_grad] for model in (policy.model, plain)]
    for own, other in zip(*trained, strict=True):
        assert (own.grad.to_dense() - other.grad).abs().max() <= 1e-4 * other.grad.abs().max() + 1e-7


def multi_turn_episodes():
    groups = random_groups(prompts=2, attempts=4, system=70)
    single_tokens = [
        episode(turn([3], [4])),
        episode(turn([5, 6, 7, 8], [9, 1])),
        episode(turn([5, 6, 7, 8], [2, 1])),
    ]
    return [one for group in groups for one in group.episodes] + single_tokens


@pytest.mark.parametrize("family", FAMILIES)
def test_the_update_and_the_sampler_equal_the_plain_model(saved, family):
    policy, plain = policy_for(saved(family)), tiny.plain_model(saved(family))
    assert policy.why_no_tree is None and policy.model.is_recurrent
    assert policy.model.resumes_state == (family != "jamba")
    engine = LocalSampler(policy, 5).engine
    layers = list(engine.runner.network.modules())
    assert any(isinstance(layer, Linear) for layer in layers)
    assert any(hasattr(layer, "decode_step") for layer in layers) == family.startswith("qwen")
    # One prompt is a single token, and one is the start of others.
    asked = [Request(np.arange(10, 10 + length), 1 + length, 1.0, 0) for length in (1, 5)]
    first, _ = run(engine, asked + unlike_prompts(3))
    second, _ = run(engine, [Request(np.array([*one.tokens, 7, 8]), 3, 1.0, 0) for one in first[-3:]])
    assert_sampled_by(plain, first + second)
    assert_same_gradient(policy, plain, multi_turn_episodes())


def test_lora_with_checkpointing_and_a_reference_equals_peft(saved, tmp_path):
    policy = policy_for(saved(), lora=LoraConfig(rank=4, alpha=12))
    policy.keep_reference()
    engine = LocalSampler(policy, 8).engine
    policy.recompute_activations()
    torch.manual_seed(0)
    for weight in policy.model.parameters():
        if weight.requires_grad:
            weight.data.normal_(std=0.1)
    policy.export(tmp_path, adapter=True)
    plain = peft.PeftModel.from_pretrained(tiny.plain_model(saved()), tmp_path, is_trainable=True).eval()
    episodes = multi_turn_episodes()
    assert_sampled_by(plain, run(engine, unlike_prompts(2))[0])
    assert_same_gradient(policy, plain, episodes)
    (pack,) = policy.pack(episodes)
    with plain.disable_adapter(), torch.no_grad():
        expected = torch.cat([plain_scores(plain, episodes[index]) for index in pack.members])
    torch.testing.assert_close(policy.score_reference(pack), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h"])
def test_bfloat16_stays_near_float32(saved, family):
    policy, plain = policy_for(saved(family), precision="bfloat16"), tiny.plain_model(saved(family))
    engine = LocalSampler(policy, 8).engine
    assert any(isinstance(layer, Linear) for layer in engine.runner.network.modules())
    sequences, _ = run(engine, unlike_prompts(2))
    assert_sampled_by(plain, sequences, tolerance=0.1)
    episodes = [episode(turn(one.request.prompt, one.reply().tokens)) for one in sequences]
    (pack,) = policy.pack(episodes)
    logprobs = policy.score(pack).logprobs
    expected = torch.cat([plain_scores(plain, episodes[index]) for index in pack.members])
    torch.testing.assert_close(logprobs, expected, atol=0.1, rtol=0)
    logprobs.sum().backward()


def test_a_faster_step_that_disagrees_is_not_used(saved, monkeypatch):
    usual = delta_net._step
    monkeypatch.setattr(delta_net, "_step", lambda *arguments: 1.1 * usual(*arguments))
    assert_sampled_by(tiny.plain_model(saved()), run(engine_for(saved()), unlike_prompts(1))[0])


PATHS = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=14).map(np.array), min_size=1, max_size=10)


class RunningHash(torch.nn.Module):
    """A mixer whose output tells exactly which tokens it has read, and in what order."""

    layer_idx = 0

    def forward(self, rows, cache, **_):
        state = cache.get_recurrent_state(0)
        outputs = []
        for token in rows.unbind(1):
            state = token if state is None else 3 * state + token
            outputs.append(state)
        cache.update_recurrent_state(state, 0)
        return torch.stack(outputs, 1)


@given(PATHS, st.booleans(), st.booleans())
def test_on_any_tree_a_token_follows_its_ancestors_alone(paths, resumes, keeps_ends):
    tree, states = Tree.grow(paths), {}
    ends = [int(slots[-1]) for slots in tree.slots] if keeps_ends else []
    scan = recurrent.TreeScan(tree.branches, torch.device("cpu"), resumes, states, ends)
    output = scan(RunningHash(), torch.tensor(tree.tokens + 1)[:, None])[:, 0]
    for path, slots in zip(paths, tree.slots, strict=True):
        expected = [int("".join(map(str, path[: index + 1] + 1)), 3) for index in range(len(path))]
        assert output[slots].tolist() == expected
        assert not keeps_ends or states[slots[-1]][0, "recurrent", 0].item() == expected[-1]


def test_the_update_computes_each_distinct_token_once(saved):
    policy = policy_for(saved())
    mixer = policy.model.model.model.layers[0].linear_attn
    seen = {mixer.in_proj_qkv: [], mixer.norm: [], mixer.out_proj: []}
    for layer in seen:
        layer.register_forward_pre_hook(lambda layer, inputs: seen[layer].append(len(inputs[0])))
    prompts = [[1] * 20 + [2] * 30, [1] * 20 + [3] * 41]
    episodes = [episode(turn(prompt, [10 + reply] * 6)) for prompt in prompts for reply in range(8)]
    policy.score(*policy.pack(episodes))
    assert seen[mixer.in_proj_qkv] == seen[mixer.out_proj] == [20 + 30 + 41 + 16 * 5]
    # The norm follows the scan, and has a row for each of a token's four heads.
    assert seen[mixer.norm] == [4 * tokens for tokens in (20, 30, 41, 16 * 5)]


def test_prompts_of_unlike_length_take_the_passes_of_one_and_are_computed_once(saved):
    engine = engine_for(saved())
    assert isinstance(engine, HybridEngine)
    assert run(engine, unlike_prompts(32))[1] == 6
    assert engine.tokens_computed == 5 + sum(range(1, 33)) + 64 * 5


def test_finished_rows_leave_and_waiting_ones_join_at_once(saved):
    engine, prompt = engine_for(saved(), max_batch=2), np.arange(10, 30)
    _, passes = run(engine, [Request(prompt, tokens, 1.0, 0) for tokens in (10, 3, 3, 3)])
    # The two that join late each take a pass for their first token, in which no token is computed.
    assert (passes, engine.tokens_computed) == (10 + 2, 20 + 9 + 3 * 2)


def test_a_full_cache_sends_the_newest_sequence_back_to_wait(saved):
    runner = engine_for(saved()).runner
    # Two layers have 4 heads of 8 by 6, and 3 inputs of 56 channels. A token has 2 * 2 heads of 8.
    assert (runner.network.state_bytes, runner.network.cache_width) == (4 * 2 * (4 * 8 * 6 + 3 * 56), 32)
    engine = HybridEngine(runner, 8, lambda: 3 * 23 + 10)  # So a state counts as 23 tokens.
    sequences, _ = run(engine, [Request(np.arange(10, 14), 25, 1.0, seed) for seed in range(2)])
    # Beside two states, 33 slots hold the prompt and 14 tokens of each. The second's are read again.
    assert engine.tokens_computed == (4 + 2 * 24) + (4 + 14)
    assert_sampled_by(tiny.plain_model(saved()), sequences)


def test_a_later_turn_goes_on_from_the_state_of_the_turn_before(saved):
    engine = engine_for(saved(), max_batch=3)
    histories = [[10 + index] * 8 for index in range(3)]
    for _ in range(4):
        sequences, _ = run(engine, [Request(np.array([*one, 7, 8]), 3, 1.0, 0) for one in histories])
        histories = [sequence.tokens for sequence in sequences]
    assert engine.tokens_computed == 3 * (8 + 4 * 5 - 1)
    assert_sampled_by(tiny.plain_model(saved()), sequences)


@pytest.mark.parametrize(
    ("max_batch", "cache_tokens", "prefill"), [(1, 999, 99), (8, 300, 99), (8, 1, 99), (8, 9999, 9)]
)
def test_samples_depend_on_neither_the_batch_nor_the_cache(
    saved, monkeypatch, max_batch, cache_tokens, prefill
):
    roomy = engine_for(saved())
    expected, _ = run(roomy, unlike_prompts(4))
    monkeypatch.setattr(hybrid_engine, "_PREFILL_TOKENS", prefill)
    engine = HybridEngine(roomy.runner, max_batch, lambda: cache_tokens)
    sequences, _ = run(engine, unlike_prompts(4))
    assert [one.tokens for one in sequences] == [one.tokens for one in expected]
    assert len(engine._pool._holders) <= max(cache_tokens, 9 + 5)  # A sequence on its own always runs.
    engine._make_room(10**6, set())
    assert engine._pool.room == cache_tokens


@pytest.mark.parametrize(
    ("broken", "reason"),
    [
        ("state", "its recurrent layers cannot be given a state (AttributeError)"),
        ("tree", "it gives other logits on a tree"),
        ("decoding", "it gives other logits from a cache"),
    ],
)
def test_a_failed_self_check_gives_way_to_plain_batches(saved, monkeypatch, broken, reason):
    if broken == "state":
        monkeypatch.delattr(recurrent._StateCache, "update_conv_state")
    elif broken == "tree":
        monkeypatch.setattr(recurrent, "_stack", lambda *_: {})
    else:
        usual = recurrent.decode
        monkeypatch.setattr(recurrent, "decode", lambda _, mixer, rows: usual({}, mixer, rows))
    policy, plain = policy_for(saved()), tiny.plain_model(saved())
    assert (policy.why_no_tree, policy.model.is_recurrent) == (reason, False)
    engine = LocalSampler(policy, 8).engine
    assert isinstance(engine, PlainEngine)
    assert_sampled_by(plain, run(engine, unlike_prompts(2, tokens=3))[0])
    assert_same_gradient(policy, plain, random_groups(prompts=1, attempts=2)[0].episodes)
