"""Locates the facts of a graph in a text.

A mention is a span of the text that names a subject or an object. A cue is one that expresses a relation.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from sapwood.data.evidence import Triple
from sapwood.features.grounding.spans import Phrase, Span, cues, mentions
from sapwood.features.grounding.words import (
    JOINS,
    LINKS,
    TRUTH,
    Word,
    unhumped,
    words_of,
)

NEAR_WORDS = 2
_MAX_REPEATS = 8  # Later repeats are not read as facts, which bounds the work of comparing pairs of spans.


@dataclass(eq=False)
class Fact:
    """A triple as folded words, with the spans of the text that may state it."""

    triple: Triple
    subject: Phrase
    relation: Phrase
    object: Phrase
    truth: bool | None  # This is set if the object is only yes or no, so that the relation states the fact.
    cues: list[Span] = field(default_factory=list)
    statements: list[Span] = field(default_factory=list)  # These mention its object, or else are its cues.


def _read_fact(triple: Triple) -> Fact:
    is_placeholder = triple.subject.startswith("[") and triple.subject.endswith("]")
    subject = () if is_placeholder else words_of(triple.subject)
    relation = words_of(unhumped(triple.relation))
    value = words_of(triple.object)
    if not value:
        return Fact(triple, subject, relation, (), truth=True)
    if len(value) == 1 and value[0] in TRUTH:
        return Fact(triple, subject, relation, (), truth=TRUTH[value[0]])
    return Fact(triple, subject, relation, value, truth=None)


def _indices(span_lists: Iterable[Sequence[Span]]) -> set[int]:
    """Returns the indices of all the words in the spans."""
    return {index for spans in span_lists for span in spans for index in range(span.start, span.end)}


class LocatedGraph:
    """Holds a graph's mentions and cues in one text, and answers questions about their positions."""

    def __init__(self, words: Sequence[Word], triples: Sequence[Triple], capitals: bool) -> None:
        self.capitals = capitals
        self.words = words
        self.facts = [_read_fact(triple) for triple in dict.fromkeys(triples)]
        entities = [phrase for fact in self.facts for phrase in (fact.subject, fact.object) if phrase]
        self.mentions: dict[Phrase, list[Span]] = mentions(words, entities) | {(): []}
        self.mention_indices = _indices(self.mentions.values())
        relations = {fact.relation for fact in self.facts}
        relation_cues = {relation: cues(words, relation, self.mention_indices) for relation in relations}
        self.cue_indices = _indices(relation_cues.values())
        uses = Counter(part for fact in self.facts for part in (fact.relation, fact.object))
        for fact in self.facts:
            fact.cues = relation_cues[fact.relation][: uses[fact.relation] + _MAX_REPEATS]
            if fact.truth is None:
                fact.statements = self.mentions[fact.object][: uses[fact.object] + _MAX_REPEATS]
            else:
                fact.statements = fact.cues

    def sentence(self, span: Span) -> int:
        return self.words[span.start].sentence

    def clause(self, span: Span) -> int:
        return self.words[span.start].clause

    def texts(self, start: int, end: int) -> list[str]:
        return [word.text for word in self.words[max(0, start) : end]]

    def in_sentence_of(self, anchor: Span, spans: Sequence[Span]) -> list[Span]:
        """Returns the spans that are in the same sentence as `anchor`."""
        return [span for span in spans if self.sentence(span) == self.sentence(anchor)]

    def opens_sentence(self, span: Span) -> bool:
        """Returns whether at most one word of the sentence comes before the span."""
        if span.start < NEAR_WORDS:
            return True
        return self.words[span.start - NEAR_WORDS].sentence != self.sentence(span)

    def is_possessor(self, span: Span) -> bool:
        """Returns whether a mention names an owner, as in "of France" and "France's"."""
        before = self.texts(span.start - 2, span.start)
        return not LINKS.isdisjoint(before) or self.texts(span.end, span.end + 1) == ["s"]

    def ends_phrase(self, span: Span) -> bool:
        """Returns whether the span is the last of its clause, or is followed by a word such as "and"."""
        if span.end == len(self.words):
            return True
        following = self.words[span.end]
        return following.clause != self.clause(span) or following.text in JOINS
