"""Loads a pretrained model that is used for scoring and never trained."""

from typing import Any

import torch
import transformers

from sapwood.errors import BadInput
from sapwood.runs.hashes import hash_model
from sapwood.utils.pretrained import model_folder


def load_frozen(auto_class: Any, name: str, key: str) -> tuple[Any, Any, str]:
    """Returns the model `name` in float32 and eval mode, its tokenizer, and the hash of its files.

    `key` is the recipe key that named the model, for error messages.
    """
    folder = model_folder(name, key, weights=True)
    identity = hash_model(folder)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        model = auto_class.from_pretrained(
            folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
        )
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise BadInput(f"{key}: {name} cannot be loaded: {error}") from None
    return model.eval(), tokenizer, identity
