"""Gives a distillation's teacher its own opening of each conversation, with text that the student never sees.

Only the opening is rendered again. The teacher reads everything after it as the student's own token ids.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sapwood.chat.calls import Schemas
from sapwood.chat.template import TEMPLATE_ERRORS
from sapwood.data.templates import fill
from sapwood.episode import Episode, Group, Message, Task
from sapwood.errors import BadInput, RunFailed
from sapwood.models.tree import shared_length
from sapwood.rollout.chat import ChatSetup
from sapwood.rollout.player import GroupPlayer


@dataclass(frozen=True)
class Hints:
    hint: str | None
    system: str | None
    chat_of: Callable[[Task], ChatSetup]

    def added_to(self, messages: Sequence[Message], task: Task, tools: Schemas = ()) -> list[Message]:
        """Returns the messages as the teacher sees them. Raises BadInput if the row lacks a column."""
        seen = list(messages)
        if self.hint:
            hint = fill(self.hint, task.columns, task.place, "algorithm.hint")
            last = max((at for at, message in enumerate(seen) if message["role"] == "user"), default=-1)
            seen[last] = seen[last] | {"content": f"{seen[last]['content']}\n\n{hint}"}
        if self.system:
            system = fill(self.system, task.columns, task.place, "algorithm.teacher_system")
            if seen[0]["role"] == "system" or self.chat_of(task).is_bare(seen, tools):
                seen[0] = seen[0] | {"content": f"{system}\n\n{seen[0]['content']}"}
            else:
                seen.insert(0, {"role": "system", "content": system})
        return seen

    def attach(self, episode: Episode, rendered: dict[str, Any]) -> Episode:
        """Adds the teacher's opening to each turn's payload. `rendered` keeps them for the next episode."""
        turns = []
        openings: list[tuple[np.ndarray, np.ndarray]] = []
        for index, turn in enumerate(episode.turns):
            parent = turn.link.continues if turn.link else index - 1 if index else None
            if parent is None:
                tools = turn.link.tools if turn.link else episode.tools
                key = repr((turn.observation, tools))
                if key not in rendered:
                    rendered[key] = self._openings(turn.observation, episode.task, tools)
                openings.append(rendered[key])
            else:
                openings.append(openings[parent])
            students, teachers = openings[-1]
            if not np.array_equal(turn.payload["context"][: len(students)], students):
                raise RunFailed(
                    f"{episode.task.place}: in turn {index + 1} the chat template wrote the start of the "
                    "conversation differently, so the teacher's hint has no place there"
                )
            extra = {"teacher_opening": teachers, "student_opening_length": np.array(len(students))}
            turns.append(replace(turn, payload={**turn.payload, **extra}))
        return replace(episode, turns=tuple(turns))

    def _openings(
        self, messages: Sequence[Message], task: Task, tools: Schemas
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the student's and the teacher's prompt, up to the last token at which they differ."""
        chat = self.chat_of(task)
        try:
            students = np.array(chat.prompt_ids(messages, tools), np.int32)
            teachers = np.array(chat.prompt_ids(self.added_to(messages, task, tools), tools), np.int32)
        except TEMPLATE_ERRORS as error:
            raise BadInput(f"{task.place}: the chat template refuses the teacher's prompt: {error}") from None
        if np.array_equal(students, teachers):
            raise BadInput(f"{task.place}: the chat template leaves out the teacher's hint or system message")
        same_end = shared_length(students[::-1], teachers[::-1])
        return students[: len(students) - same_end], teachers[: len(teachers) - same_end]


class HintedPlayer:
    """A `GroupPlayer` whose episodes carry the teacher's openings."""

    def __init__(self, player: GroupPlayer, hints: Hints) -> None:
        self._player, self._hints = player, hints
        self.longest_episode = player.longest_episode

    async def play(self, *arguments: Any, **options: Any) -> list[Group]:
        groups = []
        for group in await self._player.play(*arguments, **options):
            rendered: dict[str, Any] = {}
            groups.append(Group(tuple(self._hints.attach(episode, rendered) for episode in group.episodes)))
        return groups
