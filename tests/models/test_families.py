"""Current model families, each against its own plain forward pass."""

import asyncio
import functools
import json
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import sapwood
from sapwood.engines.base import Request
from sapwood.engines.local import LocalSampler
from sapwood.errors import BadInput
from sapwood.features.memory.engine import MemoryEngine
from sapwood.features.memory.policy import MemoryPolicy
from sapwood.learner import parameters, state
from sapwood.learner.local import LocalLearner
from sapwood.learner.ranks import Ranks
from sapwood.models import attention
from sapwood.models.base import episode_logprobs
from sapwood.models.config import LoraConfig
from sapwood.models.files import ModelFiles
from sapwood.models.loading import blocks
from support import families, tiny
from support.batches import episode, plain_scores, policy_for, turn
from support.families import SWITCH, plain_model
from support.runs import exported, lines, quick_settings

TOWERS = ("vision", "visual", "projector")
EPISODE = episode(turn([4, 5, 6], [7, 8, 9]))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def build(family, dtype=torch.float32):
        return families.save_family(tmp_path_factory.mktemp(family), family, dtype)

    return build


def requests(*lengths, tokens=5, temperature=1.0):
    """Their prompts start alike."""
    return [Request(np.arange(10, 10 + n), tokens, temperature, seed) for seed, n in enumerate(lengths)]


def sample(policy, asked, new_engine=None):
    async def run():
        return await asyncio.gather(*LocalSampler(policy, 8, new_engine=new_engine).submit(asked))

    replies = asyncio.run(run())
    return [episode(turn(q.prompt, r.tokens, r.logprobs)) for q, r in zip(asked, replies, strict=True)]


def as_deployed(model, one):
    """Each token's log-probability, from a forward pass on its prefix alone."""
    context, sampled = one.turns[0].payload["context"].tolist(), one.turns[0].decisions.tolist()
    logits = [model(torch.tensor([context + sampled[:n]])).logits[0, -1] for n in range(len(sampled))]
    return torch.stack(logits).log_softmax(-1)[range(len(sampled)), sampled]


def assert_agree(policy, plain, episodes, reference=plain_scores):
    """The sampler's and the learner's log-probabilities, and the gradient, are the plain model's."""
    packs = policy.pack(episodes)
    assert sorted(index for pack in packs for index in pack.members) == list(range(len(episodes)))
    for pack in packs:
        members = [episodes[index] for index in pack.members]
        ours, theirs = policy.score(pack).logprobs, torch.cat([reference(plain, one) for one in members])
        sampled = torch.tensor(np.concatenate([one.turns[0].logprobs for one in members]))
        torch.testing.assert_close((sampled, ours), (theirs, theirs), atol=1e-4, rtol=0)
        (ours.sum() + theirs.sum()).backward()
    for (name, own), other in zip(policy.model.model.named_parameters(), plain.parameters(), strict=True):
        assert (own.grad is None) == (other.grad is None), name
        assert own.grad is None or (own.grad - other.grad).abs().max() < 1e-4 * (1 + other.grad.abs().max())


def nudge(model):
    torch.manual_seed(0)
    for weight in parameters.trainable(model).values():
        weight.data.add_(0.05 * torch.randn_like(weight))


def learned(policy, one=EPISODE):
    return torch.tensor(episode_logprobs(policy, [one])[0])


@pytest.mark.parametrize("family", [*families.TEXT, *families.IMAGE_AND_TEXT])
def test_sampler_and_learner_equal_the_plain_model(saved, family):
    policy, plain = policy_for(saved(family)), plain_model(saved(family), family)
    assert (policy.why_no_tree is not None) == (family in families.PLAIN_BATCHES)
    episodes = sample(policy, requests(3, 3, 20))
    policy.recompute_activations()
    assert_agree(policy, plain, episodes)


def test_gemma_4_caches_each_layers_own_width_and_shared_layers_once(saved):
    sampler = LocalSampler(policy := policy_for(saved("gemma4")), 8)
    # Keys and values of 2 heads of 8, and of 1 head of 16. The last two layers have none of their own.
    assert policy.model.cache_width == 2 * (2 * 8 + 1 * 16)

    async def run():
        await sampler.submit(requests(3))[0]

    asyncio.run(run())
    assert [keys.shape[1:] for keys, _ in sampler.engine.cache._layers] == [(2, 8), (1, 16)]


@pytest.mark.parametrize("when", ["always", "decoding", "bfloat16"])
def test_a_tree_that_raises_gives_way_to_plain_batches(models, tmp_path, monkeypatch, when):
    usual = attention.attend

    def attend(query, *rest):
        if {"always": True, "decoding": len(query) == 1, "bfloat16": torch.is_autocast_enabled("cpu")}[when]:
            raise LookupError
        return usual(query, *rest)

    monkeypatch.setattr(attention.layout, "attend", attend)
    run = sapwood.train(**quick_settings(models("gemma"), tmp_path, steps=1, precision="bfloat16")).path
    assert any("(LookupError). Plain batches" in line["message"] for line in lines(run, "warnings.jsonl"))


@pytest.mark.parametrize(
    ("kind", "changes", "on_tree"),
    [
        ("llama", {"sliding_window": 12}, True),  # which Llama never reads
        ("mistral", {"sliding_window": 12}, True),
        ("doge", {"keep_window_size": 12}, False),
    ],
)
def test_a_mask_that_starts_beyond_the_probe_is_the_models_own(tmp_path, monkeypatch, kind, changes, on_tree):
    monkeypatch.setitem(tiny.ARCHITECTURES, kind, (kind, tiny.SHAPE))
    policy = policy_for(tiny.save_model(tmp_path, kind, **changes))
    assert (policy.why_no_tree is None) == on_tree
    if on_tree:
        assert_agree(policy, tiny.plain_model(tmp_path), sample(policy, requests(20)))


def test_a_model_that_fails_on_text_is_refused(models, monkeypatch):
    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", lambda *_, **__: {}["pixel_values"])
    with pytest.raises(BadInput, match="LlamaForCausalLM fails on a short text: 'pixel_values'"):
        policy_for(models())


@pytest.mark.parametrize("family", ["phi3", "phimoe"])
@pytest.mark.parametrize("on_tree", [True, False])
def test_longrope_goes_by_each_tokens_own_prefix(saved, family, on_tree):
    policy = policy_for(saved(family))
    assert policy.why_no_tree is None
    if not on_tree:
        policy.model.use_plain_batches("a test")
    asked = requests(3, SWITCH - 4, SWITCH - 3, SWITCH - 3, SWITCH, SWITCH + 1, 30)
    episodes = sample(policy, asked)
    assert_agree(policy, plain_model(saved(family), family), episodes, as_deployed)
    (alone,) = sample(policy, asked[2:3])
    assert alone.turns[0].decisions.tolist() == episodes[2].turns[0].decisions.tolist()


def test_longrope_samples_what_generate_does(saved):
    (one,) = sample(policy_for(saved("phi3")), requests(SWITCH - 3, tokens=8, temperature=0.0))
    theirs = plain_model(saved("phi3"), "phi3").generate(
        torch.tensor(one.turns[0].payload["context"]).long()[None],
        do_sample=False,
        max_new_tokens=8,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    logprobs = torch.cat(theirs.logits).log_softmax(-1).max(-1).values
    assert one.turns[0].logprobs == pytest.approx(logprobs.numpy(), abs=1e-4)


def test_longrope_with_a_memory(saved):
    policy = MemoryPolicy(ModelFiles.read(str(saved("phi3"))), torch.device("cpu"), shape={}, chat={})
    nudge(policy.model)
    asked = [
        replace(one, payload={"memory": np.zeros(0), "writes": ()}) for one in requests(3, SWITCH - 2, 30)
    ]
    episodes = sample(policy, asked, MemoryEngine)
    for one, logprobs in zip(episodes, episode_logprobs(policy, episodes), strict=True):
        assert logprobs == pytest.approx(one.turns[0].logprobs, abs=1e-4)


def test_longrope_trains_with_a_critic_and_a_reference(saved, models, tmp_path):
    data = {"train": ["a", "b" * 2, "c" * 9, "d" * 20], "chat": False}
    changes = {"algorithm": {"name": "ppo", "kl": 0.1}, "critic": {"model": models()}}
    settings = quick_settings(str(saved("phi3")), tmp_path, steps=2, data=data, **changes)
    run = sapwood.train(**settings | {"rollout": {"prompts": 4, "group_size": 2, "max_tokens": 12}}).path
    assert max(line["logprob_gap"] for line in lines(run)) < 1e-5


def test_dynamic_rope_never_rescales_within_the_context_that_a_run_may_use(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 8.0}
    folder = tiny.save_model(tmp_path / "base", rope_parameters=rope, max_position_embeddings=32)
    policy = policy_for(folder)
    assert_agree(policy, tiny.plain_model(folder), sample(policy, requests(3, 32 - 5)))
    with pytest.raises(BadInput, match="own context is only 32"):
        sapwood.train(**quick_settings(folder, tmp_path / "run", rollout={"context": 33}))


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "qwen3_5", "qwen3_vl", "mistral3"])
@pytest.mark.parametrize("lora", [False, True])
def test_an_image_and_text_model_trains_on_text_and_is_exported_whole(saved, tmp_path, family, lora):
    base = saved(family, torch.bfloat16)
    changes = {"lora": {}, "precision": "bfloat16"} if lora else {}
    optimizer = {"weight_decay": 0.1}
    run = sapwood.train(**quick_settings(str(base), tmp_path, steps=1, optimizer=optimizer, **changes)).path
    trained = load_file(run / "checkpoints/step-000001/weights-0000.safetensors")
    assert trained and not [name for name in trained if any(tower in name for tower in TOWERS)]

    before, after = load_file(base / "model.safetensors"), exported(run)
    assert set(after) == set(before)
    visual = {name for name in before if any(tower in name for tower in TOWERS)}
    changed = {name for name in before if not torch.equal(before[name].float(), after[name])}
    assert visual and changed and visual.isdisjoint(changed)

    (architecture,) = json.loads((base / "config.json").read_text())["architectures"]
    model = getattr(transformers, architecture).from_pretrained(run / "model")
    assert model.config.architectures == [architecture]
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    for name in families.PROCESSOR_FILES:
        assert (run / "model" / name).read_bytes() == (base / name).read_bytes()
    assert transformers.AutoTokenizer.from_pretrained(base).chat_template is None
    assert transformers.AutoTokenizer.from_pretrained(run / "model").chat_template == tiny.CHATML


@pytest.mark.parametrize("targets", [None, ["q_proj", "v_proj"]])
def test_an_adapter_leaves_the_towers_out_and_loads_on_the_whole_model(saved, tmp_path, targets):
    policy = policy_for(saved("gemma3"), lora=LoraConfig(targets=targets))
    nudge(policy.model)
    policy.export(tmp_path, adapter=True)
    loaded = peft.PeftModel.from_pretrained(plain_model(saved("gemma3"), "gemma3"), tmp_path)
    assert {"language_model" in name for name, _ in loaded.named_parameters() if "lora" in name} == {True}
    torch.testing.assert_close(plain_scores(loaded, EPISODE), learned(policy))


@pytest.mark.parametrize(
    "targets", ["all-linear", ["model.layers.1.self_attn.q_proj"], r"model\.layers.*up_proj"]
)
def test_an_adapter_of_the_language_model_alone_is_taken_up(saved, tmp_path, targets):
    alone = peft.get_peft_model(tiny.plain_model(saved("qwen3_5")), peft.LoraConfig(target_modules=targets))
    nudge(alone)
    alone.save_pretrained(tmp_path / "old")
    policy = policy_for(saved("qwen3_5"), lora=LoraConfig(adapter=str(tmp_path / "old")))
    torch.testing.assert_close(learned(policy), plain_scores(alone, EPISODE))
    policy.export(tmp_path / "new", adapter=True)


def test_a_checkpoint_with_the_whole_config_and_no_vision_weights_trains(saved, tmp_path):
    alone = tiny.plain_model(saved("qwen3_5"))
    alone.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    (tmp_path / "config.json").write_bytes((saved("qwen3_5") / "config.json").read_bytes())
    torch.testing.assert_close(learned(policy_for(tmp_path)), plain_scores(alone, EPISODE))


def test_the_blocks_are_the_language_models_even_beside_a_larger_tower(saved):
    model = plain_model(saved("qwen3_vl"), "qwen3_vl")
    model.model.visual.blocks.append(torch.nn.Linear(300, 300))
    assert blocks(model) == list(model.model.language_model.layers)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
@pytest.mark.parametrize("lora", [None, LoraConfig()])
def test_a_checkpoint_of_the_first_release_resumes(saved, tmp_path, family, lora):
    """It trained all that `AutoModelForCausalLM` loads: Gemma 3 with its tower, and Qwen3.5 without."""
    old = torch.nn.ModuleDict({"model": tiny.plain_model(saved(family))})
    if lora:
        peft.get_peft_model(old.model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW(parameters.trainable(old).values(), lr=0.01)
    plain_scores(old.model, EPISODE).sum().backward()
    optimizer.step()
    state.save(tmp_path, parameters.trainable(old), optimizer, Ranks())

    policy = policy_for(saved(family), lora=lora)
    assert set(parameters.trainable(policy.model)) != set(parameters.trainable(old))
    new = torch.optim.AdamW(parameters.trainable(policy.model).values())
    LocalLearner(policy, new, 0).load(tmp_path)
    torch.testing.assert_close(learned(policy), plain_scores(old.model, EPISODE))
    moments = [
        [one.state[weight]["exp_avg"] for weight in one.param_groups[0]["params"] if weight in one.state]
        for one in (new, optimizer)
    ]
    assert moments[0]
    torch.testing.assert_close(*moments)

    other = policy_for(saved(family), lora=LoraConfig(targets=["q_proj"]))
    with pytest.raises(BadInput, match="does not fit"):
        state.load_weights(tmp_path, parameters.trainable(other.model), Ranks())


def test_freeze_takes_the_names_of_the_first_release(saved):
    names = parameters.trainable(policy_for(saved("gemma3")).model)
    found = parameters.matching(names, ["vision_tower", "model.norm"])
    assert found == {"model.model.language_model.norm.weight"}
    with pytest.raises(BadInput, match="vision_towr"):
        parameters.matching(names, ["vision_towr"])


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "deepseek_v3", "gemma4_moe", "phimoe", "llama4"])
def test_frozen_experts_stay_in_bfloat16(saved, tmp_path, family):
    policy = policy_for(saved(family, torch.bfloat16), lora=LoraConfig(), precision="bfloat16")
    nudge(policy.model)
    (one,) = sample(policy, requests(3))
    policy.score(policy.pack([one])[0]).logprobs.sum().backward()
    assert all(weight.grad is not None for weight in parameters.trainable(policy.model).values())
    assert {weight.dtype for weight in policy.model.parameters() if weight.ndim == 3} == {torch.bfloat16}
    policy.export(tmp_path)  # which also compares the two in float32
    expected = plain_scores(plain_model(tmp_path, family), one).detach().numpy()
    for found in (one.turns[0].logprobs, learned(policy, one).numpy()):
        assert np.abs(found - expected).mean() < 0.05


def test_small_steps_of_an_adapter_on_experts_count_and_no_float32_copy_is_kept(saved):
    policy = policy_for(saved("qwen3_moe", torch.bfloat16), lora=LoraConfig(), precision="bfloat16")
    experts = policy.model.model.model.layers[0].mlp.experts
    torch.manual_seed(0)
    inputs = torch.randn(3, 32), torch.tensor([[0, 1], [1, 2], [2, 3]]), torch.ones(3, 2)
    kept = []
    with torch.autocast("cpu", torch.bfloat16):
        before = experts(*inputs)
        for name, weight in experts.named_parameters():
            if "lora_B" in name:
                weight.data.fill_(1e-6)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            after = experts(*inputs)
    assert (after != before).float().mean() > 0.9
    assert kept and all(tensor.ndim < 3 for tensor in kept)


def test_experts_of_a_width_that_grouped_mm_refuses_in_bfloat16(tmp_path):
    families.save_family(tmp_path, "qwen3_moe", torch.bfloat16, moe_intermediate_size=12)
    policy = policy_for(tmp_path, lora=LoraConfig(targets=["q_proj"]), precision="bfloat16")
    expected = plain_scores(tiny.plain_model(tmp_path), EPISODE)
    assert policy.why_no_tree is None and (learned(policy) - expected).abs().max() < 0.05


def test_default_lora_on_mamba_in_bfloat16(tmp_path, monkeypatch):
    """peft refuses its `out_proj`, and the model reads the weight of its `dt_proj` directly."""
    monkeypatch.setitem(tiny.ARCHITECTURES, "mamba", ("mamba", {"hidden_size": 32, "num_hidden_layers": 2}))
    folder = tiny.save_model(tmp_path, "mamba", dtype=torch.bfloat16)
    policy = policy_for(folder, lora=LoraConfig(), precision="bfloat16")
    assert (learned(policy) - plain_scores(tiny.plain_model(folder), EPISODE)).abs().max() < 0.05


def test_gemmas_embedding_scale_is_not_rounded_with_its_weights(models):
    folder = models("gemma", dtype=torch.bfloat16, hidden_size=24)
    policy = policy_for(folder, lora=LoraConfig(), precision="bfloat16")
    embeddings = policy.model.model.get_input_embeddings()
    torch.testing.assert_close(embeddings(torch.tensor(5)), embeddings.weight[5] * 24**0.5)
