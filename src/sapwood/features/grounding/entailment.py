"""A classifier from transformers that tells whether one text follows from another."""

from collections.abc import Sequence

import torch
import transformers

from sapwood.errors import BadInput
from sapwood.rewards.frozen import load_frozen

_KEY = "rewards.grounding.entailment"
_LONGEST, _AT_ONCE = 512, 16


class Entailment:
    def __init__(self, name: str) -> None:
        self._model, self._tokenizer, self.identity = load_frozen(
            transformers.AutoModelForSequenceClassification, name, _KEY
        )
        labels = {str(label).lower(): index for index, label in self._model.config.id2label.items()}
        if "entailment" not in labels:
            raise BadInput(f"{_KEY}: {name} has no label `entailment`; it has {', '.join(labels):.100}")
        self._label = labels["entailment"]
        self.longest = min(_LONGEST, self._tokenizer.model_max_length)

    def length(self, premise: str) -> int:
        return len(self._tokenizer.encode(premise, split_special_tokens=True, verbose=False))

    def fits(self, premise: str, claim: str) -> bool:
        pair = self._tokenizer.encode(premise, claim, split_special_tokens=True, verbose=False)
        return len(pair) <= self.longest

    @torch.no_grad()
    def __call__(self, premise: str, claims: Sequence[str]) -> list[float]:
        """The probability that each claim follows. Each must fit."""
        found: list[float] = []
        for start in range(0, len(claims), _AT_ONCE):
            some = list(claims[start : start + _AT_ONCE])
            batch = self._tokenizer(
                [premise] * len(some),
                some,
                padding=True,
                split_special_tokens=True,
                return_tensors="pt",
            )
            found += self._model(**batch).logits.softmax(-1)[:, self._label].tolist()
        return found
