"""Finds the folder of a model: on disk, on the hub, or made by a function."""

import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from sapwood.errors import BadInput
from sapwood.utils.usercode import load_object, split_reference

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]


def first_line(error: Exception) -> str:
    """Returns the first line of an exception's message, or the name of its type if it has no message."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


@cache
def _build_model(make: Callable[[], Any]) -> tempfile.TemporaryDirectory[str]:
    """Calls a function that returns a model and its tokenizer, and saves both in a temporary folder.

    The seed is fixed, so that a resumed run and every worker get the same weights.
    """
    import torch

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model, tokenizer = make()
    folder = tempfile.TemporaryDirectory(prefix="sapwood-model-")
    model.save_pretrained(folder.name)
    tokenizer.save_pretrained(folder.name)
    return folder


def model_folder(name: str, key: str, weights: bool, code: bool = False) -> Path:
    """Returns the local folder of a model that is named by a path, a Hub id or `file.py:function`.

    `key` is the recipe's setting, for error messages. From the Hub, the config and the tokenizer are always
    downloaded; `weights` adds the safetensors files, and `code` the model's Python files.
    """
    folder = Path(name)
    if not folder.is_dir() and split_reference(name):
        make = load_object(name)
        try:
            return Path(_build_model(make).name)
        except Exception as error:  # The user's code may raise anything.
            raise BadInput(
                f"{key}: {name} must return a transformers model and its tokenizer: {first_line(error)}"
            ) from error
    if not folder.is_dir():
        if folder.is_absolute() or name.startswith(".") or name.count("/") > 1:
            raise BadInput(f"{key}: {name} is not a folder")
        patterns = list(_SMALL_FILES)
        if weights:
            patterns.append("*.safetensors")
        if code:
            patterns.append("*.py")
        try:
            folder = Path(
                snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*", "consol*"])
            )
        except Exception as error:  # The Hub's client raises several unrelated types.
            raise BadInput(
                f"{key}: `{name}` is not a folder, and the hub did not give it: {first_line(error)}"
            ) from None
    if weights and not any(folder.glob("*.safetensors")):
        raise BadInput(f"{key}: {name} has no .safetensors weights; pickled weights are never loaded")
    return folder
