"""Tells prose from triples that are merely written out, such as "Ada birth place Lyon. Ada job baker."."""

from collections.abc import Sequence
from itertools import pairwise

import regex

from sapwood.data.evidence import Triple
from sapwood.features.grounding.reading import sentences
from sapwood.features.grounding.words import AUXILIARIES, PREPOSITIONS, Word, unhumped, word_set, words_of

# The score loses these shares if every fact is copied, and if every sentence repeats the subject.
_COPIED, _REPEATED_SUBJECT = 0.75, 0.35
_FORMULA = 0.5  # "Its job is baker" counts as this much of a copy, from the second such phrase on.

_NOUN_ENDING = regex.compile(
    r".{2,}(ion|ment|ity|[eo]r|ship|[ae]nce|age|[rcp]y|ist|ing|ure|ness|place|ght|th|ent|ant)"
)
_NEED_A_VERB = word_set(
    "born based built held known located made situated written "
    "album area award author capital city class club code coach course date food format genre ground height "
    "home job label league name nickname origin owner party price rank role school score season series site "
    "size spouse sport state status style team time title town type venue year"
)


def is_label(relation: str) -> bool:
    """Whether a relation is a name such as `birthPlace` or `born in`, and not a verb such as `teaches`.

    A plain lower-case relation that is not known as English is taken for a verb, as in other languages.
    """
    words = words_of(unhumped(relation))
    if not words:
        return True
    first, last = words[0], words[-1]
    if first in AUXILIARIES:
        return False
    if first in _NEED_A_VERB or last == "of" or (len(words) == 1 and first in PREPOSITIONS):
        return True
    if last in PREPOSITIONS:
        return False
    is_plain = relation == relation.lower() and "_" not in relation
    return not is_plain or last in _NEED_A_VERB or bool(_NOUN_ENDING.fullmatch(last))


def _copied(triple: Triple, text: str) -> float:
    """Returns 1 if the text has the fact's label with no word to tie it to its subject or its object."""
    if not is_label(triple.relation):
        return 0.0
    subject, value = (" ".join(words_of(part)) for part in (triple.subject, triple.object))
    weight = 0.0
    for form in {words_of(unhumped(triple.relation)), words_of(triple.relation)}:
        label = " ".join(form)
        ends_in_preposition = bool(form) and form[-1] in PREPOSITIONS
        if f" . {subject} {label} {value} . ".replace("  ", " ") in text:
            return 1.0
        if not form or ends_in_preposition:
            continue
        if f" {label} {value} " in text or f" . {subject} {label} is {value} . " in text:
            return 1.0
        if f" {label} is {value} " in text or f" {label} of {subject} is {value} " in text:
            weight = _FORMULA
    return weight


def style(words: Sequence[Word], triples: Sequence[Triple]) -> float:
    """Returns 1 for prose, and less for each copied relation and each sentence that repeats its subject."""
    texts = [" ".join(words[index].text for index in sentence) for sentence in sentences(words)]
    distinct = list(dict.fromkeys(triples))
    joined = f" . {' . '.join(texts)} . "
    weights = [_copied(triple, joined) for triple in distinct]
    copied = (sum(weights) - _FORMULA * (_FORMULA in weights)) / len(distinct)

    # A subject that is also an object links two facts, so prose has to name it twice.
    subjects = {triple.subject for triple in distinct} - {triple.object for triple in distinct}
    names = {f" {' '.join(words_of(subject))} " for subject in subjects}
    named = [{name for name in names if name in f" {text} "} for text in texts]
    repeats = sum(bool(earlier & later) for earlier, later in pairwise(named))
    return (1 - _COPIED * copied) * (1 - _REPEATED_SUBJECT * repeats / max(1, len(texts) - 1))
