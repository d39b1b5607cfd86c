"""Samples from a diffusion policy. Each pass fills some masked positions, which then never change."""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from sapwood.engines.decoding import SequenceState, sample_tokens
from sapwood.engines.model_runner import ModelRunner
from sapwood.features.diffusion import likelihoods
from sapwood.features.diffusion.config import DiffusionConfig
from sapwood.features.diffusion.network import Rows
from sapwood.models.logprobs import CHUNK_LOGITS, chosen_logprobs


class _MaskedCompletion:
    """A completion that is being generated. It starts as mask tokens, and each step fills some of them."""

    def __init__(self, sequence: SequenceState, config: DiffusionConfig, mask_id: int) -> None:
        self.sequence = sequence
        self.schedule = config.schedule(sequence.request.max_tokens)
        self._by_confidence = config.order == "confidence"
        self._mask_id = mask_id
        self.tokens = np.full(self.schedule.length, mask_id)
        # This holds the step that fills each position. In confidence order, the draw decides only how many
        # positions each step fills, and `commit` records which they were.
        self.order = self.schedule.draw(sequence.random)
        self._tokens_per_step = np.bincount(self.order)
        self.logprobs = np.zeros(len(self.tokens))
        self.versions = np.zeros(len(self.tokens), int)
        self.step = 0

    @property
    def is_full(self) -> bool:
        return self.step == self.schedule.steps

    def candidates(self) -> np.ndarray:
        """Returns the positions at which the current step samples a token."""
        if not self._by_confidence:
            return np.flatnonzero(self.order == self.step)
        block = self.schedule.block_of(self.step)
        return block.start + np.flatnonzero(self.tokens[block] == self._mask_id)

    def commit(self, positions: np.ndarray, tokens: np.ndarray, logprobs: np.ndarray, version: int) -> None:
        """Ends the step by keeping the likeliest of the sampled tokens, as many as the schedule allows."""
        best = np.argsort(-logprobs, kind="stable")[: self._tokens_per_step[self.step]]
        filled = positions[best]
        self.tokens[filled] = tokens[best]
        self.logprobs[filled] = logprobs[best]
        self.order[filled] = self.step
        self.versions[filled] = version
        self.step += 1
        if not self.sequence.request.temperature:
            self._pad_if_ended(version)

    def _pad_if_ended(self, version: int) -> None:
        """Ends a greedy completion once its finished blocks hold a stop token. It is never trained on."""
        finished = self.tokens[: self.schedule.block_of(self.step).start]
        stops = [token for token in finished.tolist() if token in self.sequence.request.stop_ids]
        if stops:
            self.tokens[len(finished) :] = stops[0]
            self.versions[len(finished) :] = version
            self.step = self.schedule.steps

    def finish(self) -> None:
        """Copies the finished completion into its sequence."""
        sequence = self.sequence
        sequence.tokens += self.tokens.tolist()
        sequence.logprobs = self.logprobs.tolist()
        sequence.versions = self.versions.tolist()
        sequence.stopped = not sequence.request.stop_ids.isdisjoint(self.tokens.tolist())
        sequence.payload["order"] = self.order.astype(np.int32)


class DiffusionEngine:
    """Generates up to `max_batch` completions at once, and advances each by one denoising step per pass."""

    def __init__(self, runner: ModelRunner, max_batch: int, config: DiffusionConfig) -> None:
        self.runner = runner
        self.max_batch = max_batch
        self._config = config
        self._network: Any = runner.network
        self.waiting: deque[SequenceState] = deque()
        self._running: list[_MaskedCompletion] = []

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self._running)

    def clear_cache(self) -> None:
        """Does nothing, because this engine caches nothing between passes."""

    def step(self, version: int) -> list[SequenceState]:
        """Runs one denoising step with the weights of this version, and returns the finished sequences."""
        while self.waiting and len(self._running) < self.max_batch:
            sequence = self.waiting.popleft()
            self._running.append(_MaskedCompletion(sequence, self._config, self._network.mask_id))
        with self.runner.computing():
            self._denoise(self._running, version)
            finished = [completion for completion in self._running if completion.is_full]
            self._running = [
                completion
                for completion in self._running
                if not completion.is_full and not completion.sequence.abandoned
            ]
            for completion in finished:
                completion.finish()
            if self._config.likelihood == "one_pass":
                # An evaluation at another temperature may share the batch with training's rollouts.
                by_temperature = defaultdict(list)
                for completion in finished:
                    if temperature := completion.sequence.request.temperature:
                        by_temperature[temperature].append(completion)
                for sampled in by_temperature.values():
                    self._record_one_pass_logprobs(sampled, version)
        return [completion.sequence for completion in finished]

    def _denoise(self, completions: Sequence[_MaskedCompletion], version: int) -> None:
        """Samples a token at each candidate position in one forward pass, and commits the step's share."""
        rows = Rows()
        candidates = [completion.candidates() for completion in completions]
        settings = []  # Each candidate position has a temperature and a uniform draw.
        for completion, positions in zip(completions, candidates, strict=True):
            request = completion.sequence.request
            rows.add(request.prompt, completion.tokens, positions)
            draws = completion.sequence.random.random(len(positions)).tolist()
            settings += [(request.temperature, draw) for draw in draws]
        states = self._network.states(rows.rows)[rows.slots]

        # The logits are computed in chunks, to bound their memory.
        chunk_size = max(1, CHUNK_LOGITS // self._network.vocabulary)
        samples = []
        for start in range(0, len(states), chunk_size):
            chunk = slice(start, start + chunk_size)
            samples += sample_tokens(self._network.choices(states[chunk]), settings[chunk])

        ends = np.cumsum([len(positions) for positions in candidates])
        samples_by_completion = np.split(np.array(samples), ends[:-1])
        for completion, positions, pairs in zip(completions, candidates, samples_by_completion, strict=True):
            tokens, logprobs = pairs[:, 0].astype(int), pairs[:, 1]
            completion.commit(positions, tokens, logprobs, version)

    def _record_one_pass_logprobs(self, completions: Sequence[_MaskedCompletion], version: int) -> None:
        """Stores each completion's one-pass log-probabilities under the weights that sampled it.

        The importance ratio needs them, and by the time of the update the learner's weights may be newer.
        """
        network = self._network
        rows = Rows()
        for completion in completions:
            prompt = likelihoods.blurred(completion.sequence.request.prompt, network.mask_id, version)
            completion.sequence.payload["blurred"] = prompt
            masked = likelihoods.one_pass(prompt, len(completion.tokens), network.mask_id)
            rows.add(masked.prompt, masked.reply, masked.positions)
        tokens = np.concatenate([completion.tokens for completion in completions])
        temperature = completions[0].sequence.request.temperature
        states = network.states(rows.rows)
        logprobs, _ = chosen_logprobs(
            network.choices, network.vocabulary, states, rows.slots, tokens, temperature, with_entropy=False
        )
        lengths = [len(completion.tokens) for completion in completions]
        for completion, estimate in zip(completions, logprobs.cpu().split(lengths), strict=True):
            completion.sequence.payload["estimate"] = estimate.numpy().copy()
