"""The judge as a reward: a rubric goes in, and a verdict comes out."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, Self

from pydantic import Field, PositiveInt

from sapwood.chat.reasoning import REASONING_FIELDS, answer_of
from sapwood.episode import Episode, Message, Task
from sapwood.rewards.base import Reward, RewardContext, Verdict
from sapwood.rewards.judge import prompt
from sapwood.rewards.judge.backend import (
    ClientConfig,
    RequestFailed,
    TooLong,
    most_prompt_tokens,
    most_tokens,
)
from sapwood.rewards.judge.cache import VerdictCache
from sapwood.rewards.judge.client import Client
from sapwood.runs.ledger import Ledger
from sapwood.utils.background import gather
from sapwood.utils.text import printable, redact

_CACHED_VERDICTS = 10_000
_REASON_CHARACTERS = 1_000


class JudgeConfig(ClientConfig):
    rubric: str = Field(pattern=r"\S")
    max_score: int = Field(10, ge=1, le=1000)
    max_attempt_bytes: PositiveInt = 16_000


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _transcript(episode: Episode) -> list[Message]:
    """The messages after the prompt, without the policy's reasoning."""
    shown = []
    for message in episode.completion:
        if message["role"] == "assistant":
            kept = {key: message[key] for key in message if key not in (*REASONING_FIELDS, "answer")}
            message = kept | {"content": answer_of(message)}
        shown.append(message)
    return shown


class Judge(Reward):
    config_class = JudgeConfig
    uses_ledger = True

    @classmethod
    def build(cls, config: Any, context: RewardContext) -> Self:
        return cls(config, context.ledger, context.weight)

    def __init__(self, config: JudgeConfig, ledger: Ledger, weight: float = 1.0) -> None:
        self._config = config
        self._worst = 1.0 if weight < 0 else 0.0  # under a negative weight, a high score is the penalty
        self._client = Client(config, ledger, "judge")
        self._quote = prompt.Quoter(self._client.backend.reserved_words)
        self._cache = VerdictCache(_CACHED_VERDICTS)
        self.identity: dict[str, Any] = {
            "url": config.url and redact(config.url),
            "model": config.model,
            "rubric_sha256": _sha256(config.rubric),
            "max_score": config.max_score,
            "temperature": config.temperature,
            **config.body_identity(),
            **config.weights_identity("judge"),
        }

    async def score(self, episodes: Sequence[Episode]) -> list[Verdict]:
        return await gather([self._score(episode) for episode in episodes])

    def reference_reply(self, task: Task) -> str | None:
        return task.answer if isinstance(task.answer, str) else None

    def worst_cost(self, task: Task, reply_tokens: int, extra_bytes: int = 0) -> Mapping[str, float]:
        # `reply_tokens` bounds nothing here: the judge has another tokenizer, and sees tool output too.
        messages = self._ask(self._material(task, ""), "0" * prompt.TAG_LENGTH)
        known = max(most_prompt_tokens(messages), self._client.backend.prompt_tokens(messages))
        return self._client.worst_cost(known + self._config.max_attempt_bytes + extra_bytes)

    async def close(self) -> None:
        await self._client.close()

    async def _score(self, episode: Episode) -> Verdict:
        messages = episode.completion
        if len(messages) != 1 or messages[0].get("tool_calls"):
            return await self.grade(episode.task, _transcript(episode))
        if not episode.answer.strip():
            return Verdict(self._worst, note="given the worst score: the reply has no answer")
        return await self.grade(episode.task, episode.answer)

    def size(self, work: Any) -> int:
        """The bytes that count towards `max_attempt_bytes`."""
        return most_tokens(self._quote(work))

    async def grade(self, task: Task, work: Any, *, blank: Any = "", extra_bytes: int = 0) -> Verdict:
        """Grades `work`. `blank` is what it would be if the policy had written nothing.

        An unscored episode escapes every penalty. So work that is too long gets the worst score,
        and is unscored only if `blank` is too long as well.
        """
        limit = self._config.max_attempt_bytes + extra_bytes
        if (size := self.size(work)) > limit:
            problem = (
                f"the attempt has {size - extra_bytes} bytes, "
                f"which is over `max_attempt_bytes` = {self._config.max_attempt_bytes}"
            )
            if self.size(blank) > limit:
                return Verdict(None, note=f"not judged: {problem}, even without what the policy wrote")
            return Verdict(self._worst, note=f"given the worst score: {problem}")
        material = self._material(task, self._quote(work))
        key = _sha256(material)
        # The tag is a hash of the attempt, so the attempt cannot contain its own score line.
        return await self._cache.get(
            key, lambda: self._judge(task, material, key[: prompt.TAG_LENGTH], blank)
        )

    def _material(self, task: Task, attempt: str) -> str:
        reference = "" if task.answer is None else f"REFERENCE: {self._quote(task.answer)}\n"
        return f"TASK: {self._quote(task.prompt)}\n{reference}ATTEMPT: {attempt}"

    def _ask(self, material: str, tag: str) -> list[Message]:
        return prompt.ask(self._config.rubric, self._config.max_score, material, tag)

    async def _too_long(self, task: Task, blank: Any, cause: TooLong) -> Verdict:
        """Asks about a blank attempt, since only the model can tell whether the task and rubric fit."""
        material = self._material(task, self._quote(blank))

        async def ask() -> Verdict:
            try:
                await self._client.complete(self._ask(material, "0" * prompt.TAG_LENGTH))
            except TooLong as failure:
                return Verdict(None, note=f"not judged: the task and rubric alone are too long: {failure}")
            except RequestFailed as failure:
                return Verdict(None, note=f"the judge failed: {failure}")
            return Verdict(self._worst)

        verdict = await self._cache.get(f"blank {_sha256(material)}", ask)
        if verdict.value is None:
            return verdict
        return Verdict(verdict.value, note=f"given the worst score: the attempt is too long: {cause}")

    async def _judge(self, task: Task, material: str, tag: str, blank: Any) -> Verdict:
        try:
            answer = await self._client.complete(self._ask(material, tag))
        except TooLong as cause:
            return await self._too_long(task, blank, cause)
        except RequestFailed as failure:
            return Verdict(None, note=f"the judge failed: {failure}")
        value: float | None
        try:
            if answer.cut_off:  # "1" may be the start of "10"
                raise ValueError(f"it was cut off at `max_tokens` = {self._config.max_tokens}")
            value, reason = prompt.read(answer.text, self._config.max_score, tag)
        except ValueError as error:
            value, reason = None, f"unreadable verdict, as {error}: {answer.text}"
        return Verdict(value, note=f"{answer.model}: {printable(reason[:_REASON_CHARACTERS])}")
