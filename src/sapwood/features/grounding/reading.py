"""What a text was found to say, and the rules that hold whatever form the evidence has."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from statistics import fmean

import regex

from sapwood.features.grounding.words import (
    ARTICLES,
    JOINS,
    REASONS,
    Word,
    is_number,
    shares_stem,
    tokens,
    unhumped,
)

_MARKUP = regex.compile(r"[|\[\]{}<>=_\t]|[\"']\s*[,:]\s*[\"']")
_FINISHED = regex.compile(r"\p{Sentence_Terminal}\W*$")
_OWN_WORDS_FOR_A_FACT, _ENOUGH_GLUE = 4, 3
_COPIED, _FLOOR = 0.95, 0.1


@dataclass
class Reading:
    credits: list[float]  # for each fact
    claims: dict[int, str] = field(default_factory=dict)  # unsupported, by the word at which each is
    stated: Counter[int] = field(default_factory=Counter)  # how many relations each sentence states
    values: set[int] = field(default_factory=set)  # the words that name a subject or an object
    repeats: int = 0
    markup: int = 0  # values that punctuation sets off from their relation, as in a table
    disorder: float = 0.0  # the share of pairs of facts that are not in the order of the evidence


def sentences(words: Sequence[Word]) -> list[range]:
    places = [[*own] for _, own in groupby(range(len(words)), lambda at: words[at].sentence)]
    return [range(own[0], own[-1] + 1) for own in places]


def quote(words: Sequence[Word], places: Sequence[int]) -> str:
    return f'"{" ".join(words[at].written for at in places):.60}"'


def own_words(words: Sequence[Word], known: Collection[str]) -> set[int]:
    """Those that the evidence does not hold."""
    texts = {word.text for word in words}.difference(known)
    strange = {text for text in texts if not any(shares_stem(text, one) for one in known)}
    return {at for at, word in enumerate(words) if word.text in strange}


def inventions(
    words: Sequence[Word], reading: Reading, own: Collection[int], capitals: bool
) -> Iterator[str]:
    """A sentence that touches no fact is one claim. In others, each new name, number and reason is one."""
    for places in sentences(words):
        if not reading.stated[words[places[0]].sentence] and not reading.values.issuperset(places):
            yield f"{quote(words, places)} states no fact"
            continue
        for is_new, run in groupby(places, lambda at: at in own and _asserts(words[at], capitals)):
            if is_new:
                yield f"{quote(words, [*run])} is not in the evidence"
        yield from (reading.claims[at] for at in places if at in reading.claims)


def _asserts(word: Word, capitals: bool) -> bool:
    return is_number(word.text) or (capitals and word.is_name) or word.text in REASONS


def restraint(reading: Reading, own: Collection[int]) -> float:
    """Any word from outside may carry a claim, so each costs a little, and more once there are many."""
    surplus = max(0, len(own) - _OWN_WORDS_FOR_A_FACT * max(1, sum(map(bool, reading.credits))))
    return 1 / (1 + 0.002 * len(own) + 0.02 * surplus)


def coherence(text: str, prompt: str, words: Sequence[Word], reading: Reading, own: Collection[int]) -> float:
    if not words:
        return 0.0
    stutters = sum(
        words[at].text == words[at - 1].text and not reading.values.issuperset((at - 1, at))
        for at in range(1, len(words))
    )
    between = (word.written for at, word in enumerate(words) if at not in reading.values)
    markup = len(_MARKUP.findall(text)) + sum(
        word[0].islower() and word != unhumped(word) for word in between
    )
    faults = (
        (stutters + markup + reading.markup) / 2 + reading.repeats / 4 + 0.1 * (not _FINISHED.search(text))
    )
    # Where no word of a relation is found, order is the only sign that two values have changed places.
    faults += 0.02 * reading.disorder
    faults += 0.05 * (reading.stated.total() > 1 and not own)  # the evidence, with only its marks changed
    prose = fmean(_prose(words, places, reading, own) for places in sentences(words))
    return (_FLOOR if _is_copy(text, prompt) else prose) / (1 + faults)


def _prose(words: Sequence[Word], places: range, reading: Reading, own: Collection[int]) -> float:
    """A list has no words between its values that could relate them, or only those of the evidence."""
    facts = max(1, reading.stated[words[places[0]].sentence])
    glue = {words[at].text for at in places if at not in reading.values} - JOINS - REASONS - ARTICLES
    is_parted = any(at in own or words[at].text in JOINS or words[at].is_set_off for at in places[1:])
    return max(_FLOOR, min(1.0 if facts == 1 or is_parted else 0.5, len(glue) / min(facts, _ENOUGH_GLUE)))


def _is_copy(text: str, prompt: str) -> bool:
    ours, theirs = (set(pairwise(tokens(one))) for one in (text, prompt))
    return len(ours & theirs) > _COPIED * len(theirs)


def agreement(words: Sequence[str], reference: Sequence[str]) -> float:
    """F1 over words and pairs of words."""
    ours, theirs = (Counter([*one, *pairwise(one)]) for one in (words, reference))
    return 2 * (ours & theirs).total() / max(1, ours.total() + theirs.total())
