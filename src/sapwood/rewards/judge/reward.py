"""The judge as a reward: a rubric goes in, and a verdict comes out."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import Field, PositiveInt

from sapwood.background import gather
from sapwood.episode import Episode, Message, Task
from sapwood.rewards.base import Reward, Verdict
from sapwood.rewards.judge import prompt
from sapwood.rewards.judge.backend import ClientConfig, Failure, most_prompt_tokens, most_tokens
from sapwood.rewards.judge.cache import VerdictCache
from sapwood.rewards.judge.client import Client
from sapwood.runs.ledger import Ledger
from sapwood.text import printable, redact

_CACHED_VERDICTS = 10_000
_REASON_CHARACTERS = 1_000


class JudgeConfig(ClientConfig):
    rubric: str = Field(pattern=r"\S")
    max_score: int = Field(10, ge=1, le=1000)
    max_attempt_bytes: PositiveInt = 16_000


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


class Judge(Reward):
    def __init__(self, config: JudgeConfig, ledger: Ledger) -> None:
        self._config = config
        self._client = Client(config, ledger, "judge")
        self._quote = prompt.Quoter(self._client.backend.reserved_words)
        self._cache = VerdictCache(_CACHED_VERDICTS)
        self.identity: dict[str, Any] = {
            "url": config.url and redact(config.url),
            "model": config.model,
            "rubric_sha256": _sha256(config.rubric),
            "max_score": config.max_score,
            "temperature": config.temperature,
            **config.weights_identity("judge"),
        }

    async def score(self, episodes: Sequence[Episode]) -> list[Verdict]:
        return await gather([self._score(episode) for episode in episodes])

    def reference_reply(self, task: Task) -> str | None:
        return task.answer if isinstance(task.answer, str) else None

    def worst_cost(self, task: Task, reply_tokens: int) -> Mapping[str, float]:
        # `reply_tokens` bounds nothing here: the judge has another tokenizer, and sees tool output too.
        messages = self._ask(self._material(task, ""), "0" * prompt.TAG_LENGTH)
        known = max(most_prompt_tokens(messages), self._client.backend.prompt_tokens(messages))
        return self._client.worst_cost(known + self._config.max_attempt_bytes)

    async def close(self) -> None:
        await self._client.close()

    async def _score(self, episode: Episode) -> Verdict:
        messages = episode.completion
        plain = len(messages) == 1 and not messages[0].get("tool_calls")
        return await self.grade(episode.task, episode.reply if plain else messages)

    async def grade(self, task: Task, work: Any) -> Verdict:
        attempt = self._quote(work)
        if (size := most_tokens(attempt)) > self._config.max_attempt_bytes:
            limit = f"`max_attempt_bytes` = {self._config.max_attempt_bytes}"
            return Verdict(None, note=f"not judged: the attempt has {size} bytes, which is over {limit}")
        material = self._material(task, attempt)
        key = _sha256(material)
        # The tag is a hash of the attempt, so the attempt cannot contain its own score line.
        return await self._cache.get(key, lambda: self._judge(material, key[: prompt.TAG_LENGTH]))

    def _material(self, task: Task, attempt: str) -> str:
        reference = "" if task.answer is None else f"REFERENCE: {self._quote(task.answer)}\n"
        return f"TASK: {self._quote(task.prompt)}\n{reference}ATTEMPT: {attempt}"

    def _ask(self, material: str, tag: str) -> list[Message]:
        return prompt.ask(self._config.rubric, self._config.max_score, material, tag)

    async def _judge(self, material: str, tag: str) -> Verdict:
        try:
            answer = await self._client.complete(self._ask(material, tag))
        except Failure as failure:
            return Verdict(None, note=f"the judge failed: {failure}")
        value: float | None
        try:
            if answer.cut_off:  # "1" may be the start of "10"
                raise ValueError(f"it was cut off at `max_tokens` = {self._config.max_tokens}")
            value, reason = prompt.read(answer.text, self._config.max_score, tag)
        except ValueError as error:
            value, reason = None, f"unreadable verdict, as {error}: {answer.text}"
        return Verdict(value, note=f"{answer.model}: {printable(reason[:_REASON_CHARACTERS])}")
