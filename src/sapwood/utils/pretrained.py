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
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


@cache
def _made(make: Callable[[], Any]) -> tempfile.TemporaryDirectory[str]:
    """Always from one seed, so that a resume and every worker get the same weights."""
    import torch

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model, tokenizer = make()
    folder = tempfile.TemporaryDirectory(prefix="sapwood-model-")
    model.save_pretrained(folder.name)
    tokenizer.save_pretrained(folder.name)
    return folder


def locate(name: str, key: str, weights: bool, code: bool = False) -> Path:
    folder = Path(name)
    if not folder.is_dir() and split_reference(name):
        make = load_object(name)
        try:
            return Path(_made(make).name)
        except Exception as error:  # whatever the user's code raises
            raise BadInput(
                f"{key}: {name} must return a transformers model and its tokenizer: {first_line(error)}"
            ) from error
    if not folder.is_dir():
        if folder.is_absolute() or name.startswith(".") or name.count("/") > 1:
            raise BadInput(f"{key}: {name} is not a folder")
        patterns = _SMALL_FILES + ["*.safetensors"] * weights + ["*.py"] * code
        try:
            folder = Path(
                snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*", "consol*"])
            )
        except Exception as error:  # the hub's client raises several unrelated kinds
            raise BadInput(
                f"{key}: `{name}` is not a folder, and the hub did not give it: {first_line(error)}"
            ) from None
    if weights and not any(folder.glob("*.safetensors")):
        raise BadInput(f"{key}: {name} has no .safetensors weights; pickled weights are never loaded")
    return folder
