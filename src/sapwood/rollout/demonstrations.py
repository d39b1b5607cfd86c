"""The source of groups that a file writes out. Each reply gets the context that sampling would give it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from sapwood.chat.calls import Schemas
from sapwood.chat.reasoning import THINK
from sapwood.chat.template import TEMPLATE_ERRORS
from sapwood.data.demonstrations import Exchange
from sapwood.episode import Episode, Group, Message, Task
from sapwood.errors import BadInput
from sapwood.protocols import Batch
from sapwood.rollout.chat import ChatSetup
from sapwood.rollout.order import TaskOrder

_FRAME_BYTES = 256  # far more than a template puts around a message


class DemonstrationEncoder:
    def __init__(
        self,
        chat: ChatSetup,
        conversations: Callable[[Task], list[list[Exchange]]],
        tools_of: Callable[[Task], Schemas],
    ) -> None:
        self._chat, self._conversations, self._tools_of = chat, conversations, tools_of

    def group(self, task: Task) -> Group:
        """The row's demonstration, or its chosen and its rejected conversation."""
        episodes = [self._episode(task, one) for one in self._conversations(task)]
        if len(episodes) == 2:
            episodes = [replace(episodes[0], reward=1.0), replace(episodes[1], reward=0.0)]
        return Group(tuple(episodes))

    def _episode(self, task: Task, exchanges: Sequence[Exchange]) -> Episode:
        try:
            turns = self._chat.recite(exchanges, self._tools_of(task))
        except TEMPLATE_ERRORS as error:
            raise BadInput(
                f"{task.place}: it cannot be written in the model's chat template: {error}"
            ) from None
        length = max(len(turn.payload["context"]) + len(turn.decisions) for turn in turns)
        if length > self._chat.context:
            raise BadInput(
                f"{task.place}: the conversation has {length} tokens, and the context is "
                f"{self._chat.context}. Shorten or remove such rows"
            )
        if (longest := max(len(turn.decisions) for turn in turns)) > self._chat.longest_demonstration:
            raise BadInput(
                f"{task.place}: its reply takes {longest} tokens with its end, and the model fills in "
                f"rollout.max_tokens = {self._chat.longest_demonstration}. Raise that, or remove such rows"
            )
        return Episode(task, turns, tools=self._tools_of(task))

    def check(self, tasks: Sequence[Task]) -> None:
        """A token is at least a byte, so a short row of a kind that has rendered need not be encoded."""
        kinds = set()
        for task in tasks:
            shown = self._conversations(task)
            messages = [one for exchanges in shown for seen, reply in exchanges for one in (*seen, reply)]
            size = len(repr([messages, self._tools_of(task)]).encode()) + _FRAME_BYTES * len(messages)
            kind = tuple(map(self._shape, messages))
            if kind not in kinds or size > self._chat.longest_demonstration:
                self.group(task)
                kinds.add(kind)

    def _shape(self, message: Message) -> tuple[Any, ...]:
        """All that decides whether the template can write a message, and write it whole."""
        own, text = self._chat.format.marks, message["content"]
        marks = [mark in text for mark in (own.open, own.close, THINK.open, THINK.close)]
        held = [key for key, value in message.items() if value]
        return message["role"], len(message.get("tool_calls") or ()), *held, *marks


class DemonstrationSource:
    def __init__(self, demonstrator: DemonstrationEncoder, order: TaskOrder, size: int) -> None:
        self._demonstrator, self._order, self._size = demonstrator, order, size
        self._draws: list[int] = []

    def batch(self, step: int) -> Batch:
        self._draws = self._order.draw(self._size)
        groups = [self._demonstrator.group(self._order.task(draw)) for draw in self._draws]
        # Nothing was sampled or scored.
        absent = {"unscored": 0} | dict.fromkeys(("reward", "reward_std", "signal"))
        seconds = dict.fromkeys(("seconds_sampling", "seconds_tools", "seconds_rewards"), 0.0)
        return Batch(groups, metrics=absent | seconds)

    def trained(self, step: int) -> None:
        self._order.finish(self._draws)

    def state(self) -> Mapping[str, Any]:
        return self._order.state()
