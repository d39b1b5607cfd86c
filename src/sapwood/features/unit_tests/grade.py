"""Runs one solution against a suite. Outcomes come from the tester's process or from ours, never from its."""

import builtins
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sapwood.features.unit_tests.inside import program
from sapwood.features.unit_tests.inside.tester import OUTCOME
from sapwood.features.unit_tests.output import same_output
from sapwood.features.unit_tests.suite import Suite
from sapwood.sandbox.process import Process, SandboxError
from sapwood.sandbox.sandbox import Spawn, run_code

_READY_SECONDS = 60.0


@dataclass
class Grade:
    outcomes: list[str | None] = field(default_factory=list)  # for each test, None or why it failed
    lines: int | None = 0  # executed by the solution; None if the count cannot be trusted

    def add_lines(self, count: int | None) -> None:
        self.lines = None if self.lines is None or count is None else self.lines + count

    def fail_up_to(self, tests: int, reason: str) -> None:
        self.outcomes += [reason] * (tests - len(self.outcomes))


@dataclass
class _TimeLimit:
    seconds: float  # left for all the tests, or allowed for each
    per_test: bool = False


def grade(code: str, imports: str, suite: Suite, seconds: float, spawn: Spawn) -> Grade:
    solution = program(("wire", "meter", "candidate"), "serve", code, imports)
    ceded = sorted(suite.wanted & vars(builtins).keys())
    snippets = partial(program, ("wire", "tester"), "run", suite.setup, suite.modules, ceded)
    calls = partial(program, ("wire", "tester", "caller"), "run", suite.function)

    result = _run_tests(solution, snippets, suite.snippets, _TimeLimit(seconds), spawn)
    called = _run_tests(
        solution, calls, [*map(tuple, suite.calls)], _TimeLimit(seconds, per_test=True), spawn
    )
    result.outcomes += called.outcomes
    result.add_lines(called.lines)
    for given, expected in suite.cases:
        run = run_code(program(("meter",), "run_script", code, imports), given, seconds, spawn)
        if run.timed_out:
            result.fail_up_to(len(suite), "timed out")
            break
        log, _, count = run.stderr.rpartition("\n")
        result.add_lines(_count(count))
        if run.exit_code:
            result.outcomes.append(f"exit status {run.exit_code}: {_last_line(log)}")
        else:
            result.outcomes.append(None if same_output(run.stdout, expected) else "wrong output")
    return result


def _run_tests(
    solution: str, tester_for: Callable[[Any], str], tests: Sequence[Any], clock: _TimeLimit, spawn: Spawn
) -> Grade:
    result = Grade()
    while len(result.outcomes) < len(tests):  # a crash fails one test; the rest start afresh
        with spawn() as tester, spawn() as candidate:
            tester.start(tester_for(list(tests[len(result.outcomes) :])))
            candidate.start(solution)
            for process in (tester, candidate):
                if process.read_line(time.monotonic() + _READY_SECONDS) is None:
                    raise SandboxError(f"the harness did not start: {_log(process)}")
            _relay(tester, candidate, result, len(tests), clock)
    return result


def _relay(tester: Process, candidate: Process, result: Grade, tests: int, clock: _TimeLimit) -> None:
    """Carries requests and answers until the tests end or a process does. Adds at least one outcome."""
    asked = answered = set_up = False
    count: int | None = 0
    deadline = time.monotonic() + clock.seconds
    while len(result.outcomes) < tests:
        speaker = tester
        line = tester.read_line(deadline)
        if line and line.startswith(OUTCOME):
            failure = json.loads(line[1:])
            if set_up:
                result.outcomes.append(failure)
            elif failure and not asked:
                raise SandboxError(f"`test_setup_code` failed before the solution ran: {failure}")
            elif failure:
                result.fail_up_to(tests, f"in the set-up code: {failure}")
            set_up = True
            if clock.per_test:
                deadline = time.monotonic() + clock.seconds
            continue
        if line:
            speaker, asked = candidate, True
            candidate.send(line[1:])
            if line := candidate.read_line(deadline):
                reading, _, answer = line.partition(b" ")
                count, answered = _count(reading.decode(errors="replace")), True
                tester.send(answer or b"\n")
                continue
        timed_out = time.monotonic() >= deadline
        if timed_out:
            reason = "timed out"
        elif speaker.stdout_truncated:
            reason = "a value was larger than `sandbox.output_bytes`"
        else:
            reason = f"{'the solution' if speaker is candidate else 'the test'} ended: {_log(speaker)}"
        if not asked and not result.outcomes:
            raise SandboxError(f"the tests failed before the solution ran: {reason}")
        hopeless = timed_out or not (answered and set_up)
        result.fail_up_to(tests if hopeless else len(result.outcomes) + 1, reason)
        break
    result.add_lines(count)
    if not clock.per_test:
        clock.seconds = deadline - time.monotonic()


def _count(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) < 10 else None


def _log(process: Process) -> str:
    return _last_line(process.stderr.decode(errors="replace"))


def _last_line(log: str) -> str:
    return log.strip().rpartition("\n")[2][:300] or "no message"
