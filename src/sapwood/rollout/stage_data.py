"""A stage's tasks, with what is known about each before it is played: its tools and its demonstrations."""

from collections.abc import Sequence
from dataclasses import dataclass

from sapwood.chat.calls import Schemas
from sapwood.data.demonstrations import Exchange, conversations
from sapwood.data.row_tools import row_tools
from sapwood.data.tasks import DataConfig, TaskSets
from sapwood.envs.base import BuiltInEnv
from sapwood.episode import EpisodeOrigin, Task


@dataclass(frozen=True)
class StageData:
    tasks: TaskSets
    config: DataConfig
    origin: EpisodeOrigin
    by_likelihood: bool  # Held-out tasks are scored by their demonstrations' likelihood, and not played.
    built_in_env: BuiltInEnv | None
    tool_schemas: Schemas  # Those of the recipe's `tools`.
    prompts_per_step: int

    @property
    def held_out_tasks(self) -> list[Task]:
        return [task for tasks in self.tasks.held_out.values() for task in tasks]

    @property
    def all_tasks(self) -> list[Task]:
        return [*self.tasks.train, *self.held_out_tasks]

    @property
    def written_tasks(self) -> Sequence[Task]:
        """The tasks whose episodes are read from their rows."""
        if not self.origin.is_offline:
            return []
        return self.all_tasks if self.by_likelihood else self.tasks.train

    @property
    def played_tasks(self) -> Sequence[Task]:
        """The tasks whose episodes the policy plays, in training or in evaluation."""
        return self.all_tasks[len(self.written_tasks) :]

    def tools_of(self, task: Task) -> Schemas:
        """Returns the tools that the task's prompt shows, other than any that an environment adds."""
        return self.tool_schemas or row_tools(task)

    def conversations(self, task: Task) -> list[list[Exchange]]:
        """Returns the row's demonstration, or its chosen and its rejected conversation."""
        is_pair = self.origin is EpisodeOrigin.PAIRS
        if not is_pair and (demonstration := self.env_demonstration(task)):
            return [demonstration]
        return conversations(task, self.config, is_pair)

    def env_demonstration(self, task: Task) -> list[Exchange] | None:
        return self.built_in_env.demonstration(task) if self.built_in_env else None

    def epoch_of(self, step: int) -> int:
        """Returns the epoch, counted from 0, of a step that is counted from 1 within the stage."""
        return (step - 1) * self.prompts_per_step // len(self.tasks.train)
