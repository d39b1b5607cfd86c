"""The diffusion policy's network: a masked model that reads whole rows and gives logits where needed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sapwood.errors import BadInput
from sapwood.models.logprobs import chosen_logprobs
from sapwood.models.network import Network, disagreement

_TOLERANCE = 1e-4


class Rows:
    """A batch of rows, each a prompt followed by a partly masked completion. Equal rows are computed once."""

    def __init__(self) -> None:
        self.rows: list[np.ndarray] = []
        self._row_numbers: dict[bytes, int] = {}
        self._positions: list[tuple[int, np.ndarray]] = []
        self.width = 0

    def add(self, prompt: np.ndarray, reply: np.ndarray, positions: np.ndarray) -> None:
        """Adds a row, and asks for the logits at these positions of its completion, `reply`."""
        row = np.concatenate([prompt, reply], dtype=np.int64)
        number = self._row_numbers.setdefault(row.tobytes(), len(self.rows))
        if number == len(self.rows):
            self.rows.append(row)
            self.width = max(self.width, len(row))
        self._positions.append((number, positions + len(prompt)))

    @property
    def size(self) -> int:
        """The number of tokens in the batch, with padding."""
        return len(self.rows) * self.width

    @property
    def slots(self) -> np.ndarray:
        """The index of each requested position in the padded and flattened rows, in the order of `add`."""
        return np.concatenate([number * self.width + positions for number, positions in self._positions])


@dataclass(frozen=True)
class MaskedInputs:
    """The model's inputs for one micro-batch, and how its outputs map to the action tokens."""

    rows: Rows
    chosen: np.ndarray  # The true token at each position that `rows` asks for.
    scored: np.ndarray  # The index of each of those among the micro-batch's action tokens.
    weights: np.ndarray  # The weight of every action token, which is 0 if it is not scored.
    unscored: np.ndarray  # The log-probability that stands in for a token that is not scored.
    old: np.ndarray | None  # The one-pass estimate under the sampler's weights, if that method is used.


class Denoiser(Network):
    """A masked language model that predicts the tokens at masked positions."""

    critic = None
    mask_id: int

    def __init__(self, model: Any, vocabulary: int) -> None:
        super().__init__(model, vocabulary)
        self.why_no_tree = "every token sees every other"
        self._head_is_separate = self._can_pad = False

    def _logits(self, tokens: Tensor, **inputs: Any) -> Tensor:
        return self.model(input_ids=tokens, **inputs).logits

    def states(self, rows: Sequence[np.ndarray]) -> Tensor:
        """Returns what `head` turns into logits, for every position of the padded and flattened rows."""
        lengths = np.array([len(row) for row in rows])
        is_token = np.arange(lengths.max()) < lengths[:, None]
        padded = np.zeros(is_token.shape, np.int64)
        padded[is_token] = np.concatenate(rows)
        tokens = torch.as_tensor(padded, device=self.device)
        run = self.body if self._head_is_separate else self._logits
        if is_token.all():
            return run(tokens).flatten(0, 1)
        if self._can_pad:
            attention_mask = torch.as_tensor(is_token, device=self.device).long()
            return run(tokens, attention_mask=attention_mask).flatten(0, 1)
        # Padding would change this model's outputs, so the rows of each length run by themselves.
        by_length = [np.flatnonzero(lengths == length) for length in np.unique(lengths)]
        parts = [run(tokens[indices, : lengths[indices[0]]]) for indices in by_length]
        width = is_token.shape[1]
        states = torch.cat([nn.functional.pad(part, (0, 0, 0, width - part.shape[1])) for part in parts])
        original_order = np.argsort(np.concatenate(by_length))
        return states[original_order].flatten(0, 1)

    def head(self, hidden: Tensor) -> Tensor:
        logits = self.model.get_output_embeddings()(hidden) if self._head_is_separate else hidden
        return logits[:, : self.vocabulary].float()

    def choices(self, hidden: Tensor) -> Tensor:
        """Returns the logits to sample from, in which the mask token itself is ruled out."""
        logits = self.head(hidden)
        return logits.index_fill(1, torch.tensor(self.mask_id, device=logits.device), -torch.inf)

    @torch.no_grad()
    def choose_path(self, dtype: torch.dtype) -> None:
        """Tests on the probe whether the head can run separately, and whether rows can be padded.

        Each is turned on only if it reproduces the model's own logits. A causal model raises `BadInput`.
        """
        expected = self.own_logits()
        first, second = self.probe_paths()
        # The two sequences share their first four tokens, so only later tokens can make those logits differ.
        if disagreement(expected[:4], expected[len(first) :][:4]) < 1e-7:
            raise BadInput(
                f"model: {type(self.model).__name__} never looks at later tokens, so it cannot fill masks"
            )

        def agrees(rows: list[np.ndarray]) -> bool:
            try:
                logits = self.head(self.states(rows)[: len(first)])
                return disagreement(logits, expected[: len(first)]) < _TOLERANCE
            except Exception:  # Any failure in the model's code rules the option out.
                return False

        # Each option is turned on for its trial, and stays on if the trial agrees.
        self._head_is_separate = True
        self._head_is_separate = agrees([first])
        self._can_pad = True
        self._can_pad = agrees([first, np.tile(second, 2)])

    @property
    def runs_blocks_once(self) -> bool:
        return self._can_pad

    def forward(
        self, inputs: MaskedInputs, temperature: float, entropy: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the log-probability of each scored token, and its entropy if that is asked for."""
        hidden = self.states(inputs.rows.rows)
        slots = inputs.rows.slots
        return chosen_logprobs(
            self.choices, self.vocabulary, hidden, slots, inputs.chosen, temperature, entropy
        )
