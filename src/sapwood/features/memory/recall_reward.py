"""Scores the episodes of the `recall` environment."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from sapwood.chat.reasoning import answer_of
from sapwood.episode import Episode, Task
from sapwood.features.memory.interactions import of_record
from sapwood.rewards.base import Reward, TurnVerdict, Verdict
from sapwood.rewards.qa import normalise, token_f1
from sapwood.settings import Config, Mark
from sapwood.utils.background import in_main_thread

Similarity = Callable[[str, Sequence[str]], float]  # Compares a reply with the mean of some texts.


class RecallConfig(Config):
    """The options of the `recall` reward."""

    measure: Literal["exact", "f1", "bleu"] = "f1"
    fact: float = Field(0.0, ge=0, le=1)  # The weight of similarity to the fact that is to be recalled.
    earlier: float = Field(0.0, ge=0, le=1)  # The weight of similarity to the episode's earlier references.
    embedding: Annotated[str | None, Mark.MODEL] = None
    cosine: float | None = Field(None, gt=0, le=1)  # The embedding's weight in a comparison, by default 0.5.

    @model_validator(mode="after")
    def _has_effect(self) -> Self:
        if self.fact + self.earlier > 1:
            raise ValueError("`fact` and `earlier` are shares of the reward, and add up to more than 1")
        if self.cosine and not self.embedding:
            raise ValueError("`cosine` needs an `embedding`, such as sentence-transformers/all-MiniLM-L6-v2")
        return self


def _ngrams(words: Sequence[str], size: int) -> Counter[tuple[str, ...]]:
    return Counter(tuple(words[start : start + size]) for start in range(len(words) - size + 1))


def bleu(guess: str, gold: str) -> float:
    """Returns sentence-level BLEU-4, with add-one smoothing above unigrams (Lin and Och 2004)."""
    guess_words = normalise(guess).split()
    gold_words = normalise(gold).split()
    precisions = []
    for size in range(1, 5):
        guess_ngrams = _ngrams(guess_words, size)
        matches = (guess_ngrams & _ngrams(gold_words, size)).total()
        smoothing = 1 if size > 1 else 0
        precisions.append((matches + smoothing) / max(guess_ngrams.total() + smoothing, 1))
    brevity_penalty = math.exp(min(0, 1 - len(gold_words) / max(len(guess_words), 1)))
    return math.prod(precisions) ** 0.25 * brevity_penalty


def _exact_match(guess: str, gold: str) -> bool:
    return normalise(guess) == normalise(gold)


_MEASURES: dict[str, Callable[[str, str], float]] = {"exact": _exact_match, "f1": token_f1, "bleu": bleu}


class _EpisodeTexts(NamedTuple):
    """The texts to compare, by turn. An episode that ended early has fewer replies than references."""

    replies: list[str]
    references: list[str]
    facts: list[str]


def _read_texts(episode: Episode) -> _EpisodeTexts:
    replies = [answer_of(turn.action) for turn in episode.turns]
    if episode.trace is not None:
        return _EpisodeTexts(replies, episode.trace["references"], episode.trace["facts"])
    # No environment played this episode, as in `sapwood score`, so its reply answers the row's last query.
    record = of_record(episode.task)
    first, last = record[0], record[-1]
    return _EpisodeTexts(replies[-1:], [last.answer], [last.fact or first.answer or first.query])


class Recall(Reward):
    """Rewards each reply for its similarity to the reference answer.

    Part of the weight can go to the fact that the reply should recall, and to the earlier references.
    """

    config_class = RecallConfig
    value_range = (0.0, 1.0)
    needs_env = "recall"

    def __init__(self, config: RecallConfig) -> None:
        self._config = config
        self._embed = None
        self.identity = config.model_dump()
        if config.embedding:
            from sapwood.features.memory.embedding import Embedding  # This imports torch.

            self._embed = Embedding(config.embedding, "rewards.recall.embedding")
            self.identity["embedding"] = self._embed.identity

    def check_task(self, task: Task) -> None:
        of_record(task)

    async def score(self, episodes: Sequence[Episode]) -> list[Verdict]:
        texts_by_episode = [_read_texts(episode) for episode in episodes]
        vectors = {}
        if self._embed:
            distinct: set[str] = set()
            for replies, references, facts in texts_by_episode:
                distinct.update(replies, references, facts)
            texts = sorted(distinct)
            embeddings = await in_main_thread(partial(self._embed, texts))
            vectors = dict(zip(texts, embeddings, strict=True))

        def similarity(reply: str, texts: Sequence[str]) -> float:
            lexical = fmean(_MEASURES[self._config.measure](reply, text) for text in texts)
            if not vectors:
                return lexical
            mean = np.mean([vectors[text] for text in texts], 0)
            norm = max(float(np.linalg.norm(mean)), 1e-9)
            cosine = max(0.0, float(vectors[reply] @ mean / norm))
            return lexical + (self._config.cosine or 0.5) * (cosine - lexical)

        return [self._verdict(episode_texts, similarity) for episode_texts in texts_by_episode]

    def _verdict(self, texts: _EpisodeTexts, similarity: Similarity) -> Verdict:
        """Returns the mean score over all the queries to be asked, so that ending early gains nothing."""
        config = self._config
        replies, references, facts = texts
        query_count = len(references)
        reference_weight = 1 - config.fact - config.earlier
        parts = dict.fromkeys(("reference", "fact", "exact", "repeats", "last"), 0.0)
        turns = {}
        for index, (reply, reference, fact) in enumerate(zip(replies, references, facts, strict=False)):
            to_reference = similarity(reply, [reference])
            to_fact = similarity(reply, [fact])
            to_earlier = similarity(reply, references[:index]) if index and config.earlier else to_reference
            exact = _exact_match(reply, reference)
            # A wrong reply that only repeats the previous one earns nothing.
            repeats = index > 0 and _exact_match(reply, replies[index - 1]) and not exact
            if repeats:
                score = 0.0
            else:
                score = reference_weight * to_reference + config.fact * to_fact + config.earlier * to_earlier

            measures = {"reference": to_reference, "fact": to_fact, "exact": exact, "repeats": repeats}
            for name, value in measures.items():
                parts[name] += value / query_count
            parts["last"] = float(exact and index == query_count - 1)
            reason = f"the reference is: {reference}"
            details = {"good": score >= 0.5, "exact": exact, "new": not repeats, "reason": reason}
            turns[index] = TurnVerdict(score / query_count, details)
        return Verdict(math.fsum(turn.credit for turn in turns.values()), parts, turns=turns)
