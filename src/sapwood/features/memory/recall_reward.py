"""The reward of the `recall` environment: how like its reference, and what was said before, a reply is."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from sapwood.chat.reasoning import answer_of
from sapwood.episode import Episode, Task
from sapwood.features.memory.interactions import of_record
from sapwood.rewards.base import Reward, TurnVerdict, Verdict
from sapwood.rewards.qa import normalise, token_f1
from sapwood.settings import Config, Mark
from sapwood.utils.background import in_main_thread

Similarity = Callable[[str, Sequence[str]], float]  # of a reply, to the mean of some texts


class RecallConfig(Config):
    measure: Literal["exact", "f1", "bleu"] = "f1"
    fact: float = Field(0.0, ge=0, le=1)
    earlier: float = Field(0.0, ge=0, le=1)
    embedding: Annotated[str | None, Mark.MODEL] = None
    cosine: float | None = Field(None, gt=0, le=1)  # 0.5

    @model_validator(mode="after")
    def _has_effect(self) -> Self:
        if self.fact + self.earlier > 1:
            raise ValueError("`fact` and `earlier` are shares of the reward, and add up to more than 1")
        if self.cosine and not self.embedding:
            raise ValueError("`cosine` needs an `embedding`, such as sentence-transformers/all-MiniLM-L6-v2")
        return self


def bleu(guess: str, gold: str) -> float:
    """Up to 4-grams, with one added to the counts above unigrams (Lin and Och 2004)."""
    guessed, wanted = normalise(guess).split(), normalise(gold).split()
    precisions = []
    for size in range(1, 5):
        ours, theirs = (
            Counter(zip(*(words[n:] for n in range(size)), strict=False)) for words in (guessed, wanted)
        )
        precisions.append(((ours & theirs).total() + (size > 1)) / max(ours.total() + (size > 1), 1))
    return math.prod(precisions) ** 0.25 * math.exp(min(0, 1 - len(wanted) / max(len(guessed), 1)))


def _same(one: str, other: str) -> bool:
    return normalise(one) == normalise(other)


_MEASURES: dict[str, Callable[[str, str], float]] = {"exact": _same, "f1": token_f1, "bleu": bleu}


def _texts(episode: Episode) -> tuple[list[str], list[str], list[str]]:
    """Replies, references and facts. A reply that was only written down answers the last interaction."""
    replies = [answer_of(turn.action) for turn in episode.turns]
    if episode.trace is not None:
        return replies, episode.trace["references"], episode.trace["facts"]
    record = of_record(episode.task)
    return replies[-1:], [record[-1].answer], [record[-1].fact or record[0].answer or record[0].query]


class Recall(Reward):
    config_class = RecallConfig
    needs_env = "recall"

    def __init__(self, config: RecallConfig) -> None:
        self._config, self._embed = config, None
        self.identity = config.model_dump()
        if config.embedding:
            from sapwood.features.memory.embedding import Embedding  # imports torch

            self._embed = Embedding(config.embedding, "rewards.recall.embedding")
            self.identity["embedding"] = self._embed.identity

    def check_task(self, task: Task) -> None:
        of_record(task)

    async def score(self, episodes: Sequence[Episode]) -> list[Verdict]:
        found, vectors = [*map(_texts, episodes)], {}
        if self._embed:
            texts = sorted({text for own in found for kind in own for text in kind})
            vectors = dict(zip(texts, await in_main_thread(partial(self._embed, texts)), strict=True))

        def similarity(reply: str, texts: Sequence[str]) -> float:
            lexical = fmean(_MEASURES[self._config.measure](reply, text) for text in texts)
            if not vectors:
                return lexical
            mean = np.mean([vectors[text] for text in texts], 0)
            cosine = max(0.0, float(vectors[reply] @ mean / max(float(np.linalg.norm(mean)), 1e-9)))
            return lexical + (self._config.cosine or 0.5) * (cosine - lexical)

        return [self._verdict(*own, similarity) for own in found]

    def _verdict(
        self, replies: list[str], references: list[str], facts: list[str], similarity: Similarity
    ) -> Verdict:
        """The mean over all that was to be asked, so that an episode gains nothing by ending early."""
        config, count = self._config, len(references)
        parts, turns = dict.fromkeys(("reference", "fact", "exact", "repeats", "last"), 0.0), {}
        for at, (reply, reference, fact) in enumerate(zip(replies, references, facts, strict=False)):
            own = {"reference": similarity(reply, [reference]), "fact": similarity(reply, [fact])}
            earlier = similarity(reply, references[:at]) if at and config.earlier else own["reference"]
            score = (1 - config.fact - config.earlier) * own["reference"] + config.fact * own["fact"]
            exact = _same(reply, reference)
            repeats = bool(at) and _same(reply, replies[at - 1]) and not exact
            score = 0.0 if repeats else score + config.earlier * earlier
            for name, value in (own | {"exact": exact, "repeats": repeats}).items():
                parts[name] += value / count
            parts["last"] = float(exact and at == count - 1)
            reason = f"the reference is: {reference}"
            turns[at] = TurnVerdict(
                score / count, {"good": score >= 0.5, "exact": exact, "new": not repeats, "reason": reason}
            )
        return Verdict(math.fsum(turn.credit for turn in turns.values()), parts, turns=turns)
