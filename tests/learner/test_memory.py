"""What the update does when memory is short."""

import pytest
import torch

import sapwood
from sapwood.engines.tree_engine import TreeEngine
from sapwood.errors import RunFailed
from sapwood.learner import memory
from sapwood.models import policy as policy_module
from sapwood.models.policy import CausalPolicy
from support import runs, tiny


@pytest.fixture
def train(settings_for, tmp_path):
    def run(name, **changes):
        data = {"eval": None, "eval_fraction": 0}
        (line,) = runs.lines(
            sapwood.train(**settings_for(out=tmp_path / name, steps=1, data=data, **changes)).path
        )
        return line

    return run


def limit_memory(monkeypatch, tokens, with_checkpointing=None):
    """Makes a micro-batch of more tokens run out, as CUDA does. The first passes, to leave a gradient."""
    score, recompute, calls = CausalPolicy.score, policy_module.recompute_activations, []
    limits = [tokens]

    def scoring(policy, micro_batch, entropy=False):
        calls.append(micro_batch.size)
        if len(calls) > 1 and micro_batch.size > limits[-1]:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return score(policy, micro_batch, entropy)

    def recomputing(model):
        limits.append(with_checkpointing or tokens)
        recompute(model)

    monkeypatch.setattr(CausalPolicy, "score", scoring)
    monkeypatch.setattr(policy_module, "recompute_activations", recomputing)


@pytest.mark.parametrize("algorithm", [{"name": "grpo", "kl": 0.1}, {"name": "ppo"}])
def test_running_out_cuts_the_micro_batches_and_changes_no_gradient(train, monkeypatch, caplog, algorithm):
    changes = {"algorithm": algorithm, "update": {"pack_tokens": 64}}
    whole = train("whole", **changes)
    limit_memory(monkeypatch, 36)
    cut = train("cut", **changes)
    assert cut["grad_norm"] == pytest.approx(whole["grad_norm"], rel=1e-4)
    assert cut["update_passes"] > whole["update_passes"] and "goes on with update.pack_tokens" in caplog.text


def test_checkpointing_is_the_last_resort_and_then_the_settings_are_named(train, monkeypatch, caplog):
    changes = {"update": {"pack_tokens": 64}}
    whole = train("whole", **changes)
    limit_memory(monkeypatch, 5, with_checkpointing=1000)
    assert train("saved", **changes)["grad_norm"] == pytest.approx(whole["grad_norm"], rel=1e-4)
    assert "checkpointing is turned on, because the update ran out" in caplog.text
    limit_memory(monkeypatch, 5)
    with pytest.raises(
        RunFailed, match=r"set update.activation_checkpointing = true, lower rollout.max_tokens"
    ):
        train("failed", update={"pack_tokens": 64, "activation_checkpointing": False})


@pytest.mark.parametrize(("free", "is_on"), [(500_000, True), (10**9, False)])
def test_checkpointing_is_chosen_by_the_memory_there_is(train, monkeypatch, caplog, free, is_on):
    monkeypatch.setattr(memory, "free_memory", lambda device: free)
    train("run")
    assert ("checkpointing is turned on" in caplog.text) == is_on


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gpt2"])
def test_the_estimate_of_activations_is_near_what_autograd_keeps(models, architecture):
    model = tiny.plain_model(models(architecture))
    model.set_attn_implementation("sdpa")

    def kept_bytes(tokens):
        sizes = {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(torch.zeros(1, tokens, dtype=torch.long))
        return sum(sizes.values())

    assert 0.7 < memory.activation_bytes(model) / ((kept_bytes(200) - kept_bytes(100)) / 100) < 1.5


def test_a_sampler_that_runs_out_names_its_settings(train, monkeypatch):
    def step(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(TreeEngine, "step", step)
    with pytest.raises(RunFailed, match=r"Lower rollout\.cache_tokens"):
        train("run")
