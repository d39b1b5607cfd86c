"""Reads and loads a masked language model, or a model that brings its own code with LLaDA's interface."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from sapwood.errors import BadInput
from sapwood.models.files import ModelFiles, find_files, read_config_and_tokenizer
from sapwood.models.loading import load_plain
from sapwood.runs.files import read_json
from sapwood.utils.pretrained import first_line

SETTINGS = "diffusion.json"
_AUTO_CLASSES = ("AutoModelForMaskedLM", "AutoModelForCausalLM", "AutoModel")


@dataclass(frozen=True)
class MaskedFiles(ModelFiles):
    """The config and tokenizer of a masked language model, with the id of its mask token."""

    mask_id: int

    @classmethod
    def read(cls, name: str, trusted: bool = False) -> "MaskedFiles":
        """Reads all the model's files but its weights. Its own code may run only if it is `trusted`."""
        folder = find_files(name, code=trusted)
        if not trusted and _needs_remote_code(folder):
            raise BadInput(
                f"model: {name} brings its own code, which would run with your rights. Read it, and allow it "
                "with diffusion.trust_remote_code = true"
            )
        config, tokenizer, eos_ids = read_config_and_tokenizer(name, folder, trusted)
        mask_id = getattr(config, "mask_token_id", None)
        if mask_id is None:
            mask_id = tokenizer.mask_token_id
        if mask_id is None:
            raise BadInput(
                f'model: {name} has no mask token, which policy = "diffusion" fills in. '
                "Use a masked language model, such as answerdotai/ModernBERT-base"
            )
        is_built_in = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        if not is_built_in and not _remote_class(config, trusted):
            raise BadInput(f"model: {name} is a `{config.model_type}`, which is not a masked language model")
        if tokenizer.eos_token_id is None and tokenizer.sep_token_id is not None:
            eos_ids = frozenset([tokenizer.sep_token_id])
        if not eos_ids:
            raise BadInput(f"model: {name} has no end or separator token with which to end a reply")
        return cls(name, config, tokenizer, eos_ids, mask_id, trusted=trusted)

    @property
    def context(self) -> int:
        """The most tokens that the model can read.

        The tokenizer's limit counts too, because RoBERTa's config states two more positions than it has.
        """
        stated = getattr(self.config, "max_sequence_length", None) or super().context
        return int(min(stated, self.tokenizer.model_max_length))

    def load(self, folder: Any, dtype: torch.dtype | str = torch.float32) -> Any:
        """Loads the weights in that folder, with the model's own code if it has some and is trusted."""
        remote = _remote_class(self.config, self.trusted)
        if remote is None:
            return load_plain(folder, dtype, transformers.AutoModelForMaskedLM)
        auto_class, class_reference = remote
        try:
            model_class = get_class_from_dynamic_module(class_reference, folder)
        except Exception as error:  # The model's code may raise anything.
            raise BadInput(f"model: the code in {folder} cannot be loaded: {first_line(error)}") from error
        model_class.register_for_auto_class(auto_class)  # An export then includes the code.
        _bring_up_to_date(model_class)
        model = load_plain(folder, dtype, model_class, config=self.config)
        model.config.use_cache = False
        return model


def _needs_remote_code(folder: Path) -> bool:
    """Returns whether the model names its own code, and is of a type that transformers does not know."""
    try:
        settings = read_json(folder / "config.json")
        return "auto_map" in settings and settings.get("model_type") not in transformers.CONFIG_MAPPING
    except (ValueError, TypeError, BadInput):
        return False  # Reading the config comes next, and says what is wrong with it.


def _remote_class(config: Any, trusted: bool) -> tuple[str, str] | None:
    """Returns the first usable entry of a trusted model's `auto_map`: an auto class, and its own class."""
    if not trusted:
        return None
    auto_map = getattr(config, "auto_map", None) or {}
    for auto_class in _AUTO_CLASSES:
        if auto_class in auto_map:
            return auto_class, auto_map[auto_class]
    return None


def _bring_up_to_date(model_class: Any) -> None:
    """Patches a class written for transformers 4, as LLaDA's was, with two things that loading now needs."""
    tie_weights = model_class.tie_weights
    if len(inspect.signature(tie_weights).parameters) == 1:
        model_class.tie_weights = lambda self, **_: tie_weights(self)
    if not hasattr(model_class, "all_tied_weights_keys"):
        model_class.all_tied_weights_keys = {}
