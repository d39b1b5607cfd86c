"""Text as words, for any language that puts spaces between them, and the few words of grammar that matter."""

import unicodedata
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

import regex

_TOKEN = regex.compile(
    r"(?P<number>(?:(?<![\p{L}\p{N}])-)?\p{N}+(?:[.,]\p{N}+)*)|(?P<word>[\p{L}\p{M}]+(?:'t\b)?)"
    r"|(?P<end>\n|\p{Sentence_Terminal}(?![\p{L}\p{N}]))|(?P<pause>[,;:()\u2014\u060c])"
    r"|(?P<mark>(?<=\s)\p{Pd}(?=\s)|[/\\~\u2192])|\S"
)
_THOUSANDS = regex.compile(r"-?\d{1,3}(?:,\d{3})+(?:\.\d+)?")
_ACCENT = regex.compile(r"[\u0300-\u036f]")
_HUMP = regex.compile(r"(?<=\p{Ll})(?=\p{Lu})")
_NUMBER_WEIGHT, _MOST_WEIGHT, _INFLECTED = 6, 8, 0.9


class Word(NamedTuple):
    text: str  # without case and accents
    written: str
    sentence: int
    clause: int
    is_name: bool  # it has a capital, and does not open its sentence
    is_set_off: bool  # punctuation parts it from the word before


def is_number(word: str) -> bool:
    return word[-1:].isdigit()


@lru_cache(maxsize=1 << 14)
def fold(word: str) -> str:
    if is_number(word):
        word = word.replace(",", "" if _THOUSANDS.fullmatch(word) else ".")
        return word.rstrip("0").rstrip(".") if word.count(".") == 1 else word
    return _ACCENT.sub("", unicodedata.normalize("NFKD", word.casefold()))


def _listed(text: str) -> frozenset[str]:
    return frozenset(map(fold, text.split()))


# Everything else is read from the row's own evidence.
NEGATIONS = _listed(
    "not no non never neither nor cannot without nicht kein keine keinen nie niemals ne pas jamais nunca não "
    "niet geen nooit inte aldrig ikke ei nem değil tidak bukan không не нет ні δεν לא لا ليس لم नहीं"
)
REASONS = _listed(
    "because therefore thus hence consequently weil deshalb daher donc parce porque perché omdat потому"
)
JOINS = _listed("and or so also however moreover furthermore und oder et ou y e en och og i и")
ARTICLES = _listed("the a an der die das ein eine le la les un une el los las una il lo het een")
PRONOUNS = _listed(
    "he she it they his her its their this that these there you we both er sie es elle ils elles él ella "
    "ele ela lui lei hij zij ze han hon hun hän se on ona ono dia он она оно они"
)
LINKS = _listed("of by von der des de du par por del di da van av af")  # "Paris is the capital of France"
TRUTH = dict.fromkeys(_listed("true yes ja oui sí sim да"), True)
TRUTH |= dict.fromkeys(_listed("false no nein non nee nej não нет"), False)


def tokens(text: str) -> list[str]:
    """Punctuation too."""
    return [fold(found[0]) for found in _TOKEN.finditer(text)]


def _is_short(word: Word, abbreviations: Collection[str]) -> bool:
    """An initial or a title, such as "Dr", or a word that the evidence itself writes with a stop."""
    return word.text in abbreviations or (
        len(word.text) <= 2 and word.written.istitle() and word.written.isascii()
    )


def read_words(text: str, abbreviations: Collection[str] = ()) -> list[Word]:
    words: list[Word] = []
    sentence = clause = 0
    set_off = False
    for found in _TOKEN.finditer(text.replace("\u2019", "'").replace("\u2212", "-")):
        opens = not words or words[-1].sentence != sentence
        if found.lastgroup in ("number", "word"):
            is_name = found[0][0].isupper() and len(found[0]) > 1 and not opens
            words.append(Word(fold(found[0]), found[0], sentence, clause, is_name, set_off))
            set_off = False
        elif found.lastgroup == "mark":
            set_off = True
        elif found.lastgroup and not opens and not (found[0] == "." and _is_short(words[-1], abbreviations)):
            sentence, clause = sentence + (found.lastgroup == "end"), clause + 1
            set_off = found[0] in ",;:"
    return words


@lru_cache(maxsize=1 << 14)
def words_of(text: str) -> tuple[str, ...]:
    return tuple(word.text for word in read_words(text))


def denials(words: Sequence[Word], negations: Collection[str]) -> list[int]:
    texts = [word.text for word in words]
    found = (at for at, text in enumerate(texts) if text in negations or text.endswith("'t"))
    return [at for at in found if texts[at + 1 : at + 2] != ["only"]]


def unhumped(relation: str) -> str:
    return _HUMP.sub(" ", relation)


def abbreviations_in(value: str) -> set[str]:
    return {fold(word) for word in regex.findall(r"(\p{L}+)\.(?=\s*\p{L})", value)}


def weight(word: str) -> int:
    """Short words are mostly grammar."""
    return _NUMBER_WEIGHT if is_number(word) else min(len(word), _MOST_WEIGHT) or 1


def _shared_start(one: str, other: str) -> int:
    return next((at for at, letter in enumerate(one) if other[at : at + 1] != letter), len(one))


@lru_cache(maxsize=1 << 16)
def likeness(said: str, known: str) -> float:
    """A word may change its last letter and gain an ending."""
    if said == known:
        return 1.0
    if is_number(said) or is_number(known) or len(said) > len(known) + 4:
        return 0.0
    return _INFLECTED * (_shared_start(said, known) >= max(4, len(known) - 1))


@lru_cache(maxsize=1 << 16)
def shares_stem(said: str, known: str) -> bool:
    """Looser, for the words of a relation: `located` stands for `location`."""
    shared = _shared_start(said, known)
    return said == known or (not is_number(known) and shared >= max(4, 0.7 * min(len(said), len(known))))
