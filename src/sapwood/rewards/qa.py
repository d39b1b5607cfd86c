"""The rewards `exact` and `f1`, which compare a short answer with the best match among the gold answers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from sapwood.data.columns import is_blank
from sapwood.data.templates import as_text
from sapwood.episode import Episode, Task
from sapwood.errors import BadInput
from sapwood.rewards.base import Reward, Verdict
from sapwood.rewards.replies import missing_answer_error, tagged_answer
from sapwood.settings import Config

# This matches punctuation. Group 1 captures signs and separators within numbers, which must be kept.
_PUNCTUATION = re.compile(r"((?<!\w)-(?=\d)|(?<=\d)[./:-](?=\d)|(?<![\w.])\.(?=\d))|[^\w\s]|_")
_IDEOGRAPH = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]")
_ARTICLES = {"a", "an", "the"}


def _drop_punctuation(match: re.Match[str]) -> str:
    """Replaces a match with nothing, unless it is part of a number or is a combining mark."""
    is_combining_mark = unicodedata.category(match[0]).startswith("M")
    return match[0] if match[1] or is_combining_mark else ""


def normalise(text: str) -> str:
    """Lowercases the text, and removes punctuation and articles unless that leaves nothing ("A", "+")."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("\u2013", "-").replace("\u2212", "-")
    unpunctuated = _PUNCTUATION.sub(_drop_punctuation, text)
    # Chinese and Japanese are written without spaces, so each character counts as a word.
    words = _IDEOGRAPH.sub(r" \g<0> ", unpunctuated).split()
    without_articles = [word for word in words if word not in _ARTICLES]
    return " ".join(without_articles or words or text.split())


def token_f1(guess: str, gold: str) -> float:
    """Returns the F1 score of the overlap between the words of the two normalised texts."""
    guess_words = Counter(normalise(guess).split())
    gold_words = Counter(normalise(gold).split())
    shared = (guess_words & gold_words).total()
    return 2 * shared / (guess_words.total() + gold_words.total()) if shared else 0.0


def gold_answers(answer: Any) -> list[str]:
    """Returns a row's accepted answers as texts.

    `answer` is one value, a list, SQuAD's {"text": [...]} or Search-R1's {"target": [...]}.
    """
    if hasattr(answer, "tolist"):
        answer = answer.tolist()
    if isinstance(answer, Mapping):
        return gold_answers([answer.get("text"), answer.get("target")])
    if isinstance(answer, list | tuple):
        return [gold for member in answer for gold in gold_answers(member)]
    return [] if is_blank(answer) else [as_text(answer)]


class QAConfig(Config):
    """The rewards `exact` and `f1` have no options."""


class Exact(Reward):
    """Gives 1 if the answer equals a gold answer once both are normalised, and otherwise 0.

    The answer is the content of the completion's last <answer> tag or, without one, all that follows its
    reasoning.
    """

    name = "exact"
    config_class = QAConfig
    value_range = (0.0, 1.0)

    def __init__(self, config: QAConfig) -> None:
        pass

    def compare(self, guess: str, gold: str) -> float:
        return float(normalise(guess) == normalise(gold))

    def has_reference(self, task: Task) -> bool:
        return not is_blank(task.answer)

    def check_task(self, task: Task) -> None:
        if is_blank(task.answer):
            raise missing_answer_error(task, self.name)
        if not gold_answers(task.answer):
            raise BadInput(
                f"{task.place}: the reward `{self.name}` finds no answer text in {task.answer!r:.60}"
            )

    def reference_reply(self, task: Task) -> str | None:
        return next(iter(gold_answers(task.answer)), None)

    async def score(self, episodes: Sequence[Episode]) -> list[Verdict]:
        return [self._score(episode) for episode in episodes]

    def _score(self, episode: Episode) -> Verdict:
        golds = gold_answers(episode.task.answer)
        if not golds:
            return Verdict(None, note="the row has no answer")
        text = episode.answer
        tagged = tagged_answer(text)
        guess = text if tagged is None else tagged
        return Verdict(max(self.compare(guess, tagged_answer(gold) or gold) for gold in golds))


class F1(Exact):
    """Gives partial credit: the highest F1 score between the answer's words and those of a gold answer."""

    name = "f1"

    def compare(self, guess: str, gold: str) -> float:
        return token_f1(guess, gold)
