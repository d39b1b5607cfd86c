"""The `math` reward. Plain numbers are compared here, and LaTeX in processes that can be killed."""

import os
import re
import sys
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from pydantic import PositiveFloat, PositiveInt

from sapwood.chat.reasoning import after_reasoning
from sapwood.data.columns import is_blank
from sapwood.episode import Episode, Task
from sapwood.errors import BadInput
from sapwood.rewards.base import Reward, Verdict
from sapwood.rewards.math.answers import (
    LONGEST_ANSWER,
    final_answer,
    is_boxed_constant,
    is_rounded,
    is_worked_out,
    plain_number,
    right_side,
    same_number,
)
from sapwood.rewards.math.notation import for_algebra, same_letters, same_numeral, same_time
from sapwood.rewards.math.pool import WorkerPool
from sapwood.rewards.math.units import space_unit, split_units, units_conflict, with_units
from sapwood.rewards.qa import gold_answers
from sapwood.rewards.replies import no_answer
from sapwood.settings import Config
from sapwood.utils.background import gather

_MOST_PREPARED = 2000
_COMMANDS = re.compile(r"\\(?:begin|end|text\w*|math\w+|mbox|operatorname)\{[^{}]*\}|\\[A-Za-z]+")
_SENTENCE = re.compile(
    r"[^\W\d_]{2,}+ +[^\W\d_]{2,}+ +[^\W\d_]{2,}|[^\W\d_]{4,}+ +[^\W\d_]{4,}|\b(?:is|are)\b"
)
_DECIMAL_COMMA = re.compile(r"-?\d+(?:\.\d{3})*,\d+")
_PLACEHOLDERS = {"n/a", "nan", "null", "none", "#n/a", "todo", "tbd", "unknown"}


class MathConfig(Config):
    timeout: PositiveFloat = 5.0
    workers: PositiveInt = 2


class _ParsedAnswer(NamedTuple):
    text: str
    is_constant: bool  # one fraction, power or root that fills a box


def _find_answer(reply: str, task: Task) -> _ParsedAnswer | None:
    text = final_answer(reply) or _lone_word(reply)
    if not text or len(text) > LONGEST_ANSWER:
        return None
    spaced = space_unit(with_units(text, reply), "\\boxed" in reply, str(task.prompt))
    return _ParsedAnswer(spaced, is_boxed_constant(text, reply))


def _is_plain(text: str) -> bool:
    """Whether it is a number, with or without units."""
    if len(text) > LONGEST_ANSWER or "####" in text:
        return False
    return plain_number(split_units(text).bare) is not None


def _reference(text: str) -> str | None:
    """The answer in a reference, which may be a worked solution. None where it would be a guess."""
    text = after_reasoning(text).strip()  # a worked solution may be a reasoning model's
    if _is_plain(text):
        return text
    if (marked := final_answer(text, guess=False)) is not None:
        return with_units(marked, text)
    if _SENTENCE.search(_COMMANDS.sub("|", text)):
        said = re.search(r"\banswer(?: is\b|:)", text, re.IGNORECASE)
        return final_answer(text[said.start() :]) if said else None
    if text.casefold() in _PLACEHOLDERS or "####" in text or not re.search(r"\w", text):
        return None
    bare = re.sub(r"(?<!\\)\$|(?<!\\)\\[()\[\]]", "", text).strip()
    return bare if 0 < len(bare) <= LONGEST_ANSWER else None


def _references(task: Task) -> list[str]:
    found = [_reference(gold) for gold in gold_answers(task.answer)]
    if None in found:
        return []
    # 4,5 is a list in one data set and a decimal in another, and no reply gives one for the other.
    texts = list(filter(None, found))
    decimals = [text for text in texts if _DECIMAL_COMMA.fullmatch(text) and not plain_number(text)]
    return texts + [text.replace(".", "").replace(",", ".") for text in decimals]


def _is_algebra(reference: str) -> bool:
    """Whether only math-verify can compare it, even with itself."""
    wanted = split_units(reference)
    return not (
        plain_number(wanted.bare)
        or same_numeral(reference, reference, "")
        or same_time(wanted, wanted)
        or same_letters(wanted, wanted)
    )


def _unreadable(task: Task) -> str:
    return (
        f"the reward `math` cannot read the reference answer {task.answer!r:.80}. "
        "Give a number or LaTeX, alone, in \\boxed{} or after ####"
    )


class Math(Reward):
    config_class = MathConfig

    def __init__(self, config: MathConfig) -> None:
        # Run as a file, so that the worker imports nothing of Sapwood.
        command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py")), str(os.getpid())]
        self._workers = WorkerPool(command, config.workers, config.timeout)
        self._size = config.workers

    def has_reference(self, task: Task) -> bool:
        return not is_blank(task.answer)

    def check_task(self, task: Task) -> None:
        if is_blank(task.answer):
            raise no_answer(task, "math")
        if not _references(task):
            raise BadInput(f"{task.place}: {_unreadable(task)}")

    async def prepare(self, tasks: Sequence[Task]) -> None:
        """Parses the references that are not plain numbers: all, or an even sample of very many."""
        latex = {text: task for task in reversed(tasks) for text in _references(task) if _is_algebra(text)}
        texts = list(latex)[:: -(len(latex) // _MOST_PREPARED + 1)]

        async def check(share: list[str]) -> None:
            for text in share:
                try:
                    readable = await self._workers.ask({"reference": for_algebra(split_units(text))})
                except OSError:
                    readable = None
                if not readable:
                    raise BadInput(f"{latex[text].place}: {_unreadable(latex[text])}")

        await gather([check(texts[start :: self._size]) for start in range(self._size)])

    def reference_reply(self, task: Task) -> str | None:
        return next((f"\\boxed{{{reference}}}" for reference in _references(task)), None)

    async def score(self, episodes: Sequence[Episode]) -> list[Verdict]:
        cases = [(_find_answer(episode.answer, episode.task), id(episode.task)) for episode in episodes]
        distinct = dict(zip(cases, episodes, strict=True))
        verdicts = await gather([self._grade(answer, one.task) for (answer, _), one in distinct.items()])
        by_case = dict(zip(distinct, verdicts, strict=True))
        return [by_case[case] for case in cases]

    async def _grade(self, answer: _ParsedAnswer | None, task: Task) -> Verdict:
        references = _references(task)
        if not references:
            return Verdict(None, note=_unreadable(task))
        if answer is None:
            return Verdict(0.0, note="no answer found")
        verdict = Verdict(0.0, note=f"read as {answer.text:.80}")
        for reference in references:
            try:
                same = await self._same(answer, reference, task)
            except OSError as error:
                # An answer that takes too long is the policy's doing, and unscored it would escape.
                is_wrong = isinstance(error, TimeoutError) and await self._is_quick(reference)
                if verdict.value is not None:
                    verdict = Verdict(0.0 if is_wrong else None, note=f"comparing {answer.text:.80}: {error}")
                continue
            if same:
                return Verdict(1.0)
            if same is None:
                verdict = Verdict(None, note=_unreadable(task))
        return verdict

    async def _is_quick(self, reference: str) -> bool:
        """Whether the reference can be compared with a simple answer in time."""
        try:
            request = {"reference": for_algebra(split_units(reference)), "answer": "2"}
            return await self._workers.ask(request) is not None
        except OSError:
            return False

    async def _same(self, answer: _ParsedAnswer, reference: str, task: Task) -> bool | None:
        """None if the reference cannot be read."""
        text = answer.text if "=" in reference else right_side(answer.text)
        if (same := same_numeral(text, reference, str(task.prompt))) is not None:
            return same
        wanted = split_units(reference)
        given = split_units(text, wanted)
        if units_conflict(given, wanted):
            return False
        for compare in (same_time, same_letters):
            if (same := compare(given, wanted)) is not None:
                return same

        number, rounded = plain_number(wanted.bare), is_rounded(wanted.bare)
        if number and not (
            rounded or answer.is_constant or is_worked_out(given.bare, wanted.bare, number[0])
        ):
            return False
        given_number = plain_number(given.bare)
        if number and given_number and not rounded:
            return same_number(given_number, number)
        request = {
            "reference": _latex(*number) if number else for_algebra(wanted),
            "answer": _latex(*given_number) if given_number else for_algebra(given),
            "rounded": rounded,
        }
        same = await self._workers.ask(request)
        return False if same is None and not _is_algebra(reference) else same

    async def close(self) -> None:
        self._workers.close()


def _latex(value: Fraction, percent: bool) -> str:
    if percent and value.denominator == 1:
        return f"{value}\\%"
    if percent:
        return f"{Decimal(value.numerator) / value.denominator:f}\\%"  # a float could overflow
    return str(value) if value.denominator == 1 else f"\\frac{{{value.numerator}}}{{{value.denominator}}}"


def _lone_word(reply: str) -> str | None:
    """A reply such as "x" or "The answer is (B)." holds no maths to find."""
    word = r"(\([A-Za-z]\)|[A-Za-z]{1,12})"  # brackets mark a choice, which may be in either case
    found = re.search(rf"(?:^|[Aa]nswer(?: is|:)|####)[ :*(]{{0,6}}?{word}[)*.]{{0,4}}$", reply.strip())
    return found[1] if found else None
