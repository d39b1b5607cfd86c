"""The `judge` reward, in which another language model grades each episode against a rubric."""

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
    token_upper_bound,
)
from sapwood.rewards.judge.cache import VerdictCache
from sapwood.rewards.judge.client import Client
from sapwood.runs.ledger import Ledger
from sapwood.utils.background import gather
from sapwood.utils.text import printable, redact

_CACHED_VERDICTS = 10_000
_REASON_CHARACTERS = 1_000


class JudgeConfig(ClientConfig):
    """The judge's model, its rubric, the top of its scale, and the longest completion that it is shown."""

    rubric: str = Field(pattern=r"\S")
    max_score: int = Field(10, ge=1, le=1000)
    max_attempt_bytes: PositiveInt = 16_000
    reason: bool = True  # If False, the judge is asked for its score alone.


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _transcript(episode: Episode) -> list[Message]:
    """Returns the messages after the prompt, without the policy's reasoning."""
    transcript = []
    for message in episode.completion:
        if message["role"] == "assistant":
            kept = {key: message[key] for key in message if key not in (*REASONING_FIELDS, "answer")}
            message = kept | {"content": answer_of(message)}
        transcript.append(message)
    return transcript


class Judge(Reward):
    """Asks a model for a score up to `max_score`, and scales it to between 0 and 1. Verdicts are cached."""

    config_class = JudgeConfig
    value_range = (0.0, 1.0)
    uses_ledger = True

    @classmethod
    def build(cls, config: Any, context: RewardContext) -> Self:
        return cls(config, context.ledger, context.weight)

    def __init__(self, config: JudgeConfig, ledger: Ledger, weight: float = 1.0) -> None:
        self._config = config
        self._worst_score = 1.0 if weight < 0 else 0.0  # With a negative weight, a high score is a penalty.
        self._client = Client(config, ledger, "judge")
        self._quote = prompt.Quoter(self._client.backend.reserved_words)
        self._cache = VerdictCache(_CACHED_VERDICTS)
        self.identity: dict[str, Any] = {
            "url": config.url and redact(config.url),
            "model": config.model,
            "rubric_sha256": _sha256(config.rubric),
            "max_score": config.max_score,
            "temperature": config.temperature,
            **({} if config.reason else {"reason": False}),  # Released runs recorded no such key.
            **config.body_identity(),
            **config.weights_identity("judge"),
        }

    async def score(self, episodes: Sequence[Episode]) -> list[Verdict]:
        return await gather([self._score(episode) for episode in episodes])

    def reference_reply(self, task: Task) -> str | None:
        return task.answer if isinstance(task.answer, str) else None

    def worst_cost(self, task: Task, reply_tokens: int, extra_bytes: int = 0) -> Mapping[str, float]:
        # `reply_tokens` bounds nothing here: the judge has another tokenizer, and sees tool output too.
        messages = self._judge_messages(self._grading_input(task, ""), "0" * prompt.TAG_LENGTH)
        fixed_tokens = max(most_prompt_tokens(messages), self._client.backend.prompt_tokens(messages))
        return self._client.worst_cost(fixed_tokens + self._config.max_attempt_bytes + extra_bytes)

    async def close(self) -> None:
        await self._client.close()

    async def _score(self, episode: Episode) -> Verdict:
        messages = episode.completion
        if len(messages) != 1 or messages[0].get("tool_calls"):
            return await self.grade(episode.task, _transcript(episode))
        if not episode.answer.strip():
            return Verdict(self._worst_score, note="given the worst score: the reply has no answer")
        return await self.grade(episode.task, episode.answer)

    def size(self, work: Any) -> int:
        """Returns the size of `work` in bytes, as it counts towards `max_attempt_bytes`."""
        return token_upper_bound(self._quote(work))

    async def grade(self, task: Task, work: Any, *, blank: Any = "", extra_bytes: int = 0) -> Verdict:
        """Has the judge grade `work`, which is a completion, a transcript or other data about an episode.

        Work that is too long gets the worst score, because an unscored episode would escape every penalty.
        `blank` is what `work` would be if the policy had written nothing. If even that is too long, the
        policy is not at fault and the episode is unscored. `extra_bytes` raises the limit on the size.
        """
        limit = self._config.max_attempt_bytes + extra_bytes
        if (size := self.size(work)) > limit:
            problem = (
                f"the attempt has {size - extra_bytes} bytes, "
                f"which is over `max_attempt_bytes` = {self._config.max_attempt_bytes}"
            )
            if self.size(blank) > limit:
                return Verdict(None, note=f"not judged: {problem}, even without what the policy wrote")
            return Verdict(self._worst_score, note=f"given the worst score: {problem}")
        grading_input = self._grading_input(task, self._quote(work))
        key = _sha256(grading_input)
        # The judge's score line must carry this tag. It is a hash of the work, so the work cannot forge it.
        tag = key[: prompt.TAG_LENGTH]
        return await self._cache.get(key, lambda: self._request_verdict(task, grading_input, tag, blank))

    def _grading_input(self, task: Task, quoted_work: str) -> str:
        """Returns the text that the judge grades: the prompt, any reference answer, and the policy's work."""
        reference = "" if task.answer is None else f"REFERENCE: {self._quote(task.answer)}\n"
        return f"TASK: {self._quote(task.prompt)}\n{reference}ATTEMPT: {quoted_work}"

    def _judge_messages(self, grading_input: str, tag: str) -> list[Message]:
        return prompt.ask(
            self._config.rubric, self._config.max_score, grading_input, tag, self._config.reason
        )

    async def _verdict_for_too_long(self, task: Task, blank: Any, cause: TooLong) -> Verdict:
        """Returns the verdict on work that overflowed the judge's context.

        It is the worst score, unless the task and the rubric alone are too long. Only the judge's model can
        tell that, so it is sent the blank work.
        """
        grading_input = self._grading_input(task, self._quote(blank))

        async def try_blank() -> Verdict:
            try:
                await self._client.complete(self._judge_messages(grading_input, "0" * prompt.TAG_LENGTH))
            except TooLong as failure:
                return Verdict(None, note=f"not judged: the task and rubric alone are too long: {failure}")
            except RequestFailed as failure:
                return Verdict(None, note=f"the judge failed: {failure}")
            return Verdict(self._worst_score)

        verdict = await self._cache.get(f"blank {_sha256(grading_input)}", try_blank)
        if verdict.value is None:
            return verdict
        return Verdict(verdict.value, note=f"given the worst score: the attempt is too long: {cause}")

    async def _request_verdict(self, task: Task, grading_input: str, tag: str, blank: Any) -> Verdict:
        try:
            response = await self._client.complete(self._judge_messages(grading_input, tag))
        except TooLong as cause:
            return await self._verdict_for_too_long(task, blank, cause)
        except RequestFailed as failure:
            return Verdict(None, note=f"the judge failed: {failure}")
        value: float | None
        try:
            if response.cut_off:  # A score of "1" may be the start of "10".
                raise ValueError(f"it was cut off at `max_tokens` = {self._config.max_tokens}")
            value, reason = prompt.read(response.text, self._config.max_score, tag)
        except ValueError as error:
            value, reason = None, f"unreadable verdict, as {error}: {response.text}"
        return Verdict(value, note=f"{response.model}: {printable(reason[:_REASON_CHARACTERS])}")
