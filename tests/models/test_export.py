import json
import subprocess
import sys

import peft
import pytest
import torch
import transformers

from sapwood.errors import BadInput, RunFailed
from sapwood.models import export
from sapwood.models.config import LoraConfig
from support import tiny
from support.batches import episode, objective, policy_for, random_groups, sampled_by, sgd_step, turn

CONTEXT, SAMPLED = [4, 5, 6], [7, 8, 9]


def trained(folder, **options):
    policy = policy_for(folder, **options)
    sgd_step(policy, objective(), sampled_by(tiny.plain_model(folder), random_groups()))
    return policy


def live(policy):
    return policy.score(policy.pack([episode(turn(CONTEXT, SAMPLED))])[0]).logprobs.detach()


@pytest.mark.parametrize(
    ("architecture", "lora"),
    [
        ("qwen3", None),
        ("gemma", None),
        ("experts", None),
        ("hybrid", LoraConfig()),
        ("gpt2", LoraConfig()),
        ("qwen3", LoraConfig(targets=["embed_tokens", "lm_head", "q_proj"])),
    ],
)
def test_the_export_is_the_trained_policy(models, tmp_path, architecture, lora):
    policy = trained(models(architecture), lora=lora)
    before = live(policy)
    policy.export(tmp_path)
    torch.testing.assert_close(
        tiny.plain_logprobs(tiny.plain_model(tmp_path), CONTEXT, SAMPLED), before, atol=1e-4, rtol=0
    )
    assert (
        tiny.plain_logprobs(tiny.plain_model(models(architecture)), CONTEXT, SAMPLED) - before
    ).abs().max() > 1e-3
    assert torch.equal(live(policy), before)


def test_a_process_with_only_transformers_loads_it(models, tmp_path):
    policy = trained(models(), lora=LoraConfig())
    policy.export(tmp_path)
    script = f"""
import json, sys
sys.modules["sapwood"] = None
import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
words = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
value = model(torch.tensor([{CONTEXT}])).logits[0, -1].log_softmax(0)[{SAMPLED[0]}].item()
print(json.dumps([value, words.chat_template, words.eos_token_id, model.generation_config.eos_token_id]))
"""
    result = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, text=True, check=True
    )
    assert json.loads(result.stdout) == [
        pytest.approx(live(policy)[0].item(), abs=1e-4),
        tiny.CHATML,
        tiny.END,
        tiny.END,
    ]
    assert not list(tmp_path.glob("adapter*"))


def test_an_adapter_loads_in_peft_and_can_be_trained_further(models, tmp_path):
    policy = trained(models(), lora=LoraConfig(rank=4, alpha=8))
    policy.export(tmp_path, adapter=True)
    saved = json.loads((tmp_path / "adapter_config.json").read_text())
    assert (saved["r"], saved["lora_alpha"]) == (4, 8)
    loaded = peft.PeftModel.from_pretrained(tiny.plain_model(models()), tmp_path)
    torch.testing.assert_close(tiny.plain_logprobs(loaded, CONTEXT, SAMPLED), live(policy))

    again = policy_for(models(), lora=LoraConfig(adapter=str(tmp_path)))
    again.keep_reference()
    gradient, metrics = sgd_step(again, objective(kl=0.1), sampled_by(loaded, random_groups()))
    assert metrics["kl"] == 0 and metrics["logprob_gap"] < 1e-5
    assert gradient and all(value.abs().max() > 0 for value in gradient.values())


def test_bfloat16_compute_exports_small_steps_whole(models, tmp_path):
    folder = models(dtype=torch.bfloat16)
    policy = policy_for(folder, lora=LoraConfig(), precision="bfloat16")
    assert {p.dtype for p in policy.model.parameters() if p.requires_grad} == {torch.float32}
    assert torch.bfloat16 in {p.dtype for p in policy.model.parameters()}
    for name, parameter in policy.model.named_parameters():
        if "lora_B" in name:
            parameter.data.fill_(1e-5)
    policy.export(tmp_path)
    base, merged = (
        transformers.AutoModelForCausalLM.from_pretrained(one).model.layers[0].mlp.up_proj.weight
        for one in (folder, tmp_path)
    )
    assert (merged != base).float().mean() > 0.95


def test_a_wrong_export_is_caught(models, tmp_path, monkeypatch):
    policy = trained(models(), lora=LoraConfig())
    monkeypatch.setattr(export, "_merged", lambda _: tiny.plain_model(models()))
    with pytest.raises(RunFailed, match="differ from the live policy"):
        policy.export(tmp_path)


def test_a_misspelt_lora_target_is_refused(models):
    with pytest.raises(BadInput, match="v_prjo"):
        policy_for(models(), lora=LoraConfig(targets=["q_proj", "v_prjo"]))
