"""An environment in which the model lists, reads and edits a project's files, and runs commands on them.

It gives no reward. It records how the hidden tests fared, for the `workspace` reward to score.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from pydantic import Field

from sapwood.envs.base import BuiltInEnv, Report, ReportingEnv, has_deadline
from sapwood.episode import Task
from sapwood.errors import BadInput
from sapwood.features.unit_tests.workspace.folder import inner_path, with_changes
from sapwood.features.unit_tests.workspace.hidden_tests import HiddenTests
from sapwood.features.unit_tests.workspace.project import read_project
from sapwood.features.unit_tests.workspace.runtime import Runtime
from sapwood.rewards.code_hash import hash_code
from sapwood.settings import Config, nearest, parse
from sapwood.utils.usercode import load_object

if TYPE_CHECKING:
    from sapwood.config.recipe import Recipe

_MOST_LISTED, _MOST_SUGGESTED = 200, 20


class WorkspaceOptions(Config):
    """The `[env_options]` of the `workspace` environment."""

    size_mb: float = Field(4.0, gt=0, le=256)
    runtime: Any = Field(None, repr=False)


class WorkspaceEnv(BuiltInEnv):
    """Change a project's files with tools, so that its hidden tests pass."""

    source_options = ("runtime",)

    def __init__(self, **options: Any) -> None:
        self._options = parse(WorkspaceOptions, options, "env_options")
        self._most_bytes = int(self._options.size_mb * 2**20)

    def identity(self) -> dict[str, Any]:
        return {} if self._options.runtime is None else {"runtime": hash_code(self._options.runtime)}

    @classmethod
    def check_rewards(cls, recipe: "Recipe", is_offline: bool) -> None:
        if not recipe.rewards and not is_offline:
            raise BadInput('[rewards] is empty, and env = "workspace" gives none itself: add workspace = 1.0')

    def episode_factory(self, chat: bool) -> Callable[[], Any]:
        container = self._options.runtime
        if isinstance(container, str):
            container = load_object(container)
        if container is not None and not callable(container):
            raise BadInput(
                f"env_options.runtime: give a function, or file.py:function (got {container!r:.60})"
            )
        runtime = Runtime(self.sandbox, self._most_bytes, container)
        return partial(Workspace, runtime, HiddenTests(runtime))

    def check(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            read_project(task, self._most_bytes, self._options.runtime is not None)


def _readable(text: str) -> str:
    """Replaces the bytes that were not UTF-8, since a tokenizer refuses them."""
    return text.encode(errors="replace").decode()


class Workspace(ReportingEnv):
    """One episode. It ends at the first reply that calls no tool."""

    def __init__(self, runtime: Runtime, hidden_tests: HiddenTests) -> None:
        self._runtime, self._hidden_tests = runtime, hidden_tests
        self._has_image = runtime.sandbox is None  # A container has files of its own, besides the row's.
        self.tools = [self.list_files, self.read_file, self.edit_file, self.run_command]

    async def reset(self, task: Task) -> None:
        self._task = task
        self._project = read_project(task, self._runtime.most_bytes, self._has_image)
        self._files = dict(self._project.files)

    @has_deadline
    async def list_files(self, folder: str = ".") -> str:
        """Lists the project's files.

        Args:
            folder: Lists only this folder.
        """
        start = f"{inner_path(folder)}/".removeprefix("./")
        paths = sorted(path for path in await self._paths() if path.startswith(start))
        if len(paths) > _MOST_LISTED:  # Only the folder's own entries are shown then.
            entries = (path.removeprefix(start).partition("/") for path in paths)
            paths = list(dict.fromkeys(start + name + slash for name, slash, _ in entries))
        return _readable("\n".join(paths)) or f"Error: `{folder:.80}` is not a folder with files"

    @has_deadline
    async def read_file(self, path: str) -> str:
        """Shows a file.

        Args:
            path: The file's path.
        """
        text = await self._text(path)
        return await self._no_such_file(path) if text is None else _readable(text)

    @has_deadline
    async def edit_file(self, path: str, old: str, new: str) -> str:
        """Replaces text in a file.

        Args:
            path: The file's path.
            old: Text that occurs once in the file. If it is empty, the whole file is written.
            new: The text to put in its place.
        """
        if old:
            text = await self._text(path)
            if text is None:
                return await self._no_such_file(path)
            if old not in text and "\r\n" in text:  # A model seldom copies Windows's line ends.
                old, new = old.replace("\n", "\r\n"), new.replace("\n", "\r\n")
            if (count := text.count(old)) != 1:
                return f"Error: `old` occurs {count} times in {path}, and must occur once"
            new = text.replace(old, new)
        self._files = with_changes(self._files, {path: new}, self._runtime.most_bytes)
        return f"Saved {path}."

    @has_deadline
    async def run_command(self, command: str) -> str:
        """Runs a shell command in the project's folder.

        Args:
            command: The command.
        """
        seconds, most_bytes = self._runtime.seconds, self._runtime.most_bytes
        if "\0" in command:
            return "Error: a command cannot hold a NUL character"
        result = await self._request("run_command", command, seconds, most_bytes)
        status = result["status"]
        ending = f"Stopped after {seconds:g} s." if status is None else f"Exit status {status}."
        try:
            if result["changes"] is None:
                raise ValueError(f"a workspace holds at most {most_bytes:,} bytes (env_options.size_mb)")
            if not all(isinstance(text, str | None) for text in result["changes"].values()):
                raise ValueError("they could not be read")
            self._files = with_changes(self._files, result["changes"], most_bytes)
        except ValueError as error:
            ending += f" Its changes were not kept: {error}."
        return _readable(f"{result['output'].rstrip()}\n{ending}".lstrip("\n"))

    async def report(self) -> Report:
        original = self._project.files
        changes = {
            path: text
            for path, text in self._files.items()
            if text != original.get(path) or (self._has_image and path not in original)
        }
        counts = await self._hidden_tests.compare(self._task, self._project, changes)
        return Report({}, {**counts, "changed": [_readable(path) for path in sorted(changes)[:_MOST_LISTED]]})

    async def _request(self, name: str, *arguments: Any) -> Any:
        return await self._runtime.request(self._task, self._files, name, *arguments)

    async def _paths(self) -> list[str]:
        if self._has_image:
            return await self._request("list_files")
        return [path for path, text in self._files.items() if text is not None]

    async def _text(self, path: str) -> str | None:
        path = inner_path(path)
        if path in self._files or not self._has_image:
            return self._files.get(path)
        return await self._request("read_file", path, self._runtime.most_bytes)

    async def _no_such_file(self, path: str) -> str:
        paths = await self._paths()
        hint = nearest(path, paths) if len(paths) <= _MOST_SUGGESTED else "see list_files"
        return _readable(f"Error: there is no file `{path:.80}`; {hint}")
