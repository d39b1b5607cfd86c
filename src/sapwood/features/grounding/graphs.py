"""Reads a text against triples: which it states, and which it denies, reverses or gives to another."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import combinations, pairwise
from statistics import fmean

from sapwood.data.evidence import Triple
from sapwood.features.grounding.reading import Reading, quote
from sapwood.features.grounding.spans import Phrase, Span, cues, distance, mentions
from sapwood.features.grounding.words import ARTICLES, JOINS, LINKS, PRONOUNS, TRUTH, Word, unhumped, words_of

_WITHOUT_RELATION, _WITHOUT_SUBJECT, _OBJECT_FIRST = 0.85, 0.5, 0.9
_NEAR = 2
_MOST_REPEATS = 8  # later ones are not read as facts, since pairs of places are compared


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


def read_graph(
    words: Sequence[Word], triples: Sequence[Triple], negations: Collection[int], capitals: bool
) -> Reading:
    """`negations` are the places of words that deny."""
    return _GraphReader(words, triples, capitals).read(negations)


class _GraphReader:
    def __init__(self, words: Sequence[Word], triples: Sequence[Triple], capitals: bool) -> None:
        self._capitals = capitals
        self.words, self.facts = words, [*map(_fact, dict.fromkeys(triples))]
        entities = [phrase for fact in self.facts for phrase in (fact.subject, fact.object) if phrase]
        self.named: dict[Phrase, list[Span]] = mentions(words, entities) | {(): []}
        self.values = {
            at for spans in self.named.values() for one in spans for at in range(one.start, one.end)
        }
        worded = {
            relation: cues(words, relation, self.values) for relation in {one.relation for one in self.facts}
        }
        self.worded = {at for spans in worded.values() for cue in spans for at in range(cue.start, cue.end)}
        uses = Counter(part for fact in self.facts for part in (fact.relation, fact.object))
        for fact in self.facts:
            fact.cues = worded[fact.relation][: uses[fact.relation] + _MOST_REPEATS]
            fact.places = fact.cues
            if fact.truth is None:
                fact.places = self.named[fact.object][: uses[fact.object] + _MOST_REPEATS]

    def read(self, negations: Collection[int]) -> Reading:
        reading = Reading([], values=self.values, repeats=self._repeats())
        denied = self._denied(negations, reading)
        doubted: dict[int, str] = {}
        upheld, stated = set(), set()
        for fact in self.facts:
            credits = {}
            for place in fact.places:
                if fault := self._fault(fact, place, place in denied):
                    doubted[place.start] = f"{' | '.join(fact.triple):.80} is {fault}"
                    stated.add((self._sentence(place), fact.relation))
                else:
                    upheld.add(place.start)
                    credits[place] = self._credit(fact, place)
            best = max(credits, key=credits.__getitem__, default=None)
            reading.credits.append(credits[best] if best else 0.0)
            told = [place for place in credits if place == best or self._beside(fact.cues, place)]
            stated |= {(self._sentence(place), fact.relation) for place in told}
            ends = {cue.end for cue in fact.cues}
            reading.markup += any(one.start in ends and self.words[one.start].is_set_off for one in told)
        reading.stated.update(sentence for sentence, _ in stated)
        reading.claims |= self._afterthoughts()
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
        """A negation takes the next fact of its clause, or else the last one since any "and"."""
        places, denied = sorted({place for fact in self.facts for place in fact.places}), set()
        for at in set(negations) - self.values - self.worded:
            near = [one for one in places if self.words[one.start].clause == self.words[at].clause]
            behind = [
                one for one in near[-1:] if JOINS.isdisjoint(word.text for word in self.words[one.end : at])
            ]
            if chosen := [one for one in near if one.start > at][:1] or behind:
                denied.update(chosen)
            elif not any(
                fact.truth is False and not fact.places for fact in self.facts
            ):  # or it may say that
                reading.claims[at] = f'"{self.words[at].written}" denies what the evidence does not'
        return denied

    def _afterthoughts(self) -> dict[int, str]:
        """Where a sentence names its subject again, what follows must be a fact too."""
        claims, parts = {}, self.worded | {place.start for fact in self.facts for place in fact.places}
        for subject in {fact.subject for fact in self.facts}:
            for earlier, span in pairwise(sorted(one for one in self.named[subject] if one.share == 1)):
                here = self._sentence(earlier)
                rest = [at for at in range(span.start, len(self.words)) if self.words[at].sentence == here]
                if len(rest) > span.end - span.start + 1 and parts.isdisjoint(rest):
                    claims[span.start] = f"{quote(self.words, rest)} states no fact"
        return claims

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
        if not fact.subject or (not here and self._has_stranger(fact, place)):
            return bool(fact.subject)
        before = sorted(one for one in here or spans if one[0].start < place.start)
        owners = before[-1:] or sorted(here)[:1]
        for one in reversed(before[:-1]):  # "Ada and Ben were born in Lyon"
            if not JOINS.issuperset(word.text for word in self.words[one[0].end : owners[-1][0].start]):
                break
            owners.append(one)
        return bool(owners) and fact.subject not in {name for _, name in owners}

    def _has_stranger(self, fact: _Fact, place: Span) -> bool:
        """Every first word has a capital, so only its place before the relation shows that it is a name."""
        first = next(at for at, word in enumerate(self.words) if word.sentence == self._sentence(place))
        word, known = self.words[first], first in self.worded or first in self.values
        is_grammar = word.text in PRONOUNS | ARTICLES | JOINS or word.text.endswith(("ed", "ing", "ly"))
        if known or is_grammar or not (self._capitals and word.written.istitle()):
            return False
        if any(one.text in PRONOUNS for one in self.words[first : place.start]):
            return False
        return any(
            cue.share == 1 and first < cue.start <= min(first + _NEAR, place.start) for cue in fact.cues
        )

    def _texts(self, start: int, end: int) -> list[str]:
        return [word.text for word in self.words[max(0, start) : end]]

    def _is_linked(self, span: Span) -> bool:
        """As in "of France" and "France's"."""
        before, after = self._texts(span.start - 2, span.start), self._texts(span.end, span.end + 1)
        return not LINKS.isdisjoint(before) or after == ["s"]

    def _is_reversed(self, fact: _Fact, place: Span) -> bool:
        subjects, clause = self._beside(self.named[fact.subject], place), self.words[place.start].clause
        is_verb = len(fact.relation) == 1 and fact.relation[0].endswith(("s", "ed"))
        for cue in self._beside(fact.cues, place):
            before, after = self._texts(cue.start - 2, cue.start), self._texts(cue.end, cue.end + 1)
            own, between = self._texts(cue.start, cue.end), self._texts(place.end, cue.start)
            # "The capital of Paris is France"
            if before[-1:] == ["the"] and after == ["of"] and place.start == cue.end + 1:
                opens = cue.start < 2 or self.words[cue.start - 2].sentence != self._sentence(cue)
                if opens and any(self._texts(place.end, one.start) in (["is"], ["was"]) for one in subjects):
                    return True
            if between == ["s"]:  # "Ada is Eve's mother"
                return bool(subjects)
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
            if not self._beside(other.cues, place):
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
