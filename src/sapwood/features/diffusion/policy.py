"""A masked language model as a policy. Its decisions are all tokens of a reply, the padding too."""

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
from sapwood.features.diffusion.likelihoods import Pass
from sapwood.features.diffusion.network import Denoiser, Masked, Rows
from sapwood.models.base import MicroBatch, Scores
from sapwood.models.export_settings import write_settings
from sapwood.models.policy import CausalPolicy
from sapwood.utils.hardware import compute_in
from sapwood.utils.seeds import keyed_seed

_Scored = list[tuple[Turn, list[Pass]]]


class DiffusionPolicy(CausalPolicy):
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
        """With `denoises`, sampled replies are scored as written ones are. `chat` is kept for the export."""
        super().__init__(files, device, **settings)
        self.model.mask_id = self.mask_id = files.mask_id
        self.config, self._denoises, self._chat = config, denoises, chat or {}
        self.no_tree = None  # nothing was given up: no token could be shared

    def _likelihood(self, turn: Turn) -> str:
        return "denoising" if self._denoises or "order" not in turn.payload else self.config.likelihood

    def _passes(self, turn: Turn, seed: int) -> list[Pass]:
        random = np.random.default_rng(keyed_seed(seed, "masks", len(turn.payload["context"])))
        if (kind := self._likelihood(turn)) == "denoising":
            return [likelihoods.denoising(turn, self.mask_id, random)]
        if kind == "one_pass":
            return [likelihoods.one_pass(turn.payload["blurred"], len(turn.decisions), self.mask_id)]
        return likelihoods.trajectory(turn, self.mask_id, self.config.scored_steps, random)

    def pack(self, episodes: Sequence[Episode], shares: int = 1) -> list[MicroBatch]:
        scored = [[(turn, self._passes(turn, one.task.seed)) for turn in one.turns] for one in episodes]
        rows = [
            {(*one.prompt.tolist(), *one.reply.tolist()) for _, passes in turns for one in passes}
            for turns in scored
        ]
        widths = [max(map(len, own)) for own in rows]
        budget = min(self.pack_tokens, len(set().union(*rows)) * max(widths) // shares)
        packs: list[list[int]] = []
        held: set[tuple[int, ...]] = set()
        for index in sorted(range(len(episodes)), key=widths.__getitem__):
            if not packs or ((new := rows[index] - held) and (len(held) + len(new)) * widths[index] > budget):
                packs.append([])
                held = set()
            packs[-1].append(index)
            held |= rows[index]
        return [self._pack(members, [one for index in members for one in scored[index]]) for members in packs]

    def _pack(self, members: list[int], turns: _Scored) -> MicroBatch:
        decisions = np.concatenate([turn.decisions for turn, _ in turns])
        rows, scored, weights, start = Rows(), [], np.zeros(len(decisions)), 0
        for turn, passes in turns:
            for one in passes:
                rows.add(one.prompt, one.reply, one.wanted)
                scored.append(start + one.wanted)
                weights[scored[-1]] = one.weight
            start += len(turn.decisions)
        old, unscored, kind = None, np.zeros(len(decisions)), self._likelihood(turns[0][0])
        if kind == "one_pass":
            old = np.concatenate([turn.payload["estimate"] for turn, _ in turns])
        elif kind == "exact":
            unscored = np.concatenate([turn.logprobs for turn, _ in turns])
        places = np.concatenate(scored)
        return MicroBatch(members, rows.size, Masked(rows, decisions[places], places, weights, unscored, old))

    def _spread(self, inputs: Masked, found: Tensor, others: np.ndarray) -> Tensor:
        return found.new_tensor(others).index_put(
            (torch.as_tensor(inputs.scored, device=found.device),), found
        )

    def score(self, pack: MicroBatch, entropy: bool = False) -> Scores:
        inputs: Masked = pack.inputs
        with compute_in(self.dtype, self.device):
            found, entropies = self.model(inputs, self.temperature, entropy)
        logprobs = self._spread(inputs, found, inputs.unscored)
        old = logprobs.detach() if self._denoises else None
        return Scores(
            logprobs,
            self._spread(inputs, entropies, np.zeros_like(inputs.weights)) if entropy else None,
            weights=found.new_tensor(inputs.weights),
            old=old if inputs.old is None else found.new_tensor(inputs.old),
        )

    def score_reference(self, pack: MicroBatch) -> Tensor:
        return self._spread(pack.inputs, super().score_reference(pack), pack.inputs.unscored)

    def export(self, folder: Path, adapter: bool = False, prove: bool = True) -> None:
        super().export(folder, adapter, prove)
        sampling = self.config.model_dump(include={"steps", "block", "order"})
        write_settings(folder / SETTINGS, {"diffusion": sampling, **self._chat})
