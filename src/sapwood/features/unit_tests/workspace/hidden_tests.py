"""Runs a row's hidden tests on a clean copy of its files with the agent's changes."""

import asyncio
import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from cachetools import LRUCache

from sapwood.episode import Task
from sapwood.features.unit_tests.grade import grade
from sapwood.features.unit_tests.workspace.folder import Files
from sapwood.features.unit_tests.workspace.project import Project
from sapwood.features.unit_tests.workspace.runtime import INSIDE_SOURCE, Runtime
from sapwood.runs.hashes import hash_value
from sapwood.sandbox import SandboxError

_PYTEST_RUNNER = Path(__file__).with_name("pytest_runner.py").read_text()
# These are the tests, and the files from which pytest or Python take settings, plugins or compiled code.
_NOT_COPIED = re.compile(
    r"(^|/)(tests?/|testing/|[^/]*\.(dist|egg)-info/"
    r"|(conftest\.py|test_[^/]*\.py|[^/]*_test\.py|(site|user)customize\.py|[^/]*\.(pth|pyc)"
    r"|\.?pytest\.(ini|toml)|tox\.ini|setup\.cfg|pyproject\.toml)$)"
)
_REMEMBERED_RUNS = 4096


@dataclass(frozen=True)
class Outcomes:
    passes: dict[str, bool | None]  # By the test's name. None is a test that was skipped.
    first_failure: str = ""


@dataclass
class _CachedRun:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    outcomes: Outcomes | None = None


class HiddenTests:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._runs: LRUCache[str, _CachedRun] = LRUCache(_REMEMBERED_RUNS)

    async def compare(self, task: Task, project: Project, changes: Files) -> dict[str, int | str]:
        """Counts the tests that the changes have mended, have broken, and have left failing."""
        before = (await self._run_once(task, project, {})).passes
        after = await self._run_once(task, project, changes)
        # A file that could not be collected stands in for its tests, until it can be.
        known = {name for name in before if "::" in name or project.suite}
        names = set(project.test_ids) or (known | after.passes.keys() or before.keys())
        names = {name for name in names if before.get(name, False) is not None}
        passed_before = {name for name in names if before.get(name)}
        passed_after = {name for name in names if after.passes.get(name)}
        return {
            "mended": len(passed_after - passed_before),
            "broken": len(passed_before - passed_after),
            "failing": len(names - passed_before - passed_after),
            "first_failure": after.first_failure,
        }

    async def _run_once(self, task: Task, project: Project, changes: Files) -> Outcomes:
        """A group's rollouts share the run of the unchanged project, and that of any equal changes."""
        key = hash_value([task.place, ascii(project), ascii(sorted(changes.items()))])
        cached = self._runs.setdefault(key, _CachedRun())
        async with cached.lock:
            if cached.outcomes is None:
                run = (
                    self._run_snippets(project, changes)
                    if project.suite
                    else self._run_pytest(task, project, changes)
                )
                cached.outcomes = await run
            return cached.outcomes

    async def _run_snippets(self, project: Project, changes: Files) -> Outcomes:
        """The tests' process holds none of the project's files, so every change can be copied."""
        sandbox = self._runtime.sandbox
        assert sandbox and project.suite
        files = {**project.files, **changes}
        preparation = (
            f"{INSIDE_SOURCE}\nwrite_files({files!a})\nsys.path[:0] = map(os.path.abspath, ('.', 'src'))\n"
            # The grader has modules of its own, such as `solution`, which would hide the project's.
            f"for name in {project.suite.project!a}: sys.modules.pop(name, None)"
        )
        result = await sandbox._run_job(partial(grade, "", preparation, project.suite, self._runtime.seconds))
        passes = {f"test {number}": not failure for number, failure in enumerate(result.outcomes, 1)}
        return Outcomes({**passes}, next(filter(None, result.outcomes), ""))

    async def _run_pytest(self, task: Task, project: Project, changes: Files) -> Outcomes:
        copied = {path: text for path, text in changes.items() if not _NOT_COPIED.search(path)}
        arguments = (_PYTEST_RUNNER, copied, project.test_files, self._runtime.seconds)
        try:
            result = await self._runtime.request(task, project.files, "run_pytest", *arguments)
        except SandboxError:
            raise
        except RuntimeError as error:
            result = {"outcomes": {}, "output": str(error)}
        if "missing" in result and not changes:
            raise SandboxError("`test_files` needs pytest where the tests run; install it there")
        log = str(result.get("output")).strip()[-500:]
        if not result.get("outcomes") and not changes:
            raise SandboxError(f"pytest ran no test of the unchanged project: {log}")
        return Outcomes(dict(result.get("outcomes") or {}), log)
