"""Splits a maths answer into its value and its units, and tells whether two answers' units conflict."""

import re
import string
from dataclasses import dataclass

IN_TEXT = "\ue000"  # put before each word that stood in \text{}, so that it is not taken for variables
MATH_WORDS = frozenset(
    "pi sqrt sin cos tan cot sec csc arcsin arccos arctan log ln exp mod inf infinity".split()  # noqa: SIM905
)


def _table(entries: str) -> dict[str, str]:
    """From each spelling to the first of its entry."""
    return {name: entry.split()[0] for entry in entries.split(",") for name in entry.split()}


_MEASURES = _table(
    "mm millimeter millimetre, cm centimeter centimetre, dm decimeter, m meter metre, km kilometer kilometre,"
    "nm nanometer, in inch inches, ft foot feet, yd yard, mi mile, acre, hectare, mg milligram, g gm gram,"
    "kg kilogram kilo, lb pound, oz ounce, ton tonne, ml milliliter millilitre, l liter litre, gal gallon,"
    "cup, quart, pint, ms millisecond, s sec second, min minute, h hr hour, day, week, month, yr year,"
    "rad radian, deg degree \u00b0, n newton, j joule, kj kilojoule, w watt, kw kilowatt, v volt, ohm,"
    "hz hertz, khz kilohertz, pa pascal, kpa kilopascal, mol mole, cal calorie, kcal kilocalorie,"
    "kwh, psi, atm, rpm, kb kilobyte, mb megabyte, gb gigabyte, tb terabyte"
)
_DURATIONS = {"ms", "s", "min", "h", "day", "week", "month", "yr"}
_CURRENCIES = _table("dollar usd $, cent \u00a2, euro eur \u20ac, gbp \u00a3, yen yuan \u00a5, rupee")
# Within each table, two different entries cannot both be right.
_KINDS = (
    _MEASURES,
    _CURRENCIES,
    _table("c celsius, f fahrenheit, k kelvin"),
    _table("am, pm, bc bce, ad ce"),
    _table("north, south, east, west, northeast, northwest, southeast, southwest, left, right"),
    _table("clockwise, counterclockwise anticlockwise"),
    _table(
        "up upward above more increase gain profit rise higher, down downward below less fewer decrease loss"
    ),
)
_SPOKEN_OF = {"m": r"\bmet(?:er|re)s?\b|\d ?m [a-z]{2}", "g": r"\bgrams?\b|\d ?g [a-z]{2}"}
_COMPOUNDS = {"mph": "mi h", "kph": "km h", "kmh": "km h", "kmph": "km h", "cc": "cm ^3"}
_POWERS_BEFORE = {"square": "^2", "sq": "^2", "cubic": "^3", "cu": "^3"}
_POWERS_AFTER = {"squared": "^2", "cubed": "^3", "\u00b2": "^2", "\u00b3": "^3"}
_FILLERS = {"unit", "total", "each", "per", "of", "a", "an", "the", "st", "nd", "rd", "th"}
_ALSO_PRODUCTS = {
    "mg",
    "gm",
    "ml",
    "kb",
    "mb",
    "tb",
    "ms",
    "nm",
    "pa",
    "in",
    "bc",
    "ad",
    "ce",
    "am",
    "of",
    "an",
}  # as in 2mg
# These change or negate the number before them, so they are never dropped.
_NOT_UNITS = re.compile(
    r"(?:hundred|thousand|[mb]illion|trillion)(?:th)?s?|dozens?|half|halves|(?:third|fourth|fifth|tenth)s"
    r"|percent(?:age)?|factorial|plus|minus|and|or|not|least|most|base|modulo|wrong|incorrect"
)

_TEXT = re.compile(r"\\(?:text(?:bf|rm|it|normal)?|mathrm|mbox)\s*\{((?:[^{}]|\{[^{}]*\})*)\}")
_LETTERS = r"[^\W\d_\u00b2\u00b3\u0370-\u03ff]"  # Greek letters are variables
_WORD = re.compile(rf"(?<![\\A-Za-z]){_LETTERS}+")
_DEGREE = re.compile(r"(?:\{\})?\^ ?(?:\\circ|\{ ?\\circ ?\})|\\degree\b")
_ORDINAL = re.compile(r"(?<=\d)\^\{?\\(?:text|mathrm)\{ ?(?:st|nd|rd|th)\}\}?$|(?<=\d)\^\{th\}$")
_MERIDIEM = re.compile(rf"(?<![A-Za-z\\]){IN_TEXT}?([ap])\. ?{IN_TEXT}?m\b\.?", re.IGNORECASE)
_POWER = r"\^ ?\{?-?\d\}?|[\u00b2\u00b3]"
_UNIT = re.compile(
    rf"(?P<before>[ /-]*(?:\\cdot *)?)(?P<tag>{IN_TEXT}?)(?P<word>{_LETTERS}+|[\u00b0\u00a2])[.']?"
    rf"(?: *(?P<power>{_POWER}))?"
)
_CURRENCY_SIGN = re.compile(r"\\?([$\u20ac\u00a3\u00a5])")
# Units may follow a number with its scale, a closing bracket, pi or a variable.
_VALUE_END = re.compile(
    rf"\d(?: {IN_TEXT}?(?:hundred|thousand|[mb]illion|trillion|percent)\b)?|[)}}\]%!\u03c0]|\\pi\b"
    rf"|(?<![\\A-Za-z{IN_TEXT}])[A-Za-z](?![A-Za-z])"
)


@dataclass(frozen=True)
class Quantity:
    value: str  # LaTeX, in which words are marked with IN_TEXT
    units: tuple[str, ...] = ()

    @property
    def bare(self) -> str:
        return self.value.replace(IN_TEXT, "")


def is_word(letters: str) -> bool:
    """Whether letters outside \\text{} are a word or a name (east, ACB), and not a product (xy, abc, mgh)."""
    if letters.lower() in MATH_WORDS or len(letters) < 2:
        return False
    if letters.isupper() or not letters.isascii() or letters.lower() in ("no", "on", "up"):
        return True
    is_spoken = len(letters) > 2 and letters[1:].islower() and re.search("[aeiouAEIOU]|[^wxz]y", letters)
    return bool(is_spoken) and letters not in string.ascii_lowercase


def flatten(latex: str) -> str:
    """Without spacing commands and \\text{}, and with one spelling of degrees, a.m. and p.m."""
    latex = latex.replace("{,}", ",").replace(",\\!", ",")
    latex = re.sub(r"\\\\|(\\[,;:! ]|\\q?quad|~|\s)", lambda found: " " if found[1] else found[0], latex)
    latex = _ORDINAL.sub("", latex)
    latex = _TEXT.sub(lambda text: " " + _WORD.sub(IN_TEXT + r"\g<0>", text[1]) + " ", latex)
    latex = _MERIDIEM.sub(rf" {IN_TEXT}\1m", _DEGREE.sub("\u00b0", latex))
    return re.sub(" +", " ", latex).strip()


def _singular(word: str) -> str:
    word = word.lower()
    return word if any(word in kind for kind in _KINDS) else word.removesuffix("s")


def _is_known(word: str) -> bool:
    word = _singular(word)
    return any(word in table for table in (*_KINDS, _COMPOUNDS, _POWERS_BEFORE, _FILLERS))


def _starts_units(unit: re.Match[str], value: str, reference: Quantity | None) -> bool:
    word, is_spaced = unit["word"], unit["before"] == " "
    if unit["before"].strip():  # $5/day, a 27-litre mixture
        return bool(unit["tag"]) and len(word) > 1
    if word in _POWERS_AFTER:
        return False
    if not word.isalpha():
        return True
    if unit["tag"]:
        return word not in ("e", "i", "d")  # upright constants, and the differential
    variables = set(re.sub(r"\\[A-Za-z]+|[^A-Za-z]", "", reference.value)) if reference else set()
    if set(word) <= variables:
        return False
    has_no_letters = reference is not None and not variables
    if reference and _MEASURES.get(word.lower()) in reference.units:
        return True
    after_number = is_spaced and bool(re.fullmatch(r"[-+\d., /]+", value))
    if len(word) == 1:
        is_last = bool(re.fullmatch("(?:/[sh].{0,4})?", unit.string[unit.end() :]))
        is_metres = has_no_letters and is_spaced and word == "m"
        return is_last and (is_metres or (after_number and word in "mgLhs"))
    if word in ("st", "nd", "rd", "th"):
        return bool(re.search(r"(?:1st|2nd|3rd|[04-9]th|1\dth)$", value + word))
    if after_number and has_no_letters and not word.islower():  # 15 TVs
        return True
    if _is_known(word):
        return is_spaced or word.lower() not in _ALSO_PRODUCTS
    return is_spaced and is_word(word) and not word.isupper()


def _names(units: list[re.Match[str]]) -> list[str]:
    """In one spelling: `square feet` and `ft^2` both give ft, ^2."""
    names, waiting = [], ""
    for unit in units:
        word = _singular(unit["word"])
        if word in _POWERS_BEFORE:
            waiting = _POWERS_BEFORE[word]
            continue
        if word not in _FILLERS:
            name = next((kind[word] for kind in _KINDS if word in kind), word)
            names += (_COMPOUNDS.get(word) or _POWERS_AFTER.get(word) or name).split()
        written = unit["power"] or ""
        power = _POWERS_AFTER.get(written) or re.sub(r"[ {}-]", "", written) or waiting
        names += [power] if power not in ("", "^1") else []  # m/s is m s^{-1}
        waiting = ""
    return names


def _units_at(text: str, at: int, reference: Quantity | None) -> list[re.Match[str]]:
    units: list[re.Match[str]] = []
    while unit := _UNIT.match(text, units[-1].end() if units else at):
        word = unit["word"].lower()
        is_seconds = word == "sec" and not re.match(r" ?[\w(\\]", text[unit.end() :])
        if _NOT_UNITS.fullmatch(word) or (word in MATH_WORDS and not is_seconds):
            break
        if not (units or _starts_units(unit, text[:at], reference)):
            break
        if units and not unit["tag"] and len(word) == 1 and not _is_known(word):
            return []  # a variable follows, so the words were a condition: for odd n
        units.append(unit)
    return units


def split_units(latex: str, reference: Quantity | None = None) -> Quantity:
    """Takes the units out of an answer. The reference tells `2m` in metres from twice the variable m."""
    text = flatten(latex)
    names = [_CURRENCIES[sign] for sign in _CURRENCY_SIGN.findall(text)] if text.count("$") != 2 else []
    text = _CURRENCY_SIGN.sub("", text).strip()
    text = re.sub(rf"(?<=\d) \(((?:{IN_TEXT}{_LETTERS}+[ .]*)+)\)$", r" \1", text)  # 5 (apples)
    at, has_parts = 0, False
    while value_end := _VALUE_END.search(text, at):
        at = value_end.end()
        if units := _units_at(text, at, reference):
            names += _names(units)
            rest = text[units[-1].end() :]
            if re.match(r" ?\d", rest):
                has_parts, rest = True, f", {rest}"
            text = text[:at] + rest
    # 2 hours 30 minutes is neither 2, nor a product, nor a list in any order.
    value = f"({text}, {IN_TEXT}parts)" if has_parts else text.strip()
    return Quantity(value, tuple(names))


def space_unit(answer: str, is_boxed: bool, question: str) -> str:
    """`500g` is a weight in prose. In a box it is a product, unless the question speaks of grams."""
    found = re.search(r"(?<=\d)[mg]$", answer)
    if found and (not is_boxed or re.search(_SPOKEN_OF[found[0]], question)):
        return f"{answer[:-1]} {found[0]}"
    return answer


def with_units(answer: str, text: str) -> str:
    """Adds the known units that follow the answer where it was found, as in `\\boxed{5} metres`."""
    places = [*re.finditer(rf"(?<![\d.]){re.escape(answer)}(?![\w.]\w|\d)(?:[}}$*]|\\[)\]])*", text)]
    if not places or not re.search(r"\d", answer):
        return answer
    following = flatten(text[places[-1].end() :][:80].partition("\n")[0]).replace(IN_TEXT, "")
    at = 0
    while (unit := _UNIT.match(following, at)) and _is_known(unit["word"]):
        if unit["word"] in ("in", "a", "an", "the", "of", "each", "left", "more", "up"):  # mostly prose
            break
        at = unit.end()
        if "." in unit[0]:
            break
    return f"{answer} \\text{{ {following[:at]}}}" if at else answer


def _dimensions(quantity: Quantity) -> set[str]:
    """Durations are left out, since any amount may be "per day"."""
    units = set(quantity.units)
    found = {
        "money": units.intersection(_CURRENCIES.values()),
        "measure": units.intersection(_MEASURES.values()) - _DURATIONS,
        "share": "%" in quantity.value,
    }
    return {name for name in found if found[name]}


def _differ_in(kind: dict[str, str], answer: Quantity, reference: Quantity) -> bool:
    known = {*kind.values(), *(("^2", "^3") if kind is _MEASURES else ())}
    named = [[*dict.fromkeys(name for name in one.units if name in known)] for one in (answer, reference)]
    shorter, longer = sorted(named, key=len)
    is_open = shorter in (["^2"], ["^3"]) and shorter == longer[1:]  # square units, for square cm
    return bool(shorter) and shorter != longer and not is_open


def _share_none(ours: set[str], theirs: set[str]) -> bool:
    return bool(ours and theirs) and ours.isdisjoint(theirs)


def units_conflict(answer: Quantity, reference: Quantity) -> bool:
    """Units may be left out or added, since questions often name them. They may not be different."""
    ours, theirs = (set(one.units) - {*_CURRENCIES.values(), "deg"} for one in (answer, reference))
    # Red balls are not blue balls, though either may be called balls.
    each_has_own_noun = all(not all(map(_is_known, own)) for own in (ours - theirs, theirs - ours))
    return (
        any(_differ_in(kind, answer, reference) for kind in _KINDS)
        or _share_none(_dimensions(answer), _dimensions(reference))
        or _share_none(ours, theirs)
        or each_has_own_noun
    )
