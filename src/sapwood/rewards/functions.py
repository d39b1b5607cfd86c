"""Turns a user's function into a Reward, whether it was written for TRL, for verl, or for one completion.

The names of the function's parameters decide which of these calling conventions it follows.
"""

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
from sapwood.data.columns import MISSING, lookup, normalise_name
from sapwood.data.prompts import unwrapped_prompt
from sapwood.data.rows import with_original_text
from sapwood.episode import Episode, Message, Task
from sapwood.errors import BadInput
from sapwood.rewards.base import Reward, Verdict
from sapwood.rewards.deadline import FunctionCaller
from sapwood.rewards.verdicts import Abstention, FailedVerdict
from sapwood.settings import Config, nearest
from sapwood.utils.background import gather


class FunctionConfig(Config):
    """The options that a recipe can give to a reward function."""

    timeout: PositiveFloat = 60.0
    concurrency: PositiveInt = 64
    reward_kwargs: dict[str, Any] = Field(default={})  # These are passed on each call, as in verl.


@dataclass
class TrainerState:
    """The fields of TRL's `trainer_state` that rewards use. The loop keeps them up to date."""

    global_step: int = 0
    max_steps: int = 1
    epoch: float = 0.0  # This counts the passes over the training tasks so far.
    num_train_epochs: int = 1


def _completion_ids(episode: Episode) -> list[int]:
    return [token for turn in episode.turns for token in turn.said.tolist()]


def _verl_solution(episode: Episode) -> str:
    """Returns verl's `solution_str`: the text of all replies, with the tools' output between them."""
    messages = episode.completion
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    last_reply = max(replies, default=-1)
    return "\n".join(message["content"] or "" for message in messages[: last_reply + 1])


def _verl_extra_info(episode: Episode) -> dict[str, Any]:
    # verl counts the prompt, each reply, and each observation between two replies.
    return {**(episode.task.columns.get("extra_info") or {}), "num_turns": 2 * len(episode.turns)}


def _as_parsed(message: Message) -> Message:
    """Returns a message as TRL gives it when there are tools, with no reasoning or calls in its content."""
    if message["role"] != "assistant":
        return message
    parsed = {key: value for key, value in message.items() if key != "answer" and value}
    valid_calls = [call for call in parsed.pop("tool_calls", ()) if "error" not in call]
    if valid_calls:
        parsed["tool_calls"] = valid_calls
    elif message.get("tool_calls"):  # TRL gives a reply that it cannot parse as it was written.
        return parsed | {"content": message["content"]}
    return parsed | {"content": answer_of(message)}


def _trl_completion(episode: Episode) -> Any:
    """Returns an item of TRL's `completions`: text if the row's prompt is text, and otherwise messages."""
    if isinstance(unwrapped_prompt(episode.task), str):
        return episode.reply
    if episode.tools:
        return copy.deepcopy([_as_parsed(message) for message in episode.completion])
    parsed_keys = ("answer", "reasoning_content")  # Without tools, TRL does not parse the reply.
    unparsed = [
        {key: value for key, value in message.items() if key not in parsed_keys}
        for message in episode.completion
    ]
    return copy.deepcopy(unparsed)


# A calling convention maps each parameter's name to the function that gets its value from an episode.
Getters = Mapping[str, Callable[[Episode], Any]]

_TRL: Getters = {
    "prompts": lambda episode: copy.deepcopy(unwrapped_prompt(episode.task)),
    "completions": _trl_completion,
    "completion_ids": _completion_ids,
    "environments": lambda episode: episode.env,
}
_VERL: Getters = {
    "data_source": lambda episode: episode.task.columns.get("data_source"),
    "solution_str": _verl_solution,
    "ground_truth": lambda episode: episode.task.answer,
    "extra_info": _verl_extra_info,
}
_VERL_BATCH: Getters = {f"{name}s": getter for name, getter in _VERL.items()}
_PLAIN: Getters = {
    "completion": lambda episode: episode.reply,
    "reply": lambda episode: episode.reply,
    "messages": lambda episode: copy.deepcopy(episode.messages),
    "env": lambda episode: episode.env,
    "completion_ids": _completion_ids,
    "prompt": _TRL["prompts"],
    "answer": _VERL["ground_truth"],
}
_TRL_HOOKS = ("trainer_state", "log_metric", "log_extra")


class FunctionReward(Reward):
    """Scores episodes by calling a user's function with the arguments that its signature asks for."""

    def __init__(
        self, function: Any, name: str, config: FunctionConfig, progress: TrainerState, identity: Any
    ) -> None:
        self.function, self.config = function, config
        self.identity = identity
        self._name = name
        self._trainer_state = progress
        self._call = FunctionCaller(function, config.timeout, config.concurrency)
        self._reward_kwargs = config.reward_kwargs
        try:
            signature = inspect.signature(function)
            signature.bind_partial(**self._reward_kwargs)
        except TypeError as error:
            raise BadInput(f"rewards.{name}: `reward_kwargs` do not fit the function: {error}") from None

        self._parameters: list[str] = []
        self._required: list[str] = []
        self._takes_kwargs = False
        for parameter in signature.parameters.values():
            if parameter.name in self._reward_kwargs or parameter.kind is parameter.VAR_POSITIONAL:
                continue
            if parameter.kind is parameter.POSITIONAL_ONLY:
                raise BadInput(
                    f"rewards: `{name}` is given its arguments by name, "
                    f"so `{parameter.name}` cannot precede /"
                )
            if parameter.kind is parameter.VAR_KEYWORD:
                self._takes_kwargs = True
                continue
            self._parameters.append(parameter.name)
            if parameter.default is parameter.empty:
                self._required.append(parameter.name)
        self._getters = self._choose_convention(set(self._parameters))
        # This is an ordered set of the columns of all rows. A row is given None for those that it lacks.
        self._columns: dict[str, None] = {}

    def _choose_convention(self, names: set[str]) -> Getters:
        if "solution_str" in names:
            return _VERL
        if "solution_strs" in names:
            return _VERL_BATCH
        if "completions" not in names and names & {"completion", "reply", "messages", "env"}:
            return _PLAIN
        if names & {"completions", "completion_ids", "environments"} or self._takes_kwargs:
            return _TRL
        raise BadInput(
            f"rewards: `{self._name}({', '.join(self._parameters)})` is never given the reply. "
            "Call that argument `completion` (one reply), `completions` (as in TRL) "
            "or `solution_str` (as in verl)"
        )

    def check_tasks(self, tasks: Sequence[Task]) -> None:
        """Records the tasks' columns, and raises BadInput for a required parameter that nothing supplies."""
        if not tasks:
            return
        for names in dict.fromkeys(tuple(task.columns) for task in tasks):
            self._columns.update(dict.fromkeys(name for name in names if isinstance(name, str)))
        has_answer = any(task.answer is not None for task in tasks)
        available = {*self._getters, *self._columns, "answer"}
        if self._getters is _TRL:
            available.update(_TRL_HOOKS)
        for name in self._required:
            wants_answer = name in ("answer", "ground_truth", "ground_truths")
            if wants_answer and not has_answer and name not in self._columns:
                raise BadInput(
                    f"{tasks[0].place}: the reward `{self._name}` takes `{name}`, "
                    f"but no row has an answer; set data.answer. "
                    f"The rows have: {', '.join(self._columns):.200}"
                )
            if normalise_name(name) not in map(normalise_name, available):
                raise BadInput(
                    f"{tasks[0].place}: the reward `{self._name}` takes `{name}`, "
                    f"which no column supplies; {nearest(name, available)}"
                )

    async def score(self, episodes: Sequence[Episode]) -> list[Verdict]:
        if self._getters is _TRL or self._getters is _VERL_BATCH:
            return await self._score_batch(episodes)
        return await gather([self._score_one(episode) for episode in episodes])

    def _arguments(self, episode: Episode) -> dict[str, Any]:
        """Returns the function's arguments for one episode, from the convention and the row's columns."""
        is_verl = self._getters is _VERL or self._getters is _VERL_BATCH
        if not is_verl:  # verl's arguments have fixed types. The others get the row as the user gave it.
            episode = replace(episode, task=with_original_text(episode.task))
        row = episode.task.columns
        names = list(self._parameters)
        if self._takes_kwargs:
            names.extend(self._getters)
        if self._takes_kwargs and not is_verl:
            for column in {**self._columns, **row}:
                if isinstance(column, str) and column not in ("prompt", "completion"):
                    names.append(column)
        arguments = {}
        for name in names:
            if name in self._getters:
                arguments[name] = self._getters[name](episode)
            elif (value := lookup(row, name)) is not MISSING:
                arguments[name] = value
            elif name == "answer":
                arguments[name] = episode.task.answer
            elif name in self._required or name not in self._parameters:
                arguments[name] = None
        return arguments

    async def _score_one(self, episode: Episode) -> Verdict:
        return _as_verdict(await self._call(lambda: self._arguments(episode) | self._reward_kwargs))

    async def _score_batch(self, episodes: Sequence[Episode]) -> list[Verdict]:
        """Scores a whole group in one call, where each argument is a list with one item per episode."""
        logged: dict[str, Sequence[Any]] = {}
        hooks = {
            "trainer_state": self._trainer_state,
            "log_metric": lambda name, value: logged.update({name: [value] * len(episodes)}),
            "log_extra": lambda column, values: logged.update({column: list(values)}),
        }

        def make_arguments() -> dict[str, Any]:
            by_episode = [self._arguments(episode) for episode in episodes]
            batch: dict[str, Any] = {
                name: [arguments.get(name) for arguments in by_episode] for name in by_episode[0]
            }
            if "environments" not in self._required and all(episode.env is None for episode in episodes):
                batch.pop("environments", None)
            takes_hooks = self._takes_kwargs and self._getters is _TRL
            wanted_hooks = {name: hooks[name] for name in hooks if takes_hooks or name in self._parameters}
            return batch | wanted_hooks | self._reward_kwargs

        results = await self._call(make_arguments)
        if isinstance(results, FailedVerdict):
            return [results] * len(episodes)
        if hasattr(results, "tolist"):
            results = results.tolist()
        if not isinstance(results, list | tuple) or len(results) != len(episodes):
            note = f"it must return a list of {len(episodes)} rewards (got {results!r:.60})"
            return [FailedVerdict(None, note=note)] * len(episodes)
        verdicts = []
        for index, result in enumerate(results):
            extras = {key: values[index] for key, values in logged.items() if index < len(values)}
            verdicts.append(_with_extras(_as_verdict(result), extras))
        return verdicts


def _as_number(value: Any) -> float | None:
    """Returns the value as a float, or None if it is not a single real number."""
    if hasattr(value, "item") and np.prod(getattr(value, "shape", 0)) == 1:  # It is from NumPy or torch.
        value = value.item()
    return float(value) if isinstance(value, numbers.Real | Decimal) else None


def _as_verdict(result: Any) -> Verdict:
    """Interprets what the function returned for one episode.

    A dict's total is its `score` or `reward`, or else the sum of its values.
    """
    if isinstance(result, Verdict):
        return result
    if result is None:
        return Abstention()
    if isinstance(result, Mapping):
        for total_key in ("score", "reward"):
            if total_key in result:
                extras = {key: value for key, value in result.items() if key != total_key}
                return _with_extras(_as_verdict(result[total_key]), extras)
        values = [_as_number(value) for value in result.values() if value is not None]
        if not values:
            return Abstention()
        if None not in values:
            return _with_extras(Verdict(sum(filter(None, values), 0.0)), result)
    elif (value := _as_number(result)) is not None:
        return Verdict(value)
    note = f"it must return a number, a bool, None, or a dict of numbers or with `score` (got {result!r:.60})"
    return FailedVerdict(None, note=note)


def _with_extras(verdict: Verdict, extras: Mapping[Any, Any]) -> Verdict:
    """Adds logged values to a verdict: numbers as parts, and anything else to its note."""
    parts = dict(verdict.parts)
    notes = [verdict.note]
    for key, value in extras.items():
        if value is None or _as_number(value) is not None:
            parts[str(key)] = _as_number(value)
        else:
            notes.append(f"{key}: {value!s:.300}")
    return replace(verdict, parts=parts, note="; ".join(filter(None, notes)))
