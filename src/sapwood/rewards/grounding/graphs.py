"""Reads a text against triples: which it states, and which it denies, reverses or gives to another."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from statistics import fmean

from sapwood.data.evidence import Triple
from sapwood.rewards.grounding.reading import Reading
from sapwood.rewards.grounding.spans import Phrase, Span, cues, distance, mentions
from sapwood.rewards.grounding.words import JOINS, LINKS, TRUTH, Word, unhumped, words_of

_WITHOUT_RELATION, _WITHOUT_SUBJECT, _OBJECT_FIRST = 0.85, 0.5, 0.9
_NEAR = 2


@dataclass(eq=False)
class _Fact:
    triple: Triple
    subject: Phrase
    relation: Phrase
    object: Phrase
    truth: bool | None  # where the object is only yes or no, and the relation's words state the fact
    cues: list[Span] = field(default_factory=list)
    places: list[Span] = field(default_factory=list)  # where it is stated


def _fact(triple: Triple) -> _Fact:
    is_placeholder = triple.subject.startswith("[") and triple.subject.endswith("]")
    subject, value = () if is_placeholder else words_of(triple.subject), words_of(triple.object)
    truth = TRUTH.get(value[0]) if len(value) == 1 else None if value else True
    return _Fact(triple, subject, words_of(unhumped(triple.relation)), value if truth is None else (), truth)


def read_graph(words: Sequence[Word], triples: Sequence[Triple], negations: Collection[int]) -> Reading:
    """`negations` are the places of words that deny."""
    return _Reader(words, triples).read(negations)


class _Reader:
    def __init__(self, words: Sequence[Word], triples: Sequence[Triple]) -> None:
        self.words, self.facts = words, [*map(_fact, dict.fromkeys(triples))]
        entities = [phrase for fact in self.facts for phrase in (fact.subject, fact.object) if phrase]
        self.named: dict[Phrase, list[Span]] = mentions(words, entities) | {(): []}
        self.values = {
            at for spans in self.named.values() for one in spans for at in range(one.start, one.end)
        }
        for fact in self.facts:
            fact.cues = cues(words, fact.relation, self.values)
            fact.places = self.named[fact.object] if fact.truth is None else fact.cues

    def read(self, negations: Collection[int]) -> Reading:
        reading = Reading([], values=self.values, repeats=self._repeats())
        denied = self._denied(negations, reading)
        doubted: dict[int, str] = {}
        upheld = set()
        for fact in self.facts:
            credits = [0.0]
            for place in fact.places:
                if fault := self._fault(fact, place, place in denied):
                    doubted[place.start] = f"{' | '.join(fact.triple):.80} is {fault}"
                else:
                    upheld.add(place.start)
                    credits.append(self._credit(fact, place))
            reading.credits.append(max(credits))
            reading.stated.update({self._sentence(place) for place in fact.places})
        firsts = [min(fact.places) for fact in self.facts if fact.places]
        reading.disorder = fmean([one > other for one, other in combinations(firsts, 2)] or [0])
        # A value may belong to several facts, and one that is also a subject may be there as such.
        upheld |= {span.start for fact in self.facts for span in self._speaking(fact)}
        reading.claims |= {at: claim for at, claim in doubted.items() if at not in upheld}
        return reading

    def _sentence(self, span: Span) -> int:
        return self.words[span.start].sentence

    def _beside(self, spans: Sequence[Span], place: Span) -> list[Span]:
        return [span for span in spans if self._sentence(span) == self._sentence(place)]

    def _speaking(self, fact: _Fact) -> list[Span]:
        """The mentions of its subject that its object follows."""
        named = self.named[fact.subject]
        return [one for one in named if any(p.start > one.start for p in self._beside(fact.places, one))]

    def _credit(self, fact: _Fact, place: Span) -> float:
        named = self.named[fact.subject]
        subject = max((span.share for span in named), default=0.0) if fact.subject else 1.0
        relation = max((cue.share for cue in self._beside(fact.cues, place)), default=0.0)
        credit = place.share if fact.truth is None else 1.0
        credit *= _WITHOUT_SUBJECT + (1 - _WITHOUT_SUBJECT) * subject
        credit *= _WITHOUT_RELATION + (1 - _WITHOUT_RELATION) * relation
        opens = place.start < _NEAR or self.words[place.start - _NEAR].sentence != self._sentence(place)
        later = [span for span in self._beside(named, place) if not self._is_linked(span)]
        leads = opens and later and all(span.start > place.start for span in later)
        return credit * (_OBJECT_FIRST if leads else 1)

    def _fault(self, fact: _Fact, place: Span, is_denied: bool) -> str | None:
        if is_denied != (fact.truth is False):
            return "contradicted"
        if self._has_other_owner(fact, place):
            return "said of another subject"
        if fact.truth is None and self._is_reversed(fact, place):
            return "reversed"
        if fact.truth is None and self._has_other_relation(fact, place):
            return "given another relation"
        return None

    def _denied(self, negations: Collection[int], reading: Reading) -> set[Span]:
        """A negation takes the next fact of its clause, or else the last one before it."""
        places, denied = sorted({place for fact in self.facts for place in fact.places}), set()
        worded = {at for fact in self.facts for cue in fact.cues for at in range(cue.start, cue.end)}
        for at in set(negations) - self.values - worded:
            near = [one for one in places if self.words[one.start].clause == self.words[at].clause]
            if chosen := [one for one in near if one.start > at][:1] or near[-1:]:
                denied.update(chosen)
            else:
                reading.claims[at] = f'"{self.words[at].written}" denies what the evidence does not'
        return denied

    def _has_other_owner(self, fact: _Fact, place: Span) -> bool:
        """A fact is about the last subject before it. Things that its own subject leads to do not count."""
        linked = {one.object for one in self.facts if one.subject == fact.subject}
        linked |= {one.subject for one in self.facts if one.object == fact.subject}
        rivals = {
            one.subject for one in self.facts if one.subject not in linked or one.relation == fact.relation
        }
        spans = [
            (span, name) for name in {*rivals, fact.subject} - {fact.object} for span in self.named[name]
        ]
        here = [one for one in spans if self._sentence(one[0]) == self._sentence(place)]
        before = [one for one in here or spans if one[0].start < place.start]
        owner = max(before)[1] if before else min(here)[1] if here else fact.subject
        return bool(fact.subject) and owner != fact.subject

    def _is_linked(self, span: Span) -> bool:
        return any(word.text in LINKS for word in self.words[max(0, span.start - 2) : span.start])

    def _is_reversed(self, fact: _Fact, place: Span) -> bool:
        subjects, clause = self._beside(self.named[fact.subject], place), self.words[place.start].clause
        is_verb = len(fact.relation) == 1 and fact.relation[0].endswith(("s", "ed"))
        for cue in self._beside(fact.cues, place):
            before, own, after = (
                [word.text for word in self.words[max(0, start) : end]]
                for start, end in ((cue.start - 2, cue.start), cue[:2], (cue.end, cue.end + 1))
            )
            if any(one.start < min(cue.start, place.start) for one in subjects):
                # "France is the capital of Paris", and "Ada is managed by Ben"
                owns = after == ["of"] and before in (["is", "the"], ["was", "the"])
                if place.start == cue.end + 1 and (owns or (after == ["by"] and is_verb)):
                    return True
            elif (
                place.end <= cue.start and LINKS.isdisjoint(after) and (is_verb or {*own} <= {*fact.relation})
            ):
                # "Ben teaches Ada" and "Lyon was born in Ada", but not "a shop with Thai food is The Mill"
                reach = range(cue.end, cue.end + 1 + (place.end < cue.start))
                if any(one.start in reach and self.words[one.start].clause == clause for one in subjects):
                    return True
        return False

    def _has_other_relation(self, fact: _Fact, place: Span) -> bool:
        def nearest(own: Sequence[Span], values: Sequence[Span]) -> float:
            return min(
                (distance(self.words, cue, value) for cue in own for value in values), default=math.inf
            )

        kept = nearest(fact.cues, [place])
        for other in self.facts if kept > 0 else ():
            if other.truth is not None or other.relation == fact.relation or other.object == fact.object:
                continue
            theirs = nearest(other.cues, other.places)
            crossed = nearest(other.cues, [place]) + nearest(fact.cues, other.places)
            if crossed + 1 < kept + theirs < math.inf:
                return True
            whole = [cue for cue in other.cues if cue.share == 1 and nearest([cue], other.places) > _NEAR]
            if nearest(whole, [place]) == 0 and kept > _NEAR and self._ends_phrase(place):
                return True
        return False

    def _ends_phrase(self, place: Span) -> bool:
        after = self.words[place.end : place.end + 1]
        return all(word.clause != self.words[place.start].clause or word.text in JOINS for word in after)

    def _repeats(self) -> int:
        subjects = {fact.subject for fact in self.facts}
        needed = Counter(fact.object for fact in self.facts if fact.object and fact.object not in subjects)
        said = Counter(value for value in needed for span in self.named[value] if span.share == 1)
        return (said - needed).total()
