"""The recipe `repair` and its generated faults."""

import json
import re

import pytest

from sapwood.recipes import repair
from support import runs

SETS = (repair.projects, repair.validation, repair.held_out)


def outcomes(code, tests):
    names = {}
    exec(code, names)
    return [eval(test.removeprefix("assert "), names) for test in tests]


@pytest.mark.parametrize("rows", SETS)
def test_the_fault_fails_two_tests_and_the_right_function_passes_all(rows):
    for row in rows():
        module = row["test_setup_code"].split()[1]
        code = row["files"][f"{module}.py"]
        signature = re.match(r"def (.*):", code)[1]
        assert outcomes(code, row["tests"]).count(False) >= 2
        assert all(outcomes(f"def {signature}: return {repair.FUNCTIONS[signature]}", row["tests"]))


def test_no_two_sets_share_a_function():
    names = [
        {re.match(r"def (\w+)", code)[1] for row in rows() for code in row["files"].values()} for rows in SETS
    ]
    assert sum(map(len, names)) == len(set().union(*names)) == len(repair.FUNCTIONS)


def test_a_line_that_occurs_twice_is_mended_by_writing_the_whole_file():
    edit = repair.demonstration("a.py", "x = 1\nx = 1\n", "x = 1\nx = 2\n")[1]
    assert '"old": "", "new": "x = 1\\nx = 2\\n"' in edit


def test_it_trains_with_no_files_and_logs_each_tier_and_every_demonstration_earns_full_marks(
    models, tmp_path
):
    small = [f"stages.{stage}.{key}" for stage in ("warm", "rl") for key in ("steps=1", "rollout.prompts=3")]
    small += ["stages.rl.rollout.group_size=2", "rollout.max_tokens=4", "data.eval_limit=2"]
    runs.command(
        "train", "repair", f"model={models(max_position_embeddings=8192)}", f"out={tmp_path}", *small
    )
    assert [line.get("kept") for line in runs.lines(tmp_path)] == [1.0, None]
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "finished"
    logged = json.dumps(runs.lines(tmp_path)[-1])  # The step of RL.
    assert all(f'"{part}"' in logged for part in ("tool_syntax", "workspace/passed", "workspace/efficiency"))
