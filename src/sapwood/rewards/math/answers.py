"""Finds the final answer in a reply, as models write it, and reads plain numbers exactly."""

import re
from fractions import Fraction

from sapwood.rewards.replies import tagged_answer

LONGEST_ANSWER = 1000  # characters
_SEARCHED = 4000  # characters from a marker on, or at the end of a reply that has none

_TO_ASCII = str.maketrans({"\u2212": "-", **{chr(0xFF10 + n): str(n) for n in range(10)}})
_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox)\s*\{|\\.|[{}]")
_BETWEEN_BOXES = re.compile(r"(?:[\s,;$]|\\[()\[\], ]|\\q?quad|\\text\{|\}|and|or)*")
_HASHES = re.compile(r"(?<!#)####(?!#)(?![ \t*]*+[A-Za-z]{2})")  # before a word, it is a Markdown heading
_LIST_ITEM = re.compile(r"\d+[.):][ \t]+\**[A-Za-z]")
_LONG_LEAD = re.compile(r"(?:[A-Za-z']{2,}[ ,]+){3}|not ")
_ANSWER_IS = re.compile(
    r"\banswer\b(?:[ *]*+(?:[:=\n]|is\b|would be\b|should be\b)| to [^.\n]{1,60}? is\b)", re.I
)
_DELIMITED = re.compile(
    r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)"
    r"|(?<![\\\d])\$(?!\s)((?:\\.|[^$\n\\])+?)(?<!\s)\$(?!\d)"  # not "$5 and $6"
    r"|(?<![\\\d])\$ ((?:\\.|[^$\n\\])+?) \$(?! ?\d)",
    re.DOTALL,
)
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_MATH_WORDS = "|".join(["sqrt", "pi", "sin", "cos", "tan", "log", "ln", "exp", "percent", *_SCALES])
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
_OPERATION = re.compile(
    rf"[\d)}}] *(?:[-+\u00f7]|\\div|{_TIMES})[ $-]*(?:[\d.(]|\\[dt]?frac|\\left)"
    r"|[\d)] ?(?:(?:\^|\*\*)[ {(-]*\d|[\u00b2\u00b3])|sqrt|\u221a"
)
_CONSTANT = re.compile(r"-?(?:\\[dt]?frac\{-?\d+\}\{\d+\}|\d+\^(?:\d+|\{-?\d+\})|\\sqrt\{\d+\})")
_DIVISION = re.compile(r"[\d)] */ *[\d(]|\\[dt]?frac")
_RESPELLINGS = [
    (re.compile(r"\{,\}|,\\!"), ","),
    (re.compile(r"\\mathbf\{([^{}]*)\}"), r" \1 "),
    (re.compile(r"\\[,;! ]|~|\s"), " "),
    (re.compile(r"\\([$%])"), r"\1"),
    (re.compile(r"^ *(-?)\\[dt]?frac\{(\d+)\}\{(\d+)\} *$"), r"\1\2/\3"),
    (re.compile(r" +"), " "),
]


def final_answer(reply: str, guess: bool = True) -> str | None:
    """The marked answer or, with `guess`, the last piece of maths. It never depends on the reference."""
    text = reply.translate(_TO_ASCII)
    text = re.sub(r"\\boxed +(-?[\d.]+)", r"\\boxed{\1}", text)
    if (tagged := tagged_answer(text)) is not None:
        return final_answer(tagged) or tagged
    if boxes := _last_boxes(text):
        return ", ".join(boxes)
    for marker in (_HASHES, _ANSWER_IS) if guess else (_HASHES,):
        for found in reversed(list(marker.finditer(text))[-10:]):
            rest = text[found.end() : found.end() + _SEARCHED]
            # "is 42. Then" gives an answer. "#### 2. Then" and "answer:\n1. Then" begin a step.
            begins_line = marker is _HASHES or "\n" in found[0] + rest[:2]
            rest = rest.lstrip(" \t\r\n*:")
            if not (begins_line and _LIST_ITEM.match(rest)) and (answer := _announced(rest)):
                return answer
    pieces = _maths_in(text[-_SEARCHED:]) if guess else []
    pieces = [piece for piece in pieces if not piece.isalpha()] or pieces  # "18 for $x$"
    return pieces[-1] if pieces else None


def _announced(text: str) -> str | None:
    """The maths that follows a marker at once, or else ends its sentence."""
    if not text.startswith(("$$", "\\[")):
        text = text.partition("\n")[0]
    if _LONG_LEAD.match(text):
        return next(reversed(_maths_in(text.partition(". ")[0])), None)
    return next(iter(_maths_in(text)), None)


def _last_boxes(text: str) -> list[str]:
    """The last box with those listed right before it, so that "[1] or [2]" is not just 2."""
    spans: list[tuple[int, int, int]] = []
    opened: list[re.Match[str]] = []
    for token in _BOX_OR_BRACE.finditer(text):
        if token[0].endswith("{") and token[0] != "\\{":
            opened.append(token)
        elif token[0] == "}" and opened and (start := opened.pop())[0] != "{":
            content = text[start.end() : token.start()][: LONGEST_ANSWER + 1]
            if content.strip() and "\\boxed" not in content:
                spans.append((start.start(), start.end(), token.start()))
    listed = spans[-1:]
    for span in reversed(spans[:-1]):
        if not _BETWEEN_BOXES.fullmatch(text, span[2], listed[-1][0]):
            break
        listed.append(span)
    return list(dict.fromkeys(text[start:end].strip() for _, start, end in reversed(listed)))


def _maths_in(text: str) -> list[str]:
    """In order: what stands between delimiters, and what is left of the rest without its words."""
    text = re.sub(r"\*\*(?<![\w)]\*\*)|\*\*(?![\w(])|<<[^<>]*>>", "", text)
    pieces = []
    for number, part in enumerate(_DELIMITED.split(text)):
        if number % (_DELIMITED.groups + 1):
            pieces.append((part or "").strip())
        else:
            runs = _PROSE.sub(lambda match: match["latex"] or match["word"] or "\0", part).split("\0")
            pieces += [_trimmed(run) for run in runs if re.search(r"\d|\\[A-Za-z]|\w ?[+^] ?\w|\bpi\b", run)]
    return list(filter(None, pieces))


def _trimmed(run: str) -> str:
    run = run.lstrip(" \t,;:*=/)]>'_\u2248").rstrip(" \t\r,;:*=/([<-'_.")
    run = run.strip("{ }") if run.count("{") != run.count("}") and "\\" not in run else run
    surplus = sum(map(run.count, "([")) - sum(map(run.count, ")]"))
    run = run.lstrip("([") if surplus > 0 else run.rstrip(")].") if surplus < 0 else run
    return re.sub(r"^- +(?=[$\d])", "", run)  # a bullet


def right_side(answer: str) -> str:
    """Of "x = 4" and "9 * 2 = 18". Several equations, or an inequality, stay whole."""
    if re.search(r"(?:[<>!]|\\not ?)=|=.*(?:, |,[^\d!]|;|\bor\b|\band\b).*=", answer):
        return answer
    return re.split(r"=|\\approx|\u2248", answer)[-1].strip()


def plain_number(text: str) -> tuple[Fraction, bool] | None:
    """The exact value of the likes of -1,234.50, $18, 3/4 or 2 million, and whether it is a percentage."""
    if len(text) > LONGEST_ANSWER:
        return None
    text = text.translate(_TO_ASCII)
    for pattern, replacement in () if text.isdecimal() else _RESPELLINGS:
        text = pattern.sub(replacement, text)
    match = _NUMBER.fullmatch(text.strip().removesuffix("."))
    if match is None or (match["below"] and " " in match["digits"]):  # 1 100/200 is a mixed number
        return None
    value = Fraction(re.sub("[, ]", "", match["digits"]) + (match["exponent"] or ""))
    value = value * _SCALES.get(match["scale"], 1) / int(match["below"] or 1)
    return value * (-1) ** (match["sign"] + match["inner_sign"]).count("-"), bool(match["percent"])


def is_boxed_constant(answer: str, reply: str) -> bool:
    """One fraction, power or root in a box is how a mathematician may write a number."""
    return bool(_CONSTANT.fullmatch(answer)) and f"\\boxed{{{answer}}}" in reply


def is_worked_out(answer: str, reference: str, value: Fraction) -> bool:
    """False of the likes of 6 * 7, or a model would be paid for restating the question."""
    if value.denominator == 1 and _DIVISION.search(answer) and not _DIVISION.search(reference):
        return False
    return bool(plain_number(answer)) or not _OPERATION.search(_POWER_OF_TEN.sub("", answer))


def same_number(answer: tuple[Fraction, bool], reference: tuple[Fraction, bool]) -> bool:
    """25% is both 25 and 0.25, since references are written either way."""
    (value, percent), (wanted, wanted_percent) = answer, reference
    values = [value] if percent == wanted_percent else [value, value / 100 if percent else value * 100]
    return wanted in values


def is_rounded(reference: str) -> bool:
    """True of a decimal with all the digits of a float: what a program printed for 1/3."""
    return bool(re.fullmatch(r"-?\d+\.\d+", reference)) and len(reference.replace(".", "").strip("-0")) >= 15
