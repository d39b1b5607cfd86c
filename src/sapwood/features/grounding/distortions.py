"""Decides whether a statement negates its fact, reverses it, or gives it another subject or relation."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from sapwood.features.grounding.located import NEAR_WORDS, Fact, LocatedGraph
from sapwood.features.grounding.spans import Phrase, Span, distance
from sapwood.features.grounding.words import (
    GRAMMAR,
    JOINS,
    LINKS,
    PREPOSITIONS,
    PRONOUNS,
)


class _SubjectMention(NamedTuple):
    span: Span
    subject: Phrase


def distortion(graph: LocatedGraph, fact: Fact, statement: Span, is_negated: bool) -> str | None:
    """Returns how a statement distorts its fact, as words for the episode's note, or else None."""
    if is_negated != (fact.truth is False):
        return "contradicted"
    if _has_other_subject(graph, fact, statement):
        return "said of another subject"
    if fact.truth is None and _is_reversed(graph, fact, statement):
        return "reversed"
    if fact.truth is None and _has_other_relation(graph, fact, statement):
        return "given another relation"
    return None


def _has_other_subject(graph: LocatedGraph, fact: Fact, statement: Span) -> bool:
    """Returns whether the last subject named before the statement is the wrong one for its fact."""
    if not fact.subject:
        return False
    candidates = _possible_subjects(graph, fact)
    in_sentence = [
        mention for mention in candidates if graph.sentence(mention.span) == graph.sentence(statement)
    ]
    if not in_sentence and _opens_with_unknown_name(graph, fact, statement):
        return True
    before = sorted(mention for mention in in_sentence or candidates if mention.span.start < statement.start)
    owners = before[-1:] or sorted(in_sentence)[:1]
    # Subjects that are joined share the statement, as in "Ada and Ben were born in Lyon".
    for mention in reversed(before[:-1]):
        if not JOINS.issuperset(graph.texts(mention.span.end, owners[-1].span.start)):
            break
        owners.append(mention)
    return bool(owners) and fact.subject not in {owner.subject for owner in owners}


def _possible_subjects(graph: LocatedGraph, fact: Fact) -> list[_SubjectMention]:
    """Returns the mentions of a fact's subject, and of the other subjects that could be mistaken for it.

    An entity that a triple links to the subject is left out, unless it has the same relation itself.
    """
    linked = {other.object for other in graph.facts if other.subject == fact.subject}
    linked |= {other.subject for other in graph.facts if other.object == fact.subject}
    rivals = {
        other.subject
        for other in graph.facts
        if other.subject not in linked or other.relation == fact.relation
    }
    subjects = {*rivals, fact.subject} - {fact.object}
    return [_SubjectMention(span, subject) for subject in subjects for span in graph.mentions[subject]]


def _opens_with_unknown_name(graph: LocatedGraph, fact: Fact, statement: Span) -> bool:
    """Returns whether the statement's sentence starts with a name that the evidence does not have.

    Every first word has a capital, so it counts as a name only if the relation follows it closely.
    """
    sentence = graph.sentence(statement)
    first = next(index for index, word in enumerate(graph.words) if word.sentence == sentence)
    word = graph.words[first]
    is_known = first in graph.cue_indices or first in graph.mention_indices
    is_grammar = word.text in GRAMMAR or word.text.endswith(("ed", "ing", "ly"))
    if is_known or is_grammar or not (graph.capitals and word.written.istitle()):
        return False
    if not PRONOUNS.isdisjoint(graph.texts(first, statement.start)):
        return False
    latest_start = min(first + NEAR_WORDS, statement.start)
    return any(cue.share == 1 and first < cue.start <= latest_start for cue in fact.cues)


def _is_reversed(graph: LocatedGraph, fact: Fact, statement: Span) -> bool:
    """Returns whether the sentence swaps the fact's subject and object, by a few English patterns."""
    subjects = graph.in_sentence_of(statement, graph.mentions[fact.subject])
    is_verb = len(fact.relation) == 1 and fact.relation[0].endswith(("s", "ed"))
    for cue in graph.in_sentence_of(statement, fact.cues):
        before_cue = graph.texts(cue.start - 2, cue.start)
        after_cue = graph.texts(cue.end, cue.end + 1)
        one_word_to_object = statement.start == cue.end + 1

        # This catches "The capital of Paris is France".
        is_the_cue_of_object = before_cue[-1:] == ["the"] and after_cue == ["of"] and one_word_to_object
        is_subject_next = any(
            graph.texts(statement.end, subject.start) in (["is"], ["was"]) for subject in subjects
        )
        if is_the_cue_of_object and graph.opens_sentence(cue) and is_subject_next:
            return True

        # This catches "Ada is Eve's mother".
        if graph.texts(statement.end, cue.start) == ["s"]:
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
            is_exact_cue = set(graph.texts(cue.start, cue.end)) <= set(fact.relation)
            latest_start = cue.end + 1 if statement.end < cue.start else cue.end
            subject_follows = any(
                cue.end <= subject.start <= latest_start and graph.clause(subject) == graph.clause(statement)
                for subject in subjects
            )
            if (is_verb or is_exact_cue) and subject_follows:
                return True
    return False


def _completes_definition(graph: LocatedGraph, fact: Fact, statement: Span) -> bool:
    """Returns whether the sentence is like "The record of the game that Ada won was 8-1"."""
    follows_copula = graph.texts(statement.start - 1, statement.start) in (["is"], ["was"])
    return follows_copula and any(
        graph.opens_sentence(cue) and graph.texts(cue.end, cue.end + 1) in (["of"], ["for"], ["in"])
        for cue in graph.in_sentence_of(statement, fact.cues)
    )


def _has_other_relation(graph: LocatedGraph, fact: Fact, statement: Span) -> bool:
    """Returns whether the object stands with the relation of another fact, and not with its own."""

    def nearest(cue_spans: Sequence[Span], values: Sequence[Span]) -> float:
        distances = (distance(graph.words, cue, value) for cue in cue_spans for value in values)
        return min(distances, default=math.inf)

    own_distance = nearest(fact.cues, [statement])
    if own_distance < 1 or _completes_definition(graph, fact, statement):
        return False
    for other in graph.facts:
        if other.truth is not None or other.relation == fact.relation or other.object == fact.object:
            continue
        if not graph.in_sentence_of(statement, other.cues):
            continue
        if any(_completes_definition(graph, other, span) for span in other.statements):
            continue
        # The two objects are swapped if each is clearly nearer to the other's relation.
        straight = own_distance + nearest(other.cues, other.statements)
        crossed = nearest(other.cues, [statement]) + nearest(fact.cues, other.statements)
        if crossed + 1 < straight < math.inf:
            return True
        # The object may also come right after a cue whose proper object is far away or missing.
        unused = [
            cue for cue in other.cues if cue.share == 1 and nearest([cue], other.statements) > NEAR_WORDS
        ]
        if nearest(unused, [statement]) == 0 and own_distance > NEAR_WORDS and graph.ends_phrase(statement):
            return True
    return False
