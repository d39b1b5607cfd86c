"""Compares a text with evidence that is given as triples of subject, relation and object.

It finds which triples the text states, and which it negates, reverses or attaches to the wrong subject.
A mention is a span of the text that names a subject or an object. A cue is one that expresses a relation.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import combinations, pairwise
from statistics import fmean
from typing import NamedTuple

from sapwood.data.evidence import Triple
from sapwood.features.grounding.reading import Reading, quote
from sapwood.features.grounding.spans import Phrase, Span, cues, distance, mentions
from sapwood.features.grounding.style import is_label
from sapwood.features.grounding.words import (
    GRAMMAR,
    JOINS,
    LINKS,
    PREPOSITIONS,
    PRONOUNS,
    TRUTH,
    Word,
    unhumped,
    words_of,
)

# A fact keeps these shares of its credit if the text omits its relation, omits its subject, or
# opens the sentence with its object.
_WITHOUT_RELATION = 0.85
_WITHOUT_SUBJECT = 0.5
_OBJECT_FIRST = 0.9
_WITHOUT_LABEL = 0.97  # In place of the first, for a relation such as `eatType`, which good prose rewords.
_NEAR_WORDS = 2
_MAX_REPEATS = 8  # Later repeats are not read as facts, which bounds the work of comparing pairs of spans.


@dataclass(eq=False)
class _Fact:
    """A triple as folded words, with the spans of the text that may state it."""

    triple: Triple
    subject: Phrase
    relation: Phrase
    object: Phrase
    truth: bool | None  # This is set if the object is only yes or no, so that the relation states the fact.
    cues: list[Span] = field(default_factory=list)
    statements: list[Span] = field(default_factory=list)  # These mention its object, or else are its cues.


class _SubjectMention(NamedTuple):
    span: Span
    subject: Phrase


def _read_fact(triple: Triple) -> _Fact:
    is_placeholder = triple.subject.startswith("[") and triple.subject.endswith("]")
    subject = () if is_placeholder else words_of(triple.subject)
    relation = words_of(unhumped(triple.relation))
    value = words_of(triple.object)
    if not value:
        return _Fact(triple, subject, relation, (), truth=True)
    if len(value) == 1 and value[0] in TRUTH:
        return _Fact(triple, subject, relation, (), truth=TRUTH[value[0]])
    return _Fact(triple, subject, relation, value, truth=None)


def _indices(span_lists: Iterable[Sequence[Span]]) -> set[int]:
    """Returns the indices of all the words in the spans."""
    return {index for spans in span_lists for span in spans for index in range(span.start, span.end)}


def read_graph(
    words: Sequence[Word], triples: Sequence[Triple], negations: Collection[int], capitals: bool
) -> Reading:
    """Credits each distinct triple by how fully the text states it, and notes those that it distorts.

    `negations` are the indices of words such as "not". With `capitals`, a capital letter marks a name.
    """
    return _GraphReader(words, triples, capitals).read(negations)


class _GraphReader:
    """Holds the mentions and cues in one text, and applies the rules to them."""

    def __init__(self, words: Sequence[Word], triples: Sequence[Triple], capitals: bool) -> None:
        self._capitals = capitals
        self._words = words
        self._facts = [_read_fact(triple) for triple in dict.fromkeys(triples)]
        entities = [phrase for fact in self._facts for phrase in (fact.subject, fact.object) if phrase]
        self._mentions: dict[Phrase, list[Span]] = mentions(words, entities) | {(): []}
        self._mention_indices = _indices(self._mentions.values())
        relations = {fact.relation for fact in self._facts}
        relation_cues = {relation: cues(words, relation, self._mention_indices) for relation in relations}
        self._cue_indices = _indices(relation_cues.values())
        uses = Counter(part for fact in self._facts for part in (fact.relation, fact.object))
        for fact in self._facts:
            fact.cues = relation_cues[fact.relation][: uses[fact.relation] + _MAX_REPEATS]
            if fact.truth is None:
                fact.statements = self._mentions[fact.object][: uses[fact.object] + _MAX_REPEATS]
            else:
                fact.statements = fact.cues

    def read(self, negations: Collection[int]) -> Reading:
        reading = Reading([], values=self._mention_indices, repeats=self._count_repeats())
        negated = self._apply_negations(negations, reading)
        faults: dict[int, str] = {}
        supported: set[int] = set()
        stated: set[tuple[int, Phrase]] = set()  # Each is a sentence and a relation that it expresses.
        for fact in self._facts:
            credits = {}
            for statement in fact.statements:
                if fault := self._fault(fact, statement, statement in negated):
                    faults[statement.start] = f"{' | '.join(fact.triple):.80} is {fault}"
                    stated.add((self._sentence(statement), fact.relation))
                else:
                    supported.add(statement.start)
                    credits[statement] = self._credit(fact, statement)
            best = max(credits, key=credits.__getitem__, default=None)
            reading.credits.append(credits[best] if best else 0.0)
            # Beyond the best one, a mention of the object counts only if its sentence has the relation too.
            counted = [span for span in credits if span == best or self._in_sentence_of(span, fact.cues)]
            stated |= {(self._sentence(span), fact.relation) for span in counted}
            cue_ends = {cue.end for cue in fact.cues}
            if any(span.start in cue_ends and self._words[span.start].is_set_off for span in counted):
                reading.markup += 1
        reading.stated.update(sentence for sentence, _ in stated)
        reading.claims |= self._claims_after_repeated_subject()
        reading.paraphrases = self._paraphrases(negations, reading)
        reading.disorder = self._disorder()
        # A value may belong to several facts, and one that is also a subject may be there as such.
        supported |= {span.start for fact in self._facts for span in self._subjects_before_object(fact)}
        reading.claims |= {index: fault for index, fault in faults.items() if index not in supported}
        return reading

    def _sentence(self, span: Span) -> int:
        return self._words[span.start].sentence

    def _clause(self, span: Span) -> int:
        return self._words[span.start].clause

    def _texts(self, start: int, end: int) -> list[str]:
        return [word.text for word in self._words[max(0, start) : end]]

    def _in_sentence_of(self, anchor: Span, spans: Sequence[Span]) -> list[Span]:
        """Returns the spans that are in the same sentence as `anchor`."""
        return [span for span in spans if self._sentence(span) == self._sentence(anchor)]

    def _opens_sentence(self, span: Span) -> bool:
        """Returns whether at most one word of the sentence comes before the span."""
        if span.start < _NEAR_WORDS:
            return True
        return self._words[span.start - _NEAR_WORDS].sentence != self._sentence(span)

    def _is_possessor(self, span: Span) -> bool:
        """Returns whether a mention names an owner, as in "of France" and "France's"."""
        before = self._texts(span.start - 2, span.start)
        return not LINKS.isdisjoint(before) or self._texts(span.end, span.end + 1) == ["s"]

    def _ends_phrase(self, span: Span) -> bool:
        """Returns whether the span is the last of its clause, or is followed by a word such as "and"."""
        if span.end == len(self._words):
            return True
        following = self._words[span.end]
        return following.clause != self._clause(span) or following.text in JOINS

    def _subjects_before_object(self, fact: _Fact) -> list[Span]:
        """Returns the mentions of a fact's subject that its object follows in the same sentence."""
        return [
            mention
            for mention in self._mentions[fact.subject]
            if any(span.start > mention.start for span in self._in_sentence_of(mention, fact.statements))
        ]

    def _credit(self, fact: _Fact, statement: Span) -> float:
        """Returns the credit for one statement, by how much of the object, subject and relation is there."""
        subjects = self._mentions[fact.subject]
        subject_share = max((span.share for span in subjects), default=0.0) if fact.subject else 1.0
        relation_share = max((cue.share for cue in self._in_sentence_of(statement, fact.cues)), default=0.0)
        credit = statement.share if fact.truth is None else 1.0
        credit *= _WITHOUT_SUBJECT + (1 - _WITHOUT_SUBJECT) * subject_share
        without_relation = _WITHOUT_LABEL if is_label(fact.triple.relation) else _WITHOUT_RELATION
        credit *= without_relation + (1 - without_relation) * relation_share
        nearby = [span for span in self._in_sentence_of(statement, subjects) if not self._is_possessor(span)]
        subject_comes_later = nearby and all(span.start > statement.start for span in nearby)
        if subject_comes_later and self._opens_sentence(statement):
            credit *= _OBJECT_FIRST
        return credit

    def _fault(self, fact: _Fact, statement: Span, is_negated: bool) -> str | None:
        """Returns how a statement distorts its fact, as words for the episode's note, or else None."""
        if is_negated != (fact.truth is False):
            return "contradicted"
        if self._has_other_subject(fact, statement):
            return "said of another subject"
        if fact.truth is None and self._is_reversed(fact, statement):
            return "reversed"
        if fact.truth is None and self._has_other_relation(fact, statement):
            return "given another relation"
        return None

    def _apply_negations(self, negations: Collection[int], reading: Reading) -> set[Span]:
        """Returns the statements that are negated, and adds a claim for a negation that applies to none.

        A negation applies to the next statement in its clause, or else to the last one if no "and" is
        between.
        """
        statements = sorted({span for fact in self._facts for span in fact.statements})
        # A stray negation may be a paraphrase of a "no" in the evidence that was not found otherwise.
        has_unstated_no = any(fact.truth is False and not fact.statements for fact in self._facts)
        negated = set()
        for index in set(negations) - self._mention_indices - self._cue_indices:
            negation = self._words[index]
            in_clause = [span for span in statements if self._clause(span) == negation.clause]
            following = [span for span in in_clause if span.start > index]
            if following:
                negated.add(following[0])
            elif has_unstated_no:
                continue
            elif in_clause and JOINS.isdisjoint(self._texts(in_clause[-1].end, index)):
                negated.add(in_clause[-1])
            else:
                reading.claims[index] = f'"{negation.written}" denies what the evidence does not'
        return negated

    def _paraphrases(self, negations: Collection[int], reading: Reading) -> set[int]:
        """Returns the sentences that may reword a fact which was not found: at most one for each such fact.

        Such a sentence states no other fact, and has a negation only if the fact is a no. If it has the words
        of a relation, it gives that relation another value.
        """
        negated = {self._words[index].sentence for index in negations}
        with_relation = {self._words[index].sentence for index in self._cue_indices}
        unused = sorted({word.sentence for word in self._words} - reading.stated.keys() - with_relation)
        found: set[int] = set()
        for fact in self._facts:
            if not fact.statements:
                agreeing = [one for one in unused if (one in negated) == (fact.truth is False)]
                found.update([one for one in agreeing if one not in found][:1])
        return found

    def _claims_after_repeated_subject(self) -> dict[int, str]:
        """Returns a claim wherever a sentence names its subject again, and then states no fact about it."""
        claims = {}
        fact_indices = self._cue_indices | {span.start for fact in self._facts for span in fact.statements}
        for subject in {fact.subject for fact in self._facts}:
            full_mentions = sorted(span for span in self._mentions[subject] if span.share == 1)
            for earlier, repeat in pairwise(full_mentions):
                sentence = self._sentence(earlier)
                rest = [
                    index
                    for index in range(repeat.start, len(self._words))
                    if self._words[index].sentence == sentence
                ]
                if len(rest) > repeat.end - repeat.start + 1 and fact_indices.isdisjoint(rest):
                    claims[repeat.start] = f"{quote(self._words, rest)} states no fact"
        return claims

    def _has_other_subject(self, fact: _Fact, statement: Span) -> bool:
        """Returns whether the last subject named before the statement is the wrong one for its fact."""
        if not fact.subject:
            return False
        candidates = self._possible_subjects(fact)
        in_sentence = [
            mention for mention in candidates if self._sentence(mention.span) == self._sentence(statement)
        ]
        if not in_sentence and self._opens_with_unknown_name(fact, statement):
            return True
        before = sorted(
            mention for mention in in_sentence or candidates if mention.span.start < statement.start
        )
        owners = before[-1:] or sorted(in_sentence)[:1]
        # Subjects that are joined share the statement, as in "Ada and Ben were born in Lyon".
        for mention in reversed(before[:-1]):
            if not JOINS.issuperset(self._texts(mention.span.end, owners[-1].span.start)):
                break
            owners.append(mention)
        return bool(owners) and fact.subject not in {owner.subject for owner in owners}

    def _possible_subjects(self, fact: _Fact) -> list[_SubjectMention]:
        """Returns the mentions of a fact's subject, and of the other subjects that could be mistaken for it.

        An entity that a triple links to the subject is left out, unless it has the same relation itself.
        """
        linked = {other.object for other in self._facts if other.subject == fact.subject}
        linked |= {other.subject for other in self._facts if other.object == fact.subject}
        rivals = {
            other.subject
            for other in self._facts
            if other.subject not in linked or other.relation == fact.relation
        }
        subjects = {*rivals, fact.subject} - {fact.object}
        return [_SubjectMention(span, subject) for subject in subjects for span in self._mentions[subject]]

    def _opens_with_unknown_name(self, fact: _Fact, statement: Span) -> bool:
        """Returns whether the statement's sentence starts with a name that the evidence does not have.

        Every first word has a capital, so it counts as a name only if the relation follows it closely.
        """
        sentence = self._sentence(statement)
        first = next(index for index, word in enumerate(self._words) if word.sentence == sentence)
        word = self._words[first]
        is_known = first in self._cue_indices or first in self._mention_indices
        is_grammar = word.text in GRAMMAR or word.text.endswith(("ed", "ing", "ly"))
        if is_known or is_grammar or not (self._capitals and word.written.istitle()):
            return False
        if not PRONOUNS.isdisjoint(self._texts(first, statement.start)):
            return False
        latest_start = min(first + _NEAR_WORDS, statement.start)
        return any(cue.share == 1 and first < cue.start <= latest_start for cue in fact.cues)

    def _is_reversed(self, fact: _Fact, statement: Span) -> bool:
        """Returns whether the sentence swaps the fact's subject and object, by a few English patterns."""
        subjects = self._in_sentence_of(statement, self._mentions[fact.subject])
        is_verb = len(fact.relation) == 1 and fact.relation[0].endswith(("s", "ed"))
        for cue in self._in_sentence_of(statement, fact.cues):
            before_cue = self._texts(cue.start - 2, cue.start)
            after_cue = self._texts(cue.end, cue.end + 1)
            one_word_to_object = statement.start == cue.end + 1

            # This catches "The capital of Paris is France".
            is_the_cue_of_object = before_cue[-1:] == ["the"] and after_cue == ["of"] and one_word_to_object
            is_subject_next = any(
                self._texts(statement.end, subject.start) in (["is"], ["was"]) for subject in subjects
            )
            if is_the_cue_of_object and self._opens_sentence(cue) and is_subject_next:
                return True

            # This catches "Ada is Eve's mother".
            if self._texts(statement.end, cue.start) == ["s"]:
                return bool(subjects)

            if any(subject.start < min(cue.start, statement.start) for subject in subjects):
                # This catches "France is the capital of Paris" and "Ada is managed by Ben".
                is_owned = after_cue == ["of"] and before_cue in (["is", "the"], ["was", "the"])
                is_passive = after_cue == ["by"] and is_verb
                if one_word_to_object and (is_owned or is_passive):
                    return True
            elif statement.end <= cue.start and (LINKS | PREPOSITIONS).isdisjoint(after_cue):
                # This catches "Ben teaches Ada" and "Lyon was born in Ada", and it lets
                # "a shop with Thai food is The Mill" pass.
                is_exact_cue = set(self._texts(cue.start, cue.end)) <= set(fact.relation)
                latest_start = cue.end + 1 if statement.end < cue.start else cue.end
                subject_follows = any(
                    cue.end <= subject.start <= latest_start
                    and self._clause(subject) == self._clause(statement)
                    for subject in subjects
                )
                if (is_verb or is_exact_cue) and subject_follows:
                    return True
        return False

    def _completes_definition(self, fact: _Fact, statement: Span) -> bool:
        """Returns whether the sentence is like "The record of the game that Ada won was 8-1"."""
        follows_copula = self._texts(statement.start - 1, statement.start) in (["is"], ["was"])
        return follows_copula and any(
            self._opens_sentence(cue) and self._texts(cue.end, cue.end + 1) in (["of"], ["for"], ["in"])
            for cue in self._in_sentence_of(statement, fact.cues)
        )

    def _has_other_relation(self, fact: _Fact, statement: Span) -> bool:
        """Returns whether the object stands with the relation of another fact, and not with its own."""

        def nearest(cue_spans: Sequence[Span], values: Sequence[Span]) -> float:
            distances = (distance(self._words, cue, value) for cue in cue_spans for value in values)
            return min(distances, default=math.inf)

        own_distance = nearest(fact.cues, [statement])
        if own_distance < 1 or self._completes_definition(fact, statement):
            return False
        for other in self._facts:
            if other.truth is not None or other.relation == fact.relation or other.object == fact.object:
                continue
            if not self._in_sentence_of(statement, other.cues):
                continue
            if any(self._completes_definition(other, span) for span in other.statements):
                continue
            # The two objects are swapped if each is clearly nearer to the other's relation.
            straight = own_distance + nearest(other.cues, other.statements)
            crossed = nearest(other.cues, [statement]) + nearest(fact.cues, other.statements)
            if crossed + 1 < straight < math.inf:
                return True
            # The object may also come right after a cue whose proper object is far away or missing.
            unused = [
                cue for cue in other.cues if cue.share == 1 and nearest([cue], other.statements) > _NEAR_WORDS
            ]
            if (
                nearest(unused, [statement]) == 0
                and own_distance > _NEAR_WORDS
                and self._ends_phrase(statement)
            ):
                return True
        return False

    def _count_repeats(self) -> int:
        """Returns how many more times the objects are named than the facts need. Subjects may repeat."""
        subjects = {fact.subject for fact in self._facts}
        needed = Counter(fact.object for fact in self._facts if fact.object and fact.object not in subjects)
        named = Counter(value for value in needed for span in self._mentions[value] if span.share == 1)
        return (named - needed).total()

    def _disorder(self) -> float:
        """Returns the share of pairs of facts that the text states in another order than the evidence."""
        first_statements = [min(fact.statements) for fact in self._facts if fact.statements]
        inversions = [earlier > later for earlier, later in combinations(first_statements, 2)]
        return fmean(inversions) if inversions else 0.0
