"""The reward: three tiers, logged apart and weighted into one value."""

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

_FREE_LINES = 100  # a solution this short is never marked down, whatever the reference does
_LINES_WITHOUT_REFERENCE = 1000
_TEST_COLUMNS = ("tests", "test_list", "input_output", "public_test_cases", "private_test_cases")
_ENVELOPE_BYTES, _TAG_BYTES = 64, 8


class UnitTestsConfig(Config):
    format_weight: float = Field(default=0.0, ge=0)
    passed_weight: float = Field(default=1.0, ge=0)
    efficiency_weight: float = Field(default=0.0, ge=0)


def _largest_message(call: CallTest) -> int:
    """About the bytes that cross between the processes, where each list and dict has a tag."""
    return _ENVELOPE_BYTES + max(
        len(text) - text.count(", ") + _TAG_BYTES * (text.count("[") + text.count("{")) for text in call
    )


class UnitTests(Reward):
    config_class = UnitTestsConfig

    @classmethod
    def build(cls, config: Any, context: RewardContext) -> Self:
        return cls(config, context.sandbox)

    def __init__(self, config: UnitTestsConfig, sandbox: SandboxConfig) -> None:
        self._config = config
        self._sandbox = Sandbox(**sandbox.model_dump())
        self._allowances: dict[Suite, int] = {}

    def has_reference(self, task: Task) -> bool:
        return not all(is_blank(task.columns.get(name)) for name in _TEST_COLUMNS)

    def check_task(self, task: Task) -> None:
        suite, limit = read_suite(task), self._sandbox.config.output_bytes
        if any(len(expected.encode(errors="replace")) >= limit for _, expected in suite.cases):
            raise BadInput(f"{task.place}: unit_tests: an expected output is over `sandbox.output_bytes`")
        if (size := max(map(_largest_message, suite.calls), default=0)) >= limit:
            raise BadInput(
                f"{task.place}: unit_tests: a call's arguments or result take about {size:,} bytes, "
                "which is over `sandbox.output_bytes`"
            )

    def reference_reply(self, task: Task) -> str | None:
        return read_suite(task).reference

    async def score(self, episodes: Sequence[Episode]) -> list[Verdict]:
        tasks = {id(episode.task): episode.task for episode in episodes}
        suites = {key: read_suite(task) for key, task in tasks.items()}
        jobs = [(suite := suites[id(e.task)], find_code(e.answer, suite)) for e in episodes]
        distinct = list(dict.fromkeys(jobs))
        lock = asyncio.Lock()
        async with asyncio.TaskGroup() as group:
            verdicts = {job: group.create_task(self._judge(*job, lock)) for job in distinct}
        return [verdicts[job].result() for job in jobs]

    async def _judge(self, suite: Suite, code: str | None, lock: asyncio.Lock) -> Verdict:
        if code is None:
            return self._verdict(0.0, 0.0, 0.0, "the reply holds no well-formed code")
        try:
            result = await self._grade(code, suite)
            failures = [failure for failure in result.outcomes if failure is not None]
            if failures:
                passed = len(suite) - len(failures)
                note = f"passed {passed} of {len(suite)}; first failure: {failures[0]}"
                return self._verdict(1.0, passed / len(suite), 0.0, note)
            if result.lines is None:
                return self._verdict(1.0, 1.0, 0.0, "its work could not be counted")
            if result.lines <= _FREE_LINES or code == suite.reference:
                return self._verdict(1.0, 1.0, 1.0)
            async with lock:  # so that a group runs its reference once
                allowance = await self._allowance(suite)
            return self._verdict(1.0, 1.0, min(1.0, allowance / result.lines))
        except SandboxError as error:
            return Verdict(None, dict.fromkeys(("format", "passed", "efficiency")), printable(str(error)))

    async def _grade(self, code: str, suite: Suite) -> Grade:
        imports = usual_imports(code, suite.function) if suite.assumes_imports else ""
        return await self._sandbox._run_job(
            partial(grade, code, imports, suite, self._sandbox.config.seconds)
        )

    async def _allowance(self, suite: Suite) -> int:
        """The lines that earn full marks. Running fewer earns no more, so neither does a forged count."""
        if suite not in self._allowances:
            allowance = _LINES_WITHOUT_REFERENCE
            if code := find_code(suite.reference or "", suite):
                result = await self._grade(code, suite)
                if result.lines is not None and not any(result.outcomes):
                    allowance = max(_FREE_LINES, 2 * result.lines)
            self._allowances[suite] = allowance
        return self._allowances[suite]

    def _verdict(self, well_formed: float, passed: float, efficiency: float, note: str = "") -> Verdict:
        parts = {"format": well_formed, "passed": passed, "efficiency": efficiency}
        value = sum(getattr(self._config, f"{tier}_weight") * score for tier, score in parts.items())
        return Verdict(value, parts, printable(note))
