"""A masked model that reads whole rows, and gives logits only where they are wanted."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sapwood.errors import BadInput
from sapwood.models.logprobs import chosen_logprobs
from sapwood.models.network import Network, disagreement

_SAME = 1e-4


class Rows:
    """Prompts, each followed by a partly masked reply. Equal rows are computed once."""

    def __init__(self) -> None:
        self.rows: list[np.ndarray] = []
        self._numbers: dict[bytes, int] = {}
        self._wanted: list[tuple[int, np.ndarray]] = []
        self.width = 0

    def add(self, prompt: np.ndarray, reply: np.ndarray, wanted: np.ndarray) -> None:
        """`wanted` are positions in the reply."""
        row = np.concatenate([prompt, reply], dtype=np.int64)
        if (number := self._numbers.setdefault(row.tobytes(), len(self.rows))) == len(self.rows):
            self.rows.append(row)
            self.width = max(self.width, len(row))
        self._wanted.append((number, wanted + len(prompt)))

    @property
    def size(self) -> int:
        return len(self.rows) * self.width

    @property
    def slots(self) -> np.ndarray:
        """Of the wanted positions, among those of all padded rows."""
        return np.concatenate([number * self.width + wanted for number, wanted in self._wanted])


@dataclass(frozen=True)
class Masked:
    """A pack's inputs."""

    rows: Rows
    chosen: np.ndarray  # the token at each wanted position
    scored: np.ndarray  # which of the pack's decisions that is
    weights: np.ndarray  # of every decision; 0 where it is not scored
    unscored: np.ndarray  # the log-probability that then stands in
    old: np.ndarray | None


class Denoiser(Network):
    critic = None
    mask_id: int

    def __init__(self, model: Any, vocabulary: int) -> None:
        super().__init__(model, vocabulary)
        self.no_tree = "every token sees every other"
        self._has_head = self._pads = False

    def _logits(self, tokens: Tensor, **inputs: Any) -> Tensor:
        return self.model(input_ids=tokens, **inputs).logits

    def states(self, rows: Sequence[np.ndarray]) -> Tensor:
        """Of all positions of the padded rows. `head` makes logits of them."""
        lengths = np.array([*map(len, rows)])
        real = np.arange(lengths.max()) < lengths[:, None]
        padded = np.zeros(real.shape, np.int64)
        padded[real] = np.concatenate(rows)
        tokens, run = (
            torch.as_tensor(padded, device=self.device),
            self.body if self._has_head else self._logits,
        )
        if real.all():
            return run(tokens).flatten(0, 1)
        if self._pads:
            return run(tokens, attention_mask=torch.as_tensor(real, device=self.device).long()).flatten(0, 1)
        alike = [np.flatnonzero(lengths == length) for length in np.unique(lengths)]
        parts = [run(tokens[own, : lengths[own[0]]]) for own in alike]
        whole = torch.cat(
            [nn.functional.pad(part, (0, 0, 0, real.shape[1] - part.shape[1])) for part in parts]
        )
        return whole[np.argsort(np.concatenate(alike))].flatten(0, 1)

    def head(self, hidden: Tensor) -> Tensor:
        logits = self.model.get_output_embeddings()(hidden) if self._has_head else hidden
        return logits[:, : self.vocabulary].float()

    def choices(self, hidden: Tensor) -> Tensor:
        """The logits of what may be filled in, which the mask itself may not."""
        logits = self.head(hidden)
        return logits.index_fill(1, torch.tensor(self.mask_id, device=logits.device), -torch.inf)

    @torch.no_grad()
    def choose_path(self, dtype: torch.dtype) -> None:
        """Takes the head apart, and pads rows, each only if that gives what the model itself gives."""
        expected, (first, second) = self.own_logits(), self.probe_paths()
        if disagreement(expected[:4], expected[len(first) :][:4]) < 1e-7:  # the paths differ only later
            raise BadInput(
                f"model: {type(self.model).__name__} never looks at later tokens, so it cannot fill masks"
            )

        def agrees(rows: list[np.ndarray]) -> bool:
            try:
                return (
                    disagreement(self.head(self.states(rows)[: len(first)]), expected[: len(first)]) < _SAME
                )
            except Exception:  # any failure of foreign code means the same thing
                return False

        self._has_head = True
        self._has_head = agrees([first])
        self._pads = True
        self._pads = agrees([first, np.tile(second, 2)])

    @property
    def runs_blocks_once(self) -> bool:
        return self._pads

    def forward(
        self, inputs: Masked, temperature: float, entropy: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        hidden, slots = self.states(inputs.rows.rows), inputs.rows.slots
        return chosen_logprobs(
            self.choices, self.vocabulary, hidden, slots, inputs.chosen, temperature, entropy
        )
