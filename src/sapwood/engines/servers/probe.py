"""Checks that a server holds the learner's weights, by comparing log-probabilities after fixed prompts."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sapwood.engines.base import Request
from sapwood.engines.servers.api import ServerApi
from sapwood.episode import Episode, Task, Turn
from sapwood.errors import BadInput
from sapwood.protocols import Learner

_TEXT = (
    "A grower has 48 young trees and plants them in 6 rows. Question: how many stand in each row? "
    "Answer: 48 / 6 = 8, so eight. def rings(age): return [year for year in range(age)] "
    "The outer wood carries water up to the leaves, while the older wood at the heart holds the weight. "
)
# The longest prompts exceed 128 tokens, the largest usual block of a cache, so that a stale cache shows.
_LENGTHS = (4, 8, 16, 24, 48, 72, 132, 140)
_SHORT_PROMPTS = 4
_CANDIDATES = 8
_MIN_LOGPROB = -20.0  # Further down, servers clamp or underflow.
_CONTEXT_MARGIN = 8
_FLOAT32_GAP = 2e-4  # A first gap below this shows that neither side rounds its weights.
_MIN_ROUNDING = 1e-6
_BEFORE = "testing its weights before an update"
_AFTER = "testing its new weights"

# This maps the length of a prompt and a token after it to that token's log-probability.
ProbeScores = dict[tuple[int, int], float]


@dataclass(frozen=True)
class _ProbeResult:
    """The server's and the learner's log-probabilities of the same tokens, after one update."""

    server: ProbeScores
    learner: ProbeScores


def _mean_gap(first: ProbeScores, second: ProbeScores) -> float:
    """Returns the mean absolute difference over the tokens that both have, or infinity if none."""
    shared = first.keys() & second.keys()
    return float(np.mean([abs(first[key] - second[key]) for key in shared])) if shared else np.inf


def _sorted_logprobs(scores: ProbeScores, length: int) -> list[float]:
    """Returns the log-probabilities after the prompt of this length, highest first."""
    return sorted(
        (value for (prompt_length, _), value in scores.items() if prompt_length == length), reverse=True
    )


class Probe:
    """Detects a server with stale or wrong weights, which would otherwise spoil a run silently."""

    def __init__(
        self,
        api: ServerApi,
        tokenizer: Any,
        vocabulary: int,
        context: int,
        temperature: float,
        tolerance: float,
    ) -> None:
        self._api = api
        self._vocabulary = vocabulary
        self._temperature = temperature
        self._tolerance = tolerance
        longest = max(1, min(_LENGTHS[-1], context - _CONTEXT_MARGIN))
        self._ids = np.array(tokenizer.encode(_TEXT * 3, verbose=False)[:longest], np.int32)
        self._lengths = sorted({min(length, len(self._ids)) for length in _LENGTHS})
        self._last: _ProbeResult | None = None
        self._first_gap = 0.0

    async def score_on_server(
        self, short: bool = False, temperature: float | None = None, phase: str = _AFTER
    ) -> ProbeScores:
        """Returns the server's likeliest next tokens after each prompt, or only after the short prompts."""
        scores: ProbeScores = {}
        lengths = self._lengths[:_SHORT_PROMPTS] if short else self._lengths
        # Prompts go one at a time, because batches that form by chance would round differently each time.
        for length in lengths:
            request = Request(self._ids[:length], 1, temperature or self._temperature, seed=0)
            segment = await self._api.generate(phase, request, _CANDIDATES)
            ranked = sorted(segment.top_logprobs.items(), key=lambda item: -item[1])[:_CANDIDATES]
            usable = {
                (length, token): logprob
                for token, logprob in ranked
                if token < self._vocabulary and logprob > _MIN_LOGPROB
            }
            if not usable:
                raise self._failure("it gave no finite log-probability for any token of this model", phase)
            scores |= usable
        return scores

    async def require_temperature(self) -> None:
        """Refuses a server that reports log-probabilities from before the temperature is applied.

        Whatever the weights are, halving the temperature must double the lead of the likeliest token.
        """
        cool = await self.score_on_server(short=True, temperature=1.0)
        hot = await self.score_on_server(short=True, temperature=2.0)  # vLLM allows no more.
        cool_lead = hot_lead = 0.0
        for length in self._lengths[:_SHORT_PROMPTS]:
            cool_logprobs = _sorted_logprobs(cool, length)
            hot_logprobs = _sorted_logprobs(hot, length)
            last = min(len(cool_logprobs), len(hot_logprobs)) - 1
            cool_lead += cool_logprobs[0] - cool_logprobs[last]
            hot_lead += hot_logprobs[0] - hot_logprobs[last]
        if cool_lead < 1.5 * hot_lead:
            raise BadInput(
                f"engine: the server at {self._api.connection.config.url} gives log-probabilities from "
                f"before temperature, which are not those that it samples with. {self._api.temperature_hint}"
            )

    async def require_unchanged(self) -> None:
        """Fails if the server's weights have changed since the last `verify`, as after a restart.

        Call it before an update, because new weights would hide that the latest rollouts came from other
        ones.
        """
        if self._last is None:
            return
        now = await self.score_on_server(short=True, phase=_BEFORE)
        gap = _mean_gap(now, self._last.server)
        if gap > self._tolerance:
            raise self._failure(
                f"its log-probabilities have moved by {gap:.3g} since the last update, so the latest "
                "episodes cannot be trusted. Was it restarted, or does another run use it?",
                _BEFORE,
            )

    def verify(self, server: ProbeScores, learner: Learner) -> float:
        """Returns the mean gap between the server's scores and the learner's, or fails if it is too wide."""
        last = self._last
        expected = self._score_on_learner(server, learner)
        gap = _mean_gap(server, expected)
        if last:
            # Last time's batch is scored again, since another would round differently and look like movement.
            if expected.keys() == last.learner.keys():
                rescored = expected
            else:
                rescored = self._score_on_learner(last.learner, learner)
            self._require_movement(last, server, gap, _mean_gap(rescored, last.learner))
        if not gap <= self._tolerance:
            raise self._failure(
                f"its log-probabilities differ from the learner's by {gap:.3g} on average, and rounding "
                f"explains {self._tolerance:.3g}. It must run the same model in the learner's precision, "
                "unquantised, and load what it is sent"
            )
        if last is None:
            self._first_gap = gap
        self._last = _ProbeResult(server, expected)
        return gap

    def _score_on_learner(self, scores: ProbeScores, learner: Learner) -> ProbeScores:
        """Returns the learner's log-probabilities of the tokens in `scores`."""
        keys = sorted(scores)
        values = learner.logprobs([self._episode(*key) for key in keys])
        return {key: float(value[0]) for key, value in zip(keys, values, strict=True)}

    def _require_movement(self, last: _ProbeResult, server: ProbeScores, gap: float, step: float) -> None:
        """Fails if an update moved the learner's scores by `step`, and the server's did not follow.

        One update may move the model by much less than the tolerance, so a small `gap` alone proves little.
        """
        rounding = max(_mean_gap(last.server, last.learner), _MIN_ROUNDING)
        server_step = _mean_gap(server, last.server)
        if self._first_gap < _FLOAT32_GAP:
            lags_behind = gap > 10 * rounding and gap > step / 4
            stood_still = step > 2 * rounding and server_step < step / 100
            stale = lags_behind or stood_still
        else:
            # In 16 bits the server may rightly round most of a step away, but never every digit of it.
            stale = step > rounding / 4 and server_step < step / 100
        if stale:
            raise self._failure(
                f"it still uses old weights or an old cache. The update moved the learner's "
                f"log-probabilities by {step:.3g} and the server's by {server_step:.3g}, "
                f"and they now differ by {gap:.3g}.{self._api.staleness_hint}"
            )

    def _episode(self, length: int, token: int) -> Episode:
        """Wraps a prompt and one next token as an episode, which is what the learner can score."""
        turn = Turn(None, None, np.array([token]), np.zeros(1), np.zeros(1), {"context": self._ids[:length]})
        return Episode(Task("the probe", ""), (turn,))

    def _failure(self, problem: str, phase: str = _AFTER) -> Exception:
        return self._api.connection.error(phase, problem)
