"""Replays a recorded conversation to the policy, and has it answer some of the queries."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import PositiveInt, field_validator, model_validator

from sapwood.data.demonstrations import Exchange
from sapwood.envs.base import BuiltInEnv, Report, ReportingEnv, Step
from sapwood.episode import Message, Task
from sapwood.errors import BadInput
from sapwood.features.memory.interactions import Interaction, of_record, system_of
from sapwood.settings import Config, parse

if TYPE_CHECKING:
    from sapwood.config.recipe import Recipe


class RecallOptions(Config):
    """The `[env_options]` of the `recall` environment."""

    strategy: Literal["single_step", "multi_step", "long_range"] = "multi_step"
    turns: PositiveInt | None = None  # The number of follow-ups to play. By default all are played.
    teacher_forcing: bool = False

    @field_validator("strategy", mode="before")
    @classmethod
    def _with_underscore(cls, name: Any) -> Any:
        return name.replace("-", "_") if isinstance(name, str) else name

    @model_validator(mode="after")
    def _has_effect(self) -> Self:
        if self.strategy == "single_step" and self.turns not in (None, 1):
            raise ValueError('turns: strategy = "single_step" has one follow-up')
        if self.strategy == "long_range" and self.turns == 1:
            raise ValueError('turns: strategy = "long_range" needs at least 2, so that one intervenes')
        if self.teacher_forcing and self.strategy != "multi_step":
            raise ValueError(f'`teacher_forcing` has no effect: strategy = "{self.strategy}" asks only once')
        return self


def select_interactions(task: Task, options: RecallOptions) -> list[Interaction]:
    """Returns the row's interactions that the strategy plays, and marks those that the policy must answer.

    The first is never asked, and the last always is. Raises BadInput if the row has too few.
    """
    first, *follow_ups = of_record(task)
    needed = options.turns or (2 if options.strategy == "long_range" else 1)
    if len(follow_ups) < needed:
        raise BadInput(
            f"{task.place}: it has {len(follow_ups)} interactions after the first, and this needs {needed} "
            f"(env_options.{'turns' if options.turns else 'strategy'})"
        )
    if options.strategy == "long_range":
        between = follow_ups[: (options.turns or len(follow_ups)) - 1]
        follow_ups = [*(interaction._replace(is_asked=False) for interaction in between), follow_ups[-1]]
    elif options.strategy == "single_step":
        follow_ups = follow_ups[:1]
    else:
        follow_ups = follow_ups[: options.turns]
    while follow_ups and not follow_ups[-1].is_asked:
        follow_ups.pop()
    if not follow_ups:
        raise BadInput(
            f"{task.place}: of the follow-ups that this strategy asks, none has an answer to score"
        )
    return [first._replace(is_asked=False), *follow_ups]


def _exchanges(task: Task, interactions: Sequence[Interaction]) -> list[Exchange]:
    """Returns an observation and a reference reply for each interaction that is asked.

    The observation holds all the messages since the previous reference reply.
    """
    exchanges = []
    messages = system_of(task.messages)
    for interaction in interactions:
        messages += interaction.messages
        if interaction.is_asked:
            exchanges.append((messages[:-1], messages[-1]))
            messages = []
    return exchanges


class RecallEnv(BuiltInEnv):
    """Follow a conversation, and answer from what was said earlier."""

    def __init__(self, **options: Any) -> None:
        self._options = parse(RecallOptions, options, "env_options")

    def identity(self) -> dict[str, Any]:
        return {}

    @classmethod
    def check_recipe(cls, recipe: "Recipe") -> None:
        if recipe.env_options.get("teacher_forcing") and recipe.policy != "memory":
            raise ValueError('`teacher_forcing` needs policy = "memory"')
        if recipe.data.examples:
            raise ValueError('data.examples: with env = "recall" they would be taken for part of each record')

    @classmethod
    def check_rewards(cls, recipe: "Recipe", is_offline: bool) -> None:
        if not recipe.rewards:
            raise BadInput('[rewards] is empty, and env = "recall" gives no reward itself: add recall = 1.0')
        for name in ("exact", "f1", "math"):
            if name in recipe.rewards or name in (recipe.eval.rewards or {}):
                raise BadInput(
                    f"the reward `{name}` would grade against a record's first answer; use `recall`"
                )

    def episode_factory(self, chat: bool) -> Callable[[], Any]:
        return partial(RecallEpisode, self._options)

    def check(self, tasks: Sequence[Task]) -> None:
        self.most_turns = max(
            sum(interaction.is_asked for interaction in select_interactions(task, self._options))
            for task in tasks
        )

    def demonstration(self, task: Task) -> list[Exchange]:
        return _exchanges(task, select_interactions(task, self._options))


class RecallEpisode(ReportingEnv):
    """Plays one row. It pays nothing, and reports the reference answers for the `recall` reward to score."""

    def __init__(self, options: RecallOptions) -> None:
        self._options = options
        self._turn = 0

    async def reset(self, task: Task) -> list[Message]:
        self._interactions = select_interactions(task, self._options)
        self._exchanges = _exchanges(task, self._interactions)
        observation, _ = self._exchanges[0]
        return observation

    async def step(self, action: Message) -> Step:
        _, reference = self._exchanges[self._turn]
        self._turn += 1
        if self._turn == len(self._exchanges):
            return Step(None, {}, done=True)
        observation, _ = self._exchanges[self._turn]
        # If an observation begins with a reply, that is written to memory in place of the policy's reply.
        forced_reply = [reference] if self._options.teacher_forcing else []
        return Step(forced_reply + observation, {})

    async def report(self) -> Report:
        first = self._interactions[0]
        default_fact = first.answer or first.query
        asked = [interaction for interaction in self._interactions if interaction.is_asked]
        references = [interaction.answer for interaction in asked]
        facts = [interaction.fact or default_fact for interaction in asked]
        return Report({}, {"references": references, "facts": facts})
