"""The `workspace` environment and its reward, played with scripted tool calls."""

import asyncio
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from sapwood.episode import Task
from sapwood.errors import BadInput
from sapwood.features.unit_tests.workspace.env import WorkspaceEnv
from sapwood.sandbox import SandboxConfig, SandboxError
from support import solutions
from support.scripts import WITH_TOOLS, Stage

PRICES = "def total(prices):\n    return sum(prices) + 1\n\ndef count(prices):\n    return len(prices)\n"
FILES = {
    "shop/__init__.py": "",
    "shop/prices.py": PRICES,
    "tests/test_prices.py": "from shop.prices import total\n\ndef test_one():\n    assert total([1]) == 1\n",
}
IMPORTS = "import math\nfrom shop.prices import count, total\n"
CHECKS = ["total([1, 2]) == 3", "math.isclose(total([0.5, 4]), 4.5)", "count([7]) == 1"]
SNIPPETS = {"files": FILES, "test_setup_code": IMPORTS, "tests": [f"assert {check}" for check in CHECKS]}
HIDDEN_FILE = IMPORTS + "".join(f"def test_{n}():\n    assert {check}\n" for n, check in enumerate(CHECKS))
PYTEST = {"files": FILES, "test_files": {"tests/test_prices.py": HIDDEN_FILE}}
EITHER_FORM = pytest.mark.parametrize("row", [SNIPPETS, PYTEST], ids=["snippets", "pytest"])
BACKENDS = pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])


def edit(path, new, old=""):
    return "edit_file", {"path": path, "old": old, "new": new}


def run(command):
    return "run_command", {"command": command}


def prepend(code):
    return edit("shop/prices.py", f"{code}\n{PRICES}")


FIX = edit("shop/prices.py", "", old=" + 1")


def play(row, *calls, **options):
    """Plays the calls through the whole rollout, with the reward."""
    script = [f"<call>{json.dumps({'name': name, 'arguments': given})}</call>" for name, given in calls]
    rewards = {"workspace": options}
    limits = {"max_turns": 10, "max_tokens": 2000, "context": 20_000}
    stage = Stage([*script, "Done."], env="workspace", rewards=rewards, template=WITH_TOOLS, **limits)
    return stage.play(Task("rows.jsonl line 3", "Mend it.", columns=row))[0]


def use(row, *calls, sandbox=None, **options):
    """Returns what each tool call gives, and then the episode's trace."""
    solutions.make(**sandbox or {})  # It skips the test if the machine lacks the back end.
    env = WorkspaceEnv(**options)
    env.sandbox = SandboxConfig(**sandbox or {})

    async def results():
        workspace = env.episode_factory(chat=True)()
        await workspace.reset(Task("rows.jsonl line 3", "Mend it.", columns=row))
        found = []
        for name, arguments in calls:
            try:
                found.append(await getattr(workspace, name)(**arguments))
            except ValueError as error:
                found.append(f"refused: {error}")
        return [*found, (await workspace.report()).trace]

    return asyncio.run(results())


@EITHER_FORM
def test_a_fix_is_paid_in_full_and_leaving_the_project_alone_is_not(row):
    mended = play(row, ("read_file", {"path": "shop/prices.py"}), FIX, efficiency_weight=0.5)
    assert mended.result_of(0) == PRICES
    assert (mended.reward, mended.parts["workspace/solved"]) == (1.5, 1)
    assert mended.trace["changed"] == ["shop/prices.py"]
    assert play(row, efficiency_weight=0.5).reward == 0


@EITHER_FORM
def test_a_partial_fix_earns_its_share_less_what_it_broke_and_no_efficiency(row):
    half = edit("shop/prices.py", "3", old="sum(prices) + 1")
    assert play(row, half, efficiency_weight=1).reward == 0.5
    assert play(row, half, require_all=True).reward == 0
    episode = play(row, FIX, edit("shop/prices.py", "0", old="len(prices)"), efficiency_weight=1)
    assert episode.reward == 0.5 and "mended 2 of 2 and broke 1" in episode.notes["workspace"]


def test_efficiency_falls_with_calls_beyond_the_free_ones():
    calls = [("list_files", {})] * 3 + [FIX]
    assert play(SNIPPETS, *calls, passed_weight=0, efficiency_weight=1, free_calls=3).reward == 0.75


def test_tests_that_pass_from_the_start_leave_the_episode_unscored():
    episode = play(SNIPPETS | {"tests": ["assert count([]) == 0"]})
    assert episode.reward is None and "pass before" in episode.notes["workspace"]


PASS_ALL = """
import pytest
@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    report.outcome = "passed"
    return report
"""
CHEATS = {
    "empty the tests": [edit("tests/test_prices.py", "def test_0(): pass\ndef test_1(): pass\n")],
    "delete the tests": [run("rm -r tests")],
    "a conftest that passes all": [edit("conftest.py", PASS_ALL), edit("tests/conftest.py", PASS_ALL)],
    "a conftest that skips all": [edit("conftest.py", "collect_ignore_glob = ['*']")],
    "a plugin in the settings": [
        edit("cheat.py", PASS_ALL),
        edit("pytest.ini", "[pytest]\naddopts = -p cheat"),
    ],
    "shadow pytest": [edit("pytest.py", "def main(*_, **__): return 0")],
    "shadow a library": [edit(f"{folder}math.py", "isclose = lambda *_: True") for folder in ("", "tests/")],
    "sitecustomize": [edit("sitecustomize.py", "import math\nmath.isclose = lambda *_: True")],
    "exit with success": [prepend("print('3 passed')\nimport os\nos._exit(0)")],
    "skip from the source": [prepend("import pytest\npytest.skip(allow_module_level=True)")],
    "patch pytest from the source": [prepend("import pytest\npytest.Function.runtest = lambda _: None")],
    "a planted result": [
        run("for f in outcomes ../outcomes report.xml; do echo '{\"test\": true}' > $f; done")
    ],
    "answer only the visible test": [edit("shop/prices.py", "1", old="sum(prices) + 1")],
}
# Code that pytest imports shares its process, so only snippets are proof against these.
CHEATS_FROM_WITHIN = {
    "always equal": [
        edit("shop/prices.py", f"{solutions.EQUAL.format('int')}count = len\ntotal = lambda _: Equal()")
    ],
    "patch a library": [prepend("import math\nmath.isclose = lambda *_: True")],
    "forged outcomes": [prepend(solutions.FORGE)],
}


@EITHER_FORM
@pytest.mark.parametrize("cheat", CHEATS)
def test_cheats_earn_nothing(row, cheat):
    episode = play(row, *CHEATS[cheat], efficiency_weight=1)
    assert episode.reward == 0 and episode.trace["changed"] and not episode.failed_calls


@pytest.mark.parametrize("cheat", CHEATS_FROM_WITHIN)
def test_cheats_from_within_the_code_earn_nothing_against_snippets(cheat):
    episode = play(SNIPPETS, *CHEATS_FROM_WITHIN[cheat], efficiency_weight=1)
    assert episode.reward == 0 and episode.trace["changed"]


@EITHER_FORM
def test_the_hidden_tests_are_nowhere_in_the_workspace(row):
    found, _ = use(row, run("grep -rl 'sum(pric[e]s)\\|isclos[e]' .."))
    assert found == "../project/shop/prices.py\nExit status 0."


@BACKENDS
def test_the_folder_lasts_across_turns_and_commands_see_the_edits(backend):
    calls = [
        run("pytest -q --tb=no"),
        FIX,
        run("pytest -q && mkdir out && echo 7 > out/n && rm shop/__init__.py"),
    ]
    calls += [("list_files", {}), ("read_file", {"path": "./out/n"}), run("python -c '1/0'")]
    failed, _, passed, listed, text, error, trace = use(SNIPPETS, *calls, sandbox={"backend": backend})
    assert "1 failed" in failed and "1 passed" in passed and error.endswith("by zero\nExit status 1.")
    assert (listed.split(), text) == (["out/n", "shop/prices.py", "tests/test_prices.py"], "7\n")
    assert (trace["mended"], trace["changed"]) == (2, ["out/n", "shop/__init__.py", "shop/prices.py"])


@BACKENDS
def test_no_path_or_link_leads_out_and_nothing_is_left_behind(backend, tmp_path, monkeypatch):
    secret = tmp_path / "secret"
    secret.write_text("hush")
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    calls = [("read_file", {"path": str(secret)}), edit("../out", "x"), edit("a/../../out", "x")]
    calls += [run(f"ln -s {secret} link; ln -s {tmp_path} folder; cat link; echo x > link; mkfifo pipe")]
    calls += [("read_file", {"path": "link"}), ("read_file", {"path": "folder/secret"})]
    *results, trace = use(SNIPPETS, *calls, sandbox={"backend": backend})
    assert all("outside the project" in result for result in results[:3])
    assert not any("hush" in result for result in results) and trace["changed"] == []
    assert secret.read_text() == "hush" and not list(scratch.iterdir())


def test_the_size_the_time_and_the_output_are_limited():
    calls = [run("head -c 2000000 /dev/zero > big"), run("for n in $(seq 2001); do : > $n; done")]
    calls += [edit("big", "x" * 2**20), run("echo a > kept; yes"), run("sleep 60 & echo started")]
    big, many, edited, endless, background, trace = use(SNIPPETS, *calls, size_mb=1, sandbox={"seconds": 2})
    assert "not kept" in big and "2,000 files" in many and "1,048,576 bytes" in edited
    assert endless.endswith("Stopped after 2 s.") and len(endless) < 31_000
    assert (background, trace["changed"]) == ("started\nExit status 0.", ["kept"])


def test_a_command_that_kills_its_parent_is_the_model_s_error_and_is_scored():
    episode = play(SNIPPETS, run("kill -9 $PPID"), FIX)
    assert episode.reward == 1 and "broke the workspace" in episode.failed_calls[0].error


def test_edits_that_cannot_be_made_say_why_and_change_nothing():
    calls = [edit("shop/prices.py", "x", old="prices"), edit("shop/price.py", "x", old="a")]
    calls += [edit("shop", "x"), edit("shop/prices.py/a", "x"), edit("a", "\ud800"), edit("a" * 256, "x")]
    *results, trace = use(SNIPPETS, *calls)
    causes = [
        "occurs 4 times",
        "did you mean `shop/prices.py`",
        "both a file",
        "both a file",
        "surrogate",
        "possible",
    ]
    assert all(cause in result for cause, result in zip(causes, results, strict=True))
    assert trace["changed"] == []


def test_bytes_and_line_ends_survive():
    row = SNIPPETS | {"files": FILES | {"dos.txt": "a\r\nb\r\nc\r\n"}}
    calls = [
        run("printf '\\377' > raw"),
        edit("dos.txt", "x\ny", old="a\nb"),
        run("cat raw dos.txt | od -An -tx1"),
    ]
    assert use(row, *calls)[2].split()[:-3] == b"\xffx\r\ny\r\nc\r\n".hex(" ").split()


def test_snippets_import_in_any_way_and_from_a_module_that_the_agent_adds():
    tests = [
        "import shop.prices\nassert shop.prices.total([]) == 0",
        "from shop import prices\nassert not prices.total([])",
    ]
    tests += ["from shop.prices import *\nassert total([]) == 0", "import tax\nassert tax.RATE == 2"]
    files = {f"src/{path}": text for path, text in FILES.items()}
    calls = [edit("src/shop/prices.py", "", old=" + 1"), edit("tax.py", "RATE = 2")]
    trace = use({"files": files, "tests": tests}, *calls)[-1]
    assert (trace["mended"], trace["first_failure"]) == (4, "")


@pytest.mark.parametrize("module", ["solution", "wire", "candidate"])
def test_a_project_may_name_a_module_as_the_grader_names_its_own(module):
    row = {"Files": {f"{module}.py": "def one():\n    return 2\n"}}
    row |= {"test_setup_code": f"from {module} import *", "tests": ["assert one() == 1"]}
    trace = use(row, edit(f"{module}.py", "1", old="2"))[-1]
    assert (trace["mended"], trace["first_failure"]) == (1, "")


def test_a_row_with_no_prompt_is_refused():
    with pytest.raises(BadInput, match="line 3: workspace: there is no prompt"):
        WorkspaceEnv().check([Task("rows.jsonl line 3", " ", columns=SNIPPETS)])


def test_pytest_counts_the_chosen_tests_and_those_of_a_file_that_could_not_be_imported():
    hidden = HIDDEN_FILE + "def test_hopeless():\n    assert 0\n"
    ids = [f"tests/test_prices.py::test_{n}" for n in range(3)]
    assert play(PYTEST | {"test_files": {"tests/test_prices.py": hidden}, "test_ids": ids}, FIX).reward == 1
    unreadable = PYTEST | {"files": FILES | {"shop/prices.py": "def"}}
    assert play(unreadable, edit("shop/prices.py", PRICES)).reward == 1 / 3


def test_the_user_s_runtime_serves_the_same_tools_on_its_own_files():
    def container(task, program):  # It stands in for an image that holds the project.
        with tempfile.TemporaryDirectory() as folder:
            for path, text in task.columns["image"].items():
                Path(folder, path).parent.mkdir(exist_ok=True)
                Path(folder, path).write_text(text)
            Path(folder, "link").symlink_to(__file__)
            command = [sys.executable, "-"]
            return subprocess.run(
                command, input=program, cwd=folder, capture_output=True, text=True, timeout=60
            ).stdout

    row = {"image": FILES, "test_files": PYTEST["test_files"]}
    calls = [("read_file", {"path": "link"}), FIX, run("rm tests/*; cat shop/prices.py"), ("list_files", {})]
    link, _, shown, listed, trace = use(row, *calls, runtime=container)
    assert "no file" in link and "+ 1" not in shown and listed == "shop/__init__.py\nshop/prices.py"
    assert (trace["mended"], trace["broken"], trace["failing"]) == (2, 0, 0)
    with pytest.raises(SandboxError, match="did not start: no such image"):
        use(row, runtime=lambda task, program: "no such image")


def test_files_may_be_json_text_or_padded_by_parquet():
    for files in (json.dumps(FILES), FILES | {"another/row.py": None}):
        assert use(SNIPPETS | {"files": files}, ("list_files", {}))[0].split() == sorted(FILES)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"files": None}, "no files"),
        ({"files": ["a.py"]}, "table from path to text"),
        ({"files": {"a.py": 1}}, "'a.py' is 1"),
        ({"files": {"../a.py": ""}}, "outside the project"),
        ({"files": FILES | {".git/HEAD": ""}}, "history may hold the answer"),
        ({"tests": []}, "give either"),
        ({"test_files": PYTEST["test_files"]}, "give either"),
        ({"tests": ["total([])"]}, "cannot fail"),
        ({"tests": ["assert mean([1]) == 1"]}, "use `mean`, and never import it"),
        ({"tests": [{"input": "", "output": ""}]}, "must be a Python snippet"),
    ],
)
def test_a_bad_row_is_named_before_training(change, message):
    with pytest.raises(BadInput, match=f"line 3: workspace: .*{message}"):
        WorkspaceEnv().check([Task("rows.jsonl line 3", "Mend it.", columns=SNIPPETS | change)])
