"""Runs one solution against a test suite, in the sandbox.

The tests run in a "tester" process and the solution in a "candidate" process, and this module relays messages
between them. The candidate never reports an outcome, so a solution cannot fake a pass.
"""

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
    """How a solution did on each test, and how many lines it executed."""

    outcomes: list[str | None] = field(default_factory=list)  # Each is None for a pass, or why it failed.
    lines: int | None = 0  # This is None if the count cannot be trusted.

    def add_lines(self, count: int | None) -> None:
        self.lines = None if self.lines is None or count is None else self.lines + count

    def fail_up_to(self, test_count: int, reason: str) -> None:
        """Records failures until there are `test_count` outcomes."""
        while len(self.outcomes) < test_count:
            self.outcomes.append(reason)


@dataclass
class _TimeLimit:
    """The seconds that are left for all remaining tests or, with `per_test`, allowed for each one."""

    seconds: float
    per_test: bool = False


def grade(code: str, imports: str, suite: Suite, seconds: float, spawn: Spawn) -> Grade:
    """Runs the suite's snippets, calls and stdin cases, in that order. `imports` runs before `code`.

    The snippets share `seconds`, while each call and each case has that long to itself.
    """
    solution = program(("wire", "meter", "candidate"), "serve", code, imports)
    overridden_built_ins = sorted(suite.wanted & vars(builtins).keys())
    snippet_tester = partial(
        program, ("wire", "tester"), "run", suite.setup, suite.modules, overridden_built_ins, suite.project
    )
    call_tester = partial(program, ("wire", "tester", "caller"), "run", suite.function)

    result = _run_tests(solution, snippet_tester, suite.snippets, _TimeLimit(seconds), spawn)
    calls = [tuple(call) for call in suite.calls]  # The sandbox gets their repr, and has no CallTest.
    call_result = _run_tests(solution, call_tester, calls, _TimeLimit(seconds, per_test=True), spawn)
    result.outcomes += call_result.outcomes
    result.add_lines(call_result.lines)
    for stdin, expected in suite.cases:
        run = run_code(program(("meter",), "run_script", code, imports), stdin, seconds, spawn)
        if run.timed_out:
            result.fail_up_to(len(suite), "timed out")
            break
        log, _, count = run.stderr.rpartition("\n")
        result.add_lines(_read_line_count(count))
        if run.exit_code:
            result.outcomes.append(f"exit status {run.exit_code}: {_last_line(log)}")
        else:
            result.outcomes.append(None if same_output(run.stdout, expected) else "wrong output")
    return result


def _run_tests(
    solution: str, tester_for: Callable[[Any], str], tests: Sequence[Any], limit: _TimeLimit, spawn: Spawn
) -> Grade:
    """Runs tests against the solution. `tester_for` returns the tester's program for a list of tests."""
    result = Grade()
    while len(result.outcomes) < len(tests):  # A crash fails one test, and the rest get new processes.
        with spawn() as tester, spawn() as candidate:
            tester.start(tester_for(list(tests[len(result.outcomes) :])))
            candidate.start(solution)
            for process in (tester, candidate):
                if process.read_line(time.monotonic() + _READY_SECONDS) is None:
                    raise SandboxError(f"the harness did not start: {_last_stderr_line(process)}")
            _relay(tester, candidate, result, len(tests), limit)
    return result


def _relay(tester: Process, candidate: Process, result: Grade, test_count: int, limit: _TimeLimit) -> None:
    """Passes the tester's requests to the candidate and the answers back, and records the outcomes.

    It returns when the tests end, time runs out or a process dies, and it adds at least one outcome.
    """
    solution_was_asked = solution_answered = is_set_up = False
    line_count: int | None = 0
    deadline = time.monotonic() + limit.seconds
    while len(result.outcomes) < test_count:
        awaited = tester
        line = tester.read_line(deadline)
        if line and line.startswith(OUTCOME):
            failure = json.loads(line[1:])
            if is_set_up:  # The first outcome is that of the set-up code.
                result.outcomes.append(failure)
            elif failure and not solution_was_asked:
                raise SandboxError(f"`test_setup_code` failed before the solution ran: {failure}")
            elif failure:
                result.fail_up_to(test_count, f"in the set-up code: {failure}")
            is_set_up = True
            if limit.per_test:
                deadline = time.monotonic() + limit.seconds
            continue
        if line:
            awaited = candidate
            solution_was_asked = True
            candidate.send(line[1:])
            if line := candidate.read_line(deadline):
                count_text, _, answer = line.partition(b" ")
                line_count = _read_line_count(count_text.decode(errors="replace"))
                solution_answered = True
                tester.send(answer or b"\n")
                continue
        # The awaited process gave no line, so this pair of processes is finished.
        timed_out = time.monotonic() >= deadline
        if timed_out:
            reason = "timed out"
        elif awaited.stdout_truncated:
            reason = "a value was larger than `sandbox.output_bytes`"
        else:
            culprit = "the solution" if awaited is candidate else "the test"
            reason = f"{culprit} ended: {_last_stderr_line(awaited)}"
        if not solution_was_asked and not result.outcomes:
            raise SandboxError(f"the tests failed before the solution ran: {reason}")
        rest_would_fail = timed_out or not (solution_answered and is_set_up)
        result.fail_up_to(test_count if rest_would_fail else len(result.outcomes) + 1, reason)
        break
    result.add_lines(line_count)
    if not limit.per_test:
        limit.seconds = deadline - time.monotonic()


def _read_line_count(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) < 10 else None


def _last_stderr_line(process: Process) -> str:
    return _last_line(process.stderr.decode(errors="replace"))


def _last_line(log: str) -> str:
    return log.strip().rpartition("\n")[2][:300] or "no message"
