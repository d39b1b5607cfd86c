"""The diffusion policy: a masked language model, whose actions are all tokens of a completion and its
padding.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sapwood.episode import Episode, Turn
from sapwood.features.diffusion import likelihoods
from sapwood.features.diffusion.config import DiffusionConfig
from sapwood.features.diffusion.files import SETTINGS, MaskedFiles
from sapwood.features.diffusion.likelihoods import MaskedPass
from sapwood.features.diffusion.network import Denoiser, MaskedInputs, Rows
from sapwood.models.base import MicroBatch, Scores
from sapwood.models.export_settings import write_settings
from sapwood.models.policy import CausalPolicy
from sapwood.utils.hardware import compute_in
from sapwood.utils.seeds import keyed_seed

_TurnsWithPasses = list[tuple[Turn, list[MaskedPass]]]


class DiffusionPolicy(CausalPolicy):
    """A masked language model that the learner can train.

    It scores a completion by predicting its tokens in partly masked copies of it, which `likelihoods` makes.
    """

    model: Any
    network: Any = Denoiser

    def __init__(
        self,
        files: MaskedFiles,
        device: torch.device,
        *,
        config: DiffusionConfig,
        denoises: bool = False,
        chat: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        """Loads the model. `chat` holds the settings that the export needs in order to build prompts.

        With `denoises`, sampled completions are scored by the denoising loss, as demonstrations always are.
        """
        super().__init__(files, device, **settings)
        self.model.mask_id = self.mask_id = files.mask_id
        self.config = config
        self._denoises = denoises
        self._chat = chat or {}
        self.why_no_tree = None  # Padded batches are no fallback here, since no token could be shared.

    def _likelihood(self, turn: Turn) -> str:
        """Returns the name of the method that scores this turn."""
        was_sampled = "order" in turn.payload
        return self.config.likelihood if was_sampled and not self._denoises else "denoising"

    def _passes(self, turn: Turn, seed: int) -> list[MaskedPass]:
        """Returns the masked rows that score this turn. The same seed gives the same masks."""
        random = np.random.default_rng(keyed_seed(seed, "masks", len(turn.payload["context"])))
        likelihood = self._likelihood(turn)
        if likelihood == "denoising":
            return [likelihoods.denoising(turn, self.mask_id, random)]
        if likelihood == "one_pass":
            return [likelihoods.one_pass(turn.payload["blurred"], len(turn.decisions), self.mask_id)]
        return likelihoods.trajectory(turn, self.mask_id, self.config.scored_steps, random)

    def pack(self, episodes: Sequence[Episode], shares: int = 1) -> list[MicroBatch]:
        """Groups episodes of similar length into micro-batches. Equal rows count once against the budget."""
        turns_of: list[_TurnsWithPasses] = []
        rows_of: list[set[tuple[int, ...]]] = []
        for episode in episodes:
            turns = [(turn, self._passes(turn, episode.task.seed)) for turn in episode.turns]
            passes = [masked for _, turn_passes in turns for masked in turn_passes]
            turns_of.append(turns)
            rows_of.append({(*masked.prompt.tolist(), *masked.reply.tolist()) for masked in passes})
        widths = [max(map(len, rows)) for rows in rows_of]
        total_tokens = len(set().union(*rows_of)) * max(widths)
        budget = min(self.pack_tokens, total_tokens // shares)
        batches: list[list[int]] = []
        batch_rows: set[tuple[int, ...]] = set()
        for index in sorted(range(len(episodes)), key=lambda index: widths[index]):
            new_rows = rows_of[index] - batch_rows
            is_over_budget = (len(batch_rows) + len(new_rows)) * widths[index] > budget
            if not batches or (new_rows and is_over_budget):
                batches.append([])
                batch_rows = set()
            batches[-1].append(index)
            batch_rows |= rows_of[index]
        return [
            self._masked_batch(members, [turn for index in members for turn in turns_of[index]])
            for members in batches
        ]

    def _masked_batch(self, members: list[int], turns: _TurnsWithPasses) -> MicroBatch:
        """Builds one micro-batch from all the turns of the episodes whose indices are `members`."""
        action_tokens = np.concatenate([turn.decisions for turn, _ in turns])
        rows = Rows()
        scored_by_pass = []
        weights = np.zeros(len(action_tokens))
        turn_start = 0
        for turn, passes in turns:
            for masked in passes:
                rows.add(masked.prompt, masked.reply, masked.positions)
                indices = turn_start + masked.positions
                scored_by_pass.append(indices)
                weights[indices] = masked.weight
            turn_start += len(turn.decisions)
        old = None
        unscored = np.zeros(len(action_tokens))
        first_turn, _ = turns[0]
        likelihood = self._likelihood(first_turn)
        if likelihood == "one_pass":
            old = np.concatenate([turn.payload["estimate"] for turn, _ in turns])
        elif likelihood == "exact":
            unscored = np.concatenate([turn.logprobs for turn, _ in turns])
        scored = np.concatenate(scored_by_pass)
        inputs = MaskedInputs(rows, action_tokens[scored], scored, weights, unscored, old)
        return MicroBatch(members, rows.size, inputs)

    def _spread(self, inputs: MaskedInputs, values: Tensor, defaults: np.ndarray) -> Tensor:
        """Returns a value for every action token: from `values` if it was scored, else from `defaults`."""
        indices = torch.as_tensor(inputs.scored, device=values.device)
        return values.new_tensor(defaults).index_put((indices,), values)

    def score(self, micro_batch: MicroBatch, entropy: bool = False) -> Scores:
        inputs: MaskedInputs = micro_batch.inputs
        with compute_in(self.dtype, self.device):
            scored_logprobs, scored_entropies = self.model(inputs, self.temperature, entropy)
        logprobs = self._spread(inputs, scored_logprobs, inputs.unscored)
        entropies = None
        if entropy:
            entropies = self._spread(inputs, scored_entropies, np.zeros_like(inputs.weights))
        old = None
        if inputs.old is not None:
            old = scored_logprobs.new_tensor(inputs.old)
        elif self._denoises:
            old = logprobs.detach()
        return Scores(logprobs, entropies, weights=scored_logprobs.new_tensor(inputs.weights), old=old)

    @torch.no_grad()
    def score_reference(self, micro_batch: MicroBatch) -> Tensor:
        assert self.reference is not None
        logprobs, _ = self._forward(self.reference, micro_batch, self.temperature, False)
        return self._spread(micro_batch.inputs, logprobs, micro_batch.inputs.unscored)

    def export(self, folder: Path, adapter: bool = False, prove: bool = True, bfloat16: bool = False) -> None:
        """Writes the model or adapter, and beside it the settings that `DiffusionModel` generates with."""
        super().export(folder, adapter, prove, bfloat16)
        sampling = self.config.model_dump(include={"steps", "block", "order"})
        write_settings(folder / SETTINGS, {"diffusion": sampling, **self._chat})
