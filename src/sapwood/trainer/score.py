"""Implements `sapwood score`, which runs a recipe's rewards on completions from a file, without a model."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from sapwood.chat.calls import Schemas, call_problem
from sapwood.chat.reading import calls_in_text
from sapwood.config.recipe import Recipe
from sapwood.data.columns import MISSING, lookup
from sapwood.data.files import read_rows
from sapwood.data.messages import is_message
from sapwood.data.prompts import checked_messages
from sapwood.data.row_tools import row_tools
from sapwood.data.rows import decoded_row
from sapwood.data.tasks import final_reply, find_answer, to_task
from sapwood.data.templates import as_text
from sapwood.envs.catalog import find_tools
from sapwood.episode import Episode, FailedCall, Message, Task, Turn
from sapwood.errors import BadInput
from sapwood.trainer.inputs import StageRewards

_CONCURRENT_ROWS = 32


def written_episode(task: Task, completion: str | list[Message], ids: Sequence[int] = ()) -> Episode:
    """Returns an episode in which the policy gave this completion, which is a text or a list of messages.

    `ids` holds the token ids of all the assistant's messages, for rewards that count or read them.
    """
    messages = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
    turns = []
    observation = list(task.messages)
    for message in messages:
        if message["role"] == "assistant":
            turns.append(Turn(observation, message))
            observation = []
        else:
            observation.append(message)
    if not turns:
        raise BadInput(f"{task.place}: `completion` holds no message from the assistant")
    turns[-1] = replace(turns[-1], decisions=np.array(ids, dtype=np.int64))
    return Episode(task, tuple(turns), last_observation=observation or None)


def _episode_from_row(place: str, row: Mapping[str, Any], recipe: Recipe, tools: Schemas) -> Episode:
    """Returns the episode for a row's `completion` or, without one, for its conversation's last reply."""
    columns = {key: value for key, value in row.items() if key not in ("completion", "completion_ids")}
    task = to_task(place, columns, recipe.data, need_prompt=False)
    row = decoded_row(place, row, recipe.data.prompt)
    completion = lookup(row, "completion")
    if completion is MISSING or completion is None:
        if (completion := final_reply(task, recipe.data)) is None:
            raise BadInput(
                f"{place}: no `completion`, the reply to score; the row has: {', '.join(map(str, row)):.200}"
            )
        # `to_task` may have taken this reply as the answer, and it must not be graded against itself.
        task = replace(task, answer=find_answer(task.columns, recipe.data))
    if is_message(completion):
        completion = [completion]
    reply = checked_messages(completion, place) if isinstance(completion, list) else as_text(completion)
    episode = written_episode(task, reply, _token_ids(place, row))
    return with_tool_calls(episode, tools)


def _row_schemas(task: Task) -> Schemas:
    try:
        return row_tools(task)
    except BadInput:  # No prompt is rendered here, so `tools` may hold other data that a reward reads.
        return []


def with_tool_calls(episode: Episode, tools: Schemas = ()) -> Episode:
    """Returns the episode with the tool calls in its text parsed, and with its malformed calls recorded."""
    tools = tools or _row_schemas(episode.task)
    turns, failed = [], []
    for turn in episode.turns:
        calls = turn.action.get("tool_calls") or calls_in_text(turn.action["content"], tools)
        turns.append(replace(turn, action=turn.action | {"tool_calls": calls}) if calls else turn)
        problems = [call_problem(call, tools) for call in calls] if tools else []
        failed += [FailedCall(problem, malformed=True) for problem in problems if problem]
    return replace(episode, turns=tuple(turns), tools=tools, failed_calls=failed)


def _token_ids(place: str, row: Mapping[str, Any]) -> list[int]:
    ids = row.get("completion_ids") or []
    if not isinstance(ids, list) or not all(isinstance(id_, int) and 0 <= id_ < 2**63 for id_ in ids):
        raise BadInput(f"{place}: `completion_ids` must be a list of token ids (got {ids!r:.60})")
    return ids


def score_file(recipe: Recipe, source: str) -> Iterator[Episode]:
    """Yields a scored episode for each row, in order. Every row is checked before the first is scored."""
    if recipe.mix:
        raise BadInput("each entry of a mix has its own rewards; score with mix=none and one entry's rewards")
    if not recipe.rewards:
        raise BadInput("[rewards] is empty, so there is nothing to score with")
    tools = []
    if "tool_syntax" in recipe.rewards or "tool_calls" in recipe.rewards:
        tools = [tool.schema for tool in find_tools(recipe.tools, recipe.sandbox)]
    rows = read_rows(source, wanted=["completion"])
    episodes = [_episode_from_row(place, row, recipe, tools) for place, row in rows]
    if not episodes:
        raise BadInput(f"{source}: holds no rows")
    with ExitStack() as stack:
        rewards = StageRewards(recipe, stack)
        stack.callback(rewards.background.cancel_all)
        rewards.check_tasks(rewards.scorer, [episode.task for episode in episodes])
        in_progress: deque[Future[list[Episode]]] = deque()
        for episode in episodes:
            in_progress.append(rewards.background.start(rewards.scorer.score([episode])))
            if len(in_progress) > _CONCURRENT_ROWS:
                yield from rewards.background.wait(in_progress.popleft())
        while in_progress:
            yield from rewards.background.wait(in_progress.popleft())
