"""Runs the user's agent once for an episode, and leaves no process of it behind."""

import asyncio
import contextlib
import copy
import inspect
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from sapwood.data.columns import ANSWERS, CONVERSATIONS, SIDES, normalise_name, top_level_name
from sapwood.data.rows import with_original_text
from sapwood.episode import Task
from sapwood.errors import BadInput
from sapwood.rollout.agent import Unscorable
from sapwood.rollout.outside.config import CommandConfig
from sapwood.rollout.outside.threads import ThreadedCall
from sapwood.runs.files import to_json
from sapwood.sandbox import keeper
from sapwood.utils.background import current_background
from sapwood.utils.leftovers import Leftovers
from sapwood.utils.text import redact

MAX_OUTPUT_BYTES = 1 << 20
_ERROR_TAIL_BYTES = 2000
_END_SECONDS = 10.0
_CANCEL_SECONDS = 1.0  # How long a cancelled coroutine gets in which to run its `finally` blocks.
# A command is not given these columns, which hold the reference answer in the formats that Sapwood reads.
_REFERENCE_COLUMNS = (
    *ANSWERS,
    *CONVERSATIONS,
    *SIDES,
    *("messages", "prompt", "completion", "response", "reference", "demonstration", "extra_info"),
    *("tests", "test", "test_list", "input_output", "canonical_solution", "solutions"),
)


@dataclass(frozen=True)
class ServedModel:
    """What an agent needs in order to call the model during one episode."""

    base_url: str
    api_key: str = field(repr=False)
    name: str


class Program(Protocol):
    max_starting: int | None  # How many episodes may be starting at once, if a start is costly.

    async def run(self, task: Task, model: ServedModel) -> Any:
        """Returns the agent's result, or raises Unscorable. Cancelling it ends the agent."""


class FunctionProgram:
    """Gives each episode its own thread and event loop, so that an agent which blocks stops no other."""

    max_starting: int | None = None

    def __init__(self, function: Callable[..., Any]) -> None:
        try:
            inspect.signature(function).bind("task", "model")
        except TypeError as error:
            raise BadInput(f"agent: must be a function of (task, model): {error}") from None
        self._function = function

    async def run(self, task: Task, model: ServedModel) -> Any:
        task = with_original_text(task)
        # Agents append to `task.messages`, and the episodes of a group share their task.
        own_task = replace(task, prompt=copy.deepcopy(task.prompt), columns=copy.deepcopy(task.columns))
        background = current_background()
        call = ThreadedCall(background.leftovers if background else Leftovers())
        result = asyncio.wrap_future(call.start(lambda: self._function(own_task, model)))
        result.add_done_callback(lambda done: done.exception())  # It may end after nobody waits for it.
        try:
            return await asyncio.shield(result)
        except Exception as error:
            raise Unscorable(error) from None
        except asyncio.CancelledError:
            if call.cancel_coroutine():
                await asyncio.wait([result], timeout=_CANCEL_SECONDS)
            raise
        finally:
            call.abandon(getattr(self._function, "__name__", "agent"))


class CommandProgram:
    """Runs a command under the keeper, which kills all its descendants when it ends or when Sapwood does."""

    def __init__(self, config: CommandConfig, answer_column: str | None) -> None:
        self.max_starting: int | None = 4 * (os.cpu_count() or 1)
        self._folder = config.folder
        if not Path(config.folder).is_dir():
            raise BadInput(f"agent.folder: {config.folder} is not a folder")
        name, *arguments = config.command
        program = shutil.which(Path(config.folder, name) if os.sep in name else name)
        if program is None:
            raise BadInput(f"agent.command: `{name}` is not found, or is not executable")
        self._command = [str(Path(program).absolute()), *arguments]
        withheld = [*_REFERENCE_COLUMNS, *filter(None, [answer_column])]
        self._withheld = {normalise_name(name) for path in withheld for name in (path, top_level_name(path))}

    async def run(self, task: Task, model: ServedModel) -> str | None:
        keeper_end, lifeline = os.pipe()
        try:
            try:
                process = await asyncio.create_subprocess_exec(
                    *keeper.unconfined(keeper_end, self._command),
                    stdin=asyncio.subprocess.PIPE,
                    stdout=asyncio.subprocess.PIPE,
                    stderr=asyncio.subprocess.PIPE,
                    pass_fds=(keeper_end,),
                    cwd=self._folder,
                    env=os.environ | _variables(model),
                    start_new_session=True,  # This keeps the terminal's Ctrl-C from reaching it.
                )
            except OSError as error:
                raise Unscorable(f"the command did not start: {error}") from None
            finally:
                os.close(keeper_end)
            return await self._finish(process, self._task_json(task, model), lifeline)
        finally:
            os.close(lifeline)

    def _task_json(self, task: Task, model: ServedModel) -> bytes:
        columns = {
            name: value for name, value in task.columns.items() if normalise_name(name) not in self._withheld
        }
        prompt = task.messages[-1]["content"]
        given = {"prompt": prompt, "messages": task.messages, "columns": columns, "seed": task.seed}
        return to_json(given | {"model": model.name}).encode() + b"\n"

    async def _finish(self, process: asyncio.subprocess.Process, task: bytes, lifeline: int) -> str | None:
        assert process.stdin and process.stdout and process.stderr
        process.stdin.write(task)
        process.stdin.close()
        reading = asyncio.gather(
            _read_tail(process.stdout, MAX_OUTPUT_BYTES + 1),
            _read_tail(process.stderr, _ERROR_TAIL_BYTES),
            process.wait(),
        )
        try:
            output, errors, status = await asyncio.shield(reading)
        except asyncio.CancelledError:
            with contextlib.suppress(BrokenPipeError):
                os.write(lifeline, b"\0")
            await asyncio.wait([reading], timeout=_END_SECONDS)
            raise
        if status:
            log = redact(errors.decode(errors="replace").strip()) or "It wrote nothing to standard error."
            raise Unscorable(f"the command ended with status {status}: {log}")
        if len(output) > MAX_OUTPUT_BYTES:
            raise Unscorable(
                "the command printed over 1 MiB. Print only the answer, and log to standard error"
            )
        return output.decode(errors="replace").strip() or None


def _variables(model: ServedModel) -> dict[str, str]:
    return {
        "OPENAI_BASE_URL": model.base_url,
        "OPENAI_API_BASE": model.base_url,  # LangChain and LiteLLM read this one.
        "OPENAI_API_KEY": model.api_key,
        "ANTHROPIC_BASE_URL": model.base_url.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": model.api_key,
    }


async def _read_tail(stream: asyncio.StreamReader, limit: int) -> bytes:
    """Reads a stream to its end, and returns at most its last `limit` bytes."""
    tail = bytearray()
    while chunk := await stream.read(65536):
        tail += chunk
        del tail[:-limit]
    return bytes(tail)
