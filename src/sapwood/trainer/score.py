"""`sapwood score`: the recipe's rewards on replies that are already written. It loads no model."""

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
from sapwood.data.rows import restored_row
from sapwood.data.tasks import final_reply, find_answer, to_task
from sapwood.data.templates import as_text
from sapwood.envs.catalog import find_tools
from sapwood.envs.chat import row_tools
from sapwood.episode import Episode, FailedCall, Message, Task, Turn
from sapwood.errors import BadInput
from sapwood.trainer.inputs import StageRewards

_AT_ONCE = 32


def written_episode(task: Task, completion: str | list[Message], ids: Sequence[int] = ()) -> Episode:
    """`ids` are the tokens of all the assistant's messages, for rewards that count or read them."""
    messages = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
    turns, seen = [], list(task.messages)
    for message in messages:
        if message["role"] == "assistant":
            turns.append(Turn(seen, message))
            seen = []
        else:
            seen.append(message)
    if not turns:
        raise BadInput(f"{task.place}: `completion` holds no message from the assistant")
    turns[-1] = replace(turns[-1], decisions=np.array(ids, dtype=np.int64))
    return Episode(task, tuple(turns), last_observation=seen or None)


def _episode(place: str, row: Mapping[str, Any], recipe: Recipe, tools: Schemas) -> Episode:
    columns = {key: value for key, value in row.items() if key not in ("completion", "completion_ids")}
    task = to_task(place, columns, recipe.data, need_prompt=False)
    row = restored_row(place, row, recipe.data.prompt)
    completion = lookup(row, "completion")
    if completion is MISSING or completion is None:
        if (completion := final_reply(task, recipe.data)) is None:
            raise BadInput(
                f"{place}: no `completion`, the reply to score; the row has: {', '.join(map(str, row)):.200}"
            )
        task = replace(
            task, answer=find_answer(task.columns, recipe.data)
        )  # a reply is not its own reference
    if is_message(completion):
        completion = [completion]
    reply = checked_messages(completion, place) if isinstance(completion, list) else as_text(completion)
    return _with_calls(written_episode(task, reply, _token_ids(place, row)), tools or _row_schemas(task))


def _row_schemas(task: Task) -> Schemas:
    try:
        return row_tools(task)
    except BadInput:  # no prompt is made here, so the column may mean something else to a reward
        return []


def _with_calls(episode: Episode, tools: Schemas) -> Episode:
    """Reads the calls that replies spell in their text, and checks all calls against the tools."""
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
    """In the file's order. Every row is checked before the first is scored."""
    if not recipe.rewards:
        raise BadInput("[rewards] is empty, so there is nothing to score with")
    tools = (
        [tool.schema for tool in find_tools(recipe.tools, recipe.sandbox)]
        if "tool_syntax" in recipe.rewards
        else []
    )
    rows = read_rows(source, wanted=["completion"])
    episodes = [_episode(place, row, recipe, tools) for place, row in rows]
    if not episodes:
        raise BadInput(f"{source}: holds no rows")
    with ExitStack() as stack:
        rewards = StageRewards(recipe, stack)
        stack.callback(rewards.background.cancel_all)
        rewards.check_tasks(rewards.scorer, [episode.task for episode in episodes])
        under_way: deque[Future[list[Episode]]] = deque()
        for number, episode in enumerate(episodes, 1):
            under_way.append(rewards.background.start(rewards.scorer.score([episode])))
            while len(under_way) > (_AT_ONCE if number < len(episodes) else 0):
                yield from rewards.background.wait(under_way.popleft())
