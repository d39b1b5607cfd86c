"""Reads a text against evidence that is itself sentences."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import accumulate, combinations, groupby, pairwise

from sapwood.features.grounding.reading import Reading, quote, sentences
from sapwood.features.grounding.words import JOINS, Word, denials, is_number, shares_stem, weight

_TOUCHES, _PAIRS, _KEY_WEIGHT = 0.4, 0.3, 12


def _is_key(word: Word) -> bool:
    return is_number(word.text) or (word.written[0].isupper() and (word.is_name or len(word.text) > 2))


def read_passages(
    words: Sequence[Word], facts: Sequence[Sequence[Word]], negations: Collection[str]
) -> Reading:
    keys = {word.text for fact in facts for word in fact if word.is_name or is_number(word.text)}
    keys |= {fact[0].text for fact in facts if _is_key(fact[0])}
    reading = Reading([0.0] * len(facts), values={at for at, word in enumerate(words) if word.text in keys})
    seen, followers = set(), defaultdict(set)
    for before, key in (pair for fact in facts for pair in _led_up_to(fact, keys)):
        followers[before].add(key)
    for places in sentences(words):
        said = [words[at] for at in places]
        reading.repeats += (texts := tuple(word.text for word in said)) in seen
        seen.add(texts)
        shares = [_share(fact, said, keys) for fact in facts]
        # A short sentence may take a part of a long fact.
        best = max(range(len(facts)), key=lambda n: (_share(said, facts[n], keys), shares[n]))
        touched = [n for n, share in enumerate(shares) if share >= _TOUCHES]
        touched = touched or [best] * (_share(said, facts[best], keys) >= _TOUCHES)
        reading.stated[said[0].sentence] = sum(shares[n] >= 2 * _TOUCHES for n in touched) or bool(touched)
        fault = _fault(said, [facts[n] for n in touched], facts[best], keys, negations) if touched else None
        if any(key not in followers.get(before, [key]) for before, key in _led_up_to(said, keys)):
            fault = "puts one value in the place of another"
        if fault:
            reading.claims[places[0]] = f"{quote(words, places)} {fault}"
        for n in touched * (not fault):
            reading.credits[n] = max(reading.credits[n], shares[n])
    return reading


def _led_up_to(sentence: Sequence[Word], keys: Collection[str]) -> list[tuple[tuple[str, ...], str]]:
    """Each name and number, with the two words before it."""
    texts = [word.text for word in sentence]
    return [(tuple(texts[at - 2 : at]), texts[at]) for at in range(2, len(texts)) if texts[at] in keys]


def _share(wanted: Sequence[Word], given: Sequence[Word], keys: Collection[str]) -> float:
    """Of the words of one sentence, and of its pairs of words, that the other holds."""
    ours, theirs = [word.text for word in wanted], [word.text for word in given]
    weights = {word: _KEY_WEIGHT if word in keys else weight(word) for word in ours}
    held = sum(own for word, own in weights.items() if any(shares_stem(other, word) for other in theirs))
    pairs, singles = set(pairwise(ours)), held / sum(weights.values())
    return (1 - _PAIRS) * singles + _PAIRS * (
        len(pairs & set(pairwise(theirs))) / len(pairs) if pairs else singles
    )


def _clauses(sentence: Sequence[Word]) -> list[list[Word]]:
    joins = accumulate(word.text in JOINS for word in sentence)
    marked = zip(sentence, joins, strict=True)
    return [[word for word, _ in own] for _, own in groupby(marked, lambda one: (one[0].clause, one[1]))]


def _fault(
    said: Sequence[Word],
    touched: Sequence[Sequence[Word]],
    closest: Sequence[Word],
    keys: Collection[str],
    negations: Collection[str],
) -> str | None:
    known = [clause for fact in touched for clause in _clauses(fact)]
    for clause in _clauses(said):
        shares = [(_share(clause, one, keys), _share(one, clause, keys)) for one in known]
        like = known[shares.index(max(shares))]
        is_about = max(shares)[0] >= _TOUCHES
        if bool(denials(clause, negations)) != (is_about and bool(denials(like, negations))):
            return "contradicts the evidence"
    ours, theirs = [word.text for word in said], [word.text for word in closest]
    for one, other in combinations(sorted(set(keys).intersection(ours, theirs)), 2):
        if [other if word == one else one if word == other else word for word in ours] == theirs:
            return "is reversed"
    return None
