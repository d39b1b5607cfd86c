"""Runs the docs' recipes, commands and Python as they are written, in the order of each page.

Two things differ from a user's machine: the hub gives a tiny random model for every name, and each run is
cut to a few rows and one small step. A recipe that needs a server or a cluster is only read. An example whose
first line is a comment with a file name is saved under that name, for the page's later commands to use.
"""

import io
import json
import re
import shlex
import shutil
import tomllib
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

import pytest
import tomli_w
import torch

import sapwood
from sapwood.cli import chat
from sapwood.config import reading
from sapwood.data import tasks
from sapwood.data.files import read_rows
from sapwood.features.openenv.serving.server import Server
from sapwood.recipes import memory, repair
from sapwood.utils import pretrained
from sapwood.viewer.server import Viewer
from support import masked
from support.pages import PAGES, ROOT, examples
from support.runs import command

SUMS = [{"question": f"What is {n} + 1?", "answer": str(n + 1), "context": f"Of {n}."} for n in range(20)]
FILES = {
    "train.jsonl": [row | {"answers": [row["answer"]]} for row in SUMS],
    "tasks.jsonl": [row | {"kind": "sum"} for row in SUMS],
    "questions.jsonl": [row | {"gold_ids": ["0"]} for row in SUMS],
    "corpus.jsonl": [{"id": "0", "text": "One and one make two."}],
    "talks.jsonl": list(memory.quizzes(2, 3, 0, 20, "docs")),
    "problems.jsonl": [{"prompt": f"Write f: {n}.", "tests": [f"assert f() == {n}"]} for n in range(20)],
    "rows.jsonl": [
        row
        | {
            "kind": "sum",
            "tools": [{"name": f"f{n}"}],
            "answer": [{"name": f"f{n}", "arguments": {}}][: n % 2],
        }
        for n, row in enumerate(SUMS)
    ],
    "projects.jsonl": repair.generate(20, slice(None), seed=0),
    "e2e.jsonl": [{"triples": [["a", "b", "c" * n]], "reference": "a b c"} for n in range(1, 20)],
}
# What a page's fragment of a recipe is added to.
USUAL = {"model": "a/model", "data": {"train": "tasks.jsonl"}, "rewards": {"math": 1.0}}
SEARCH = {
    "model": "a/model",
    "env": "search",
    "env_options": {"corpus": "corpus.jsonl"},
    "data": {"train": "questions.jsonl"},
    "rewards": {"search": 1.0},
    "teacher": {"function": "rewards.py:rewrite"},
}
NEEDS_MORE = re.compile(r"http://|\bcluster\b|\bengine\b|\bwandb\b")
FILE_NAME = re.compile(r"# (\w+\.(?:py|toml))\n")
# The runs that a page's examples take for granted.
EARLIER_RUNS = {"viewer.md": ("sums", "muon", "adamw"), "evaluation.md": ("recipe",)}


def shrunk(table):
    """In place, and so that doing it twice changes nothing."""
    for part in (table, *table.get("stages", ())):
        part.pop("epochs", None)
        part["steps"] = 1
        rollout = part.setdefault("rollout", {})
        largest_group = 4 if part.get("data", {}).get("sampling") == "adaptive" else 2
        rollout |= {"prompts": 2, "group_size": min(rollout.get("group_size", 2), largest_group)}
    table.setdefault("data", {})["eval_limit"] = 2
    if table.get("policy") not in ("control", "diffusion"):
        table["rollout"]["max_tokens"] = 4
    return table


@pytest.fixture
def user(tmp_path, monkeypatch, models):
    """A folder with the files that the pages name. Gives the names that their Python takes for granted."""
    for name, rows in FILES.items():
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "rewards.py").write_text(
        # It differs between random replies, and is highest for a number, as the rows' answers are.
        "def polite(completion): return 99 * completion.isdigit() + len(set(completion))\n"
        "def rewrite(question, rounds): return 'one'\n"
    )
    (tmp_path / "recipe.toml").write_text(tomli_w.dumps(USUAL | {"rewards": {"rewards.py:polite": 1.0}}))
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    causal, parse = models(max_position_embeddings=4096), reading.parse
    monkeypatch.setattr(
        pretrained,
        "snapshot_download",
        lambda name, **_: masked.save_model(tmp_path / "masked") if "BERT" in name else causal,
    )
    monkeypatch.setattr(reading, "parse", lambda kind, table, place: parse(kind, shrunk(table), place))
    monkeypatch.setattr(tasks, "read_rows", lambda *source: islice(read_rows(*source), 40))
    monkeypatch.setattr(Viewer, "serve_forever", lambda viewer: viewer.answer("/runs/0/overview")[1])
    batches = [(torch.randn(4, 2), torch.randn(4, 1))] * 3
    given = {"name": "a/model", "rows": SUMS, "model": torch.nn.Linear(2, 1), "batches": batches}
    return given | {"sapwood": sapwood, "torch": torch}


def run_recipe(page, text, number):
    base = SEARCH if page.name == "search.md" else USUAL
    table = tomllib.loads(text)
    is_whole = "model" in table and ("data" in table or "env" in table)
    whole = table if is_whole else base | table
    path = Path(f"example{number}.toml")
    path.write_text(tomli_w.dumps(whole))
    if NEEDS_MORE.search(text):
        reading.read_recipe(path).each_stage()
    else:
        assert command("train", path) == 0, text


def run_check(words, capsys):
    """The check must pass, unless a random model cannot earn the reward: then that is its only problem."""
    capsys.readouterr()
    status = command("check", *words)
    report = capsys.readouterr().out
    problems = re.findall(r"^problem +(.*)", report, re.M)
    if any(name.endswith(":polite") for name in reading.read_recipe(words[0], words[1:]).rewards):
        assert (status, problems) == (0, []), report
    else:
        assert (status, len(problems)) == (1, 1) and problems[0].startswith("Signal: 0 of"), report
    assert "Sampler and learner agree" in report


def run_command(line, monkeypatch, capsys):
    name, *words = shlex.split(line, comments=True)[1:]
    if NEEDS_MORE.search(line):
        reading.read_recipe(words[0], words[1:])
    elif name == "serve":
        with monkeypatch.context() as patch:
            patch.setattr(Server, "run", lambda server, run=Server.run: server.stop() or run(server))
            assert command(name, *words, "--port", 0) == 130, line
    elif name == "chat":
        with monkeypatch.context() as patch:
            patch.setattr("sys.stdin", io.StringIO("Hello\n"))
            patch.setattr(chat, "_serve_until_interrupted", lambda background: None)
            assert command(name, *(word.replace("8000", "0") for word in words)) == 0, line
    elif name == "check":
        run_check(words, capsys)
    else:
        assert command(name, *words) == 0, line


def run_python(code, names):
    with ExitStack() as stack:
        if "GenericEnvClient" in code:
            from support.openenv_servers import served

            code = code.replace("http://127.0.0.1:8000", stack.enter_context(served("optimizer")))
        exec(code, names)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page)], ids=lambda page: str(page.relative_to(ROOT))
)
def test_examples(page, user, monkeypatch, capsys):
    for out in EARLIER_RUNS.get(page.name, ()):
        sapwood.train("recipe.toml", out=f"runs/{out}")
    for number, (language, code) in enumerate(examples(page)):
        if named := FILE_NAME.match(code):
            Path(named[1]).write_text(code)
        elif language == "toml":
            run_recipe(page, code, number)
        elif language == "python":
            run_python(code, user)
        for line in re.findall(r"^sapwood .*", code, re.M) if language == "sh" else ():
            run_command(line, monkeypatch, capsys)
