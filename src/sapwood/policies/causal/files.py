"""Reads all of a model's files but its weights, so that input is checked before they load."""

from dataclasses import dataclass
from typing import Any

import transformers

from sapwood.errors import BadInput
from sapwood.pretrained import first_line, locate

_NO_STATED_CONTEXT = 32768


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
            raise BadInput(f"model: {name} cannot be read: {first_line(error)}") from None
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
