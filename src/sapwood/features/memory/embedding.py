"""A frozen encoder from transformers, which turns texts into unit vectors."""

from collections.abc import Sequence

import numpy as np
import torch
import transformers

from sapwood.rewards.frozen import load_frozen

_LONGEST = 256  # tokens; the rest of a text is not read


class Embedding:
    def __init__(self, name: str, key: str) -> None:
        self._model, self._tokenizer, self.identity = load_frozen(transformers.AutoModel, name, key)

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """The mean of each text's last hidden states. An empty text gets zeros."""
        batch = self._tokenizer(
            list(texts),
            padding=True,
            truncation=True,
            max_length=_LONGEST,
            split_special_tokens=True,
            return_tensors="pt",
        )
        real = batch["attention_mask"] * torch.tensor([[bool(text.strip())] for text in texts])
        sums = (self._model(**batch).last_hidden_state * real[..., None]).sum(1)
        return torch.nn.functional.normalize(sums).numpy()
