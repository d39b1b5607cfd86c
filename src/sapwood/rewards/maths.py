"""The `math` reward. Plain numbers are compared here, and LaTeX in processes that can be killed."""

import os
import re
import sys
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

from pydantic import PositiveFloat, PositiveInt

from sapwood.background import gather
from sapwood.config import Config
from sapwood.data.columns import is_blank
from sapwood.episode import Episode, Task
from sapwood.errors import BadInput
from sapwood.rewards.base import Reward, Verdict
from sapwood.rewards.math_answers import (
    LONGEST_ANSWER,
    final_answer,
    is_boxed_constant,
    is_rounded,
    is_worked_out,
    plain_number,
    right_side,
    same_number,
)
from sapwood.rewards.qa import gold_answers
from sapwood.rewards.replies import no_answer
from sapwood.rewards.workers import Workers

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


def _reference(text: str) -> str | None:
    """The answer in a reference, which may be a worked solution. None where it would be a guess."""
    text = text.strip()
    if plain_number(text):
        return text
    if (marked := final_answer(text, guess=False)) is not None:
        return marked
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


def _unreadable(task: Task) -> str:
    return (
        f"the reward `math` cannot read the reference answer {task.answer!r:.80}. "
        "Give a number or LaTeX, alone, in \\boxed{} or after ####"
    )


class Math(Reward):
    def __init__(self, config: MathConfig) -> None:
        # Run as a file, so that the worker imports nothing of Sapwood.
        command = [sys.executable, "-P", str(Path(__file__).with_name("math_worker.py")), str(os.getpid())]
        self._workers = Workers(command, config.workers, config.timeout)
        self._size = config.workers

    def check_task(self, task: Task) -> None:
        if is_blank(task.answer):
            raise no_answer(task, "math")
        if not _references(task):
            raise BadInput(f"{task.place}: {_unreadable(task)}")

    async def prepare(self, tasks: Sequence[Task]) -> None:
        """Parses the references that are not plain numbers: all, or an even sample of very many."""
        latex = {
            text: task for task in reversed(tasks) for text in _references(task) if not plain_number(text)
        }
        texts = list(latex)[:: -(len(latex) // _MOST_PREPARED + 1)]

        async def check(share: list[str]) -> None:
            for text in share:
                try:
                    readable = await self._workers.ask({"reference": text})
                except OSError:
                    readable = None
                if not readable:
                    raise BadInput(f"{latex[text].place}: {_unreadable(latex[text])}")

        await gather([check(texts[start :: self._size]) for start in range(self._size)])

    def reference_reply(self, task: Task) -> str | None:
        return next((f"\\boxed{{{reference}}}" for reference in _references(task)), None)

    async def score(self, episodes: Sequence[Episode]) -> list[Verdict]:
        answers = [final_answer(e.reply) or _lone_word(e.reply) for e in episodes]
        cases = [
            (answer, is_boxed_constant(answer or "", e.reply), id(e.task))
            for answer, e in zip(answers, episodes, strict=True)
        ]
        distinct = dict(zip(cases, episodes, strict=True))
        verdicts = await gather(
            [self._grade(answer, constant, one.task) for (answer, constant, _), one in distinct.items()]
        )
        by_case = dict(zip(distinct, verdicts, strict=True))
        return [by_case[case] for case in cases]

    async def _grade(self, answer: str | None, constant: bool, task: Task) -> Verdict:
        references = _references(task)
        if not references:
            return Verdict(None, note=_unreadable(task))
        if not answer or len(answer) > LONGEST_ANSWER:
            return Verdict(0.0, note="no answer found")
        verdict = Verdict(0.0, note=f"read as {answer:.80}")
        for reference in references:
            try:
                same = await self._same(answer, constant, reference)
            except OSError as error:
                verdict = Verdict(None, note=f"comparing {answer:.80}: {error}")
                continue
            if same:
                return Verdict(1.0)
            if same is None:
                verdict = Verdict(None, note=_unreadable(task))
        return verdict

    async def _same(self, answer: str, constant: bool, reference: str) -> bool | None:
        wanted, rounded = plain_number(reference), is_rounded(reference)
        answer = answer if "=" in reference else right_side(answer)
        if wanted and not (rounded or constant or is_worked_out(answer, reference, wanted[0])):
            return False
        if given := plain_number(answer):
            if wanted and not rounded:
                return same_number(given, wanted)
            answer = _latex(*given)
        request = {
            "reference": _latex(*wanted) if wanted else reference,
            "answer": answer,
            "rounded": rounded,
        }
        return await self._workers.ask(request)

    async def close(self) -> None:
        self._workers.close()


def _latex(value: Fraction, percent: bool) -> str:
    if percent:
        return f"{value if value.denominator == 1 else float(value)}\\%"
    return str(value) if value.denominator == 1 else f"\\frac{{{value.numerator}}}{{{value.denominator}}}"


def _lone_word(reply: str) -> str | None:
    """A reply such as "x" or "The answer is (B)." holds no maths to find."""
    found = re.search(r"(?:^|[Aa]nswer(?: is|:)|####)[ :*(]{0,6}([A-Za-z]{1,12})[)*.]{0,4}$", reply.strip())
    return found[1] if found and "<think>" not in reply.rpartition("</think>")[2] else None
