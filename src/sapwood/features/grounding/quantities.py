"""Recognises a date, a number or a measure of the evidence that a text gives in another form.

The names of months, numbers and units are English.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import regex

from sapwood.features.grounding.words import MONTHS, Word, fold, is_number

_NUMERIC_DATE = regex.compile(r"\b(\d\d?)[./-](\d\d?)[./-]\d{4}\b")
_ISO_MONTH = regex.compile(r"\b\d{4}-(\d\d)-\d\d")
_PLAIN_NUMBER = regex.compile(r"-?[0-9]{1,30}(\.[0-9]{1,30})?")
_CARDINALS = (
    "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen twenty"
)
_ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth"
_NUMBER_WORDS = {
    word: str(number) for words in (_CARDINALS, _ORDINALS) for number, word in enumerate(words.split(), 1)
} | {"zero": "0", "thirty": "30", "forty": "40", "fifty": "50"}
_SCALES = {"thousand": 1e3, "million": 1e6, "billion": 1e9, "bn": 1e9, "trillion": 1e12}
_UNIT_SIZES = {
    "length": {
        "mm millimetre millimeter": 0.001,
        "cm centimetre centimeter": 0.01,
        "m metre meter": 1.0,
        "km kilometre kilometer": 1000.0,
        "inch inches": 0.0254,
        "ft foot feet": 0.3048,
        "mi mile": 1609.344,
    },
    "mass": {"g gram": 0.001, "kg kilo kilogram": 1.0, "tonne": 1000.0, "lb pound": 0.45359237},
    "time": {"sec second": 1.0, "min minute": 60.0, "hr hour": 3600.0, "day": 86400.0},
}
_UNITS = {
    name + plural: (dimension, size)
    for dimension, sizes in _UNIT_SIZES.items()
    for names, size in sizes.items()
    for name in names.split()
    for plural in ("", "s")
}


class _Measure(NamedTuple):
    """A number with any word such as "million" and any unit, which take the words from `start` to `end`."""

    start: int
    end: int
    value: float
    dimension: str | None
    size: float  # Of its unit, or 1 without one.
    tolerance: float  # Half of its last digit, if it may have been rounded.


def _quantities(words: Sequence[Word], usual_unit: str = "") -> Iterator[_Measure]:
    texts = [word.text for word in words] + ["", ""]
    for start, text in enumerate(texts):
        if not _PLAIN_NUMBER.fullmatch(text):
            continue
        scale = _SCALES.get(texts[start + 1], 1.0)
        end = start + 1 + (scale != 1)
        dimension, size = _UNITS.get(texts[end]) or _UNITS.get(usual_unit) or (None, 1.0)
        whole, _, decimals = text.lstrip("-").partition(".")
        # With one digit, 2 million could stand for anything from 1.5 to 2.5 million.
        may_be_rounded = len((whole + decimals).lstrip("0")) > 1
        tolerance = 0.5 * 10 ** -len(decimals) * scale if may_be_rounded else 0.0
        yield _Measure(start, end + (texts[end] in _UNITS), float(text) * scale, dimension, size, tolerance)


def _is_same(said: _Measure, known: _Measure) -> bool:
    value = known.value
    if said.dimension and known.dimension:
        if said.dimension != known.dimension:
            return False
        value *= known.size / said.size
    return math.isclose(said.value, value, abs_tol=said.tolerance)


def in_known_forms(
    words: Sequence[Word], values: Sequence[tuple[Sequence[Word], Sequence[str]]]
) -> list[Word]:
    """Returns the text's words, with each number and measure of the evidence as the evidence writes it.

    Each of `values` is the words of a value and those of its relation, which may name its unit.
    """
    known_words = {word.text for value, _ in values for word in value}
    known_words |= {text for _, relation in values for text in relation}
    spelt_out = {_NUMBER_WORDS[text]: text for text in sorted(known_words & _NUMBER_WORDS.keys())}
    known = [
        (quantity, value[quantity.start : quantity.end])
        for value, relation in values
        for quantity in _quantities(value, next((text for text in relation if text in _UNITS), ""))
    ]
    result = list(words)
    for said in reversed(list(_quantities(words))):
        number = words[said.start].text
        same = [form for quantity, form in known if _is_same(said, quantity)]
        # A number that the evidence has as it stands is never taken for a rounding of another.
        same = [form for form in same if form[0].text == number or number not in known_words]
        if same:
            first = words[said.start]
            result[said.start : said.end] = [
                first._replace(text=word.text, is_set_off=first.is_set_off and not index)
                for index, word in enumerate(same[0])
            ]
    for index, word in enumerate(result):
        other_form = spelt_out.get(word.text) if is_number(word.text) else _NUMBER_WORDS.get(word.text)
        if word.text not in known_words and other_form in known_words:
            result[index] = word._replace(text=other_form)
    return result


def months_in(value: str) -> set[str]:
    """Returns the name and the number of each month that a date in digits may have, such as 05/03/1932."""
    numbers = _ISO_MONTH.findall(value) + [part for date in _NUMERIC_DATE.findall(value) for part in date]
    months = [int(number) for number in numbers if 1 <= int(number) <= len(MONTHS)]
    return {form for month in months for form in (fold(str(month)), MONTHS[month - 1])}
