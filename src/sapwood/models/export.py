"""Writes the policy as an ordinary transformers model or peft adapter, and checks it by loading it again."""

import math
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from sapwood.errors import BadInput, Diverged, RunFailed
from sapwood.models.compact import CompactLinear
from sapwood.models.files import ModelFiles
from sapwood.models.loading import copy_with
from sapwood.models.network import Network, disagreement
from sapwood.models.quantized import restore
from sapwood.utils.pretrained import model_folder

EXPORT_TOLERANCE = 1e-3
_TEXT = "A grower plants 48 young trees in 6 rows. How many stand in each row? 48 / 6 = 8, so eight do."


def with_original_weights(live: Network, wrapper: Any, files: ModelFiles) -> tuple[Any, Any]:
    """Returns a copy of a quantized policy and its wrapper on the CPU, with the base model's own weights.

    An adapter that was merged into 4-bit weights would be rounded away.
    """
    copies: Any = copy_with(nn.ModuleList([live, wrapper]), lambda parameter: parameter.cpu()).cpu()
    network, wrapper = copies
    restore(network.model, files.load(model_folder(files.name, "model", weights=True), "auto"), CompactLinear)
    return network, wrapper


def export_model(
    live: Network, wrapper: Any, files: ModelFiles, folder: Path, adapter: bool, bfloat16: bool = False
) -> None:
    """Writes the adapter alone, or else the whole model with any adapter merged in, and the tokenizer.

    `wrapper` is peft's wrapper around the model, or None if all weights were trained.
    """
    if adapter and wrapper is None:
        raise BadInput("this run trained all the weights, so it has no adapter to export")
    with live.own_attention():
        if adapter:
            wrapper.peft_config["default"].base_model_name_or_path = files.name
            weights = wrapper.state_dict()
            if bfloat16:
                weights = {name: one.bfloat16() if "lora_" in name else one for name, one in weights.items()}
            wrapper.save_pretrained(folder, save_embedding_layers=False, state_dict=weights)
        else:
            model = live.model if wrapper is None else _merged(wrapper)
            if bfloat16:  # This is not the default, since rounding undoes the smallest steps of training.
                model = _rounded(model)
            _declare_dtype(model.config, torch.bfloat16 if bfloat16 else torch.float32)
            model.save_pretrained(folder)
    files.tokenizer.save_pretrained(folder)
    for name, content in files.processor.items():
        (folder / name).write_bytes(content)


def _declare_dtype(config: Any, dtype: torch.dtype) -> None:
    """Sets the dtype in a config and its sub-configs, since each part loads in the dtype of its own."""
    config.dtype = dtype
    for key in config.sub_configs:
        if (part := getattr(config, key, None)) is not None:
            _declare_dtype(part, dtype)


def _rounded(model: Any) -> Any:
    """Returns a copy in bfloat16 on the CPU, apart from weights that the model's class keeps in float32."""
    patterns = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    exact = {id(one) for name, one in model.named_parameters() if any(part in name for part in patterns)}
    return copy_with(model, lambda one: one.to("cpu", one.dtype if id(one) in exact else torch.bfloat16))


def _merged(wrapper: Any) -> Any:
    """Returns a float32 copy of the model on the CPU, with its LoRA adapter merged into the weights."""
    copy = copy_with(wrapper, lambda parameter: parameter.to("cpu", torch.float32, copy=True))
    model = copy.get_base_model()
    head = model.get_output_embeddings()
    embeddings = model.get_input_embeddings()
    if any(hasattr(layer, "base_layer") or hasattr(layer, "modules_to_save") for layer in (head, embeddings)):
        # Head and embeddings have moved apart, so one tied matrix can no longer hold both.
        layer = getattr(head, "base_layer", getattr(head, "original_module", head))
        layer.weight = nn.Parameter(layer.weight.clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return copy.merge_and_unload()


def prove_export(live: Network, files: ModelFiles, folder: Path, adapter: bool) -> None:
    """Loads the export, and raises `RunFailed` if its logits or tokenizer differ from the live policy's."""
    model = files.load(model_folder(files.name, "model", weights=True) if adapter else folder)
    if adapter:
        import peft

        model = peft.PeftModel.from_pretrained(model, folder).get_base_model().eval()
    exported = type(live)(model, live.vocabulary)
    live_logits = live.own_logits()
    gap = disagreement(exported.own_logits(), live_logits)
    if not live_logits.isfinite().all():
        raise Diverged("the policy's logits are not finite")
    if gap > EXPORT_TOLERANCE:
        raise RunFailed(f"the export's logits differ from the live policy's by {gap:.2g} of their size")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=files.trusted)
    for name in ("chat_template", "eos_token_id"):
        if getattr(tokenizer, name) != getattr(files.tokenizer, name):
            raise RunFailed(f"the export's tokenizer has another {name} than the policy's")


def rounding_effect(live: Network, files: ModelFiles, folder: Path) -> tuple[float, float]:
    """Returns how far a rounded export's logits are from the live policy's, and how far the base model's are.

    Each is a mean absolute difference on a fixed text, computed in float32.
    """
    ids = torch.tensor([files.tokenizer.encode(_TEXT)[: files.context]])

    @torch.no_grad()
    def logits(model: Any) -> torch.Tensor:
        return model(input_ids=ids.to(model.device), use_cache=False).logits[..., : live.vocabulary].cpu()

    with live.own_attention():
        trained = logits(live.model)
    rounding, training = (
        float((logits(files.load(path)) - trained).abs().mean())
        for path in (folder, model_folder(files.name, "model", weights=True))
    )
    if not math.isfinite(rounding):
        raise RunFailed("the export's logits are not finite")
    return rounding, training
