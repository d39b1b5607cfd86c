"""Helpers for image-and-text models, which load and export whole while only their language model trains."""

import json
import re
from pathlib import Path
from typing import Any

import transformers
from torch import nn

_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
)


def is_multimodal(config: Any) -> bool:
    has_parts = config.get_text_config() is not config
    return has_parts and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def language_model(model: Any) -> nn.Module:
    """Returns the decoder of an image-and-text model, and any other model unchanged."""
    config = getattr(model, "config", None)
    return model.get_decoder() if config is not None and is_multimodal(config) else model


def towers(model: Any) -> dict[str, nn.Module]:
    """Returns, by name, the modules that text never passes through: image encoders and their projectors."""
    text_modules = {language_model(model), model.get_input_embeddings(), model.get_output_embeddings()}
    by_name = {}

    def visit(name: str, module: nn.Module) -> None:
        if text_modules.isdisjoint(module.modules()):
            by_name[name] = module
        elif module not in text_modules:
            for key, child in module.named_children():
                visit(f"{name}.{key}".lstrip("."), child)

    visit("", model)
    return by_name


def text_only_name(name: str) -> str:
    """Returns the name that a weight or module has when the language model is loaded alone."""
    return re.sub(r"(^|(?<=\.))(language_model|text_model)\.", "", name, count=1)


def read_processor(folder: Path) -> dict[str, bytes]:
    """Returns the bytes of the processor's files, by name, so that an export can copy them.

    Building a processor and letting it save itself would need torchvision.
    """
    return {name: (folder / name).read_bytes() for name in _PROCESSOR_FILES if (folder / name).exists()}


def processor_template(folder: Path) -> str | None:
    """Returns the chat template in the processor's files, where a tokenizer does not look for one."""
    for name in ("processor_config.json", "chat_template.json"):
        if (folder / name).exists():
            settings = dict(json.loads((folder / name).read_bytes()))
            if template := settings.get("chat_template"):
                return template
    return None
