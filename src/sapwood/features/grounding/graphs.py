"""Compares a text with evidence that is given as triples of subject, relation and object.

It credits the triples that the text states, and collects the claims that they do not support.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import combinations, pairwise
from statistics import fmean

from sapwood.data.evidence import Triple
from sapwood.features.grounding.distortions import distortion
from sapwood.features.grounding.located import Fact, LocatedGraph
from sapwood.features.grounding.reading import Reading, quote
from sapwood.features.grounding.spans import Phrase, Span
from sapwood.features.grounding.style import is_label
from sapwood.features.grounding.words import (
    JOINS,
    Word,
)

# A fact keeps these shares of its credit if the text omits its relation, omits its subject, or
# opens the sentence with its object.
_WITHOUT_RELATION = 0.85
_WITHOUT_SUBJECT = 0.5
_OBJECT_FIRST = 0.9
_WITHOUT_LABEL = 0.97  # In place of the first, for a relation such as `eatType`, which good prose rewords.


def read_graph(
    words: Sequence[Word], triples: Sequence[Triple], negations: Collection[int], capitals: bool
) -> Reading:
    """Credits each distinct triple by how fully the text states it, and notes those that it distorts.

    `negations` are the indices of words such as "not". With `capitals`, a capital letter marks a name.
    """
    graph = LocatedGraph(words, triples, capitals)
    reading = Reading([], values=graph.mention_indices, repeats=_count_repeats(graph))
    negated = _apply_negations(graph, negations, reading)
    faults: dict[int, str] = {}
    supported: set[int] = set()
    stated: set[tuple[int, Phrase]] = set()  # Each is a sentence and a relation that it expresses.
    for fact in graph.facts:
        credits = {}
        for statement in fact.statements:
            if fault := distortion(graph, fact, statement, statement in negated):
                faults[statement.start] = f"{' | '.join(fact.triple):.80} is {fault}"
                stated.add((graph.sentence(statement), fact.relation))
            else:
                supported.add(statement.start)
                credits[statement] = _credit(graph, fact, statement)
        best = max(credits, key=credits.__getitem__, default=None)
        reading.credits.append(credits[best] if best else 0.0)
        # Beyond the best one, a mention of the object counts only if its sentence has the relation too.
        counted = [span for span in credits if span == best or graph.in_sentence_of(span, fact.cues)]
        stated |= {(graph.sentence(span), fact.relation) for span in counted}
        cue_ends = {cue.end for cue in fact.cues}
        if any(span.start in cue_ends and graph.words[span.start].is_set_off for span in counted):
            reading.markup += 1
    reading.stated.update(sentence for sentence, _ in stated)
    reading.claims |= _claims_after_repeated_subject(graph)
    reading.paraphrases = _paraphrases(graph, negations, reading)
    reading.disorder = _disorder(graph)
    # A value may belong to several facts, and one that is also a subject may be there as such.
    supported |= {span.start for fact in graph.facts for span in _subjects_before_object(graph, fact)}
    reading.claims |= {index: fault for index, fault in faults.items() if index not in supported}
    return reading


def _subjects_before_object(graph: LocatedGraph, fact: Fact) -> list[Span]:
    """Returns the mentions of a fact's subject that its object follows in the same sentence."""
    return [
        mention
        for mention in graph.mentions[fact.subject]
        if any(span.start > mention.start for span in graph.in_sentence_of(mention, fact.statements))
    ]


def _credit(graph: LocatedGraph, fact: Fact, statement: Span) -> float:
    """Returns the credit for one statement, by how much of the object, subject and relation is there."""
    subjects = graph.mentions[fact.subject]
    subject_share = max((span.share for span in subjects), default=0.0) if fact.subject else 1.0
    relation_share = max((cue.share for cue in graph.in_sentence_of(statement, fact.cues)), default=0.0)
    credit = statement.share if fact.truth is None else 1.0
    credit *= _WITHOUT_SUBJECT + (1 - _WITHOUT_SUBJECT) * subject_share
    without_relation = _WITHOUT_LABEL if is_label(fact.triple.relation) else _WITHOUT_RELATION
    credit *= without_relation + (1 - without_relation) * relation_share
    nearby = [span for span in graph.in_sentence_of(statement, subjects) if not graph.is_possessor(span)]
    subject_comes_later = nearby and all(span.start > statement.start for span in nearby)
    if subject_comes_later and graph.opens_sentence(statement):
        credit *= _OBJECT_FIRST
    return credit


def _apply_negations(graph: LocatedGraph, negations: Collection[int], reading: Reading) -> set[Span]:
    """Returns the statements that are negated, and adds a claim for a negation that applies to none.

    A negation applies to the next statement in its clause, or else to the last one if no "and" is
    between.
    """
    statements = sorted({span for fact in graph.facts for span in fact.statements})
    # A stray negation may be a paraphrase of a "no" in the evidence that was not found otherwise.
    has_unstated_no = any(fact.truth is False and not fact.statements for fact in graph.facts)
    negated = set()
    for index in set(negations) - graph.mention_indices - graph.cue_indices:
        negation = graph.words[index]
        in_clause = [span for span in statements if graph.clause(span) == negation.clause]
        following = [span for span in in_clause if span.start > index]
        if following:
            negated.add(following[0])
        elif has_unstated_no:
            continue
        elif in_clause and JOINS.isdisjoint(graph.texts(in_clause[-1].end, index)):
            negated.add(in_clause[-1])
        else:
            reading.claims[index] = f'"{negation.written}" denies what the evidence does not'
    return negated


def _paraphrases(graph: LocatedGraph, negations: Collection[int], reading: Reading) -> set[int]:
    """Returns the sentences that may reword a fact which was not found: at most one for each such fact.

    Such a sentence states no other fact, and has a negation only if the fact is a no. If it has the words
    of a relation, it gives that relation another value.
    """
    negated = {graph.words[index].sentence for index in negations}
    with_relation = {graph.words[index].sentence for index in graph.cue_indices}
    unused = sorted({word.sentence for word in graph.words} - reading.stated.keys() - with_relation)
    found: set[int] = set()
    for fact in graph.facts:
        if not fact.statements:
            agreeing = [one for one in unused if (one in negated) == (fact.truth is False)]
            found.update([one for one in agreeing if one not in found][:1])
    return found


def _claims_after_repeated_subject(graph: LocatedGraph) -> dict[int, str]:
    """Returns a claim wherever a sentence names its subject again, and then states no fact about it."""
    claims = {}
    fact_indices = graph.cue_indices | {span.start for fact in graph.facts for span in fact.statements}
    for subject in {fact.subject for fact in graph.facts}:
        full_mentions = sorted(span for span in graph.mentions[subject] if span.share == 1)
        for earlier, repeat in pairwise(full_mentions):
            sentence = graph.sentence(earlier)
            rest = [
                index
                for index in range(repeat.start, len(graph.words))
                if graph.words[index].sentence == sentence
            ]
            if len(rest) > repeat.end - repeat.start + 1 and fact_indices.isdisjoint(rest):
                claims[repeat.start] = f"{quote(graph.words, rest)} states no fact"
    return claims


def _count_repeats(graph: LocatedGraph) -> int:
    """Returns how many more times the objects are named than the facts need. Subjects may repeat."""
    subjects = {fact.subject for fact in graph.facts}
    needed = Counter(fact.object for fact in graph.facts if fact.object and fact.object not in subjects)
    named = Counter(value for value in needed for span in graph.mentions[value] if span.share == 1)
    return (named - needed).total()


def _disorder(graph: LocatedGraph) -> float:
    """Returns the share of pairs of facts that the text states in another order than the evidence."""
    first_statements = [min(fact.statements) for fact in graph.facts if fact.statements]
    inversions = [earlier > later for earlier, later in combinations(first_statements, 2)]
    return fmean(inversions) if inversions else 0.0
