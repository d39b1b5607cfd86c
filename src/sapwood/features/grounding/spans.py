"""Finds where a text names the entities and the relations of a graph."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from sapwood.features.grounding.words import Word, is_number, likeness, shares_stem, weight

Phrase = tuple[str, ...]

_MIN_SHARE = 0.3
_DISTINCTIVE_WEIGHT = 4  # A part of a phrase stands for it only if it has a word of at least this weight.


class Span(NamedTuple):
    """The words from `start` up to `end`, which match a phrase of the evidence."""

    start: int
    end: int
    share: float  # This is how much of the phrase they match, from 0 to 1.


def mentions(words: Sequence[Word], entities: Iterable[Phrase]) -> dict[Phrase, list[Span]]:
    """Returns where the text names each entity, with the most complete mentions first.

    No word belongs to two mentions, so "New York Times" is not also a mention of York.
    """
    by_entity: dict[Phrase, list[Span]] = {entity: [] for entity in entities}
    candidates = []
    for entity in by_entity:
        for start in range(len(words)):
            if span := _mention_at(words, start, entity):
                candidates.append((span, entity))

    def fullest_then_longest(candidate: tuple[Span, Phrase]) -> tuple[float, int]:
        span, _ = candidate
        return -span.share, span.start - span.end

    taken: set[int] = set()
    for span, entity in sorted(candidates, key=fullest_then_longest):
        indices = range(span.start, span.end)
        if taken.isdisjoint(indices):
            taken.update(indices)
            by_entity[entity].append(span)
    return by_entity


def _mention_at(words: Sequence[Word], start: int, entity: Phrase) -> Span | None:
    """Returns the mention of the entity that begins at `start`, if any. It may be partial or reordered."""
    matched: dict[int, float] = {}  # This has the likeness of each matched word, by its index in the entity.
    for word in words[start : start + len(entity)]:
        if word.sentence != words[start].sentence:
            break
        unmatched = {
            index: likeness(word.text, known) for index, known in enumerate(entity) if index not in matched
        }
        best = max(unmatched, key=unmatched.__getitem__)
        if not unmatched[best]:
            break
        matched[best] = unmatched[best]
    if not matched:
        return None
    if len(matched) < len(entity) and max(weight(entity[index]) for index in matched) < _DISTINCTIVE_WEIGHT:
        return None
    share = sum(weight(entity[index]) * matched[index] for index in matched) / sum(map(weight, entity))
    if share < _MIN_SHARE:
        return None
    lacks_number = any(is_number(known) and index not in matched for index, known in enumerate(entity))
    if lacks_number:
        share *= 0.5
    elif list(matched) != sorted(matched):
        share *= 0.9
    return Span(start, start + len(matched), share)


def cues(words: Sequence[Word], relation: Phrase, taken: Collection[int]) -> list[Span]:
    """Returns the runs of words that express a relation, such as "born in".

    A run stays within one clause, avoids the indices in `taken`, and holds more than the relation's short
    words.
    """
    spans = []
    start = 0
    matched: set[str] = set()  # These are the relation's words in the current run.
    needed_weight = min(_DISTINCTIVE_WEIGHT, max(map(weight, relation), default=0))
    for index, word in enumerate([*words, None]):  # The final None ends the last run.
        here: set[str] = set()
        if word and index not in taken:
            here = {known for known in relation if shares_stem(word.text, known)}
        continues_run = here and word and word.clause == words[start].clause
        if matched and not continues_run:
            if max(map(weight, matched)) >= needed_weight:
                spans.append(Span(start, index, sum(map(weight, matched)) / sum(map(weight, set(relation)))))
            matched = set()
        if not matched:
            start = index
        matched |= here
    return spans


def distance(words: Sequence[Word], cue: Span, value: Span) -> float:
    """Returns how far a value is from a relation's cue, in words, with penalties for crossing punctuation."""
    # A value more often follows its relation, so one that comes before is a little further.
    gap = value.start - cue.end if value.start >= cue.end else cue.start - value.end + 0.5
    if words[cue.start].clause != words[value.start].clause:
        gap += 3
    if words[cue.start].sentence != words[value.start].sentence:
        gap += 10
    return gap
