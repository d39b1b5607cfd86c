"""Reads a model's config and tokenizer without its weights, so that bad input is found before they load."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

from sapwood.errors import BadInput
from sapwood.models.loading import load_causal
from sapwood.models.multimodal import is_multimodal, processor_template, read_processor
from sapwood.utils.pretrained import first_line, model_folder

_DEFAULT_CONTEXT_TOKENS = 32768


@dataclass(frozen=True)
class ModelFiles:
    """Everything about a Hugging Face model except its weights."""

    name: str
    config: Any
    tokenizer: Any
    eos_ids: frozenset[int]
    trusted: bool = field(default=False, kw_only=True)  # The model's remote code may run.
    processor: dict[str, bytes] = field(default_factory=dict, kw_only=True)  # The processor's files, by name.

    @classmethod
    def read(cls, name: str) -> "ModelFiles":
        """Reads a hub name or a folder. Raises BadInput unless it is a causal language model."""
        folder = find_files(name)
        config, tokenizer, eos_ids = read_config_and_tokenizer(name, folder, trusted=False)
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or is_multimodal(config)
        if not is_causal or config.is_encoder_decoder:
            is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
            hint = '; try policy = "diffusion"' if is_masked else ""
            raise BadInput(
                f"model: {name} is a `{config.model_type}`, which is not a causal language model{hint}"
            )
        return cls(name, config, tokenizer, eos_ids, processor=read_processor(folder))

    def load(self, folder: Any, dtype: torch.dtype | str = torch.float32) -> Any:
        """Loads the model with the weights in `folder`. Subclasses override it for other kinds of model."""
        return load_causal(folder, dtype)

    @property
    def context(self) -> int:
        """The model's context length in tokens, or a default if its config states none."""
        stated = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return stated if stated and stated > 0 else _DEFAULT_CONTEXT_TOKENS

    @property
    def width(self) -> int:
        """The model's hidden size, or 0 if its config states none."""
        return int(getattr(self.config.get_text_config(), "hidden_size", 0))


def find_files(name: str, code: bool = False) -> Path:
    """Returns the folder with a model's config and tokenizer and, if `code` is set, its remote code."""
    transformers.logging.disable_progress_bar()
    folder = model_folder(name, "model", weights=False, code=code)
    if not (folder / "config.json").exists():
        is_adapter = (folder / "adapter_config.json").exists()
        hint = "; it is an adapter: name its base as `model`, and it as `lora.adapter`" if is_adapter else ""
        raise BadInput(f"model: {name} has no config.json{hint}")
    return folder


def read_config_and_tokenizer(name: str, folder: Path, trusted: bool) -> tuple[Any, Any, frozenset[int]]:
    """Returns the model's config, its tokenizer and its end-of-sequence token ids."""
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)
        if tokenizer.chat_template is None:
            tokenizer.chat_template = processor_template(folder)
        if (folder / "generation_config.json").exists():
            generation_config = transformers.GenerationConfig.from_pretrained(folder)
        else:
            generation_config = config.get_text_config()
    except (OSError, ValueError, KeyError, TypeError, ImportError) as error:
        raise BadInput(f"model: {name} cannot be read: {first_line(error)}") from None
    if not tokenizer.encode("a 1", add_special_tokens=False):
        raise BadInput(f"model: {name} has no tokenizer files")
    configured_ids = getattr(generation_config, "eos_token_id", None)
    if not isinstance(configured_ids, list):
        configured_ids = [configured_ids]
    eos_ids = {*configured_ids, tokenizer.eos_token_id} - {None}
    return config, tokenizer, frozenset(eos_ids)
