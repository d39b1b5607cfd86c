"""Finds the final answer in a completion, in the forms that models use, and reads plain numbers exactly."""

import re
from fractions import Fraction
from typing import NamedTuple

from sapwood.rewards.replies import tagged_answer

LONGEST_ANSWER = 1000  # This is in characters.
_SEARCHED_CHARACTERS = 4000  # This much is read after a marker, or at the end of a reply that has none.

_TO_ASCII = str.maketrans({"\u2212": "-", **{chr(0xFF10 + n): str(n) for n in range(10)}})
_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox)\s*\{|\\.|[{}]")
_BETWEEN_BOXES = re.compile(r"(?:[\s,;$]|\\[()\[\], ]|\\q?quad|\\text\{|\}|and|or)*")
_HASHES = re.compile(r"(?<!#)####(?!#)(?![ \t*]*+[A-Za-z]{2})")  # Before a word, it is a Markdown heading.
_LIST_ITEM = re.compile(r"\d+[.):][ \t]+\**[A-Za-z]")
# This matches prose between a marker and its answer: three words, or "not".
_LONG_LEAD = re.compile(r"(?:[A-Za-z']{2,}[ ,]+){3}|not ")
_ANSWER_IS = re.compile(
    r"\banswer\b(?:[ *]*+(?:[:=\n]|is\b|would be\b|should be\b)| to [^.\n]{1,60}? is\b)", re.I
)
# This matches maths between LaTeX delimiters, with one group for each form.
_DELIMITED = re.compile(
    r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)"
    r"|(?<![\\\d])\$(?!\s)((?:\\.|[^$\n\\])+?)(?<!\s)\$(?!\d)"  # "$5 and $6" must not match.
    r"|(?<![\\\d])\$ ((?:\\.|[^$\n\\])+?) \$(?! ?\d)",
    re.DOTALL,
)
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_MATH_WORDS = "|".join(["sqrt", "pi", "sin", "cos", "tan", "log", "ln", "exp", "percent", *_SCALES])
# This matches the words and punctuation between pieces of maths. What a named group matches is kept as maths.
_PROSE = re.compile(
    r"(?P<latex>\\[A-Za-z]+(?:\{[^{}]*\})?|\\[^\n]|(?<=\d)[a-z]{2}(?= ?[-+=^]))"
    rf"|(?!(?:{_MATH_WORDS})\b)[^\W\d_]{{2,}}+(?:['\u2019]s|\^\{{?\d\}}?|/[a-z]+)?[\u00b2\u00b3]?"
    rf"|(?P<word>{_MATH_WORDS})|\b[aI] (?=[$\w])|\bo'clock|[\u2600-\U0010ffff]"
    r"|[\n?\"`#]|[.:!](?=\s|$)|(?<=[\d%]) (?=\()|\s[\u2013\u2014]\s"
)
_NUMBER = re.compile(
    r"(?P<sign>[-+]?) ?[$\u20ac\u00a3\u00a5]? ?(?P<inner_sign>-?)"
    r"(?P<digits>(?:[1-9]\d{0,2}(?:[, ]\d{3})+|\d+)(?:\.\d*)?|\.\d+)(?P<exponent>[eE][-+]?\d{1,3})?"
    rf"(?: ?/ ?(?P<below>0*[1-9]\d*))? ?(?P<scale>{'|'.join(_SCALES)})? ?(?P<percent>%|percent)?",
    re.ASCII,
)
_TIMES = r"(?:[*\u00d7]|\\times|\\cdot)"
_POWER_OF_TEN = re.compile(rf"(?:{_TIMES} ?|^-?)10 ?(?:\^|\*\*) ?(?:-?\d+|\{{-?\d+\}})$")
# This matches arithmetic that has been left undone, such as 6 * 7.
_OPERATION = re.compile(
    rf"[\d)}}] *(?:[-+\u00f7]|\\div|{_TIMES})[ $-]*(?:[\d.(]|\\[dt]?frac|\\left)"
    r"|[\d)] ?(?:(?:\^|\*\*)[ {(-]*\d|[\u00b2\u00b3])|sqrt|\u221a"
)
_CONSTANT = re.compile(r"-?(?:\\[dt]?frac\{-?\d+\}\{\d+\}|\d+\^(?:\d+|\{-?\d+\})|\\sqrt\{\d+\})")
_DIVISION = re.compile(r"[\d)] */ *[\d(]|\\[dt]?frac")
# These remove LaTeX formatting from a number, so that _NUMBER can match it.
_RESPELLINGS = [
    (re.compile(r"\{,\}|,\\!"), ","),
    (re.compile(r"\\mathbf\{([^{}]*)\}"), r" \1 "),
    (re.compile(r"\\[,;! ]|~|\s"), " "),
    (re.compile(r"\\([$%])"), r"\1"),
    (re.compile(r"^ *(-?)\\[dt]?frac\{(\d+)\}\{(\d+)\} *$"), r"\1\2/\3"),
    (re.compile(r" +"), " "),
]


class PlainNumber(NamedTuple):
    """An exact number. For 25%, `value` is 25 and `is_percent` is true."""

    value: Fraction
    is_percent: bool


class _Box(NamedTuple):
    r"""The position of one \boxed{...} in a text."""

    start: int
    content_start: int
    content_end: int


def final_answer(reply: str, guess: bool = True) -> str | None:
    r"""Returns the answer in an <answer> tag, in \boxed{} or after ####, or None if there is none.

    With `guess`, it falls back on what follows "the answer is", and then on the last piece of maths. It never
    sees the reference, so a reply gains nothing by listing many answers.
    """
    text = reply.translate(_TO_ASCII)
    text = re.sub(r"\\boxed +(-?[\d.]+)", r"\\boxed{\1}", text)
    if (tagged := tagged_answer(text)) is not None:
        return final_answer(tagged) or tagged
    if boxes := _last_boxes(text):
        return ", ".join(boxes)
    if answer := _last_marked_answer(text, _HASHES):
        return answer
    if not guess:
        return None
    if answer := _last_marked_answer(text, _ANSWER_IS):
        return answer
    pieces = _maths_in(text[-_SEARCHED_CHARACTERS:])
    # A bare variable counts only if there is nothing else, so that "18 for $x$" gives 18.
    pieces = [piece for piece in pieces if not piece.isalpha()] or pieces
    return pieces[-1] if pieces else None


def _last_marked_answer(text: str, marker: re.Pattern[str]) -> str | None:
    """Returns the answer after the last match of `marker` that has one."""
    for match in reversed(list(marker.finditer(text))[-10:]):
        rest = text[match.end() : match.end() + _SEARCHED_CHARACTERS]
        begins_line = marker is _HASHES or "\n" in match[0] + rest[:2]
        rest = rest.lstrip(" \t\r\n*:")
        # "is 42. Then" gives an answer, but "#### 2. Then" and "answer:\n1. Then" begin a numbered step.
        if begins_line and _LIST_ITEM.match(rest):
            continue
        if answer := _answer_after_marker(rest):
            return answer
    return None


def _answer_after_marker(text: str) -> str | None:
    """Returns the maths at the start of the text or, if prose comes first, at the end of that sentence."""
    if not text.startswith(("$$", "\\[")):
        text = text.partition("\n")[0]
    if _LONG_LEAD.match(text):
        return next(reversed(_maths_in(text.partition(". ")[0])), None)
    return next(iter(_maths_in(text)), None)


def _last_boxes(text: str) -> list[str]:
    """Returns the content of the last box, and of the boxes that are listed right before it.

    A reply that hedges with two boxes joined by "or" is thus not read as giving only the second.
    """
    boxes: list[_Box] = []
    open_braces: list[re.Match[str]] = []
    for token in _BOX_OR_BRACE.finditer(text):
        if token[0].endswith("{") and token[0] != "\\{":
            open_braces.append(token)
        elif token[0] == "}" and open_braces:
            opening = open_braces.pop()
            if opening[0] == "{":
                continue
            content = text[opening.end() : token.start()][: LONGEST_ANSWER + 1]
            if content.strip() and "\\boxed" not in content:
                boxes.append(_Box(opening.start(), opening.end(), token.start()))
    listed = boxes[-1:]
    for box in reversed(boxes[:-1]):
        if not _BETWEEN_BOXES.fullmatch(text, box.content_end, listed[-1].start):
            break
        listed.append(box)
    contents = [text[box.content_start : box.content_end].strip() for box in reversed(listed)]
    return list(dict.fromkeys(contents))


def _maths_in(text: str) -> list[str]:
    """Returns the pieces of maths in order: what stands between delimiters, and numbers in the prose."""
    # Markdown's bold marks and GSM8K's <<calculations>> are dropped, but the ** of a power stays.
    text = re.sub(r"\*\*(?<![\w)]\*\*)|\*\*(?![\w(])|<<[^<>]*>>", "", text)
    pieces = []
    # `split` alternates between a stretch of prose and all the groups of one match.
    for index, part in enumerate(_DELIMITED.split(text)):
        is_prose = index % (_DELIMITED.groups + 1) == 0
        if not is_prose:
            pieces.append((part or "").strip())
            continue
        without_words = _PROSE.sub(lambda match: match["latex"] or match["word"] or "\0", part)
        for run in without_words.split("\0"):
            if re.search(r"\d|\\[A-Za-z]|\w ?[+^] ?\w|\bpi\b", run):
                pieces.append(_trim_punctuation(run))
    return [piece for piece in pieces if piece]


def _trim_punctuation(run: str) -> str:
    """Strips punctuation, unmatched brackets and a list bullet from the ends of a piece of maths."""
    run = run.lstrip(" \t,;:*=/)]>'_\u2248").rstrip(" \t\r,;:*=/([<-'_.")
    if run.count("{") != run.count("}") and "\\" not in run:
        run = run.strip("{ }")
    opened = run.count("(") + run.count("[")
    closed = run.count(")") + run.count("]")
    if opened > closed:
        run = run.lstrip("([")
    elif closed > opened:
        run = run.rstrip(")].")
    return re.sub(r"^- +(?=[$\d])", "", run)


def right_side(answer: str) -> str:
    """Returns what follows the last equals sign, such as the 4 of "x = 4". An inequality, or a list of
    several equations, is returned whole.
    """
    if re.search(r"(?:[<>!]|\\not ?)=|=.*(?:, |,[^\d!]|;|\bor\b|\band\b).*=", answer):
        return answer
    return re.split(r"=|\\approx|\u2248", answer)[-1].strip()


def plain_number(text: str) -> PlainNumber | None:
    """Reads a number such as -1,234.50, $18, 3/4, 25% or 2 million. Returns None for anything else."""
    if len(text) > LONGEST_ANSWER:
        return None
    text = text.translate(_TO_ASCII)
    if not text.isdecimal():
        for pattern, replacement in _RESPELLINGS:
            text = pattern.sub(replacement, text)
    match = _NUMBER.fullmatch(text.strip().removesuffix("."))
    if match is None or (match["below"] and " " in match["digits"]):  # 1 100/200 is a mixed number.
        return None
    value = Fraction(re.sub("[, ]", "", match["digits"]) + (match["exponent"] or ""))
    value = value * _SCALES.get(match["scale"], 1) / int(match["below"] or 1)
    if (match["sign"] + match["inner_sign"]).count("-") == 1:
        value = -value
    return PlainNumber(value, bool(match["percent"]))


def is_boxed_constant(answer: str, reply: str) -> bool:
    """Returns whether the answer is one boxed fraction, power or root, which counts as a finished number."""
    return bool(_CONSTANT.fullmatch(answer)) and f"\\boxed{{{answer}}}" in reply


def is_worked_out(answer: str, reference: str, value: Fraction) -> bool:
    """Returns whether the answer has no arithmetic left to do, where the reference is the number `value`.

    An answer such as 6 * 7 must not pass for 42, or a model would be rewarded for restating the question.
    """
    if value.denominator == 1 and _DIVISION.search(answer) and not _DIVISION.search(reference):
        return False
    return bool(plain_number(answer)) or not _OPERATION.search(_POWER_OF_TEN.sub("", answer))


def same_number(answer: PlainNumber, reference: PlainNumber) -> bool:
    """Returns whether two numbers are equal. 25% equals both 25 and 0.25, as references come either way."""
    if answer.value == reference.value:
        return True
    if answer.is_percent == reference.is_percent:
        return False
    if answer.is_percent:
        return answer.value / 100 == reference.value
    return answer.value * 100 == reference.value


def is_rounded(reference: str) -> bool:
    """Returns whether the reference has all the digits of a float, as when a program printed 1/3."""
    return bool(re.fullmatch(r"-?\d+\.\d+", reference)) and len(reference.replace(".", "").strip("-0")) >= 15
