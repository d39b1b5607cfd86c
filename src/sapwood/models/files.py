"""Reads all of a model's files but its weights, so that input is checked before they load."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

from sapwood.errors import BadInput
from sapwood.models.loading import load_causal
from sapwood.models.multimodal import is_multimodal, processor_template, read_processor
from sapwood.utils.pretrained import first_line, locate

_NO_STATED_CONTEXT = 32768


@dataclass(frozen=True)
class ModelFiles:
    name: str
    config: Any
    tokenizer: Any
    eos_ids: frozenset[int]
    trusted: bool = field(default=False, kw_only=True)  # its own code may run
    processor: dict[str, bytes] = field(default_factory=dict, kw_only=True)  # its files, by name

    @classmethod
    def read(cls, name: str) -> "ModelFiles":
        folder = find_files(name)
        config, tokenizer, eos_ids = read_parts(name, folder, trusted=False)
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or is_multimodal(config)
        if not is_causal or config.is_encoder_decoder:
            hint = '; try policy = "diffusion"' * (type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING)
            raise BadInput(
                f"model: {name} is a `{config.model_type}`, which is not a causal language model{hint}"
            )
        return cls(name, config, tokenizer, eos_ids, processor=read_processor(folder))

    def load(self, folder: Any, dtype: torch.dtype | str = torch.float32) -> Any:
        """The weights in that folder, as this kind of model."""
        return load_causal(folder, dtype)

    @property
    def context(self) -> int:
        stated = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return stated if stated and stated > 0 else _NO_STATED_CONTEXT

    @property
    def width(self) -> int:
        return int(getattr(self.config.get_text_config(), "hidden_size", 0))


def find_files(name: str, code: bool = False) -> Path:
    transformers.logging.disable_progress_bar()
    folder = locate(name, "model", weights=False, code=code)
    if not (folder / "config.json").exists():
        adapter = (folder / "adapter_config.json").exists()
        hint = "; it is an adapter: name its base as `model`, and it as `lora.adapter`" * adapter
        raise BadInput(f"model: {name} has no config.json{hint}")
    return folder


def read_parts(name: str, folder: Path, trusted: bool) -> tuple[Any, Any, frozenset[int]]:
    """The config, the tokenizer and the ids that end a reply."""
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)
        if tokenizer.chat_template is None:
            tokenizer.chat_template = processor_template(folder)
        generation = (
            transformers.GenerationConfig.from_pretrained(folder)
            if (folder / "generation_config.json").exists()
            else config.get_text_config()
        )
    except (OSError, ValueError, KeyError, TypeError, ImportError) as error:
        raise BadInput(f"model: {name} cannot be read: {first_line(error)}") from None
    if not tokenizer.encode("a 1", add_special_tokens=False):
        raise BadInput(f"model: {name} has no tokenizer files")
    listed = getattr(generation, "eos_token_id", None)
    ids = {*(listed if isinstance(listed, list) else [listed]), tokenizer.eos_token_id}
    return config, tokenizer, frozenset(ids - {None})
