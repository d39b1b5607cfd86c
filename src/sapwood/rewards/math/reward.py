"""The `math` reward, which gives 1 if a completion's final answer equals the reference, and otherwise 0.

Plain numbers are compared in this process. LaTeX is compared by math-verify in worker processes, which can be
killed if they take too long.
"""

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
from sapwood.rewards.replies import missing_answer_error
from sapwood.settings import Config
from sapwood.utils.background import gather

_MAX_REFERENCES_TO_CHECK = 2000
_LATEX_COMMANDS = re.compile(r"\\(?:begin|end|text\w*|math\w+|mbox|operatorname)\{[^{}]*\}|\\[A-Za-z]+")
# Prose is recognised by three words in a row, by two long ones, or by "is" or "are".
_SENTENCE = re.compile(
    r"[^\W\d_]{2,}+ +[^\W\d_]{2,}+ +[^\W\d_]{2,}|[^\W\d_]{4,}+ +[^\W\d_]{4,}|\b(?:is|are)\b"
)
_DECIMAL_COMMA = re.compile(r"-?\d+(?:\.\d{3})*,\d+")
_PLACEHOLDERS = {"n/a", "nan", "null", "none", "#n/a", "todo", "tbd", "unknown"}


class MathConfig(Config):
    """The seconds that one comparison may take, and the number of worker processes."""

    timeout: PositiveFloat = 5.0
    workers: PositiveInt = 2


class _ParsedAnswer(NamedTuple):
    text: str
    is_constant: bool  # It is a single boxed fraction, power or root, which counts as a finished number.


def _find_answer(reply: str, task: Task) -> _ParsedAnswer | None:
    """Returns the final answer of a completion with any units, or None if it has none of a usable length."""
    text = final_answer(reply) or _lone_word(reply)
    if not text or len(text) > LONGEST_ANSWER:
        return None
    spaced = space_unit(with_units(text, reply), "\\boxed" in reply, str(task.prompt))
    return _ParsedAnswer(spaced, is_boxed_constant(text, reply))


def _is_plain_number(text: str) -> bool:
    """Returns whether the text is only a number, with or without units."""
    if len(text) > LONGEST_ANSWER or "####" in text:
        return False
    return plain_number(split_units(text).bare) is not None


def _extract_reference(text: str) -> str | None:
    """Returns the answer in a reference, which may be a worked solution, or None if that would be a guess."""
    text = after_reasoning(text).strip()  # A reasoning model may have written the solution.
    if _is_plain_number(text):
        return text
    if (marked := final_answer(text, guess=False)) is not None:
        return with_units(marked, text)
    if _SENTENCE.search(_LATEX_COMMANDS.sub("|", text)):
        answer_phrase = re.search(r"\banswer(?: is\b|:)", text, re.IGNORECASE)
        return final_answer(text[answer_phrase.start() :]) if answer_phrase else None
    if text.casefold() in _PLACEHOLDERS or "####" in text or not re.search(r"\w", text):
        return None
    undelimited = re.sub(r"(?<!\\)\$|(?<!\\)\\[()\[\]]", "", text).strip()
    return undelimited if 0 < len(undelimited) <= LONGEST_ANSWER else None


def _references(task: Task) -> list[str]:
    """Returns all of the task's accepted answers, or an empty list if any of them cannot be read."""
    found = [_extract_reference(gold) for gold in gold_answers(task.answer)]
    if None in found:
        return []
    texts = [text for text in found if text]
    # 4,5 is a list in one data set and a decimal in another. Both readings are accepted, since a model is
    # unlikely to give one where the other is meant.
    decimals = [text for text in texts if _DECIMAL_COMMA.fullmatch(text) and not plain_number(text)]
    return texts + [text.replace(".", "").replace(",", ".") for text in decimals]


def _needs_math_verify(reference: str) -> bool:
    """Returns whether the reference is beyond the simple comparisons: numbers, numerals, times, letters."""
    expected = split_units(reference)
    return not (
        plain_number(expected.bare)
        or same_numeral(reference, reference, "")
        or same_time(expected, expected)
        or same_letters(expected, expected)
    )


def _unreadable_message(task: Task) -> str:
    return (
        f"the reward `math` cannot read the reference answer {task.answer!r:.80}. "
        "Give a number or LaTeX, alone, in \\boxed{} or after ####"
    )


class Math(Reward):
    """Gives 1 if the final answer is mathematically equal to one of the row's answers, and otherwise 0."""

    config_class = MathConfig
    value_range = (0.0, 1.0)

    def __init__(self, config: MathConfig) -> None:
        # The worker is run as a file, so that it imports nothing of Sapwood.
        command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py")), str(os.getpid())]
        self._workers = WorkerPool(command, config.workers, config.timeout)
        self._worker_count = config.workers

    def has_reference(self, task: Task) -> bool:
        return not is_blank(task.answer)

    def check_task(self, task: Task) -> None:
        if is_blank(task.answer):
            raise missing_answer_error(task, "math")
        if not _references(task):
            raise BadInput(f"{task.place}: {_unreadable_message(task)}")

    async def prepare(self, tasks: Sequence[Task]) -> None:
        """Checks that math-verify can parse the references that need it, or an even sample of very many."""
        # Going backwards leaves each reference with the first task that has it.
        task_of = {
            text: task for task in reversed(tasks) for text in _references(task) if _needs_math_verify(text)
        }
        stride = len(task_of) // _MAX_REFERENCES_TO_CHECK + 1
        texts = list(task_of)[::-stride]

        async def check(share: list[str]) -> None:
            for text in share:
                try:
                    readable = await self._workers.ask({"reference": for_algebra(split_units(text))})
                except OSError:
                    readable = None
                if not readable:
                    raise BadInput(f"{task_of[text].place}: {_unreadable_message(task_of[text])}")

        await gather([check(texts[start :: self._worker_count]) for start in range(self._worker_count)])

    def reference_reply(self, task: Task) -> str | None:
        return next((f"\\boxed{{{reference}}}" for reference in _references(task)), None)

    async def score(self, episodes: Sequence[Episode]) -> list[Verdict]:
        # Episodes of one task often give the same answer, which is then graded only once.
        cases = [(_find_answer(episode.answer, episode.task), id(episode.task)) for episode in episodes]
        distinct = dict(zip(cases, episodes, strict=True))
        verdicts = await gather(
            [self._grade(answer, episode.task) for (answer, _), episode in distinct.items()]
        )
        by_case = dict(zip(distinct, verdicts, strict=True))
        return [by_case[case] for case in cases]

    async def _grade(self, answer: _ParsedAnswer | None, task: Task) -> Verdict:
        references = _references(task)
        if not references:
            return Verdict(None, note=_unreadable_message(task))
        if answer is None:
            return Verdict(0.0, note="no answer found")
        verdict = Verdict(0.0, note=f"read as {answer.text:.80}")
        for reference in references:
            try:
                same = await self._matches(answer, reference, task)
            except OSError as error:
                # An answer that is too slow to compare counts as wrong, unless the reference is the slow
                # part. If it were left unscored, the policy could avoid a 0 by writing such answers.
                is_wrong = isinstance(error, TimeoutError) and await self._reference_is_quick(reference)
                if verdict.value is not None:
                    verdict = Verdict(0.0 if is_wrong else None, note=f"comparing {answer.text:.80}: {error}")
                continue
            if same:
                return Verdict(1.0)
            if same is None:
                verdict = Verdict(None, note=_unreadable_message(task))
        return verdict

    async def _reference_is_quick(self, reference: str) -> bool:
        """Returns whether the reference can be compared with a trivial answer within the timeout."""
        try:
            request = {"reference": for_algebra(split_units(reference)), "answer": "2"}
            return await self._workers.ask(request) is not None
        except OSError:
            return False

    async def _matches(self, answer: _ParsedAnswer, reference: str, task: Task) -> bool | None:
        """Returns whether the answer equals the reference, or None if the reference cannot be read.

        The cheap comparisons come first, and a worker is asked only if none of them decides.
        """
        text = answer.text if "=" in reference else right_side(answer.text)
        if (same := same_numeral(text, reference, str(task.prompt))) is not None:
            return same
        expected = split_units(reference)
        given = split_units(text, expected)
        if units_conflict(given, expected):
            return False
        for compare in (same_time, same_letters):
            if (same := compare(given, expected)) is not None:
                return same

        expected_number = plain_number(expected.bare)
        rounded = is_rounded(expected.bare)
        must_be_worked_out = not rounded and not answer.is_constant
        if (
            expected_number
            and must_be_worked_out
            and not is_worked_out(given.bare, expected.bare, expected_number.value)
        ):
            return False  # For example, 6 * 7 does not pass for 42.
        given_number = plain_number(given.bare)
        if expected_number and given_number and not rounded:
            return same_number(given_number, expected_number)
        request = {
            "reference": _number_as_latex(*expected_number) if expected_number else for_algebra(expected),
            "answer": _number_as_latex(*given_number) if given_number else for_algebra(given),
            "rounded": rounded,
        }
        same = await self._workers.ask(request)
        if same is None and not _needs_math_verify(reference):
            return False  # The simple comparisons can read this reference, so the row is not at fault.
        return same

    async def close(self) -> None:
        self._workers.close()


def _number_as_latex(value: Fraction, percent: bool) -> str:
    if percent and value.denominator == 1:
        return f"{value}\\%"
    if percent:
        return f"{Decimal(value.numerator) / value.denominator:f}\\%"  # A float could overflow.
    return str(value) if value.denominator == 1 else f"\\frac{{{value.numerator}}}{{{value.denominator}}}"


def _lone_word(reply: str) -> str | None:
    """Returns an answer that is a single word or letter, as in "x" or "The answer is (B).", or else None."""
    word = r"(\([A-Za-z]\)|[A-Za-z]{1,12})"  # A letter in brackets is a multiple-choice answer.
    found = re.search(rf"(?:^|[Aa]nswer(?: is|:)|####)[ :*(]{{0,6}}?{word}[)*.]{{0,4}}$", reply.strip())
    return found[1] if found else None
