"""The files of a masked language model, or of one that brings its own code with LLaDA's interface."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from sapwood.errors import BadInput
from sapwood.models.files import ModelFiles, find_files, read_parts
from sapwood.models.loading import load_plain
from sapwood.runs.files import read_json
from sapwood.utils.pretrained import first_line

SETTINGS = "diffusion.json"
_AUTO_CLASSES = ("AutoModelForMaskedLM", "AutoModelForCausalLM", "AutoModel")


@dataclass(frozen=True)
class MaskedFiles(ModelFiles):
    mask_id: int

    @classmethod
    def read(cls, name: str, trusted: bool = False) -> "MaskedFiles":
        folder = find_files(name, code=trusted)
        if not trusted and _needs_own_code(folder):
            raise BadInput(
                f"model: {name} brings its own code, which would run with your rights. Read it, and allow it "
                "with diffusion.trust_remote_code = true"
            )
        config, tokenizer, eos_ids = read_parts(name, folder, trusted)
        mask_id = getattr(config, "mask_token_id", None)
        if (mask_id := tokenizer.mask_token_id if mask_id is None else mask_id) is None:
            raise BadInput(
                f'model: {name} has no mask token, which policy = "diffusion" fills in. '
                "Use a masked language model, such as answerdotai/ModernBERT-base"
            )
        if type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING and not _own_class(config, trusted):
            raise BadInput(f"model: {name} is a `{config.model_type}`, which is not a masked language model")
        if tokenizer.eos_token_id is None and tokenizer.sep_token_id is not None:
            eos_ids = frozenset([tokenizer.sep_token_id])
        if not eos_ids:
            raise BadInput(f"model: {name} has no end or separator token with which to end a reply")
        return cls(name, config, tokenizer, eos_ids, mask_id, trusted=trusted)

    @property
    def context(self) -> int:
        """RoBERTa states two positions more than it has, and its tokenizer knows better."""
        stated = getattr(self.config, "max_sequence_length", None) or super().context
        return int(min(stated, self.tokenizer.model_max_length))

    def load(self, folder: Any, dtype: torch.dtype | str = torch.float32) -> Any:
        if not (own := _own_class(self.config, self.trusted)):
            return load_plain(folder, dtype, transformers.AutoModelForMaskedLM)
        try:
            kind = get_class_from_dynamic_module(own[1], folder)
        except Exception as error:  # whatever its code raises
            raise BadInput(f"model: the code in {folder} cannot be loaded: {first_line(error)}") from error
        kind.register_for_auto_class(own[0])  # so that an export holds the code
        _bring_up_to_date(kind)
        model = load_plain(folder, dtype, kind, config=self.config)
        model.config.use_cache = False
        return model


def _needs_own_code(folder: Path) -> bool:
    try:
        settings = read_json(folder / "config.json")
        return "auto_map" in settings and settings.get("model_type") not in transformers.CONFIG_MAPPING
    except (ValueError, TypeError, BadInput):  # reading the config says what is wrong with it
        return False


def _own_class(config: Any, trusted: bool) -> tuple[str, str] | None:
    named = getattr(config, "auto_map", None) or {}
    return next(((auto, named[auto]) for auto in _AUTO_CLASSES if trusted and auto in named), None)


def _bring_up_to_date(kind: Any) -> None:
    """LLaDA's code was written for transformers 4, and lacks two things that loading now asks for."""
    if len(inspect.signature(tie := kind.tie_weights).parameters) == 1:
        kind.tie_weights = lambda self, **_: tie(self)
    if not hasattr(kind, "all_tied_weights_keys"):
        kind.all_tied_weights_keys = {}
