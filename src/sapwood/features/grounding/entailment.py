"""Wraps a natural language inference classifier, which judges whether a claim follows from a premise."""

from collections.abc import Sequence

import torch
import transformers

from sapwood.errors import BadInput
from sapwood.rewards.frozen import load_frozen

_RECIPE_KEY = "rewards.grounding.entailment"
_MAX_TOKENS = 512
_BATCH_SIZE = 16


class Entailment:
    """A frozen classifier with the label `entailment`. It reads at most `longest` tokens at a time."""

    def __init__(self, name: str) -> None:
        self._model, self._tokenizer, self.identity = load_frozen(
            transformers.AutoModelForSequenceClassification, name, _RECIPE_KEY
        )
        labels = {str(label).lower(): index for index, label in self._model.config.id2label.items()}
        if "entailment" not in labels:
            raise BadInput(
                f"{_RECIPE_KEY}: {name} has no label `entailment`; it has {', '.join(labels):.100}"
            )
        self._label = labels["entailment"]
        self.longest = min(_MAX_TOKENS, self._tokenizer.model_max_length)

    def length(self, premise: str) -> int:
        """Returns the number of tokens in the premise."""
        return len(self._tokenizer.encode(premise, split_special_tokens=True, verbose=False))

    def fits(self, premise: str, claim: str) -> bool:
        """Returns whether the classifier can read the premise and the claim together, without truncation."""
        pair = self._tokenizer.encode(premise, claim, split_special_tokens=True, verbose=False)
        return len(pair) <= self.longest

    @torch.no_grad()
    def __call__(self, premise: str, claims: Sequence[str]) -> list[float]:
        """Returns the probability that each claim follows from the premise. Each must pass `fits`."""
        probabilities: list[float] = []
        for start in range(0, len(claims), _BATCH_SIZE):
            batch_claims = list(claims[start : start + _BATCH_SIZE])
            batch = self._tokenizer(
                [premise] * len(batch_claims),
                batch_claims,
                padding=True,
                split_special_tokens=True,
                return_tensors="pt",
            )
            probabilities += self._model(**batch).logits.softmax(-1)[:, self._label].tolist()
        return probabilities
