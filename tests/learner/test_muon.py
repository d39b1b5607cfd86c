import copy
import math

import peft
import pytest
import torch
from torch import nn

import sapwood
from sapwood.learner.optim.config import OptimizerConfig
from sapwood.learner.optim.orthogonalise import orthogonalise
from support import tiny


def in_float64(gradient):
    tall = gradient.shape[0] > gradient.shape[1]
    x = (gradient.T if tall else gradient).double()
    x = x / x.norm()
    for _ in range(5):
        s = x @ x.T
        x = 3.4445 * x + (-4.7750 * s + 2.0315 * s @ s) @ x
    return x.T if tall else x


def network(rows, columns):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(columns, rows), nn.Linear(rows, 3))


def set_gradients(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.grad = torch.randn(parameter.shape, generator=generator).to(parameter.dtype)


@pytest.mark.parametrize("shape", [(7, 5), (16, 16), (8, 96), (96, 8), (48, 128), (300, 310), (640, 290)])
@pytest.mark.parametrize("rank", [2, 200])
def test_iteration_matches_float64(shape, rank):
    torch.manual_seed(0)
    stack = (
        torch.randn(3, shape[0], rank)
        @ torch.randn(3, rank, shape[1])
        * torch.tensor([1e-9, 1, 1e4])[:, None, None]
    )
    for ours, matrix in zip(orthogonalise(stack, torch.float32), stack, strict=True):
        assert (ours - in_float64(matrix)).abs().max() < 1e-3


@pytest.mark.parametrize("shape", [(24, 40), (64, 16), (512, 520)])
@pytest.mark.parametrize(("scale", "theirs"), [("adamw", "match_rms_adamw"), ("original", "original")])
@pytest.mark.parametrize("nesterov", [True, False])
def test_agrees_with_torch(shape, scale, theirs, nesterov):
    model = network(*shape)
    twin, start = copy.deepcopy(model), model[0].weight.detach().clone()
    ours = sapwood.Muon(model, lr=0.01, adamw_lr=0.003, weight_decay=0.1, scale=scale, nesterov=nesterov)
    references = [
        torch.optim.Muon([twin[0].weight], lr=0.01, weight_decay=0.1, adjust_lr_fn=theirs, nesterov=nesterov),
        torch.optim.AdamW(list(twin.parameters())[1:], lr=0.003, weight_decay=0.1),
    ]
    for step in range(2):
        set_gradients(model, step)
        set_gradients(twin, step)
        for optimizer in (ours, *references):
            optimizer.step()
    assert (model[0].weight - twin[0].weight).norm() < 0.03 * (twin[0].weight - start).norm()
    for own, other in list(zip(model.parameters(), twin.parameters(), strict=True))[1:]:
        torch.testing.assert_close(own, other)


def test_bfloat16_momentum_follows_the_formula_and_survives_a_reload():
    model = network(8, 8).bfloat16()
    optimizer = sapwood.Muon(model, lr=0.01, momentum=0.9, nesterov=False)
    for expected in (0.1, 0.19):
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        assert optimizer.state[model[0].weight]["momentum_buffer"].float() == pytest.approx(
            expected, rel=0.01
        )
        saved, optimizer = optimizer.state_dict(), sapwood.Muon(model)
        optimizer.load_state_dict(saved)


def test_a_zero_gradient_stays_zero():
    model = network(7, 5)
    start = model[0].weight.detach().clone()
    model[0].weight.grad = torch.zeros(7, 5)
    sapwood.Muon(model, lr=1).step()
    assert torch.equal(model[0].weight, start)


@pytest.mark.parametrize("shape", [(64, 64), (16, 256), (256, 16), (8, 576)])
def test_update_size_is_within_a_third_of_adamws_usual_fifth(shape):
    model = network(*shape)
    start = model[0].weight.detach().clone()
    set_gradients(model, 0)
    sapwood.Muon(model, lr=1).step()
    assert (model[0].weight - start).square().mean().sqrt().item() == pytest.approx(0.2, rel=1 / 3)


@pytest.mark.parametrize("architecture", ["gpt2", "qwen3", "llama", "hybrid"])
def test_routing(models, architecture):
    model = tiny.plain_model(models(architecture))
    groups = sapwood.Muon(model).param_groups
    assert sorted(id(p) for group in groups for p in group["params"]) == sorted(map(id, model.parameters()))
    muon = {id(p) for group in groups if group["muon"] for p in group["params"]}
    for name, parameter in model.named_parameters():
        edge = any(word in name for word in ("wte", "wpe", "embed", "lm_head"))
        assert (id(parameter) in muon) == (parameter.ndim == 2 and not edge), name


def test_adapters_on_the_edges_go_to_adamw(models):
    settings = peft.LoraConfig(target_modules=["embed_tokens", "lm_head", "q_proj"])
    model = peft.get_peft_model(tiny.plain_model(models()), settings)
    muon = {id(p) for group in sapwood.Muon(model).param_groups if group["muon"] for p in group["params"]}
    assert muon == {id(p) for name, p in model.named_parameters() if "q_proj.lora" in name}


def test_experts_are_orthogonalised_one_by_one_and_conv1d_is_transposed(models):
    for architecture, word in (("experts", "experts.down_proj"), ("gpt2", "c_fc.weight")):
        model = tiny.plain_model(models(architecture))
        weight = next(p for name, p in model.named_parameters() if word in name)
        start = weight.detach().clone()
        set_gradients(model, 0)
        sapwood.Muon(model, lr=1, scale="original").step()
        scale = math.sqrt(2 if architecture == "experts" else 4)  # outputs over inputs
        expected = [scale * in_float64(matrix) for matrix in weight.grad.reshape(-1, *weight.shape[-2:])]
        assert (start - weight - torch.stack(expected).reshape(weight.shape)).abs().max() < 1e-3


def test_parameters_instead_of_a_model_are_refused():
    with pytest.raises(TypeError, match="takes the model"):
        sapwood.Muon(network(4, 4).parameters())


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.85355, 0.5, 0.14645]),
    ],
)
def test_schedules(schedule, factors):
    config = OptimizerConfig(schedule=schedule, warmup_steps=2)
    assert [config.lr_factor(step, 6) for step in range(1, 7)] == pytest.approx(factors, abs=1e-5)
