"""Builds batches for supervised training and DPO from the conversations in the data, without sampling.

Each reply is tokenized with the same context that it would have in a rollout.
"""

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

_TEMPLATE_BYTES_PER_MESSAGE = 256  # This is far more than a chat template puts around a message.


class DemonstrationEncoder:
    """Tokenizes the conversations in a row into episodes."""

    def __init__(
        self,
        chat: ChatSetup,
        conversations: Callable[[Task], list[list[Exchange]]],
        tools_of: Callable[[Task], Schemas],
    ) -> None:
        self._chat = chat
        self._conversations = conversations
        self._tools_of = tools_of

    def group(self, task: Task) -> Group:
        """Returns the row's one episode or, for a pair, the chosen with reward 1 and the rejected with 0."""
        episodes = [self._episode(task, exchanges) for exchanges in self._conversations(task)]
        if len(episodes) == 2:
            episodes = [replace(episodes[0], reward=1.0), replace(episodes[1], reward=0.0)]
        return Group(tuple(episodes))

    def _episode(self, task: Task, exchanges: Sequence[Exchange]) -> Episode:
        try:
            turns = self._chat.encode_demonstration(exchanges, self._tools_of(task))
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
        """Raises BadInput for a row that the chat template refuses, or that is too long.

        Tokenizing every row would be slow. A row is skipped if one of the same shape has passed, and it has
        too few bytes to be too long, since a token is at least a byte.
        """
        checked_shapes = set()
        for task in tasks:
            messages: list[Message] = []
            for exchanges in self._conversations(task):
                for observation, reply in exchanges:
                    messages += [*observation, reply]
            content_bytes = len(repr([messages, self._tools_of(task)]).encode())
            token_upper_bound = content_bytes + _TEMPLATE_BYTES_PER_MESSAGE * len(messages)
            shape = tuple(self._shape(message) for message in messages)
            if shape not in checked_shapes or token_upper_bound > self._chat.longest_demonstration:
                self.group(task)
                checked_shapes.add(shape)

    def _shape(self, message: Message) -> tuple[Any, ...]:
        """Returns the features of a message that decide whether the chat template can write all of it."""
        model_marks = self._chat.format.marks
        reasoning_marks = (model_marks.open, model_marks.close, THINK.open, THINK.close)
        has_marks = [mark in message["content"] for mark in reasoning_marks]
        filled_keys = [key for key, value in message.items() if value]
        return message["role"], len(message.get("tool_calls") or ()), *filled_keys, *has_marks


class DemonstrationSource:
    """Gives the training loop a batch of `size` demonstrated rows for each step, in place of rollouts."""

    def __init__(self, encode: Callable[[Task], Group], order: TaskOrder, size: int) -> None:
        self._encode = encode
        self._order = order
        self._batch_size = size
        self._draws: list[int] = []

    def batch(self, step: int) -> Batch:
        self._draws = self._order.draw(self._batch_size)
        groups = [self._encode(self._order.task(draw)) for draw in self._draws]
        # Nothing was sampled or scored, so the metrics of rollouts are empty.
        reward_metrics = {"unscored": 0} | dict.fromkeys(("reward", "reward_std", "signal"))
        seconds = dict.fromkeys(("seconds_sampling", "seconds_tools", "seconds_rewards"), 0.0)
        return Batch(groups, metrics=reward_metrics | seconds)

    def trained(self, step: int) -> None:
        self._order.finish(self._draws)

    def state(self) -> Mapping[str, Any]:
        return self._order.state()
