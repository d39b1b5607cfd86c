"""The result of comparing a text with its evidence, and the rules shared by triples and sentences."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from statistics import fmean

import regex

from sapwood.features.grounding.words import (
    ARTICLES,
    GRAMMAR,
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
_NEW_WORDS_PER_FACT = 4
_ENOUGH_LINKING_WORDS = 3
_COPIED_SHARE = 0.95
_MIN_PROSE_SCORE = 0.1


@dataclass
class Reading:
    """What a text says about its evidence. Words are referred to by their index in the text."""

    credits: list[float]  # Each fact has a credit from 0 to 1, for how fully the text states it.
    claims: dict[int, str] = field(default_factory=dict)  # Each unsupported claim is described at its word.
    stated: Counter[int] = field(default_factory=Counter)  # This counts the relations in each sentence.
    values: set[int] = field(default_factory=set)  # These words name a subject or an object.
    repeats: int = 0  # This counts the values or sentences that are said more often than needed.
    paraphrases: set[int] = field(default_factory=set)  # These sentences may reword a missing fact.
    markup: int = 0  # This counts the values that punctuation sets off from their relation, as in a table.
    disorder: float = 0.0  # This is the share of pairs of facts that are not in the evidence's order.


def sentences(words: Sequence[Word]) -> list[range]:
    """Returns the indices of the words of each sentence."""
    groups = [list(group) for _, group in groupby(range(len(words)), lambda index: words[index].sentence)]
    return [range(group[0], group[-1] + 1) for group in groups]


def quote(words: Sequence[Word], indices: Sequence[int]) -> str:
    """Returns the words at these indices in quotes, shortened for an episode's note."""
    return f'"{" ".join(words[index].written for index in indices):.60}"'


def own_words(words: Sequence[Word], known: Collection[str]) -> set[int]:
    """Returns the indices of the text's new words: those that share no stem with a word in `known`."""
    texts = {word.text for word in words}.difference(known)
    new_texts = {text for text in texts if not any(shares_stem(text, known_word) for known_word in known)}
    return {index for index, word in enumerate(words) if word.text in new_texts}


def inventions(
    words: Sequence[Word], reading: Reading, new_words: Collection[int], capitals: bool
) -> Iterator[str]:
    """Yields a description of each claim that the evidence does not support.

    A sentence that touches no fact is one claim. In any other, each new name, number and reason is one, and
    so is each fault in `reading.claims`.
    """

    def is_invented(index: int) -> bool:
        return index in new_words and _makes_claim(words[index], capitals)

    for sentence in sentences(words):
        number = words[sentence[0]].sentence
        if not (
            reading.stated[number] or number in reading.paraphrases or reading.values.issuperset(sentence)
        ):
            yield f"{quote(words, sentence)} states no fact"
            continue
        for invented, run in groupby(sentence, is_invented):
            if invented:
                yield f"{quote(words, [*run])} is not in the evidence"
        yield from (reading.claims[index] for index in sentence if index in reading.claims)


def _makes_claim(word: Word, capitals: bool) -> bool:
    """Returns whether a word is a claim by itself: a number, a name, or a word such as "because"."""
    is_name = capitals and word.is_name and word.text not in GRAMMAR  # Writers leave out full stops.
    return is_number(word.text) or is_name or word.text in REASONS


def restraint(reading: Reading, new_words: Collection[int]) -> float:
    """Returns a factor up to 1 that falls with each word from outside the evidence.

    Any such word may carry a claim, so each costs a little, and more once there are many.
    """
    facts_stated = sum(1 for credit in reading.credits if credit)
    surplus = max(0, len(new_words) - _NEW_WORDS_PER_FACT * max(1, facts_stated))
    return 1 / (1 + 0.002 * len(new_words) + 0.02 * surplus)


def coherence(
    text: str, prompt: str, words: Sequence[Word], reading: Reading, new_words: Collection[int]
) -> float:
    """Returns 1 for prose, and less for a bare list, markup, repetition or a copy of the prompt."""
    if not words:
        return 0.0
    doubled_words = sum(
        words[index].text == words[index - 1].text and not reading.values.issuperset((index - 1, index))
        for index in range(1, len(words))
    )
    outside_values = [word.written for index, word in enumerate(words) if index not in reading.values]
    camel_case_words = sum(word[0].islower() and word != unhumped(word) for word in outside_values)
    markup = len(_MARKUP.findall(text)) + camel_case_words + reading.markup

    penalty = (doubled_words + markup) / 2 + (reading.repeats + len(reading.paraphrases)) / 4
    if not _FINISHED.search(text):
        penalty += 0.1
    # Where no word of a relation is found, order is the only sign that two values have changed places.
    penalty += 0.02 * reading.disorder
    if reading.stated.total() > 1 and not new_words:  # It is the evidence with other punctuation.
        penalty += 0.05

    if _is_copy(text, prompt):
        prose = _MIN_PROSE_SCORE
    else:
        prose = fmean(_prose_score(words, sentence, reading, new_words) for sentence in sentences(words))
    return prose / (1 + penalty)


def _prose_score(
    words: Sequence[Word], sentence: range, reading: Reading, new_words: Collection[int]
) -> float:
    """Returns 1 for a sentence whose words relate its values to each other, and less for a bare list."""
    facts = max(1, reading.stated[words[sentence[0]].sentence])
    linking_words = {words[index].text for index in sentence if index not in reading.values}
    linking_words -= JOINS | REASONS | ARTICLES
    # Several facts with nothing between them are only the evidence strung together.
    separates_facts = any(
        index in new_words or words[index].text in JOINS or words[index].is_set_off for index in sentence[1:]
    )
    ceiling = 1.0 if facts == 1 or separates_facts else 0.5
    return max(_MIN_PROSE_SCORE, min(ceiling, len(linking_words) / min(facts, _ENOUGH_LINKING_WORDS)))


def _is_copy(text: str, prompt: str) -> bool:
    """Returns whether the text holds nearly all the bigrams of the prompt."""
    text_bigrams = set(pairwise(tokens(text)))
    prompt_bigrams = set(pairwise(tokens(prompt)))
    return len(text_bigrams & prompt_bigrams) > _COPIED_SHARE * len(prompt_bigrams)


def agreement(words: Sequence[str], reference: Sequence[str]) -> float:
    """Returns the F1 score of a text against a reference, over words and bigrams together."""
    text_ngrams = Counter([*words, *pairwise(words)])
    reference_ngrams = Counter([*reference, *pairwise(reference)])
    shared = (text_ngrams & reference_ngrams).total()
    return 2 * shared / max(1, text_ngrams.total() + reference_ngrams.total())
