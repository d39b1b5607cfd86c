"""Splits text into words and matches them loosely, in any language that puts spaces between words.

The short lists of grammar words here are all that the grounding rules know beyond a row's evidence.
"""

import unicodedata
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

import regex

_TOKEN = regex.compile(
    r"(?P<number>(?:(?<![\p{L}\p{N}])-)?\p{N}+(?:[.,]\p{N}+)*)(?:(?i:st|nd|rd|th)\b)?"
    r"|(?P<word>[\p{L}\p{M}]+(?:'t\b)?)"
    r"|(?P<end>\n|\p{Sentence_Terminal}(?![\p{L}\p{N}]))|(?P<pause>[,;:()\u2014\u060c])"
    r"|(?P<mark>(?<=\s)\p{Pd}(?=\s)|[/\\~\u2192])|\S"
)
_THOUSANDS = regex.compile(r"-?\d{1,3}(?:,\d{3})+(?:\.\d+)?")
_LEADING_ZEROS = regex.compile(r"^0+(?=\d)")
_ISO_DATE = regex.compile(r"\b(\d{4})-(0[1-9]|1[0-2])-(\d\d)(?!\d)")
_ACCENT = regex.compile(r"[\u0300-\u036f]")
_CAMEL_CASE_BOUNDARY = regex.compile(r"(?<=\p{Ll})(?=\p{Lu})")
_NUMBER_WEIGHT = 6
_MAX_WEIGHT = 8
_INFLECTED_LIKENESS = 0.9


class Word(NamedTuple):
    """A word or number of a text, with the indices of its sentence and its clause."""

    text: str  # This is the form that is compared, without case or accents.
    written: str
    sentence: int
    clause: int
    is_name: bool  # It has a capital, and does not open its sentence.
    is_set_off: bool  # Punctuation separates it from the word before.


def is_number(word: str) -> bool:
    return word[-1:].isdigit()


@lru_cache(maxsize=1 << 14)
def fold(word: str) -> str:
    """Returns the form in which words are compared: no case or accents, and one spelling for a number."""
    if is_number(word):
        word = _LEADING_ZEROS.sub("", word.replace(",", "" if _THOUSANDS.fullmatch(word) else "."))
        return word.rstrip("0").rstrip(".") if word.count(".") == 1 else word
    return _ACCENT.sub("", unicodedata.normalize("NFKD", word.casefold()))


def word_set(text: str) -> frozenset[str]:
    return frozenset(map(fold, text.split()))


NEGATIONS = word_set(
    "not no non never neither nor cannot without nicht kein keine keinen nie niemals ne pas jamais nunca não "
    "niet geen nooit inte aldrig ikke ei nem değil tidak bukan không не нет ні δεν לא لا ليس لم नहीं"
)
REASONS = word_set(
    "because therefore thus hence consequently weil deshalb daher donc parce porque perché omdat потому"
)
JOINS = word_set("and or so also however moreover furthermore und oder et ou y e en och og i и")
ARTICLES = word_set("the a an der die das ein eine le la les un une el los las una il lo het een")
PRONOUNS = word_set(
    "he she it they his her its their our this that these there you we both er sie es elle ils elles él ella "
    "ele ela lui lei hij zij ze han hon hun hän se on ona ono dia он она оно они"
)
# These tie a noun to its owner, as in "Paris is the capital of France".
LINKS = word_set("of by von der des de du par por del di da van av af")
AUXILIARIES = word_set("is are was were has have had does do did can will")
PREPOSITIONS = word_set("of in on at to by for from with near under over as about")
GRAMMAR = JOINS | ARTICLES | PRONOUNS | AUXILIARIES | PREPOSITIONS | word_set("not but while although")
_MONTH_NAMES = "january february march april may june july august september october november december"
MONTHS = _MONTH_NAMES.split()
_MONTH_OF = {name[:length]: name for name in MONTHS for length in (3, 4)}
TRUTH = dict.fromkeys(word_set("true yes ja oui sí sim да"), True)
TRUTH |= dict.fromkeys(word_set("false no nein non nee nej não нет"), False)


def tokens(text: str) -> list[str]:
    """Returns the folded words, numbers and punctuation marks of a text."""
    return [fold(match[0]) for match in _TOKEN.finditer(text)]


def _is_abbreviation(word: Word, abbreviations: Collection[str]) -> bool:
    """Returns whether a full stop after this word leaves the sentence open, as after an initial or "Dr"."""
    is_month = word.is_name and _MONTH_OF.get(word.text, word.text) != word.text
    return (
        word.text in abbreviations
        or is_month
        or (len(word.text) <= 2 and word.written.istitle() and word.written.isascii())
    )


def read_words(text: str, abbreviations: Collection[str] = ()) -> list[Word]:
    """Splits a text into words. A full stop after one of `abbreviations` does not end a sentence."""
    words: list[Word] = []
    sentence = clause = 0
    is_set_off = False
    text = _ISO_DATE.sub(lambda date: f"{date[3]} {MONTHS[int(date[2]) - 1]} {date[1]}", text)
    for match in _TOKEN.finditer(text.replace("\u2019", "'").replace("\u2212", "-")):
        written = match["number"] or match[0]  # An ordinal loses its ending.
        at_sentence_start = not words or words[-1].sentence != sentence
        if match.lastgroup in ("number", "word"):
            is_name = written[0].isupper() and len(written) > 1 and not at_sentence_start
            words.append(Word(fold(written), written, sentence, clause, is_name, is_set_off))
            is_set_off = False
        elif match.lastgroup == "mark":
            is_set_off = True
        elif match.lastgroup in ("end", "pause") and not at_sentence_start:
            if written == "." and _is_abbreviation(words[-1], abbreviations):
                continue
            if match.lastgroup == "end":
                sentence += 1
            clause += 1
            is_set_off = written in ",;:"
    return [_with_whole_month(words, index) for index in range(len(words))]


def _with_whole_month(words: Sequence[Word], index: int) -> Word:
    """Spells out a month that is abbreviated beside a number, as in "16 Nov"."""
    word = words[index]
    if word.text in _MONTH_OF and any(is_number(one.text) for one in words[max(0, index - 1) : index + 2]):
        return word._replace(text=_MONTH_OF[word.text])
    return word


@lru_cache(maxsize=1 << 14)
def words_of(text: str) -> tuple[str, ...]:
    """Returns the folded words of a text, without their positions."""
    return tuple(word.text for word in read_words(text))


def denials(words: Sequence[Word], negations: Collection[str]) -> list[int]:
    """Returns the indices of the words that negate, such as "not" and "isn't", but not "not only"."""
    texts = [word.text for word in words]
    negating = [index for index, text in enumerate(texts) if text in negations or text.endswith("'t")]
    return [index for index in negating if texts[index + 1 : index + 2] not in (["only"], ["far"])]


def unhumped(relation: str) -> str:
    """Splits camel case, so that `birthPlace` becomes `birth Place`."""
    return _CAMEL_CASE_BOUNDARY.sub(" ", relation)


def abbreviations_in(value: str) -> set[str]:
    """Returns the words that have a full stop inside a value, such as "st" for "St. Louis"."""
    return {fold(word) for word in regex.findall(r"(\p{L}+)\.(?=\s*\p{L})", value)}


def initials(value: str) -> set[str]:
    """Returns the short forms of a name, such as "us" and "usa" for the United States of America."""
    letters = "".join(word.text[0] for word in read_words(value) if word.written[0].isupper())
    return {letters[:length] for length in range(2, min(len(letters), 6) + 1)}


def weight(word: str) -> int:
    """Returns how much a word counts in a match. Short words count less, since they are mostly grammar."""
    if is_number(word):
        return _NUMBER_WEIGHT
    return min(len(word), _MAX_WEIGHT) or 1


def _common_prefix_length(first: str, second: str) -> int:
    return next(
        (index for index, letter in enumerate(first) if second[index : index + 1] != letter), len(first)
    )


@lru_cache(maxsize=1 << 16)
def likeness(word: str, known: str) -> float:
    """Returns 1 if a word equals the evidence's word `known`, 0.9 if it is an inflection, and else 0.

    An inflection may change the last letter and add an ending.
    """
    if word == known:
        return 1.0
    if is_number(word) or is_number(known) or len(word) > len(known) + 4:
        return 0.0
    is_inflection = _common_prefix_length(word, known) >= max(4, len(known) - 1)
    return _INFLECTED_LIKENESS if is_inflection else 0.0


@lru_cache(maxsize=1 << 16)
def shares_stem(word: str, known: str) -> bool:
    """Returns whether two words start alike, as `located` and `location` do.

    This is a looser test than `likeness`.
    """
    shared = _common_prefix_length(word, known)
    return word == known or (not is_number(known) and shared >= max(4, 0.7 * min(len(word), len(known))))
