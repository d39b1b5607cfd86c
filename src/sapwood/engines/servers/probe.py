"""Tests a server's weights: after fixed prompts, its likeliest tokens must score as the learner's do."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sapwood.engines.base import Request
from sapwood.engines.servers.api import Api
from sapwood.episode import Episode, Task, Turn
from sapwood.errors import BadInput
from sapwood.protocols import Learner

_TEXT = (
    "A grower has 48 young trees and plants them in 6 rows. Question: how many stand in each row? "
    "Answer: 48 / 6 = 8, so eight. def rings(age): return [year for year in range(age)] "
    "The outer wood carries water up to the leaves, while the older wood at the heart holds the weight. "
)
# The longest pass 128 tokens, the largest usual block of a cache, so that a stale cache shows.
_LENGTHS = (4, 8, 16, 24, 48, 72, 132, 140)
_SHORT_PROMPTS = 4
_CANDIDATES = 8
_LEAST_LOGPROB = -20.0  # further down, servers clamp or underflow
_CONTEXT_MARGIN = 8
_FLOAT32_GAP = 2e-4  # a first gap below this shows that neither side rounds its weights
_LEAST_ROUNDING = 1e-6
_BEFORE = "testing its weights before an update"
_AFTER = "testing its new weights"

Scores = dict[tuple[int, int], float]  # by the length of the prompt, and the token after it


@dataclass(frozen=True)
class _ProbeResult:
    server: Scores
    learner: Scores


def _distance(one: Scores, other: Scores) -> float:
    shared = one.keys() & other.keys()
    return float(np.mean([abs(one[key] - other[key]) for key in shared])) if shared else np.inf


def _best(scores: Scores, length: int) -> list[float]:
    return sorted((value for (own, _), value in scores.items() if own == length), reverse=True)


class Probe:
    def __init__(
        self, api: Api, tokenizer: Any, vocabulary: int, context: int, temperature: float, tolerance: float
    ) -> None:
        self._api, self._vocabulary = api, vocabulary
        self._temperature, self._tolerance = temperature, tolerance
        longest = max(1, min(_LENGTHS[-1], context - _CONTEXT_MARGIN))
        self._ids = np.array(tokenizer.encode(_TEXT * 3, verbose=False)[:longest], np.int32)
        self._lengths = sorted({min(length, len(self._ids)) for length in _LENGTHS})
        self._last: _ProbeResult | None = None
        self._first_gap = 0.0

    async def ask(self, short: bool = False, temperature: float | None = None, phase: str = _AFTER) -> Scores:
        """One prompt at a time: batches that form by chance would round differently each time."""
        scores: Scores = {}
        for length in self._lengths[: _SHORT_PROMPTS if short else None]:
            request = Request(self._ids[:length], 1, temperature or self._temperature, seed=0)
            piece = await self._api.generate(phase, request, _CANDIDATES)
            ranked = sorted(piece.likeliest.items(), key=lambda item: -item[1])[:_CANDIDATES]
            usable = {(length, t): v for t, v in ranked if t < self._vocabulary and v > _LEAST_LOGPROB}
            if not usable:
                raise self._failure("it gave no finite log-probability for any token of this model", phase)
            scores |= usable
        return scores

    async def require_temperature(self) -> None:
        """Halving the temperature must double the lead of the likeliest token, whatever the weights."""
        leads = np.zeros(2)
        cool, hot = await self.ask(True, 1.0), await self.ask(True, 2.0)  # vLLM allows no more
        for length in self._lengths[:_SHORT_PROMPTS]:
            rows = _best(cool, length), _best(hot, length)
            leads += [row[0] - row[min(map(len, rows)) - 1] for row in rows]
        if leads[0] < 1.5 * leads[1]:
            raise BadInput(
                f"engine: the server at {self._api.connection.config.url} gives log-probabilities from "
                f"before temperature, which are not those that it samples with. {self._api.after_temperature}"
            )

    async def require_unchanged(self) -> None:
        """Before new weights hide it: what was sampled since the last test came from the tested weights."""
        if self._last is None:
            return
        now = await self.ask(short=True, phase=_BEFORE)
        if (gap := _distance(now, self._last.server)) > self._tolerance:
            raise self._failure(
                f"its log-probabilities have moved by {gap:.3g} since the last update, so the latest "
                "episodes cannot be trusted. Was it restarted, or does another run use it?",
                _BEFORE,
            )

    def verify(self, server: Scores, learner: Learner) -> float:
        """Gives the mean gap between the two."""
        last, own = self._last, self._score(server, learner)
        gap = _distance(server, own)
        if last:
            # The very batch of last time, since another would round differently and look like movement.
            again = own if own.keys() == last.learner.keys() else self._score(last.learner, learner)
            self._require_movement(last, server, gap, _distance(again, last.learner))
        if not gap <= self._tolerance:
            raise self._failure(
                f"its log-probabilities differ from the learner's by {gap:.3g} on average, and rounding "
                f"explains {self._tolerance:.3g}. It must run the same model in the learner's precision, "
                "unquantised, and load what it is sent"
            )
        self._first_gap = self._first_gap if last else gap
        self._last = _ProbeResult(server, own)
        return gap

    def _score(self, like: Scores, learner: Learner) -> Scores:
        keys = sorted(like)
        values = learner.logprobs([self._episode(*key) for key in keys])
        return {key: float(value[0]) for key, value in zip(keys, values, strict=True)}

    def _require_movement(self, last: _ProbeResult, server: Scores, gap: float, step: float) -> None:
        """One step may move the model by much less than the tolerance, so the gap alone proves little."""
        rounding = max(_distance(last.server, last.learner), _LEAST_ROUNDING)
        moved = _distance(server, last.server)
        if self._first_gap < _FLOAT32_GAP:
            stale = (gap > 10 * rounding and gap > step / 4) or (step > 2 * rounding and moved < step / 100)
        else:
            # In 16 bits the server may rightly round most of a step away, but never every digit of it.
            stale = step > rounding / 4 and moved < step / 100
        if stale:
            raise self._failure(
                f"it still uses old weights or an old cache. The update moved the learner's "
                f"log-probabilities by {step:.3g} and the server's by {moved:.3g}, "
                f"and they now differ by {gap:.3g}.{self._api.known_staleness}"
            )

    def _episode(self, length: int, token: int) -> Episode:
        turn = Turn(None, None, np.array([token]), np.zeros(1), np.zeros(1), {"context": self._ids[:length]})
        return Episode(Task("the probe", ""), (turn,))

    def _failure(self, problem: str, phase: str = _AFTER) -> Exception:
        return self._api.connection.error(phase, problem)
