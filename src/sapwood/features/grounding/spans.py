"""Finds where a text names the entities and the relations of a graph."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from sapwood.features.grounding.words import Word, is_number, likeness, shares_stem, weight

Phrase = tuple[str, ...]

_LEAST_SHARE, _TELLING_WEIGHT = 0.3, 4


class Span(NamedTuple):
    start: int
    end: int
    share: float  # of the phrase that it holds


def mentions(words: Sequence[Word], entities: Iterable[Phrase]) -> dict[Phrase, list[Span]]:
    """The fullest come first, and no word serves two: "New York Times" is no mention of York."""
    found: dict[Phrase, list[Span]] = {entity: [] for entity in entities}
    candidates = [
        (span, entity)
        for entity in found
        for start in range(len(words))
        if (span := _mention_at(words, start, entity))
    ]
    taken: set[int] = set()
    for span, entity in sorted(candidates, key=lambda one: (-one[0].share, one[0].start - one[0].end)):
        if taken.isdisjoint(places := range(span.start, span.end)):
            taken.update(places)
            found[entity].append(span)
    return found


def _mention_at(words: Sequence[Word], start: int, entity: Phrase) -> Span | None:
    held: dict[int, float] = {}
    for word in words[start : start + len(entity)]:
        free = [(likeness(word.text, known), -at) for at, known in enumerate(entity) if at not in held]
        if word.sentence != words[start].sentence or not (best := max(free))[0]:
            break
        held[-best[1]] = best[0]
    if not held or (len(held) < len(entity) and max(weight(entity[at]) for at in held) < _TELLING_WEIGHT):
        return None
    share = sum(weight(entity[at]) * like for at, like in held.items()) / sum(map(weight, entity))
    if share < _LEAST_SHARE:
        return None
    lacks_number = any(is_number(known) and at not in held for at, known in enumerate(entity))
    return Span(
        start, start + len(held), share * (0.5 if lacks_number else 1 if [*held] == sorted(held) else 0.9)
    )


def cues(words: Sequence[Word], relation: Phrase, taken: Collection[int]) -> list[Span]:
    """Runs of the relation's words, outside of mentions, that hold more than its small words."""
    spans, start, held = [], 0, set[str]()
    telling = min(_TELLING_WEIGHT, max(map(weight, relation), default=0))
    for at, word in enumerate([*words, None]):
        own = {known for known in relation if word and at not in taken and shares_stem(word.text, known)}
        if held and not (own and word and word.clause == words[start].clause):
            if max(map(weight, held)) >= telling:
                spans.append(Span(start, at, sum(map(weight, held)) / sum(map(weight, set(relation)))))
            held = set()
        start, held = start if held else at, held | own
    return spans


def distance(words: Sequence[Word], cue: Span, value: Span) -> float:
    """In words. Punctuation parts them further, and a value more often follows its relation."""
    one, other = words[cue.start], words[value.start]
    gap = value.start - cue.end if value.start >= cue.end else cue.start - value.end + 0.5
    return gap + 3 * (one.clause != other.clause) + 10 * (one.sentence != other.sentence)
