"""Whole runs on a stand-in for a GPU, which fails when tensors of two devices meet and counts waits."""

import numpy as np
import pytest
import torch

import sapwood
from sapwood.engines.base import Request
from sapwood.engines.decoding import SequenceState
from sapwood.engines.local import LocalSampler
from sapwood.models.attention import layout
from support import flex, runs, tiny
from support.batches import objective, policy_for, random_groups, sampled_by, sgd_step
from support.second_device import NAME, SecondDevice

NO_EVALUATION = {"eval": None, "eval_fraction": 0}


def test_the_stand_in_fails_and_counts_as_a_gpu_does():
    class Careless(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 2)
        backward = staticmethod(lambda context, grad: grad * torch.ones(2))

    with SecondDevice() as device:
        there, here = torch.ones(2, device=NAME, requires_grad=True), torch.ones(2)
        for mistake in (
            lambda: there + here,
            lambda: here[there.long()],
            lambda: torch.cat([there[:1].exp(), torch.from_numpy(np.ones(1, np.float32))]),
            lambda: Careless.apply(there).sum().backward(),
        ):
            with pytest.raises(RuntimeError, match="two devices"):
                mistake()
        with pytest.raises(TypeError):
            there.detach().numpy()
        there * here.sum() + here.to(there.device, non_blocking=True)
        assert not device.waits
        there.sum().item(), there.cpu(), here.to(NAME), torch.as_tensor([1], device=NAME), there[[0]]
        assert len(device.waits) == 5


@pytest.fixture(autouse=True)
def as_on_cuda(monkeypatch):
    monkeypatch.setattr(layout, "_TILED_DEVICES", ("cpu",))
    flex.use(monkeypatch)


def own_loss(logprobs, advantages, episode_index):
    return -advantages * logprobs * (1 + episode_index % 2)


RUNS = {
    "GRPO with KL and entropy": {"algorithm": {"name": "grpo", "kl": 0.1, "entropy": 0.01, "epochs": 2}},
    "GSPO with LoRA and Muon": {
        "algorithm": {"name": "gspo"},
        "lora": {"rank": 2},
        "optimizer": {"name": "muon"},
    },
    "CISPO in bfloat16": {"algorithm": {"name": "cispo"}, "precision": "bfloat16"},
    "DAPO on a carried prompt": {"algorithm": {"name": "dapo"}, "update": {"pack_tokens": 16}},
    "Dr. GRPO with a loss of its own": {"algorithm": {"name": "dr_grpo", "loss": own_loss}},
    "PPO": {"algorithm": {"name": "ppo"}, "update": {"activation_checkpointing": True}},
    "DPO": {"algorithm": {"name": "dpo"}},
    "SFT": {"algorithm": {"name": "sft", "min_reward": 0}},
    "QLoRA": {"lora": {"rank": 2, "quantize": "nf4"}},
    "a hybrid": {"architecture": "hybrid"},
    "soft caps and a window": {"architecture": "gemma"},
    "plain batches": {"architecture": "alibi"},
}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_samples_trains_resumes_and_exports(settings_for, models, name):
    changes = dict(RUNS[name])
    data = {"train": ["a" * 300, "b" * 20], **NO_EVALUATION}
    model = models(changes.pop("architecture", "llama"))
    settings = settings_for(model=model, device=NAME, data=data, rollout={"max_tokens": 3}, **changes)
    with SecondDevice() as device:
        sapwood.train(**settings | {"steps": 1})
        run = sapwood.train(**settings | {"steps": 2})
    assert [line["optimizer_steps"] > 0 for line in runs.lines(run.path)] == [True, True]
    assert device.waits and runs.exported(run.path)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_sampling_pass_waits_once(models, precision):
    prompts = [np.arange(10, 80 + 3 * number) + number for number in range(5)]
    with SecondDevice() as device:
        sampler = LocalSampler(policy_for(models(), NAME, precision=precision), max_batch=64)
        device.waits.clear()
        sampler._step([SequenceState(Request(prompt, 4, 0.7, 0), str) for prompt in prompts], False)
        while sampler.engine.busy:
            sampler._step([], False)
    assert len(device.waits) == sampler.forward_passes == 4, device.waits


@pytest.mark.parametrize("algorithm", ["grpo", "gspo"])
def test_an_update_does_not_wait_for_its_micro_batches(models, algorithm):
    groups, waits = sampled_by(tiny.plain_model(models()), random_groups(prompts=6)), {}
    for pack_tokens in (10_000, 60):
        with SecondDevice() as device:
            policy = policy_for(models(), NAME, precision="bfloat16", pack_tokens=pack_tokens)
            device.waits.clear()
            passes = sgd_step(policy, objective(name=algorithm), groups)[1]["update_passes"]
        waits[passes] = [wait for wait in device.waits if wait != "the test"]
    assert len(waits) == 2 and waits[1] == waits[max(waits)] and len(waits[1]) <= 2, waits
