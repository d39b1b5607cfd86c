"""Runs pytest in the sandbox or the user's container, and writes each test's outcome to a file, as JSON.

It is sent as source to `python -c`. An outcome is true for a pass, false for a failure and null for a skip.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class OutcomeRecorder:
    """A pytest plugin. It adds a test that must fail, which exposes code that makes every test pass."""

    def __init__(self) -> None:
        self.outcomes: dict[str, bool | None] = {}
        self.canary = ""

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        import pytest

        def fail() -> None:
            raise AssertionError

        if items:
            module = items[-1].getparent(pytest.Module)
            items.append(
                pytest.Function.from_parent(module, name=f"test_{os.urandom(4).hex()}", callobj=fail)
            )
            self.canary = items[-1].nodeid
        self.outcomes.update({item.nodeid: False for item in items})

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self.outcomes[report.nodeid] = None if report.skipped else False

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self.outcomes[report.nodeid] = None if report.skipped else report.passed


def main() -> None:
    sys.path[:] = filter(None, sys.path)  # The project's files must not stand in for pytest's.
    import json

    import pytest

    result, *paths = sys.argv[1:]
    sys.path += [os.getcwd(), os.path.abspath("src")]
    recorder = OutcomeRecorder()
    options = ["-q", "--tb=line", "--rootdir=.", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    pytest.main([*options, *paths], plugins=[recorder])
    if recorder.outcomes.pop(recorder.canary, False):
        print("a test that must fail has passed")
        return
    with open(result, "w") as file:
        json.dump(recorder.outcomes, file)


if __name__ == "__main__":
    main()
