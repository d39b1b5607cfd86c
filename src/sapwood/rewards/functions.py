"""Makes a Reward of a user's function, whether written for TRL, for verl, or for one reply."""

import copy
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from sapwood.chat.reasoning import answer_of
from sapwood.data.columns import MISSING, fold, lookup
from sapwood.data.prompts import own_prompt
from sapwood.data.rows import as_given
from sapwood.episode import Episode, Message, Task
from sapwood.errors import BadInput
from sapwood.rewards.base import Reward, Verdict
from sapwood.rewards.calls import Caller
from sapwood.rewards.verdicts import Abstention, FailedVerdict
from sapwood.settings import Config, nearest
from sapwood.utils.background import gather


class FunctionConfig(Config):
    timeout: PositiveFloat = 60.0
    concurrency: PositiveInt = 64
    reward_kwargs: dict[str, Any] = Field(default={})  # further arguments, under verl's name for them


@dataclass
class TrainerState:
    """The fields of TRL's `trainer_state` that rewards use. The loop keeps them up to date."""

    global_step: int = 0
    max_steps: int = 1
    epoch: float = 0.0  # the passes over the tasks that have been trained
    num_train_epochs: int = 1


def _ids(episode: Episode) -> list[int]:
    return [token for turn in episode.turns for token in turn.said.tolist()]


def _solution(episode: Episode) -> str:
    """verl decodes all that follows the prompt, so tools' output stands between the replies."""
    last = max((at for at, one in enumerate(episode.completion) if one["role"] == "assistant"), default=-1)
    return "\n".join(message["content"] or "" for message in episode.completion[: last + 1])


def _extra_info(episode: Episode) -> dict[str, Any]:
    # verl counts the prompt, each reply, and each observation between two replies.
    return {**(episode.task.columns.get("extra_info") or {}), "num_turns": 2 * len(episode.turns)}


def _as_parsed(message: Message) -> Message:
    """With tools, TRL takes the reasoning and the calls out of a reply's content."""
    if message["role"] != "assistant":
        return message
    parsed = {key: value for key, value in message.items() if key != "answer" and value}
    if calls := [call for call in parsed.pop("tool_calls", ()) if "error" not in call]:
        parsed["tool_calls"] = calls
    is_broken = not calls and message.get("tool_calls")  # then TRL gives the text as it was written
    return parsed | {"content": message["content"] if is_broken else answer_of(message)}


def _trl_completion(episode: Episode) -> Any:
    if isinstance(own_prompt(episode.task), str):
        return episode.reply
    if episode.tools:
        return copy.deepcopy([*map(_as_parsed, episode.completion)])
    read = ("answer", "reasoning_content")  # without tools, TRL does not parse the reply
    return copy.deepcopy([{key: one[key] for key in one if key not in read} for one in episode.completion])


Getters = Mapping[str, Callable[[Episode], Any]]

_TRL: Getters = {
    "prompts": lambda episode: copy.deepcopy(own_prompt(episode.task)),
    "completions": _trl_completion,
    "completion_ids": _ids,
    "environments": lambda episode: episode.env,
}
_VERL: Getters = {
    "data_source": lambda episode: episode.task.columns.get("data_source"),
    "solution_str": _solution,
    "ground_truth": lambda episode: episode.task.answer,
    "extra_info": _extra_info,
}
_VERL_BATCH: Getters = {f"{name}s": getter for name, getter in _VERL.items()}
_PLAIN: Getters = {
    "completion": lambda episode: episode.reply,
    "reply": lambda episode: episode.reply,
    "messages": lambda episode: copy.deepcopy([*episode.task.messages, *episode.completion]),
    "env": lambda episode: episode.env,
    "completion_ids": _ids,
    "prompt": _TRL["prompts"],
    "answer": _VERL["ground_truth"],
}
_TRL_HOOKS = ("trainer_state", "log_metric", "log_extra")


class FunctionReward(Reward):
    def __init__(
        self, function: Any, name: str, config: FunctionConfig, progress: TrainerState, identity: Any
    ) -> None:
        self.identity, self._name, self._progress = identity, name, progress
        self._call = Caller(function, config.timeout, config.concurrency)
        self._given = config.reward_kwargs
        try:
            inspect.signature(function).bind_partial(**self._given)
        except TypeError as error:
            raise BadInput(f"rewards.{name}: `reward_kwargs` do not fit the function: {error}") from None
        parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in self._given]
        if only := [p.name for p in parameters if p.kind is p.POSITIONAL_ONLY]:
            raise BadInput(
                f"rewards: `{name}` is given its arguments by name, so `{only[0]}` cannot precede /"
            )
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._named = [p.name for p in named]
        self._required = [p.name for p in named if p.default is p.empty]
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._getters = self._form(set(self._named))
        self._columns: dict[str, None] = {}  # of all rows, since a row is given None for those it lacks

    def _form(self, names: set[str]) -> Getters:
        if "solution_str" in names:
            return _VERL
        if "solution_strs" in names:
            return _VERL_BATCH
        if "completions" not in names and names & {"completion", "reply", "messages", "env"}:
            return _PLAIN
        if names & {"completions", "completion_ids", "environments"} or self._takes_all:
            return _TRL
        raise BadInput(
            f"rewards: `{self._name}({', '.join(self._named)})` is never given the reply. Call that argument "
            "`completion` (one reply), `completions` (as in TRL) or `solution_str` (as in verl)"
        )

    def check_tasks(self, tasks: Sequence[Task]) -> None:
        for names in dict.fromkeys(tuple(task.columns) for task in tasks):
            self._columns.update(dict.fromkeys(name for name in names if isinstance(name, str)))
        has_answer = any(task.answer is not None for task in tasks)
        offered = {*self._getters, *self._columns, "answer", *(_TRL_HOOKS if self._getters is _TRL else ())}
        for name in self._required if tasks else ():
            if (
                name in ("answer", "ground_truth", "ground_truths")
                and not has_answer
                and name not in self._columns
            ):
                raise BadInput(
                    f"{tasks[0].place}: the reward `{self._name}` takes `{name}`, "
                    f"but no row has an answer; set data.answer. "
                    f"The rows have: {', '.join(self._columns):.200}"
                )
            if fold(name) not in map(fold, offered):
                raise BadInput(
                    f"{tasks[0].place}: the reward `{self._name}` takes `{name}`, "
                    f"which no column supplies; {nearest(name, offered)}"
                )

    async def score(self, episodes: Sequence[Episode]) -> list[Verdict]:
        if self._getters is _TRL or self._getters is _VERL_BATCH:
            return await self._score_together(episodes)
        return await gather([self._score_one(episode) for episode in episodes])

    def _arguments(self, episode: Episode) -> dict[str, Any]:
        is_verl = self._getters is _VERL or self._getters is _VERL_BATCH
        if not is_verl:  # verl's arguments have fixed types
            episode = replace(episode, task=as_given(episode.task))
        row, names = episode.task.columns, self._named
        if self._takes_all:
            columns = () if is_verl else {**self._columns, **row}
            passed = [
                name for name in columns if isinstance(name, str) and name not in ("prompt", "completion")
            ]
            names = [*names, *self._getters, *passed]
        arguments = {}
        for name in names:
            if name in self._getters:
                arguments[name] = self._getters[name](episode)
            elif (value := lookup(row, name)) is not MISSING:
                arguments[name] = value
            elif name == "answer":
                arguments[name] = episode.task.answer
            elif name in self._required or name not in self._named:
                arguments[name] = None
        return arguments

    async def _score_one(self, episode: Episode) -> Verdict:
        return _verdict(await self._call(lambda: self._arguments(episode) | self._given))

    async def _score_together(self, episodes: Sequence[Episode]) -> list[Verdict]:
        logged: dict[str, Sequence[Any]] = {}
        hooks = {
            "trainer_state": self._progress,
            "log_metric": lambda name, value: logged.update({name: [value] * len(episodes)}),
            "log_extra": lambda column, values: logged.update({column: list(values)}),
        }

        def arguments() -> dict[str, Any]:
            each = [self._arguments(episode) for episode in episodes]
            lists: dict[str, Any] = {name: [one.get(name) for one in each] for name in each[0]}
            if "environments" not in self._required and all(episode.env is None for episode in episodes):
                lists.pop("environments", None)
            takes_hooks = self._takes_all and self._getters is _TRL
            wanted = {name: hook for name, hook in hooks.items() if takes_hooks or name in self._named}
            return lists | wanted | self._given

        results = await self._call(arguments)
        if isinstance(results, FailedVerdict):
            return [results] * len(episodes)
        results = results.tolist() if hasattr(results, "tolist") else results
        if not isinstance(results, list | tuple) or len(results) != len(episodes):
            note = f"it must return a list of {len(episodes)} rewards (got {results!r:.60})"
            return [FailedVerdict(None, note=note)] * len(episodes)
        return [
            _with_extras(
                _verdict(result), {key: values[at] for key, values in logged.items() if at < len(values)}
            )
            for at, result in enumerate(results)
        ]


def _number(value: Any) -> float | None:
    if hasattr(value, "item") and np.prod(getattr(value, "shape", 0)) == 1:  # from NumPy or torch
        value = value.item()
    return float(value) if isinstance(value, numbers.Real | Decimal) else None


def _verdict(result: Any) -> Verdict:
    if isinstance(result, Verdict):
        return result
    if result is None:
        return Abstention()
    if isinstance(result, Mapping):
        if total := next((key for key in ("score", "reward") if key in result), None):
            return _with_extras(_verdict(result[total]), {k: v for k, v in result.items() if k != total})
        values = [_number(value) for value in result.values() if value is not None]
        if not values:
            return Abstention()
        if None not in values:
            return _with_extras(Verdict(sum(filter(None, values), 0.0)), result)
    elif (value := _number(result)) is not None:
        return Verdict(value)
    note = f"it must return a number, a bool, None, or a dict of numbers or with `score` (got {result!r:.60})"
    return FailedVerdict(None, note=note)


def _with_extras(verdict: Verdict, extras: Mapping[Any, Any]) -> Verdict:
    """Numbers are logged as parts, and anything else as a note."""
    parts, notes = dict(verdict.parts), [verdict.note]
    for key, value in extras.items():
        if value is None or _number(value) is not None:
            parts[str(key)] = _number(value)
        else:
            notes.append(f"{key}: {value!s:.300}")
    return replace(verdict, parts=parts, note="; ".join(filter(None, notes)))
