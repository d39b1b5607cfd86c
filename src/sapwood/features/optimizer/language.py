"""Predicting the next character with a two-layer transformer."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sapwood.features.optimizer.tasks import BATCH, MAX_STEPS, PASSAGE, LanguageSpec

_LAYERS = 2
_HEADS = 2


class Language:
    """The last fifth of the task's passage gives the validation batch, and is never trained on."""

    family = "slm"
    stacks = False  # the models differ in shape

    def __init__(self, spec: LanguageSpec, seed: int, text: np.ndarray) -> None:
        self.spec, self.threshold = spec, spec.threshold or 0.0
        width, alphabet = spec.width, int(text.max()) + 1
        layer = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
        self.shapes = [(alphabet, width), (spec.context, width), *layer * _LAYERS, (width, alphabet)]
        generator = np.random.default_rng(seed)
        tables = [generator.normal(0, 0.3, shape) for shape in self.shapes[:2]]
        matrices = [generator.uniform(-1, 1, shape) / shape[0] ** 0.5 for shape in self.shapes[2:]]
        self.start = np.concatenate([one.ravel() for one in tables + matrices], dtype=np.float32)
        passage = text[int(spec.start * len(text)) :][: int(PASSAGE * len(text))]
        training, validation = (
            np.lib.stride_tricks.sliding_window_view(part, spec.context + 1)
            for part in np.split(passage, [len(passage) * 4 // 5])
        )
        self.batches = training[generator.integers(len(training), size=(MAX_STEPS + 1, BATCH))]
        self.validation = validation[np.linspace(0, len(validation) - 1, BATCH).astype(int)]

    def loss(self, tensors: Sequence[Tensor], windows: np.ndarray) -> Tensor:
        characters, places, *layers, head = tensors
        ids, width = torch.from_numpy(windows).long(), [self.spec.width]
        x = functional.embedding(ids[:, :-1], characters) + places
        for mix, merge, up, down in zip(*[iter(layers)] * 4, strict=True):
            heads = (functional.layer_norm(x, width) @ mix).unflatten(-1, (3, _HEADS, -1))
            query, key, value = heads.permute(2, 0, 3, 1, 4)
            seen = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
            x = x + seen.transpose(1, 2).flatten(2) @ merge
            x = x + (functional.layer_norm(x, width) @ up).relu() @ down
        logits = functional.layer_norm(x, width) @ head
        return functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())

    def unflatten(self, weights: Tensor) -> list[Tensor]:
        pieces = weights.split([rows * columns for rows, columns in self.shapes])
        return [piece.view(shape) for piece, shape in zip(pieces, self.shapes, strict=True)]

    @staticmethod
    def measure(
        problems: Sequence["Language"], weights: np.ndarray, steps: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        (problem,), (step,) = problems, steps
        flat = torch.tensor(weights[0], requires_grad=True)
        with torch.no_grad():
            loss = problem.loss(problem.unflatten(flat), problem.validation)
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(
                problem.loss(problem.unflatten(flat), problem.batches[step]), flat
            )
        return loss.numpy()[None], gradient.numpy()[None]
