"""Finds a model's files, and reads all but its weights, so that input is checked before they load."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import snapshot_download

from sapwood.errors import BadInput

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_NO_STATED_CONTEXT = 32768


def _first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


def locate(name: str, key: str, weights: bool) -> Path:
    """The folder of a local model, or of a hub model's download."""
    folder = Path(name)
    if not folder.is_dir():
        if folder.is_absolute() or name.startswith(".") or name.count("/") > 1:
            raise BadInput(f"{key}: {name} is not a folder")
        patterns = _SMALL_FILES + ["*.safetensors"] * weights
        try:
            folder = Path(
                snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*", "consol*"])
            )
        except Exception as error:  # the hub's client raises several unrelated kinds
            raise BadInput(
                f"{key}: `{name}` is not a folder, and the hub did not give it: {_first_line(error)}"
            ) from None
    if weights and not any(folder.glob("*.safetensors")):
        raise BadInput(f"{key}: {name} has no .safetensors weights; pickled weights are never loaded")
    return folder


@dataclass(frozen=True)
class ModelFiles:
    name: str
    config: Any
    tokenizer: Any
    eos_ids: frozenset[int]

    @classmethod
    def read(cls, name: str) -> "ModelFiles":
        transformers.logging.disable_progress_bar()
        folder = locate(name, "model", weights=False)
        if not (folder / "config.json").exists():
            adapter = (folder / "adapter_config.json").exists()
            hint = "; it is an adapter: name its base as `model`, and it as `lora.adapter`" * adapter
            raise BadInput(f"model: {name} has no config.json{hint}")
        try:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            generation = (
                transformers.GenerationConfig.from_pretrained(folder)
                if (folder / "generation_config.json").exists()
                else config.get_text_config()
            )
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise BadInput(f"model: {name} cannot be read: {_first_line(error)}") from None
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
            raise BadInput(f"model: {name} is a `{config.model_type}`, which is not a causal language model")
        if not tokenizer.encode("a 1", add_special_tokens=False):
            raise BadInput(f"model: {name} has no tokenizer files")
        listed = getattr(generation, "eos_token_id", None)
        ids = {*(listed if isinstance(listed, list) else [listed]), tokenizer.eos_token_id}
        return cls(name, config, tokenizer, frozenset(ids - {None}))

    @property
    def context(self) -> int:
        stated = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return stated if stated and stated > 0 else _NO_STATED_CONTEXT

    @property
    def width(self) -> int:
        return int(getattr(self.config.get_text_config(), "hidden_size", 0))
