"""Compares answers that are not algebra: words, choices, times of day and numerals in a base.

math-verify would read a word as a product, a time as a ratio, and a numeral without its base.
"""

import re
from typing import NamedTuple

from sapwood.rewards.math.units import IN_TEXT, MATH_WORDS, Quantity, flatten, is_word

_BASE_NAMES = "two three four five six seven eight nine ten eleven twelve"
_BASES = {name: base for base, name in enumerate(_BASE_NAMES.split(), 2)} | {"sixteen": 16}
_SYSTEMS = {2: "binary", 3: "ternary", 8: "octal", 16: "hexadecimal"}
_BASE = rf"\d+|{'|'.join(_BASES)}"
_NUMERAL = re.compile(
    rf"(?P<sign>-?)[({{]? ?(?P<digits>[\dA-Fa-f][\dA-Fa-f. ]*?) ?[)}}]? ?"
    rf"(?:_ ?\{{? ?\(?|\(?(?:in )?base[ -])(?P<base>{_BASE})\)? ?\}}?"
)
_SUBSCRIPTED = re.compile(r"(?<![\w^])(\d[\dA-F.]*)_(?:(\d+)|\{ ?(\d+) ?\})")
_SUBSCRIPTS = re.compile("[\u2080-\u2089]+")
_CLOCK = re.compile(r"([01]?\d|2[0-4])(?: ?: ?([0-5]\d)(?::([0-5]\d))?)?")
_TIMES = r"\\cdot|\\times|\*"
_LIST_MARKS = re.compile(rf"([,;=()\[\]]|\\[{{}}]|(?<= ){IN_TEXT}?(?:and|or)(?= ))")
_D_FACTOR = re.compile(
    r"\\[A-Za-z]+(?:\{[A-Za-z\d]*\})?|(?<![A-Za-z])(d)(?= ?(?:\\[A-Za-z]|[A-Za-z](?![A-Za-z])))"
)
_NAMED_FIGURE = re.compile(r"\\(?:angle|triangle) ?([A-Z]{3})\b")


class _Numeral(NamedTuple):
    digits: str
    base: int


def _numeral(latex: str) -> _Numeral | None:
    text = _SUBSCRIPTS.sub(lambda low: "_" + "".join(str(ord(one) - 0x2080) for one in low[0]), latex)
    found = _NUMERAL.fullmatch(flatten(text).replace(IN_TEXT, ""))
    if not found:
        return None
    digits, base = found["digits"].replace(" ", "").upper(), _BASES.get(found["base"]) or int(found["base"])
    if not digits[0].isdecimal() and (len(digits) == 1 or base <= 10):  # a_1 and AB_1 are variables
        return None
    return _Numeral(found["sign"] + (digits.lstrip("0") or "0"), base)


def same_numeral(answer: str, reference: str, question: str) -> bool | None:
    """None unless one has a base. The answer may leave it out, or add the base that the question names."""
    given, wanted = _numeral(answer), _numeral(reference)
    if given and wanted:
        return given == wanted
    if not (numeral := given or wanted):
        return None
    other = re.sub(f"[ {IN_TEXT}]", "", flatten(reference if given else answer)).upper()
    if numeral.digits != (other.lstrip("0") or "0"):
        return False
    names = "|".join([str(numeral.base), *(name for name in _BASES if _BASES[name] == numeral.base)])
    named = rf"base[ $-]*(?:{names})\b|_\{{?(?:{names})\b|{_SYSTEMS.get(numeral.base, '(?!)')}"
    return bool(wanted) or numeral.base == 10 or bool(re.search(named, question, re.IGNORECASE))


def _seconds(time: Quantity, is_time: bool = False) -> set[int] | None:
    """Since midnight. Without a.m. or p.m., an hour up to 12 may be either."""
    found, halves = _CLOCK.fullmatch(time.bare), {"am", "pm"}.intersection(time.units)
    if not found or not (found[2] or halves or is_time):
        return None
    hour, minute, second = (int(part or 0) for part in found.groups())
    hours = [hour % 12 + 12 * (half == "pm") for half in halves or ("am", "pm")] if 0 < hour <= 12 else [hour]
    return {one * 3600 + minute * 60 + second for one in hours} if len(halves) < 2 else set()


def same_time(answer: Quantity, reference: Quantity) -> bool | None:
    """None unless both look like times, or the reference has a.m. or p.m."""
    is_time = bool({"am", "pm"}.intersection(reference.units))
    given, wanted = _seconds(answer, is_time), _seconds(reference)
    if given is None or wanted is None:
        return False if wanted and is_time else None
    if not {"am", "pm"}.intersection(answer.units + reference.units):  # perhaps durations, or ratios
        return [int(part) for part in answer.bare.split(":")] == [int(p) for p in reference.bare.split(":")]
    return bool(given & wanted)


def _letters(value: str) -> list[str] | None:
    """The words or variables of an answer that has nothing else."""
    pieces = re.sub(rf"{_TIMES}|^\(|\)?[ .]*$", " ", value).replace(IN_TEXT, "").split()
    is_maths = {*MATH_WORDS, "and", "or"}.intersection(piece.lower() for piece in pieces)
    return pieces if pieces and all(piece.isalpha() for piece in pieces) and not is_maths else None


def same_letters(answer: Quantity, reference: Quantity) -> bool | None:
    """None unless both are only letters. A word keeps its order, and a variable keeps its case."""
    ours, theirs = _letters(answer.value), _letters(reference.value)
    if not ours or not theirs:
        return None
    given, wanted = "".join(ours), "".join(theirs)
    if len(wanted) == 1:
        is_choice = "(" in answer.value + reference.value or IN_TEXT in reference.value
        return given == wanted or (is_choice and given.lower() == wanted.lower())
    if IN_TEXT not in reference.value and not any(map(is_word, theirs)):
        return sorted(given) == sorted(wanted)
    if len(wanted) == 2 and IN_TEXT not in reference.value and wanted.lower() != "no":  # a segment, AB
        return given == wanted
    return given.lower() == wanted.lower()


def _item(text: str) -> str:
    """A member of a list that is a word becomes one symbol."""
    words = text.replace(IN_TEXT, "").split()
    is_text = all(word.isalpha() and word.lower() not in {*MATH_WORDS, "and", "or"} for word in words)
    if is_text and len("".join(words)) > 1 and (IN_TEXT in text or any(map(is_word, words))):
        return f"\\text{{{''.join(words).lower()}}}"
    return text


def for_algebra(quantity: Quantity) -> str:
    """The value as LaTeX, respelt so that math-verify drops nothing that tells two answers apart."""
    text = re.sub(r"(?<!\.)(?<!\\right)\.$", "", quantity.value)
    text = text.replace("\u00b0", r"^\circ ")
    # In an equation or alone in brackets, a few letters are more likely factors: PV = nRT.
    is_formula = "=" in text or re.search(r"[(\[] ?[A-Za-z]+ ?[)\]]", text)
    pieces = _LIST_MARKS.split(text)
    text = "".join(one if is_formula and len(one.strip()) < 4 else _item(one) for one in pieces)
    unmarked = "|".join([*MATH_WORDS, "and", "or", "percent", "[A-Za-z]"])
    text = re.sub(rf"{IN_TEXT}(?=(?:{unmarked})\b)", "", text)
    text = re.sub(rf"{IN_TEXT}(\w+)", lambda word: f"\\text{{{word[1].lower()}}}", text)
    text = _SUBSCRIPTED.sub(lambda found: f"\\text{{{found[1]}base{found[2] or found[3]}}}", text)
    text = _NAMED_FIGURE.sub(_figure, text)
    text = re.sub(r"(?<=[A-Za-z])'+(?![A-Za-z_])", lambda primes: f"_{{{'p' * len(primes[0])}}}", text)
    text = re.sub(r", ?(?:\\[lc]?dots|\.\.\.)", r", \\text{etc}", text)
    if not re.search(r"\\int|\{ ?d|d[A-Za-z] ?/ ?d", text):  # without calculus, dh is d times h
        text = _D_FACTOR.sub(lambda found: r"\text{d}" if found[1] else found[0], text)
    text = re.sub(r"\\Gamma(?! ?(?:\(|\\left))", r"\\text{CapitalGamma}", text)  # it would be \gamma
    if "matrix" not in text:  # it would be a transpose, which leaves a number as it is
        text = re.sub(r"\^(?:T|\{T\})", "^{(T)}", text)
    if text.count(":") > 1 and "," not in text:  # 1:2:3 is not two divisions
        text = f"({text.replace(':', ', ')}, \\text{{ratio}})"
    return text


def _figure(found: re.Match[str]) -> str:
    """An angle is the same from either side, and a triangle from any corner."""
    if "triangle" in found[0]:
        return f"\\text{{triangle{''.join(sorted(found[1]))}}}"
    return f"\\text{{angle{min(found[1], found[1][::-1])}}}"
