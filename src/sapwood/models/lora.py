"""Puts a new or an existing LoRA adapter on a model's text layers."""

import re
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from sapwood.errors import BadInput
from sapwood.models.compact import CompactLinear
from sapwood.models.config import LoraConfig
from sapwood.models.multimodal import text_only_name, towers
from sapwood.utils.pretrained import locate

PLAIN_LINEAR = (nn.Linear, CompactLinear)
_MAMBA = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def is_plain_lora(module: nn.Module) -> bool:
    base = type(getattr(module, "base_layer", None))
    return base in PLAIN_LINEAR and not getattr(module, "lora_variant", True)


def _lora_forward(layer: Any, x: Tensor) -> Tensor:
    """peft's would scale and add the wide output, in two more passes over it each way."""
    rows = x.flatten(0, -2)
    if not torch.is_autocast_enabled(x.device.type):
        rows = rows.float()  # a model may have cast it to the dtype of the frozen weight
    result, narrow = layer.base_layer(rows), layer.lora_A["default"](rows) * layer.scaling["default"]
    result.addmm_(narrow, layer.lora_B["default"].weight.T.to(result.dtype))
    return result.unflatten(0, x.shape[:-1])


def add_lora(model: Any, lora: LoraConfig) -> Any:
    """Changes the model in place, and returns peft's wrapper around it."""
    try:
        if lora.adapter:
            wrapper = _load_adapter(model, locate(lora.adapter, "lora.adapter", weights=True))
        else:
            wrapper = _new_adapter(model, lora)
    except (ValueError, RuntimeError, OSError, SafetensorError) as error:
        raise BadInput(f"lora: {error}") from None
    for module in model.modules():
        if is_plain_lora(module) and module.lora_B["default"].bias is None:
            module.forward = partial(_lora_forward, module)
    return wrapper


def _new_adapter(model: Any, lora: LoraConfig) -> Any:
    import peft

    names = [name for name, _ in model.named_modules()]
    targets = _in_whole_model(lora.targets or (), names)
    for target in targets:
        if not any(_ends_with(name, target) for name in names):
            raise ValueError(f"targets: the model has no module called `{target}`")
    left_out = [*towers(model), *_routers(model)]
    if not targets and model.config.model_type in _MAMBA:
        # peft refuses these, since Mamba's kernels read their weights and would miss the adapter.
        left_out += [name for name in names if _ends_with(name, "out_proj")]
    rank = lora.rank or 8
    settings = peft.LoraConfig(
        r=rank,
        lora_alpha=lora.alpha or 2 * rank,
        target_modules=targets or "all-linear",
        exclude_modules=_pattern(left_out),
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in model.modules()),
        task_type="CAUSAL_LM" if hasattr(model, "prepare_inputs_for_generation") else None,
    )
    return peft.get_peft_model(model, settings)


def _load_adapter(model: Any, folder: Path) -> Any:
    import peft

    settings = peft.PeftConfig.from_pretrained(folder)
    if settings.peft_type != peft.PeftType.LORA:
        raise ValueError(f"{folder} is not a LoRA adapter")
    if not (pattern := _pattern(towers(model))) or not _is_text_only(folder):
        return peft.PeftModel.from_pretrained(model, folder, is_trainable=True)
    # It was trained on the language model alone. peft would find none of its weights, and only warn.
    names = [name for name, _ in model.named_modules() if not re.fullmatch(pattern, name)]
    if isinstance(targets := settings.target_modules, str):
        targets = [name for name in names if re.fullmatch(targets, text_only_name(name))]
    settings.target_modules = set(_in_whole_model(targets or (), names))
    settings.exclude_modules = settings.exclude_modules or pattern
    renamed = {rf"^{re.escape(text_only_name(name))}\.": f"{name}." for name in reversed(names)}
    return peft.PeftModel.from_pretrained(
        model, folder, is_trainable=True, config=settings, key_mapping=renamed
    )


def _is_text_only(adapter: Path) -> bool:
    names = list(safe_open(adapter / "adapter_model.safetensors", "pt").keys())
    return all(text_only_name(name) == name for name in names)


def _routers(model: nn.Module) -> list[str]:
    """Linear layers that also choose experts, as Llama 4's do. peft cannot add to what they return."""
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear)
        and hasattr(module, "num_experts")
        and not isinstance(module(module.weight.new_zeros(1, module.in_features)), Tensor)
    ]


def _pattern(modules: Collection[str]) -> str | None:
    """Matches these modules and all that they hold."""
    names = "|".join(map(re.escape, modules))
    return rf"({names})(\..*)?" if names else None


def _ends_with(name: str, target: str) -> bool:
    return f".{name}".endswith(f".{target}")


def _in_whole_model(targets: Collection[str], names: Collection[str]) -> list[str]:
    """A target may be named as it is in the language model alone."""
    found = []
    for target in targets:
        if any(_ends_with(name, target) for name in names):
            found.append(target)
        else:
            found += [name for name in names if _ends_with(text_only_name(name), target)] or [target]
    return found
