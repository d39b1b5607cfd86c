"""QLoRA, and exports in bfloat16."""

import re

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import sapwood
from sapwood.errors import BadInput
from sapwood.models.config import LoraConfig
from sapwood.models.loading import load_model
from sapwood.models.quantized import Nf4Linear, bitsandbytes
from support import runs, tiny

QLORA = {"rank": 4, "quantize": "nf4"}
IDS = torch.arange(5, 25)[None]


def test_layers_take_under_a_third_and_equal_their_dequantized_weights(models):
    folder = models(dtype=torch.bfloat16)
    model, _ = load_model(folder, LoraConfig(**QLORA), torch.float32, seed=0)
    plain, library = tiny.plain_model(folder), bitsandbytes().functional
    layers = [layer for layer in plain.model.layers.modules() if isinstance(layer, torch.nn.Linear)]
    for layer in layers:
        layer.weight.data = library.dequantize_4bit(
            *library.quantize_4bit(layer.weight.data, quant_type="nf4")
        )
    quantized = [layer for layer in model.modules() if isinstance(layer, Nf4Linear)]
    size = sum(one.nbytes for layer in quantized for one in layer.parameters())
    assert len(quantized) == len(layers) and size < sum(2 * layer.weight.numel() for layer in layers) / 3

    gradients = []
    for one in (model, plain):
        embedded = one.get_input_embeddings()(IDS).detach().requires_grad_()
        one(inputs_embeds=embedded).logits.square().sum().backward()
        gradients.append(embedded.grad)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("architecture", "precision", "gap"),
    [
        ("llama", "float32", 1e-5),
        ("qwen3", "bfloat16", 0.03),
        ("head_bias", "float32", 1e-5),
        ("hybrid", "float32", 1e-4),
    ],
)
def test_sampler_and_learner_agree_and_the_export_has_the_original_weights(
    settings_for, models, tmp_path, architecture, precision, gap
):
    folder = models(architecture)
    settings = settings_for(model=folder, lora=QLORA, precision=precision, steps=2, algorithm={"kl": 0.1})
    run = sapwood.train(**settings)
    assert all(line["logprob_gap"] < gap and line["grad_norm"] > 0 for line in runs.lines(run.path))
    assert runs.command("export", run.path, tmp_path / "adapter", "--adapter") == 0
    with_adapter = peft.PeftModel.from_pretrained(tiny.plain_model(folder), tmp_path / "adapter")
    logits = tiny.plain_model(run.model_path)(IDS).logits
    torch.testing.assert_close(logits, with_adapter(IDS).logits, atol=1e-4, rtol=0)
    assert (logits - tiny.plain_model(folder)(IDS).logits).abs().max() > 0.01
    assert "in 4 bits" in (run.model_path / "README.md").read_text()


def test_what_cannot_be_quantized_is_refused(settings_for, models):
    with pytest.raises(BadInput, match="no plain linear layer"):
        sapwood.train(**settings_for(model=models("gpt2"), lora=QLORA))
    with pytest.raises(BadInput, match="does not work with several learners"):
        sapwood.train(**settings_for(lora=QLORA, cluster={"learners": 2}))


@pytest.mark.parametrize("lora", [None, QLORA])
def test_an_export_in_bfloat16_reports_its_effect(settings_for, tmp_path, capsys, lora):
    run = sapwood.train(**settings_for(steps=1, lora=lora, optimizer={"lr": 1e-5}))
    assert runs.command("export", run.path, tmp_path / "half", "--bfloat16") == 0
    report = capsys.readouterr().out
    rounded = load_file(tmp_path / "half" / "model.safetensors")
    assert rounded.keys() == runs.exported(run.path).keys()
    assert all(
        torch.equal(rounded[name], weight.bfloat16()) for name, weight in runs.exported(run.path).items()
    )
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "half").dtype == torch.bfloat16
    exact, half = (tiny.plain_model(path)(IDS).logits for path in (run.model_path, tmp_path / "half"))
    stated = float(re.search(r"moved the logits by (\S+) on average", report)[1])
    assert stated == pytest.approx(float((exact - half).abs().mean()), rel=0.5) and "may be lost" in report
