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
from sapwood.models.quantized import Nf4Linear, bitsandbytes, has_bitsandbytes
from sapwood.utils.pretrained import model_folder

PLAIN_LINEAR = (nn.Linear, CompactLinear, Nf4Linear)
_MAMBA = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def is_plain_lora(module: nn.Module) -> bool:
    """Returns whether the module is ordinary LoRA on a linear layer, and not a variant such as DoRA."""
    base = type(getattr(module, "base_layer", None))
    return base in PLAIN_LINEAR and not getattr(module, "lora_variant", True)


def largest_rank(model: nn.Module) -> int | None:
    """Returns the adapter's largest rank, or None unless it is ordinary LoRA on hidden layers alone."""
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "base_layer")]
    others = [name for name, one in model.named_parameters() if one.requires_grad and "lora_" not in name]
    head = model.get_output_embeddings()  # type: ignore[operator]
    if not layers or others or head in layers or not all(map(is_plain_lora, layers)):
        return None
    settings: Any = model.peft_config["default"]  # type: ignore[index]
    if settings.lora_bias or settings.init_lora_weights not in (True, False, "gaussian"):
        return None  # vLLM refuses these. Some kinds of initialisation change the base weights.
    return max(layer.r["default"] for layer in layers)


def _lora_forward(layer: Any, x: Tensor) -> Tensor:
    """Computes a LoRA layer with one fused multiply-add.

    peft's own forward scales and adds the wide output, which takes two more passes over it in each direction.
    """
    rows = x.flatten(0, -2)
    if not torch.is_autocast_enabled(x.device.type):
        rows = rows.float()  # The model may have cast it to the dtype of the frozen weight.
    result = layer.base_layer(rows)
    low_rank = layer.lora_A["default"](rows) * layer.scaling["default"]
    result.addmm_(low_rank, layer.lora_B["default"].weight.T.to(result.dtype))
    return result.unflatten(0, x.shape[:-1])


def add_lora(model: Any, lora: LoraConfig) -> Any:
    """Adds the adapter to the model in place, and returns peft's wrapper around the model."""
    if lora.quantize or has_bitsandbytes():
        bitsandbytes()  # Otherwise peft would import it, and it would download a program.
    try:
        if lora.adapter:
            wrapper = _load_adapter(model, model_folder(lora.adapter, "lora.adapter", weights=True))
        else:
            wrapper = _new_adapter(model, lora)
    except (ValueError, RuntimeError, OSError, SafetensorError) as error:
        raise BadInput(f"lora: {error}") from None
    for module in model.modules():
        if is_plain_lora(module) and module.lora_B["default"].bias is None:
            module.forward = partial(_lora_forward, module)
    return wrapper


def _new_adapter(model: Any, lora: LoraConfig) -> Any:
    """Adds a freshly initialised adapter, which leaves out any image towers and expert routers."""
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
    """Loads a saved adapter for further training, even one that was trained on the text model alone."""
    import peft

    settings = peft.PeftConfig.from_pretrained(folder)
    if settings.peft_type != peft.PeftType.LORA:
        raise ValueError(f"{folder} is not a LoRA adapter")
    tower_pattern = _pattern(towers(model))
    if not tower_pattern or not _is_text_only(folder):
        return peft.PeftModel.from_pretrained(model, folder, is_trainable=True)
    # The adapter was trained on the language model alone. Unless its weights are renamed, peft would find
    # none of them, and only warn.
    names = [name for name, _ in model.named_modules() if not re.fullmatch(tower_pattern, name)]
    targets = settings.target_modules
    if isinstance(targets, str):
        targets = [name for name in names if re.fullmatch(targets, text_only_name(name))]
    settings.target_modules = set(_in_whole_model(targets or (), names))
    settings.exclude_modules = settings.exclude_modules or tower_pattern
    renamed = {rf"^{re.escape(text_only_name(name))}\.": f"{name}." for name in reversed(names)}
    return peft.PeftModel.from_pretrained(
        model, folder, is_trainable=True, config=settings, key_mapping=renamed
    )


def _is_text_only(adapter: Path) -> bool:
    """Returns whether the adapter's weights are named as in a model that has no image part."""
    names = list(safe_open(adapter / "adapter_model.safetensors", "pt").keys())
    return all(text_only_name(name) == name for name in names)


def _routers(model: nn.Module) -> list[str]:
    """Returns the names of linear layers that also choose experts, as Llama 4's do.

    peft cannot adapt them, because they return more than one tensor.
    """
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear)
        and hasattr(module, "num_experts")
        and not isinstance(module(module.weight.new_zeros(1, module.in_features)), Tensor)
    ]


def _pattern(modules: Collection[str]) -> str | None:
    """Returns a regular expression for the names of these modules and all inside them, or None for none."""
    names = "|".join(map(re.escape, modules))
    return rf"({names})(\..*)?" if names else None


def _ends_with(name: str, target: str) -> bool:
    return f".{name}".endswith(f".{target}")


def _in_whole_model(targets: Collection[str], names: Collection[str]) -> list[str]:
    """Translates LoRA targets that are named as in the language model alone to the whole model's names.

    A target that matches nothing either way is returned unchanged.
    """
    translated = []
    for target in targets:
        if any(_ends_with(name, target) for name in names):
            translated.append(target)
        else:
            matches = [name for name in names if _ends_with(text_only_name(name), target)]
            translated += matches or [target]
    return translated
