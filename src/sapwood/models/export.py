"""Writes the policy as an ordinary transformers model or peft adapter, and checks it by loading it again."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from sapwood.errors import BadInput, Diverged, RunFailed
from sapwood.models.files import ModelFiles
from sapwood.models.loading import copy_with
from sapwood.models.network import Network, disagreement
from sapwood.utils.pretrained import model_folder

EXPORT_TOLERANCE = 1e-3


def export_model(live: Network, wrapper: Any, files: ModelFiles, folder: Path, adapter: bool) -> None:
    """Writes the adapter alone, or else the whole model with any adapter merged in, and the tokenizer.

    `wrapper` is peft's wrapper around the model, or None if all weights were trained.
    """
    if adapter and wrapper is None:
        raise BadInput("this run trained all the weights, so it has no adapter to export")
    with live.own_attention():
        if adapter:
            wrapper.peft_config["default"].base_model_name_or_path = files.name
            wrapper.save_pretrained(folder, save_embedding_layers=False)
        else:
            model = live.model if wrapper is None else _merged(wrapper)
            # The export is float32: rounding to bfloat16 would undo the small steps that this training takes.
            _declare_float32(model.config)
            model.save_pretrained(folder)
    files.tokenizer.save_pretrained(folder)
    for name, content in files.processor.items():
        (folder / name).write_bytes(content)


def _declare_float32(config: Any) -> None:
    """Sets float32 in a config and its sub-configs, since each part loads in the dtype of its own."""
    config.dtype = torch.float32
    for key in config.sub_configs:
        if (part := getattr(config, key, None)) is not None:
            _declare_float32(part)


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
