"""Loads a model's weights, makes copies that share the frozen ones, and sets up gradient checkpointing."""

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
from sapwood.models.compact import settle_dtypes
from sapwood.models.config import LoraConfig
from sapwood.models.lora import add_lora
from sapwood.models.multimodal import is_multimodal, language_model, towers
from sapwood.models.quantized import quantize
from sapwood.utils.pretrained import model_folder

M = TypeVar("M", bound=nn.Module)


class _MissingWeights(BadInput):
    """The checkpoint lacks some weights of the class that it was loaded as."""


def load_causal(folder: Any, dtype: torch.dtype | str = torch.float32) -> Any:
    """Loads a causal language model. An image-and-text model is loaded whole, so that it exports whole."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if is_multimodal(config):
        try:
            return load_plain(folder, dtype, transformers.AutoModelForImageTextToText)
        except _MissingWeights:  # Some checkpoints have the whole config and only the text weights.
            if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
                raise
    return load_plain(folder, dtype, transformers.AutoModelForCausalLM)


def load_plain(folder: Any, dtype: torch.dtype | str, model_class: Any, **options: Any) -> Any:
    """Loads the folder as `model_class`, in eval mode. Missing or unreadable weights raise `BadInput`."""
    try:
        model, report = model_class.from_pretrained(
            folder,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            **options,
        )
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
        raise BadInput(f"model: the weights in {folder} cannot be loaded: {error}") from None
    if missing := sorted(report["missing_keys"]):
        raise _MissingWeights(f"model: {folder} lacks {len(missing)} of its weights, such as {missing[0]}")
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # The default kernel ignores the cap.
    return model.eval()


def load_model(
    name: str,
    lora: LoraConfig | None,
    dtype: torch.dtype,
    seed: int,
    load: Callable[..., Any] = load_causal,
    device: torch.device | None = None,
    frozen: bool = False,
) -> tuple[Any, Any]:
    """Loads a model for training, and returns it with peft's wrapper around it, or None without LoRA.

    Every trainable weight is float32. Layers that are quantized go straight to `device`.
    """
    compact = (dtype == torch.bfloat16 and (frozen or lora is not None)) or (lora and lora.quantize)
    model = load(model_folder(name, "model", weights=True), "auto" if compact else torch.float32)
    _widen_buffers(model, model)
    wrapper = None
    if lora is not None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            wrapper = add_lora(model, lora)
    for part in [model] if frozen else towers(model).values():
        part.requires_grad_(False)
    if lora is not None and lora.quantize:
        whole = [model.get_output_embeddings(), *towers(model).values()]
        left_out = {layer for part in whole for layer in part.modules()}
        if not quantize(model, left_out, device or torch.device("cpu")):
            raise BadInput(f"lora.quantize: {type(model).__name__} has no plain linear layer to quantize")
    if frozen and dtype == torch.bfloat16:  # Autocast would round these again in every pass.
        for layer in model.modules():
            if type(layer) is nn.Linear and layer is not model.get_output_embeddings():
                layer.weight.data = layer.weight.data.bfloat16()
    settle_dtypes(model)
    # The model is never in training mode: dropout would make the learner disagree with the sampler.
    return model.eval(), wrapper


def _widen_buffers(module: Any, owner: Any) -> None:
    """Converts the half-precision buffers of a module and its children to float32.

    A constant that no file holds, such as Gemma's embedding scale, was rounded when it was made. So `owner`,
    the nearest enclosing transformers model, computes it again.
    """
    owner = module if isinstance(module, transformers.PreTrainedModel) else owner
    half_precision = {
        key
        for key, buffer in module.named_buffers(recurse=False)
        if buffer.dtype in (torch.bfloat16, torch.float16)
    }
    for key in half_precision:
        setattr(module, key, getattr(module, key).float())
    if constants := half_precision & module._non_persistent_buffers_set:
        weightless = copy_with(module, lambda parameter: parameter.to("meta"))
        owner._init_weights(weightless)
        for key in constants:
            setattr(module, key, getattr(weightless, key))
    for child in module.children():
        _widen_buffers(child, owner)


def copy_with(module: M, convert: Callable[[nn.Parameter], Tensor]) -> M:
    """Returns a frozen deep copy of the module, in which each parameter is replaced by `convert` of it."""
    memo = {
        id(parameter): nn.Parameter(convert(parameter).detach(), requires_grad=False)
        for parameter in module.parameters()
    }
    return copy.deepcopy(module, memo)


def snapshot(module: M) -> M:
    """Returns a frozen copy that clones the trainable weights and shares the others with the original."""
    return copy_with(module, lambda parameter: parameter.clone() if parameter.requires_grad else parameter)


def blocks(model: Any) -> list[nn.Module]:
    """Returns the transformer blocks, taken to be the language model's largest `ModuleList`."""

    def size(layers: Any) -> int:
        return sum(parameter.numel() for parameter in layers.parameters())

    candidates = [module for module in language_model(model).modules() if isinstance(module, nn.ModuleList)]
    return list(max(candidates, key=size, default=[]))


def recompute_activations(model: Any) -> None:
    """Turns on gradient checkpointing for each of the model's blocks."""
    # The switch in transformers only works in training mode, which would turn dropout on.
    for block in blocks(model):
        block.forward = partial(_checkpointed, block.forward)


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
