"""Loads the weights, and makes copies that share what is frozen."""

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
from sapwood.utils.pretrained import locate

M = TypeVar("M", bound=nn.Module)


class _MissingWeights(BadInput):
    pass


def load_causal(folder: Any, dtype: torch.dtype | str = torch.float32) -> Any:
    """An image-and-text model is loaded whole, so that it can be exported whole."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if is_multimodal(config):
        try:
            return load_plain(folder, dtype, transformers.AutoModelForImageTextToText)
        except _MissingWeights:  # some checkpoints keep the whole config, and only the text weights
            if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
                raise
    return load_plain(folder, dtype, transformers.AutoModelForCausalLM)


def load_plain(folder: Any, dtype: torch.dtype | str, kind: Any, **options: Any) -> Any:
    try:
        model, report = kind.from_pretrained(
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
        model.set_attn_implementation("eager")  # the default kernel leaves the cap out
    return model.eval()


def load_model(
    name: str, lora: LoraConfig | None, dtype: torch.dtype, seed: int, load: Callable[..., Any] = load_causal
) -> tuple[Any, Any]:
    """The model, and peft's wrapper around it if there is one. Whatever trains is float32."""
    compact = lora is not None and dtype == torch.bfloat16
    model = load(locate(name, "model", weights=True), "auto" if compact else torch.float32)
    _widen_buffers(model, model)
    wrapper = None
    if lora is not None:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            wrapper = add_lora(model, lora)
    for tower in towers(model).values():
        tower.requires_grad_(False)
    settle_dtypes(model)
    # Never in training mode: dropout would make the learner disagree with the sampler.
    return model.eval(), wrapper


def _widen_buffers(module: Any, owner: Any) -> None:
    """A constant that no file holds, such as Gemma's embedding scale, was rounded, and is computed again."""
    owner = module if isinstance(module, transformers.PreTrainedModel) else owner
    narrow = {
        key
        for key, buffer in module.named_buffers(recurse=False)
        if buffer.dtype in (torch.bfloat16, torch.float16)
    }
    for key in narrow:
        setattr(module, key, getattr(module, key).float())
    if constants := narrow & module._non_persistent_buffers_set:
        hollow = copy_with(module, lambda parameter: parameter.to("meta"))
        owner._init_weights(hollow)
        for key in constants:
            setattr(module, key, getattr(hollow, key))
    for child in module.children():
        _widen_buffers(child, owner)


def copy_with(module: M, convert: Callable[[nn.Parameter], Tensor]) -> M:
    """A frozen copy of the structure, which holds `convert` of each parameter."""
    memo = {id(p): nn.Parameter(convert(p).detach(), requires_grad=False) for p in module.parameters()}
    return copy.deepcopy(module, memo)


def snapshot(module: M) -> M:
    return copy_with(module, lambda parameter: parameter.clone() if parameter.requires_grad else parameter)


def blocks(model: Any) -> list[nn.Module]:
    """The language model's repeated layers."""
    lists = [module for module in language_model(model).modules() if isinstance(module, nn.ModuleList)]
    return list(max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()), default=[]))


def recompute_activations(model: Any) -> None:
    # The switch in transformers only works in training mode, which would turn dropout on.
    for block in blocks(model):
        block.forward = partial(_checkpointed, block.forward)


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
