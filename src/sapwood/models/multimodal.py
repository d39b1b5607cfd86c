"""Image-and-text checkpoints, which are loaded and exported whole while only their language model trains."""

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
    """The part that reads text, which for most models is all of it."""
    config = getattr(model, "config", None)
    return model.get_decoder() if config is not None and is_multimodal(config) else model


def towers(model: Any) -> dict[str, nn.Module]:
    """The modules beside the language model and its head, by name: encoders and their projectors."""
    text = {language_model(model), model.get_input_embeddings(), model.get_output_embeddings()}
    found = {}

    def visit(name: str, module: nn.Module) -> None:
        if text.isdisjoint(module.modules()):
            found[name] = module
        elif module not in text:
            for key, child in module.named_children():
                visit(f"{name}.{key}".lstrip("."), child)

    visit("", model)
    return found


def text_only_name(name: str) -> str:
    """What a weight or module is called in the class that loads the language model alone."""
    return re.sub(r"(^|(?<=\.))(language_model|text_model)\.", "", name, count=1)


def read_processor(folder: Path) -> dict[str, bytes]:
    """The processor's files as they are. To build one, and let it save itself, would need torchvision."""
    return {name: (folder / name).read_bytes() for name in _PROCESSOR_FILES if (folder / name).exists()}


def processor_template(folder: Path) -> str | None:
    """A chat template in the files that a processor reads and a tokenizer does not."""
    for name in ("processor_config.json", "chat_template.json"):
        if (folder / name).exists():
            settings = dict(json.loads((folder / name).read_bytes()))
            if template := settings.get("chat_template"):
                return template
    return None
