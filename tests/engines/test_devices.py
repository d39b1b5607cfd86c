"""What a GPU needs of the sampler and the update. The tests that need one skip without it."""

import json
import re

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import sapwood
from sapwood.engines.base import Request
from sapwood.engines.decoding import SequenceState
from sapwood.engines.local import LocalSampler
from sapwood.models.attention import fused
from support import tiny
from support.batches import objective, policy_for, random_groups, sampled_by, sgd_step

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


class Transfers(TorchFunctionMode):
    """Counts the calls that would make the host wait for a GPU, in either direction."""

    WAITING = re.compile(r"item|tolist|cpu|numpy|nonzero|unique|__(bool|int|float|index)__|(as_|new_)?tensor")
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += bool(self.WAITING.fullmatch(getattr(function, "__name__", "")))
        return function(*args, **(kwargs or {}))


def drafts(count):
    prompts = [np.arange(10, 20 + 3 * number) + number for number in range(count)]
    return [SequenceState(Request(prompt, 4, 0.7, seed), str) for seed, prompt in enumerate(prompts)]


def sample(policy, asked):
    sampler = LocalSampler(policy, max_batch=64)
    with Transfers() as transfers:
        sampler._step(asked, False)
        while sampler.engine.busy:
            sampler._step([], False)
    return transfers.count


@pytest.mark.parametrize("device", DEVICES)
def test_the_sampler_waits_no_more_often_for_more_sequences(models, device):
    policy = policy_for(models(), device)
    assert 0 < sample(policy, drafts(32)) <= sample(policy, drafts(2))


@pytest.mark.parametrize("device", DEVICES)
def test_the_update_waits_no_more_often_for_more_sequences(models, device):
    counts = []
    for prompts in (1, 12):
        policy, groups = policy_for(models(), device), random_groups(prompts=prompts)
        groups = sampled_by(tiny.plain_model(models()), groups)
        with Transfers() as transfers:
            learner_metrics = sgd_step(policy, objective(name="gspo"), groups)[1]
        assert learner_metrics["update_passes"] == 1
        counts.append(transfers.count)
    assert 0 < counts[1] <= counts[0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ["qwen3", "gemma"])
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.1)])
def test_gradients_and_samples_agree_with_float32_on_the_cpu(
    models, device, architecture, precision, tolerance
):
    folder = models(architecture)
    plain = tiny.plain_model(folder)
    groups = sampled_by(plain, random_groups(system=150))
    policy, asked = policy_for(folder, device, precision=precision), drafts(6)
    sample(policy, asked)
    for draft in asked:
        expected = tiny.plain_logprobs(plain, draft.request.prompt, draft.reply().tokens, 0.7)
        assert np.abs(expected.detach().numpy() - draft.logprobs).max() < tolerance
    ours, theirs = (
        torch.cat([change.flatten().cpu() for change in sgd_step(one, objective(), groups)[0].values()])
        for one in (policy, policy_for(folder, pack_tokens=160))
    )
    assert (ours - theirs).norm() < tolerance * theirs.norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("lora", [None, {"rank": 4}])
@pytest.mark.parametrize(("optimizer", "staleness"), [("adamw", 0), ("muon", 1)])
def test_a_run_trains_resumes_and_exports(settings_for, device, lora, optimizer, staleness):
    settings = settings_for(device=device, lora=lora, optimizer={"name": optimizer})
    settings["rollout"]["max_staleness"] = staleness
    sapwood.train(**settings | {"steps": 2})
    run = sapwood.train(**settings | {"steps": 3})
    assert (run.status, run.summary["steps"]) == ("finished", 3)
    assert json.loads((run.path / "manifest.json").read_text())["hardware"]["device"].startswith(device)


@needs_gpu
def test_flex_attention_passes_its_own_check_on_the_gpu(models):
    """The heads are as wide as a real model's, since the kernel refuses very narrow ones."""
    folder = models("qwen3", head_dim=64)
    plain = tiny.plain_model(folder)
    policy, asked = policy_for(folder, "cuda", precision="bfloat16"), drafts(6)
    sampler = LocalSampler(policy, max_batch=64)  # `sample` would have its counter compiled too.
    sampler._step(asked, False)
    while sampler.engine.busy:
        sampler._step([], False)
    for draft in asked:
        expected = tiny.plain_logprobs(plain, draft.request.prompt, draft.reply().tokens, 0.7)
        assert np.abs(expected.detach().numpy() - draft.logprobs).max() < 0.1
    groups = sampled_by(plain, random_groups(system=300))
    ours, theirs = (
        torch.cat([change.flatten().cpu() for change in sgd_step(one, objective(), groups)[0].values()])
        for one in (policy, policy_for(folder))
    )
    assert (ours - theirs).norm() < 0.1 * theirs.norm()
    assert [problem for variant, problem in fused.verdicts.items() if variant.width == 64] == [None] * 3


@needs_gpu
def test_a_run_on_the_gpu_keeps_flex_attention_with_lora_checkpointing_and_staleness(settings_for, models):
    settings = settings_for(
        model=models("qwen3", head_dim=64), device="cuda", precision="bfloat16", lora={"rank": 4}
    )
    settings["rollout"]["max_staleness"] = 1
    assert sapwood.train(**settings, update={"activation_checkpointing": True}).status == "finished"
    assert fused.verdicts and not any(fused.verdicts.values())
