"""Sends one request to a fresh copy of a workspace, in the sandbox or in the user's container."""

import asyncio
import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from sapwood.data.rows import with_original_text
from sapwood.episode import Task
from sapwood.features.unit_tests.workspace import inside
from sapwood.features.unit_tests.workspace.folder import MOST_FILES, Files
from sapwood.sandbox import Sandbox, SandboxConfig, SandboxError
from sapwood.utils.user_calls import call_user

INSIDE_SOURCE = Path(inside.__file__).read_text()
_SPARE_SECONDS = 30.0  # For writing and reading the files.
_CONTAINER_START_SECONDS = 120.0
_BLOCK_BYTES = 4096  # The least that a file takes in the sandbox's folder.
_JSON_BYTES_PER_BYTE = 6


class Runtime:
    """`container` is the user's function, which runs a Python program for a task and returns its stdout."""

    def __init__(self, config: SandboxConfig, most_bytes: int, container: Callable[..., Any] | None) -> None:
        self.seconds, self.most_bytes = config.seconds, most_bytes
        self._container = container
        self._containers = asyncio.Semaphore(config.workers or os.cpu_count() or 1)
        # The workspace and the program that serves it come on top of what a command may use.
        room = {
            "seconds": min(config.seconds + _SPARE_SECONDS, 86_400),
            "file_mb": config.file_mb + (most_bytes + MOST_FILES * _BLOCK_BYTES) // 2**20,
            "output_bytes": config.output_bytes + most_bytes * _JSON_BYTES_PER_BYTE,
        }
        self.sandbox = None if container else Sandbox(**config.model_dump() | room)

    async def request(self, task: Task, files: Files, name: str, *arguments: Any) -> Any:
        """Returns the result of a function of `inside.py`.

        Raises SandboxError if the copy could not be made, and RuntimeError if the model's code then broke it.
        """
        program = f"{INSIDE_SOURCE}\nserve(*{(not self._container, dict(files), name, *arguments)!a})"
        if self.sandbox:
            result = await self.sandbox.run_async(program)
            printed, log = result.stdout, result.stderr
        else:
            printed = log = await self._in_container(task, program)
        _, started, answer = printed.partition(inside.STARTED)
        if not started:
            raise SandboxError(f"the workspace did not start: {log.strip()[-500:] or 'no message'}")
        try:
            return json.loads(answer)
        except (ValueError, RecursionError):
            raise RuntimeError("the command broke the workspace, so its changes were not kept") from None

    async def _in_container(self, task: Task, program: str) -> str:
        assert self._container
        call = partial(self._container, with_original_text(task), program)
        async with self._containers:
            try:
                printed = await call_user(call, self.seconds + _CONTAINER_START_SECONDS)
            except Exception as error:
                raise SandboxError(f"env_options.runtime failed: {type(error).__name__}: {error}") from error
        if not isinstance(printed, str):
            raise SandboxError(f"env_options.runtime must return text (got {printed!r:.60})")
        return printed
