"""Rewards code for its format, for the share of tests that it passes, and for its efficiency."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

from pydantic import Field

from sapwood.data.columns import is_blank
from sapwood.episode import Episode, Task
from sapwood.errors import BadInput
from sapwood.features.unit_tests.columns import CallTest
from sapwood.features.unit_tests.grade import Grade, grade
from sapwood.features.unit_tests.imports import usual_imports
from sapwood.features.unit_tests.reply import find_code
from sapwood.features.unit_tests.suite import Suite, read_suite
from sapwood.rewards.base import Reward, RewardContext, Verdict
from sapwood.sandbox import Sandbox, SandboxConfig, SandboxError
from sapwood.settings import Config
from sapwood.utils.text import printable

_FREE_LINES = 100  # A solution that executes this few lines always gets full marks for efficiency.
_LINES_WITHOUT_REFERENCE = 1000  # This is the line budget of a row with no working reference solution.
_TEST_COLUMNS = ("tests", "test_list", "input_output", "public_test_cases", "private_test_cases")
_ENVELOPE_BYTES = 64
_TAG_BYTES = 8


class UnitTestsConfig(Config):
    """The options of the `unit_tests` reward."""

    format_weight: float = Field(default=0.0, ge=0)
    passed_weight: float = Field(default=1.0, ge=0)
    efficiency_weight: float = Field(default=0.0, ge=0)
    require_all: bool = False


def _largest_message(call: CallTest) -> int:
    """Estimates the bytes needed to send a test's arguments or its result between the sandbox's processes."""
    sizes = []
    for text in (call.arguments, call.accepted):
        spaces = text.count(", ")  # A message has no space after a comma.
        containers = text.count("[") + text.count("{")  # It gives each list and dict a type tag.
        sizes.append(len(text) - spaces + _TAG_BYTES * containers)
    return _ENVELOPE_BYTES + max(sizes)


class UnitTests(Reward):
    """Runs the code in each reply against the row's tests, in the sandbox.

    The value is a weighted sum of `format`, `passed` and `efficiency`, which are also logged separately.
    """

    config_class = UnitTestsConfig

    @classmethod
    def build(cls, config: Any, context: RewardContext) -> Self:
        return cls(config, context.sandbox)

    def __init__(self, config: UnitTestsConfig, sandbox: SandboxConfig) -> None:
        self._config = config
        # Runs from before `require_all` existed have hashed the other options alone.
        self.identity = config.model_dump(
            mode="json", exclude=None if config.require_all else {"require_all"}
        )
        self.value_range = (0.0, config.format_weight + config.passed_weight + config.efficiency_weight)
        self._sandbox = Sandbox(**sandbox.model_dump())
        self._line_budgets: dict[Suite, int] = {}

    def has_reference(self, task: Task) -> bool:
        return not all(is_blank(task.columns.get(name)) for name in _TEST_COLUMNS)

    def check_task(self, task: Task) -> None:
        suite = read_suite(task)
        limit = self._sandbox.config.output_bytes
        if any(len(expected.encode(errors="replace")) >= limit for _, expected in suite.cases):
            raise BadInput(f"{task.place}: unit_tests: an expected output is over `sandbox.output_bytes`")
        size = max(map(_largest_message, suite.calls), default=0)
        if size >= limit:
            raise BadInput(
                f"{task.place}: unit_tests: a call's arguments or result take about {size:,} bytes, "
                "which is over `sandbox.output_bytes`"
            )

    def reference_reply(self, task: Task) -> str | None:
        return read_suite(task).reference

    async def score(self, episodes: Sequence[Episode]) -> list[Verdict]:
        tasks = {id(episode.task): episode.task for episode in episodes}
        suites = {key: read_suite(task) for key, task in tasks.items()}
        jobs = []
        for episode in episodes:
            suite = suites[id(episode.task)]
            jobs.append((suite, find_code(episode.answer, suite)))
        distinct_jobs = list(dict.fromkeys(jobs))  # Identical solutions are run only once.
        lock = asyncio.Lock()
        async with asyncio.TaskGroup() as group:
            verdicts = {job: group.create_task(self._score_code(*job, lock)) for job in distinct_jobs}
        return [verdicts[job].result() for job in jobs]

    async def _score_code(self, suite: Suite, code: str | None, lock: asyncio.Lock) -> Verdict:
        """Scores one solution. It earns marks for efficiency only if it passes every test."""
        if code is None:
            return self._verdict(0.0, 0.0, 0.0, "the reply holds no well-formed code")
        try:
            result = await self._run_tests(code, suite)
            failures = [failure for failure in result.outcomes if failure is not None]
            if failures:
                passed = len(suite) - len(failures)
                note = f"passed {passed} of {len(suite)}; first failure: {failures[0]}"
                return self._verdict(1.0, 0.0 if self._config.require_all else passed / len(suite), 0.0, note)
            if result.lines is None:
                return self._verdict(1.0, 1.0, 0.0, "its work could not be counted")
            if result.lines <= _FREE_LINES or code == suite.reference:
                return self._verdict(1.0, 1.0, 1.0)
            async with lock:  # The lock makes a group run its reference solution only once.
                budget = await self._line_budget(suite)
            return self._verdict(1.0, 1.0, min(1.0, budget / result.lines))
        except SandboxError as error:
            return Verdict(None, dict.fromkeys(("format", "passed", "efficiency")), printable(str(error)))

    async def _run_tests(self, code: str, suite: Suite) -> Grade:
        imports = usual_imports(code, suite.function) if suite.assumes_imports else ""
        return await self._sandbox._run_job(
            partial(grade, code, imports, suite, self._sandbox.config.seconds)
        )

    async def _line_budget(self, suite: Suite) -> int:
        """Returns how many lines a solution may execute and still get full marks for efficiency.

        Executing fewer earns no more, so a forged count cannot beat an honest one that is within the budget.
        """
        if suite not in self._line_budgets:
            budget = _LINES_WITHOUT_REFERENCE
            if code := find_code(suite.reference or "", suite):
                result = await self._run_tests(code, suite)
                if result.lines is not None and not any(result.outcomes):
                    budget = max(_FREE_LINES, 2 * result.lines)
            self._line_budgets[suite] = budget
        return self._line_budgets[suite]

    def _verdict(self, well_formed: float, passed: float, efficiency: float, note: str = "") -> Verdict:
        parts = {"format": well_formed, "passed": passed, "efficiency": efficiency}
        value = sum(getattr(self._config, f"{name}_weight") * score for name, score in parts.items())
        return Verdict(value, parts, printable(note))
