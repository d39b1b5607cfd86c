"""Loads the weights, adds LoRA, and makes copies that share what is frozen."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sapwood.errors import BadInput
from sapwood.policies.causal.config import LoraConfig
from sapwood.pretrained import locate

M = TypeVar("M", bound=nn.Module)


class CompactLinear(nn.Linear):
    """A frozen layer that stays in the bfloat16 of its file, and still computes in float32 when asked."""

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            return super().forward(x)
        return nn.functional.linear(x, self.weight.float(), self.bias)


PLAIN_LINEAR = (nn.Linear, CompactLinear)


def is_plain_lora(module: nn.Module) -> bool:
    base = type(getattr(module, "base_layer", None))
    return base in PLAIN_LINEAR and not getattr(module, "lora_variant", True)


def _lora_forward(layer: Any, x: Tensor) -> Tensor:
    """peft's would scale and add the wide output, in two more passes over it each way."""
    rows = x.flatten(0, -2)
    result, narrow = layer.base_layer(rows), layer.lora_A["default"](rows) * layer.scaling["default"]
    result.addmm_(narrow, layer.lora_B["default"].weight.T.to(result.dtype))
    return result.unflatten(0, x.shape[:-1])


def load_plain(
    folder: Any, dtype: torch.dtype | str = torch.float32, kind: Any = None, **options: Any
) -> Any:
    try:
        model, report = (kind or transformers.AutoModelForCausalLM).from_pretrained(
            folder,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            **options,
        )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise BadInput(f"model: the weights in {folder} cannot be loaded: {error}") from None
    if missing := sorted(report["missing_keys"]):
        raise BadInput(f"model: {folder} lacks {len(missing)} of its weights, such as {missing[0]}")
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # the default kernel leaves the cap out
    return model.eval()


def load_model(
    name: str, lora: LoraConfig | None, dtype: torch.dtype, seed: int, load: Callable[..., Any] = load_plain
) -> tuple[Any, Any]:
    """The model, and peft's wrapper around it if there is one. Whatever trains is float32."""
    compact = lora is not None and dtype == torch.bfloat16
    model = load(locate(name, "model", weights=True), "auto" if compact else torch.float32)
    wrapper = None
    if lora is not None:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            wrapper = _add_lora(model, lora)
    embeddings = model.get_input_embeddings().weight
    for module in model.modules():
        if is_plain_lora(module) and module.lora_B["default"].bias is None:
            module.forward = partial(_lora_forward, module)
        for key, parameter in module.named_parameters(recurse=False):
            frozen_half = not parameter.requires_grad and parameter.dtype == torch.bfloat16
            if type(module) is nn.Linear and key == "weight" and frozen_half and parameter is not embeddings:
                module.__class__ = CompactLinear
            else:
                # A copy, even at float32: the loaded tensor may map the file, at any alignment.
                parameter.data = parameter.data.to(torch.float32, copy=True)
    # Never in training mode: dropout would make the learner disagree with the sampler.
    return model.eval(), wrapper


def _add_lora(model: Any, lora: LoraConfig) -> Any:
    import peft

    try:
        if lora.adapter:
            folder = locate(lora.adapter, "lora.adapter", weights=True)
            if peft.PeftConfig.from_pretrained(folder).peft_type != peft.PeftType.LORA:
                raise ValueError(f"{lora.adapter} is not a LoRA adapter")
            return peft.PeftModel.from_pretrained(model, folder, is_trainable=True)
        rank = lora.rank or 8
        settings = peft.LoraConfig(
            r=rank,
            lora_alpha=lora.alpha or 2 * rank,
            target_modules=lora.targets or "all-linear",
            fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in model.modules()),
            task_type="CAUSAL_LM" if hasattr(model, "prepare_inputs_for_generation") else None,
        )
        names = [name for name, _ in model.named_modules()]
        for target in lora.targets or ():
            if not any(f".{name}".endswith(f".{target}") for name in names):
                raise ValueError(f"targets: the model has no module called `{target}`")
        return peft.get_peft_model(model, settings)
    except (ValueError, RuntimeError, OSError) as error:
        raise BadInput(f"lora: {error}") from None


def copy_with(module: M, convert: Callable[[nn.Parameter], Tensor]) -> M:
    """A frozen copy of the structure, which holds `convert` of each parameter."""
    memo = {id(p): nn.Parameter(convert(p).detach(), requires_grad=False) for p in module.parameters()}
    return copy.deepcopy(module, memo)


def snapshot(module: M) -> M:
    return copy_with(module, lambda parameter: parameter.clone() if parameter.requires_grad else parameter)


def blocks(model: Any) -> list[nn.Module]:
    """The model's repeated layers."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return list(max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()), default=[]))


def recompute_activations(model: Any) -> None:
    # The switch in transformers only works in training mode, which would turn dropout on.
    for block in blocks(model):
        block.forward = partial(_checkpointed, block.forward)


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
