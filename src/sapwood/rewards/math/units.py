"""Splits a maths answer into its value and its units, and tells whether two answers' units conflict."""

import re
import string
from dataclasses import dataclass

IN_TEXT = "\ue000"  # This goes before each word that stood in \text{}, so that it is not read as variables.
MATH_WORDS = frozenset(
    "pi sqrt sin cos tan cot sec csc arcsin arccos arctan log ln exp mod inf infinity".split()  # noqa: SIM905
)


def _spellings(entries: str) -> dict[str, str]:
    """Maps each spelling to its canonical one. Commas separate entries, and each starts with that one."""
    return {name: entry.split()[0] for entry in entries.split(",") for name in entry.split()}


_MEASURES = _spellings(
    "mm millimeter millimetre, cm centimeter centimetre, dm decimeter, m meter metre, km kilometer kilometre,"
    "nm nanometer, in inch inches, ft foot feet, yd yard, mi mile, acre, hectare, mg milligram, g gm gram,"
    "kg kilogram kilo, lb pound, oz ounce, ton tonne, ml milliliter millilitre, l liter litre, gal gallon,"
    "cup, quart, pint, ms millisecond, s sec second, min minute, h hr hour, day, week, month, yr year,"
    "rad radian, deg degree \u00b0, n newton, j joule, kj kilojoule, w watt, kw kilowatt, v volt, ohm,"
    "hz hertz, khz kilohertz, pa pascal, kpa kilopascal, mol mole, cal calorie, kcal kilocalorie,"
    "kwh, psi, atm, rpm, kb kilobyte, mb megabyte, gb gigabyte, tb terabyte"
)
_DURATIONS = {"ms", "s", "min", "h", "day", "week", "month", "yr"}
_CURRENCIES = _spellings("dollar usd $, cent \u00a2, euro eur \u20ac, gbp \u00a3, yen yuan \u00a5, rupee")
# Two answers conflict if they name different entries of the same family.
_UNIT_FAMILIES = (
    _MEASURES,
    _CURRENCIES,
    _spellings("c celsius, f fahrenheit, k kelvin"),
    _spellings("am, pm, bc bce, ad ce"),
    _spellings("north, south, east, west, northeast, northwest, southeast, southwest, left, right"),
    _spellings("clockwise, counterclockwise anticlockwise"),
    _spellings(
        "up upward above more increase gain profit rise higher, down downward below less fewer decrease loss"
    ),
)
_MENTIONED_UNIT = {"m": r"\bmet(?:er|re)s?\b|\d ?m [a-z]{2}", "g": r"\bgrams?\b|\d ?g [a-z]{2}"}
_COMPOUNDS = {"mph": "mi h", "kph": "km h", "kmh": "km h", "kmph": "km h", "cc": "cm ^3"}
_POWERS_BEFORE = {"square": "^2", "sq": "^2", "cubic": "^3", "cu": "^3"}
_POWERS_AFTER = {"squared": "^2", "cubed": "^3", "\u00b2": "^2", "\u00b3": "^3"}
_FILLERS = {"unit", "total", "each", "per", "of", "a", "an", "the", "st", "nd", "rd", "th"}
# With no space after the number, as in 2mg, these are read as products of variables.
_ALSO_PRODUCTS = frozenset("mg gm ml kb mb tb ms nm pa in bc ad ce am of an".split())  # noqa: SIM905
# These change or negate the number before them, so they are never dropped.
_NOT_UNITS = re.compile(
    r"(?:hundred|thousand|[mb]illion|trillion)(?:th)?s?|dozens?|half|halves|(?:third|fourth|fifth|tenth)s"
    r"|percent(?:age)?|factorial|plus|minus|and|or|not|least|most|base|modulo|wrong|incorrect"
)

_TEXT = re.compile(r"\\(?:text(?:bf|rm|it|normal)?|mathrm|mbox)\s*\{((?:[^{}]|\{[^{}]*\})*)\}")
_LETTERS = r"[^\W\d_\u00b2\u00b3\u0370-\u03ff]"  # Greek letters are left out, as they are variables.
_WORD = re.compile(rf"(?<![\\A-Za-z]){_LETTERS}+")
_DEGREE = re.compile(r"(?:\{\})?\^ ?(?:\\circ|\{ ?\\circ ?\})|\\degree\b")
_ORDINAL = re.compile(r"(?<=\d)\^\{?\\(?:text|mathrm)\{ ?(?:st|nd|rd|th)\}\}?$|(?<=\d)\^\{th\}$")
_MERIDIEM = re.compile(rf"(?<![A-Za-z\\]){IN_TEXT}?([ap])\. ?{IN_TEXT}?m\b\.?", re.IGNORECASE)
_POWER = r"\^ ?\{?-?\d\}?|[\u00b2\u00b3]"
# This matches one word that could be a unit, with the separator before it and any power after it.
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
    """An answer split into its value and the canonical names of its units."""

    value: str  # This is LaTeX, in which words are marked with IN_TEXT.
    units: tuple[str, ...] = ()

    @property
    def bare(self) -> str:
        """The value without its IN_TEXT marks."""
        return self.value.replace(IN_TEXT, "")


def is_word(letters: str) -> bool:
    r"""Returns whether letters outside \text{} are a word or name (east, ACB), not a product (xy, mgh)."""
    if letters.lower() in MATH_WORDS or len(letters) < 2:
        return False
    if letters.isupper() or not letters.isascii() or letters.lower() in ("no", "on", "up"):
        return True
    is_pronounceable = (
        len(letters) > 2 and letters[1:].islower() and re.search("[aeiouAEIOU]|[^wxz]y", letters)
    )
    return bool(is_pronounceable) and letters not in string.ascii_lowercase


def flatten(latex: str) -> str:
    r"""Removes spacing commands, replaces \text{} by IN_TEXT marks, and respells degrees, a.m. and p.m."""
    latex = latex.replace("{,}", ",").replace(",\\!", ",")
    latex = re.sub(r"\\\\|(\\[,;:! ]|\\q?quad|~|\s)", lambda match: " " if match[1] else match[0], latex)
    latex = _ORDINAL.sub("", latex)
    latex = _TEXT.sub(lambda text: " " + _WORD.sub(IN_TEXT + r"\g<0>", text[1]) + " ", latex)
    latex = _MERIDIEM.sub(rf" {IN_TEXT}\1m", _DEGREE.sub("\u00b0", latex))
    return re.sub(" +", " ", latex).strip()


def _singular(word: str) -> str:
    word = word.lower()
    return word if any(word in family for family in _UNIT_FAMILIES) else word.removesuffix("s")


def _is_known(word: str) -> bool:
    word = _singular(word)
    return any(word in table for table in (*_UNIT_FAMILIES, _COMPOUNDS, _POWERS_BEFORE, _FILLERS))


def _starts_units(unit: re.Match[str], value: str, reference: Quantity | None) -> bool:
    """Returns whether the word after `value` is a unit, and not a variable or a part of the value."""
    word = unit["word"]
    is_spaced = unit["before"] == " "
    if unit["before"].strip():  # A slash or hyphen comes first, as in "$5/day" or "a 27-litre mixture".
        return bool(unit["tag"]) and len(word) > 1
    if word in _POWERS_AFTER:
        return False
    if not word.isalpha():
        return True
    if unit["tag"]:
        return word not in ("e", "i", "d")  # These are upright constants and the differential.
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
    if after_number and has_no_letters and not word.islower():  # An example is "15 TVs".
        return True
    if _is_known(word):
        return is_spaced or word.lower() not in _ALSO_PRODUCTS
    return is_spaced and is_word(word) and not word.isupper()


def _canonical_names(units: list[re.Match[str]]) -> list[str]:
    """Returns the units in one spelling, so that `square feet` and `ft^2` both give ["ft", "^2"]."""
    names = []
    pending_power = ""
    for unit in units:
        word = _singular(unit["word"])
        if word in _POWERS_BEFORE:
            pending_power = _POWERS_BEFORE[word]
            continue
        if word not in _FILLERS:
            name = next((family[word] for family in _UNIT_FAMILIES if word in family), word)
            names += (_COMPOUNDS.get(word) or _POWERS_AFTER.get(word) or name).split()
        written_power = unit["power"] or ""
        # The sign of a power is dropped, so that m/s equals m s^{-1}.
        power = _POWERS_AFTER.get(written_power) or re.sub(r"[ {}-]", "", written_power) or pending_power
        if power not in ("", "^1"):
            names.append(power)
        pending_power = ""
    return names


def _units_at(text: str, start: int, reference: Quantity | None) -> list[re.Match[str]]:
    """Returns the run of unit words that begins at `start`, which may be empty."""
    units: list[re.Match[str]] = []
    while unit := _UNIT.match(text, units[-1].end() if units else start):
        word = unit["word"].lower()
        is_seconds = word == "sec" and not re.match(r" ?[\w(\\]", text[unit.end() :])
        if _NOT_UNITS.fullmatch(word) or (word in MATH_WORDS and not is_seconds):
            break
        if not (units or _starts_units(unit, text[:start], reference)):
            break
        if units and not unit["tag"] and len(word) == 1 and not _is_known(word):
            return []  # A variable follows, so the words were a condition such as "for odd n".
        units.append(unit)
    return units


def split_units(latex: str, reference: Quantity | None = None) -> Quantity:
    """Separates an answer's units from its value.

    The reference settles doubtful cases, such as whether `2m` is two metres or twice the variable m.
    """
    text = flatten(latex)
    names = []
    if text.count("$") != 2:  # Two dollar signs are LaTeX delimiters.
        names = [_CURRENCIES[sign] for sign in _CURRENCY_SIGN.findall(text)]
    text = _CURRENCY_SIGN.sub("", text).strip()
    text = re.sub(rf"(?<=\d) \(((?:{IN_TEXT}{_LETTERS}+[ .]*)+)\)$", r" \1", text)  # This unwraps 5 (apples).
    position = 0
    has_parts = False
    while value_end := _VALUE_END.search(text, position):
        position = value_end.end()
        if units := _units_at(text, position, reference):
            names += _canonical_names(units)
            rest = text[units[-1].end() :]
            if re.match(r" ?\d", rest):
                has_parts = True
                rest = f", {rest}"
            text = text[:position] + rest
    # "2 hours 30 minutes" becomes a tagged tuple, so that it equals no number, product or unordered list.
    value = f"({text}, {IN_TEXT}parts)" if has_parts else text.strip()
    return Quantity(value, tuple(names))


def space_unit(answer: str, is_boxed: bool, question: str) -> str:
    """Puts a space before a final m or g where that letter is a unit.

    In prose, `500g` is a weight. In a box it is a product, unless the question mentions grams.
    """
    match = re.search(r"(?<=\d)[mg]$", answer)
    if match and (not is_boxed or re.search(_MENTIONED_UNIT[match[0]], question)):
        return f"{answer[:-1]} {match[0]}"
    return answer


def with_units(answer: str, text: str) -> str:
    r"""Appends to the answer the known units that follow it in `text`, as in `\boxed{5} metres`."""
    occurrences = [*re.finditer(rf"(?<![\d.]){re.escape(answer)}(?![\w.]\w|\d)(?:[}}$*]|\\[)\]])*", text)]
    if not occurrences or not re.search(r"\d", answer):
        return answer
    following = flatten(text[occurrences[-1].end() :][:80].partition("\n")[0]).replace(IN_TEXT, "")
    end = 0
    while (unit := _UNIT.match(following, end)) and _is_known(unit["word"]):
        if unit["word"] in ("in", "a", "an", "the", "of", "each", "left", "more", "up"):  # These are prose.
            break
        end = unit.end()
        if "." in unit[0]:
            break
    return f"{answer} \\text{{ {following[:end]}}}" if end else answer


def _dimensions(quantity: Quantity) -> set[str]:
    """Returns which of money, measure and share a quantity is.

    Durations are left out, since any amount may be "per day".
    """
    units = set(quantity.units)
    dimensions = set()
    if units.intersection(_CURRENCIES.values()):
        dimensions.add("money")
    if units.intersection(_MEASURES.values()) - _DURATIONS:
        dimensions.add("measure")
    if "%" in quantity.value:
        dimensions.add("share")
    return dimensions


def _differ_in(family: dict[str, str], answer: Quantity, reference: Quantity) -> bool:
    """Returns whether both quantities name units of this family, and not the same ones."""
    members = set(family.values())
    if family is _MEASURES:
        members |= {"^2", "^3"}

    def units_in_family(quantity: Quantity) -> list[str]:
        return list(dict.fromkeys(name for name in quantity.units if name in members))

    shorter, longer = sorted([units_in_family(answer), units_in_family(reference)], key=len)
    is_generic = shorter in (["^2"], ["^3"]) and shorter == longer[1:]  # "Square units" matches "square cm".
    return bool(shorter) and shorter != longer and not is_generic


def _are_disjoint(first: set[str], second: set[str]) -> bool:
    """Returns whether both sets have members, and share none."""
    return bool(first and second) and first.isdisjoint(second)


def units_conflict(answer: Quantity, reference: Quantity) -> bool:
    """Returns whether the two name different units.

    Leaving units out or adding them is no conflict, since the question often names them.
    """
    ignored = {*_CURRENCIES.values(), "deg"}
    answer_units = set(answer.units) - ignored
    reference_units = set(reference.units) - ignored
    # Red balls are not blue balls, though either may be called balls.
    answer_adds_word = not all(map(_is_known, answer_units - reference_units))
    reference_adds_word = not all(map(_is_known, reference_units - answer_units))
    return (
        any(_differ_in(family, answer, reference) for family in _UNIT_FAMILIES)
        or _are_disjoint(_dimensions(answer), _dimensions(reference))
        or _are_disjoint(answer_units, reference_units)
        or (answer_adds_word and reference_adds_word)
    )
