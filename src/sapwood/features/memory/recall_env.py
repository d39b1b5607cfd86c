"""Tells the policy a recorded conversation and asks it some of the turns. The reward `recall` scores them."""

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
    strategy: Literal["single_step", "multi_step", "long_range"] = "multi_step"
    turns: PositiveInt | None = None  # follow-ups; all that the record has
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


def script(task: Task, options: RecallOptions) -> list[Interaction]:
    """What is played of the record. It ends with an interaction that is asked."""
    first, *later = of_record(task)
    needed = options.turns or (2 if options.strategy == "long_range" else 1)
    if len(later) < needed:
        raise BadInput(
            f"{task.place}: it has {len(later)} interactions after the first, and this needs {needed} "
            f"(env_options.{'turns' if options.turns else 'strategy'})"
        )
    if options.strategy == "long_range":
        between = later[: (options.turns or len(later)) - 1]
        later = [*(one._replace(is_asked=False) for one in between), later[-1]]
    else:
        later = later[: 1 if options.strategy == "single_step" else options.turns]
    while later and not later[-1].is_asked:
        later.pop()
    if not later:
        raise BadInput(
            f"{task.place}: of the follow-ups that this strategy asks, none has an answer to score"
        )
    return [first._replace(is_asked=False), *later]


def _exchanges(task: Task, played: Sequence[Interaction]) -> list[Exchange]:
    exchanges, seen = [], system_of(task.messages)
    for one in played:
        seen += one.messages
        if one.is_asked:
            exchanges.append((seen[:-1], seen[-1]))
            seen = []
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
            raise BadInput('[rewards] is empty, and env = "recall" pays nothing itself: add recall = 1.0')
        for name in ("exact", "f1", "math"):
            if name in recipe.rewards or name in (recipe.eval.rewards or {}):
                raise BadInput(
                    f"the reward `{name}` would grade against a record's first answer; use `recall`"
                )

    def maker(self, chat: bool) -> Callable[[], Any]:
        return partial(RecallEpisode, self._options)

    def check(self, tasks: Sequence[Task]) -> None:
        self.most_turns = max(sum(one.is_asked for one in script(task, self._options)) for task in tasks)

    def demonstration(self, task: Task) -> list[Exchange]:
        return _exchanges(task, script(task, self._options))


class RecallEpisode(ReportingEnv):
    def __init__(self, options: RecallOptions) -> None:
        self._options, self._turn = options, 0

    async def reset(self, task: Task) -> list[Message]:
        self._played = script(task, self._options)
        self._exchanges = _exchanges(task, self._played)
        return self._exchanges[0][0]

    async def step(self, action: Message) -> Step:
        reference = self._exchanges[self._turn][1]
        self._turn += 1
        if self._turn == len(self._exchanges):
            return Step(None, {}, done=True)
        # An observation that begins with a reply takes the place of the policy's own in its memory.
        return Step([reference] * self._options.teacher_forcing + self._exchanges[self._turn][0], {})

    async def report(self) -> Report:
        saved = self._played[0].answer or self._played[0].query
        asked = [one for one in self._played if one.is_asked]
        return Report(
            {}, {"references": [one.answer for one in asked], "facts": [one.fact or saved for one in asked]}
        )
