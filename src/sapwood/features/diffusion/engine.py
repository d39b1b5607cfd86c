"""Sampling for a diffusion policy: each pass commits some of a reply's masked positions for good."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from sapwood.engines.decoding import SequenceState, choose
from sapwood.engines.model_runner import ModelRunner
from sapwood.features.diffusion import likelihoods
from sapwood.features.diffusion.config import DiffusionConfig
from sapwood.features.diffusion.network import Rows
from sapwood.models.logprobs import CHUNK_LOGITS, chosen_logprobs


class _MaskedReply:
    def __init__(self, draft: SequenceState, config: DiffusionConfig, mask_id: int) -> None:
        self.draft, self.schedule = draft, config.schedule(draft.request.max_tokens)
        self._by_confidence, self._mask_id = config.order == "confidence", mask_id
        self.tokens = np.full(self.schedule.length, mask_id)
        self.order = self.schedule.draw(draft.random)  # by confidence, only its counts are kept
        self._counts = np.bincount(self.order)
        self.logprobs, self.versions = np.zeros(len(self.tokens)), np.zeros(len(self.tokens), int)
        self.step = 0

    def candidates(self) -> np.ndarray:
        if not self._by_confidence:
            return np.flatnonzero(self.order == self.step)
        block = self.schedule.block_of(self.step)
        return block.start + np.flatnonzero(self.tokens[block] == self._mask_id)

    def commit(self, places: np.ndarray, tokens: np.ndarray, logprobs: np.ndarray, version: int) -> None:
        best = np.argsort(-logprobs, kind="stable")[: self._counts[self.step]]
        kept = places[best]
        self.tokens[kept], self.logprobs[kept] = tokens[best], logprobs[best]
        self.order[kept], self.versions[kept] = self.step, version
        self.step += 1

    def finish(self) -> None:
        draft = self.draft
        draft.tokens += self.tokens.tolist()
        draft.logprobs, draft.versions = self.logprobs.tolist(), self.versions.tolist()
        draft.stopped = not draft.request.stop_ids.isdisjoint(self.tokens.tolist())
        draft.payload["order"] = self.order.astype(np.int32)


class DiffusionEngine:
    def __init__(self, replica: ModelRunner, max_batch: int, config: DiffusionConfig) -> None:
        self.replica, self.max_batch, self._config = replica, max_batch, config
        self._network: Any = replica.network
        self.waiting: deque[SequenceState] = deque()
        self._open: list[_MaskedReply] = []

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self._open)

    def forget(self) -> None:
        """Nothing is kept from one pass to the next."""

    def step(self, version: int) -> list[SequenceState]:
        while self.waiting and len(self._open) < self.max_batch:
            self._open.append(_MaskedReply(self.waiting.popleft(), self._config, self._network.mask_id))
        with self.replica.computing():
            self._fill(self._open, version)
            done = [canvas for canvas in self._open if canvas.step == canvas.schedule.steps]
            self._open = [one for one in self._open if one not in done and not one.draft.abandoned]
            for canvas in done:
                canvas.finish()
            if self._config.likelihood == "one_pass":
                self._estimate([canvas for canvas in done if canvas.draft.request.temperature], version)
        return [canvas.draft for canvas in done]

    def _fill(self, canvases: Sequence[_MaskedReply], version: int) -> None:
        rows, wanted, settings = Rows(), [canvas.candidates() for canvas in canvases], []
        for canvas, places in zip(canvases, wanted, strict=True):
            rows.add(canvas.draft.request.prompt, canvas.tokens, places)
            draws = canvas.draft.random.random(len(places)).tolist()
            settings += [(canvas.draft.request.temperature, draw) for draw in draws]
        states = self._network.states(rows.rows)[rows.slots]
        size = max(1, CHUNK_LOGITS // self._network.vocabulary)
        chosen = [
            pair
            for start in range(0, len(states), size)
            for pair in choose(
                self._network.choices(states[start : start + size]), settings[start : start + size]
            )
        ]
        found = np.split(np.array(chosen), np.cumsum([*map(len, wanted)])[:-1])
        for canvas, places, own in zip(canvases, wanted, found, strict=True):
            canvas.commit(places, own[:, 0].astype(int), own[:, 1], version)

    def _estimate(self, canvases: Sequence[_MaskedReply], version: int) -> None:
        """The old policy's side of the one-pass ratio. Only the sampler still has those weights."""
        if not canvases:
            return
        network, rows = self._network, Rows()
        for canvas in canvases:
            prompt = likelihoods.blurred(canvas.draft.request.prompt, network.mask_id, version)
            canvas.draft.payload["blurred"] = prompt
            rows.add(*likelihoods.one_pass(prompt, len(canvas.tokens), network.mask_id)[:3])
        tokens, temperature = (
            np.concatenate([one.tokens for one in canvases]),
            canvases[0].draft.request.temperature,
        )
        found, _ = chosen_logprobs(
            network.choices,
            network.vocabulary,
            network.states(rows.rows),
            rows.slots,
            tokens,
            temperature,
            False,
        )
        for canvas, own in zip(
            canvases, found.cpu().split([len(one.tokens) for one in canvases]), strict=True
        ):
            canvas.draft.payload["estimate"] = own.numpy().copy()
