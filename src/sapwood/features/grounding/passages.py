"""Compares a text with evidence that is given as sentences, by the overlap of their words.

Each sentence of the evidence is a fact. Its names and numbers are called keys, and count the most.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import combinations, pairwise

from sapwood.features.grounding.reading import Reading, quote, sentences
from sapwood.features.grounding.words import JOINS, Word, denials, is_number, shares_stem, weight

_MIN_OVERLAP = 0.4  # With this overlap, a sentence is about a fact. With twice as much, it states the fact.
_BIGRAM_WEIGHT = 0.3
_KEY_WEIGHT = 12


def _may_be_key(word: Word) -> bool:
    """Returns whether a word is a number or could be a name, even as the first of its sentence."""
    return is_number(word.text) or (word.written[0].isupper() and (word.is_name or len(word.text) > 2))


def read_passages(
    words: Sequence[Word], facts: Sequence[Sequence[Word]], negations: Collection[str]
) -> Reading:
    """Credits each fact by the sentence that best states it, and notes sentences that distort a fact."""
    keys = {word.text for fact in facts for word in fact if word.is_name or is_number(word.text)}
    keys |= {fact[0].text for fact in facts if _may_be_key(fact[0])}
    keys_after: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for fact in facts:
        for context, key in _keys_in_context(fact, keys):
            keys_after[context].add(key)

    reading = Reading([0.0] * len(facts))
    reading.values = {index for index, word in enumerate(words) if word.text in keys}
    seen = set()
    for indices in sentences(words):
        sentence = [words[index] for index in indices]
        texts = tuple(word.text for word in sentence)
        if texts in seen:
            reading.repeats += 1
        seen.add(texts)

        recalls = [_overlap(fact, sentence, keys) for fact in facts]
        precisions = [_overlap(sentence, fact, keys) for fact in facts]
        ranks = list(zip(precisions, recalls, strict=True))
        closest = ranks.index(max(ranks))
        touched = [number for number, recall in enumerate(recalls) if recall >= _MIN_OVERLAP]
        if not touched and precisions[closest] >= _MIN_OVERLAP:
            touched = [closest]  # A short sentence may state a part of a long fact.

        fault = None
        if touched:
            fully_stated = sum(recalls[number] >= 2 * _MIN_OVERLAP for number in touched)
            reading.stated[sentence[0].sentence] = max(1, fully_stated)
            fault = _fault(sentence, [facts[number] for number in touched], facts[closest], keys, negations)
        for context, key in _keys_in_context(sentence, keys):
            if context in keys_after and key not in keys_after[context]:
                fault = "puts one value in the place of another"
        if fault:
            reading.claims[indices[0]] = f"{quote(words, indices)} {fault}"
            continue
        for number in touched:
            reading.credits[number] = max(reading.credits[number], recalls[number])
    return reading


def _keys_in_context(sentence: Sequence[Word], keys: Collection[str]) -> list[tuple[tuple[str, ...], str]]:
    """Returns a pair for each key in the sentence: the two words before it, and the key."""
    texts = [word.text for word in sentence]
    return [
        (tuple(texts[index - 2 : index]), texts[index])
        for index in range(2, len(texts))
        if texts[index] in keys
    ]


def _overlap(source: Sequence[Word], other: Sequence[Word], keys: Collection[str]) -> float:
    """Returns the weighted share of the words and bigrams of `source` that `other` holds too."""
    source_texts = [word.text for word in source]
    other_texts = [word.text for word in other]
    weights = {text: _KEY_WEIGHT if text in keys else weight(text) for text in source_texts}
    shared = [text for text in weights if any(shares_stem(candidate, text) for candidate in other_texts)]
    word_share = sum(weights[text] for text in shared) / sum(weights.values())
    bigrams = set(pairwise(source_texts))
    bigram_share = len(bigrams & set(pairwise(other_texts))) / len(bigrams) if bigrams else word_share
    return (1 - _BIGRAM_WEIGHT) * word_share + _BIGRAM_WEIGHT * bigram_share


def _clauses(sentence: Sequence[Word]) -> list[list[Word]]:
    """Splits a sentence at its punctuation, and before each word such as "and"."""
    clauses: list[list[Word]] = []
    for word in sentence:
        if not clauses or word.text in JOINS or word.clause != clauses[-1][-1].clause:
            clauses.append([])
        clauses[-1].append(word)
    return clauses


def _fault(
    sentence: Sequence[Word],
    touched: Sequence[Sequence[Word]],
    closest: Sequence[Word],
    keys: Collection[str],
    negations: Collection[str],
) -> str | None:
    """Returns how the sentence distorts the facts that it touches, by negation or a swap, or else None."""
    fact_clauses = [clause for fact in touched for clause in _clauses(fact)]
    for clause in _clauses(sentence):
        overlaps = [(_overlap(clause, other, keys), _overlap(other, clause, keys)) for other in fact_clauses]
        best = max(overlaps)
        counterpart = fact_clauses[overlaps.index(best)]
        evidence_negates = best[0] >= _MIN_OVERLAP and bool(denials(counterpart, negations))
        if bool(denials(clause, negations)) != evidence_negates:
            return "contradicts the evidence"

    sentence_texts = [word.text for word in sentence]
    fact_texts = [word.text for word in closest]
    for first, second in combinations(sorted(set(keys).intersection(sentence_texts, fact_texts)), 2):
        swap = {first: second, second: first}
        if [swap.get(text, text) for text in sentence_texts] == fact_texts:
            return "is reversed"
    return None
