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
_SUBSCRIPT_DIGITS = {0x2080 + digit: str(digit) for digit in range(10)}
_HALVES_OF_DAY = frozenset({"am", "pm"})
_CLOCK = re.compile(r"([01]?\d|2[0-4])(?: ?: ?([0-5]\d)(?::([0-5]\d))?)?")
_TIMES = r"\\cdot|\\times|\*"
_LIST_MARKS = re.compile(rf"([,;=()\[\]]|\\[{{}}]|(?<= ){IN_TEXT}?(?:and|or)(?= ))")
# The group matches a d before a variable, which math-verify would read as a differential.
_D_FACTOR = re.compile(
    r"\\[A-Za-z]+(?:\{[A-Za-z\d]*\})?|(?<![A-Za-z])(d)(?= ?(?:\\[A-Za-z]|[A-Za-z](?![A-Za-z])))"
)
_NAMED_FIGURE = re.compile(r"\\(?:angle|triangle) ?([A-Z]{3})\b")


class _Numeral(NamedTuple):
    """A number written in a base, such as 101_2. `digits` includes any minus sign."""

    digits: str
    base: int


def _read_numeral(latex: str) -> _Numeral | None:
    """Reads the likes of 101_2 and "101 in base two". Returns None if the text names no base."""
    text = _SUBSCRIPTS.sub(lambda match: "_" + match[0].translate(_SUBSCRIPT_DIGITS), latex)
    match = _NUMERAL.fullmatch(flatten(text).replace(IN_TEXT, ""))
    if not match:
        return None
    digits = match["digits"].replace(" ", "").upper()
    base = _BASES.get(match["base"]) or int(match["base"])
    if not digits[0].isdecimal() and (len(digits) == 1 or base <= 10):  # a_1 and AB_1 are variables.
        return None
    return _Numeral(match["sign"] + (digits.lstrip("0") or "0"), base)


def same_numeral(answer: str, reference: str, question: str) -> bool | None:
    """Compares numerals in a base, or returns None if neither side names a base.

    The answer may leave out the reference's base, or add a base that the question names.
    """
    answer_numeral = _read_numeral(answer)
    reference_numeral = _read_numeral(reference)
    if answer_numeral and reference_numeral:
        return answer_numeral == reference_numeral
    numeral = answer_numeral or reference_numeral
    if not numeral:
        return None
    without_base = reference if answer_numeral else answer
    digits = re.sub(f"[ {IN_TEXT}]", "", flatten(without_base)).upper()
    if numeral.digits != (digits.lstrip("0") or "0"):
        return False
    return bool(reference_numeral) or numeral.base == 10 or _names_base(question, numeral.base)


def _names_base(question: str, base: int) -> bool:
    """Returns whether the question mentions the base, as in "base two", "101_2" or "binary"."""
    names = "|".join([str(base), *(name for name in _BASES if _BASES[name] == base)])
    pattern = rf"base[ $-]*(?:{names})\b|_\{{?(?:{names})\b"
    if base in _SYSTEMS:
        pattern += f"|{_SYSTEMS[base]}"
    return bool(re.search(pattern, question, re.IGNORECASE))


def _seconds_since_midnight(time: Quantity, is_time: bool = False) -> set[int] | None:
    """Returns every moment that a time of day could mean, or None if it does not look like a time.

    Without a.m. or p.m., an hour up to 12 could mean either. With `is_time`, a bare hour is a time too.
    """
    match = _CLOCK.fullmatch(time.bare)
    halves = _HALVES_OF_DAY.intersection(time.units)
    if not match or not (match[2] or halves or is_time):
        return None
    if len(halves) == 2:
        return set()
    hour, minute, second = (int(part or 0) for part in match.groups())
    hours = [hour]
    if 0 < hour <= 12:
        hours = [hour % 12 + (12 if half == "pm" else 0) for half in halves or _HALVES_OF_DAY]
    return {possible_hour * 3600 + minute * 60 + second for possible_hour in hours}


def same_time(answer: Quantity, reference: Quantity) -> bool | None:
    """Compares times of day. Returns None unless both look like times, or the reference has a.m. or p.m."""
    is_time = not _HALVES_OF_DAY.isdisjoint(reference.units)
    answer_moments = _seconds_since_midnight(answer, is_time)
    reference_moments = _seconds_since_midnight(reference)
    if answer_moments is None or reference_moments is None:
        return False if reference_moments and is_time else None
    if _HALVES_OF_DAY.isdisjoint(answer.units + reference.units):  # They may be durations or ratios.
        answer_fields = [int(field) for field in answer.bare.split(":")]
        return answer_fields == [int(field) for field in reference.bare.split(":")]
    return bool(answer_moments & reference_moments)


def _letters(value: str) -> list[str] | None:
    """Returns the words or variables that a value consists of, or None if it holds anything else."""
    pieces = re.sub(rf"{_TIMES}|^\(|\)?[ .]*$", " ", value).replace(IN_TEXT, "").split()
    is_maths = {*MATH_WORDS, "and", "or"}.intersection(piece.lower() for piece in pieces)
    return pieces if pieces and all(piece.isalpha() for piece in pieces) and not is_maths else None


def same_letters(answer: Quantity, reference: Quantity) -> bool | None:
    """Compares words, choices and products of variables, or returns None unless both are only letters.

    In a word, order matters and case does not. In a product of variables, it is the other way round.
    """
    answer_words = _letters(answer.value)
    reference_words = _letters(reference.value)
    if not answer_words or not reference_words:
        return None
    answer_letters = "".join(answer_words)
    reference_letters = "".join(reference_words)
    if len(reference_letters) == 1:
        is_choice = "(" in answer.value + reference.value or IN_TEXT in reference.value
        return answer_letters == reference_letters or (
            is_choice and answer_letters.lower() == reference_letters.lower()
        )
    if IN_TEXT not in reference.value and not any(map(is_word, reference_words)):
        return sorted(answer_letters) == sorted(reference_letters)
    if len(reference_letters) == 2 and IN_TEXT not in reference.value and reference_letters.lower() != "no":
        return answer_letters == reference_letters  # Two letters name a segment, such as AB.
    return answer_letters.lower() == reference_letters.lower()


def _word_as_symbol(text: str) -> str:
    r"""Wraps a list item in \text{} if it is a word, so that it is one symbol and not a product."""
    words = text.replace(IN_TEXT, "").split()
    is_text = all(word.isalpha() and word.lower() not in {*MATH_WORDS, "and", "or"} for word in words)
    if is_text and len("".join(words)) > 1 and (IN_TEXT in text or any(map(is_word, words))):
        return f"\\text{{{''.join(words).lower()}}}"
    return text


def for_algebra(quantity: Quantity) -> str:
    """Returns the value as LaTeX, respelt so that math-verify drops nothing that tells answers apart."""
    text = re.sub(r"(?<!\.)(?<!\\right)\.$", "", quantity.value)
    text = text.replace("\u00b0", r"^\circ ")
    # In an equation or alone in brackets, a few letters are more likely factors: PV = nRT.
    is_formula = "=" in text or re.search(r"[(\[] ?[A-Za-z]+ ?[)\]]", text)
    text = "".join(
        piece if is_formula and len(piece.strip()) < 4 else _word_as_symbol(piece)
        for piece in _LIST_MARKS.split(text)
    )
    # Function names and single letters stay maths. Every other word from \text{} becomes one symbol.
    unmarked = "|".join([*MATH_WORDS, "and", "or", "percent", "[A-Za-z]"])
    text = re.sub(rf"{IN_TEXT}(?=(?:{unmarked})\b)", "", text)
    text = re.sub(rf"{IN_TEXT}(\w+)", lambda word: f"\\text{{{word[1].lower()}}}", text)
    # Numerals with a base, named figures, primes and ellipses each become a symbol too.
    text = _SUBSCRIPTED.sub(lambda match: f"\\text{{{match[1]}base{match[2] or match[3]}}}", text)
    text = _NAMED_FIGURE.sub(_figure_as_symbol, text)
    text = re.sub(r"(?<=[A-Za-z])'+(?![A-Za-z_])", lambda primes: f"_{{{'p' * len(primes[0])}}}", text)
    text = re.sub(r", ?(?:\\[lc]?dots|\.\.\.)", r", \\text{etc}", text)
    if not re.search(r"\\int|\{ ?d|d[A-Za-z] ?/ ?d", text):  # Without calculus, dh is d times h.
        text = _D_FACTOR.sub(lambda match: r"\text{d}" if match[1] else match[0], text)
    text = re.sub(r"\\Gamma(?! ?(?:\(|\\left))", r"\\text{CapitalGamma}", text)  # It would be read as \gamma.
    if "matrix" not in text:  # ^T would be read as a transpose, which leaves a number unchanged.
        text = re.sub(r"\^(?:T|\{T\})", "^{(T)}", text)
    if text.count(":") > 1 and "," not in text:  # 1:2:3 is a ratio, and not two divisions.
        text = f"({text.replace(':', ', ')}, \\text{{ratio}})"
    return text


def _figure_as_symbol(match: re.Match[str]) -> str:
    """Returns one symbol for a named angle or triangle, whichever end or corner its name starts from."""
    if "triangle" in match[0]:
        return f"\\text{{triangle{''.join(sorted(match[1]))}}}"
    return f"\\text{{angle{min(match[1], match[1][::-1])}}}"
