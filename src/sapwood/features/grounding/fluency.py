"""Scores how naturally a text reads, by how much its tokens surprise a small frozen language model."""

import math

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from sapwood.errors import BadInput
from sapwood.rewards.frozen import load_frozen

_RECIPE_KEY = "rewards.grounding.fluency"
_MAX_TOKENS = 1024
_USUAL_NATS = 7.0  # Good prose seldom has a token that costs more, once its names have been seen.
_NATS_TO_HALVE = 20.0


class Fluency:
    """Only a token's surprise beyond the usual counts, and it is summed, so easy padding cannot dilute it."""

    def __init__(self, name: str) -> None:
        self._model, self._tokenizer, self.identity = load_frozen(
            transformers.AutoModelForCausalLM, name, _RECIPE_KEY
        )
        if self._model.config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
            raise BadInput(f"{_RECIPE_KEY}: {name} is not a causal language model")
        self._longest = min(_MAX_TOKENS, getattr(self._model.config, "max_position_embeddings", _MAX_TOKENS))

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=True, verbose=False
        )

    @torch.no_grad()
    def __call__(self, keywords: str, text: str) -> float | None:
        """Returns a score up to 1, or None if the text is too long to read.

        The model reads `keywords` first, so that rare names do not surprise it.
        """
        context = self._encode(f"Keywords: {keywords}")[: self._longest // 2] + self._encode("\nSummary:")
        tokens = self._encode(f" {text}")
        if len(context) + len(tokens) > self._longest:
            return None
        logits = self._model(torch.tensor([context + tokens])).logits[0, len(context) - 1 : -1]
        nats = torch.nn.functional.cross_entropy(logits, torch.tensor(tokens), reduction="none")
        return math.pow(0.5, (nats - _USUAL_NATS).clamp(min=0).sum().item() / _NATS_TO_HALVE)
