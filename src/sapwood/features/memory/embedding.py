"""Embeds texts as unit vectors, with a frozen encoder from transformers."""

from collections.abc import Sequence

import numpy as np
import torch
import transformers

from sapwood.rewards.frozen import load_frozen

_MAX_TOKENS = 256  # The rest of a longer text is not read.


class Embedding:
    """A sentence encoder. `key` is the recipe's key that named the model, which error messages quote."""

    def __init__(self, name: str, key: str) -> None:
        self._model, self._tokenizer, self.identity = load_frozen(transformers.AutoModel, name, key)

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Returns the normalised mean of each text's last hidden states. An empty text gets zeros."""
        batch = self._tokenizer(
            list(texts),
            padding=True,
            truncation=True,
            max_length=_MAX_TOKENS,
            split_special_tokens=True,
            return_tensors="pt",
        )
        has_text = torch.tensor([[bool(text.strip())] for text in texts])
        mask = batch["attention_mask"] * has_text
        sums = (self._model(**batch).last_hidden_state * mask[..., None]).sum(1)
        return torch.nn.functional.normalize(sums).numpy()
