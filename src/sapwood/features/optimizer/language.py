"""The "slm" (small language model) task: predict the next character with a two-layer transformer."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sapwood.features.optimizer.tasks import BATCH, MAX_STEPS, PASSAGE, LanguageSpec

_LAYERS = 2
_HEADS = 2


class LanguageProblem:
    """One language problem: the initial weights and all the batches that a task and a seed decide.

    The last fifth of the task's passage gives the validation batch, and is never trained on.
    """

    family = "slm"
    stacks = False  # The models differ in shape.

    def __init__(self, spec: LanguageSpec, seed: int, text: np.ndarray) -> None:
        self.spec = spec
        self.threshold = spec.threshold or 0.0
        width = spec.width
        alphabet = int(text.max()) + 1
        layer_shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
        self.shapes = [(alphabet, width), (spec.context, width), *layer_shapes * _LAYERS, (width, alphabet)]
        generator = np.random.default_rng(seed)
        tables = [generator.normal(0, 0.3, shape) for shape in self.shapes[:2]]
        matrices = [generator.uniform(-1, 1, shape) / shape[0] ** 0.5 for shape in self.shapes[2:]]
        self.start = np.concatenate([tensor.ravel() for tensor in tables + matrices], dtype=np.float32)
        # The passage is cut into overlapping windows, each a context and the character that follows it.
        passage = text[int(spec.start * len(text)) :][: int(PASSAGE * len(text))]
        training, validation = (
            np.lib.stride_tricks.sliding_window_view(part, spec.context + 1)
            for part in np.split(passage, [len(passage) * 4 // 5])
        )
        self.batches = training[generator.integers(len(training), size=(MAX_STEPS + 1, BATCH))]
        self.validation = validation[np.linspace(0, len(validation) - 1, BATCH).astype(int)]

    def loss(self, tensors: Sequence[Tensor], windows: np.ndarray) -> Tensor:
        """Returns the model's mean cross-entropy on these windows of characters."""
        character_table, position_table, *layers, head = tensors
        ids = torch.from_numpy(windows).long()
        norm_shape = [self.spec.width]
        x = functional.embedding(ids[:, :-1], character_table) + position_table
        for start in range(0, len(layers), 4):
            qkv, out, up, down = layers[start : start + 4]
            heads = (functional.layer_norm(x, norm_shape) @ qkv).unflatten(-1, (3, _HEADS, -1))
            query, key, value = heads.permute(2, 0, 3, 1, 4)
            attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
            x = x + attended.transpose(1, 2).flatten(2) @ out
            x = x + (functional.layer_norm(x, norm_shape) @ up).relu() @ down
        logits = functional.layer_norm(x, norm_shape) @ head
        return functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())

    def unflatten(self, weights: Tensor) -> list[Tensor]:
        """Splits the flat weights into the model's matrices."""
        pieces = weights.split([rows * columns for rows, columns in self.shapes])
        return [piece.view(shape) for piece, shape in zip(pieces, self.shapes, strict=True)]

    @staticmethod
    def measure(
        problems: Sequence["LanguageProblem"], weights: np.ndarray, steps: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the validation loss of a single problem, and its gradient on the batch of its step."""
        (problem,) = problems
        (step,) = steps
        flat = torch.tensor(weights[0], requires_grad=True)
        with torch.no_grad():
            validation_loss = problem.loss(problem.unflatten(flat), problem.validation)
        with torch.enable_grad():
            training_loss = problem.loss(problem.unflatten(flat), problem.batches[step])
            (gradient,) = torch.autograd.grad(training_loss, flat)
        return validation_loss.numpy()[None], gradient.numpy()[None]
