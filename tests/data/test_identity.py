"""The hashes in manifests that are already on disk must hold, however much more the readers understand."""

import json

import pytest

import sapwood
from sapwood.data.tasks import DataConfig, load_tasks
from sapwood.errors import BadInput
from support.runs import quick_settings

USER = {"role": "user", "content": "Time?", "tool_calls": None}
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
ROWS = {
    "alpaca": lambda n: {"instruction": f"q{n}", "input": "i", "output": "o", "system": "s"},
    "calls": lambda n: {
        "messages": [USER, CALL, {"role": "tool", "content": f"{n}"}],
        "tools": '[{"name": "f"}]',
    },
    "text": lambda n: {
        "prompt": json.dumps([{"role": "user", "content": f"q{n}"}]),
        "extra_info": '{"a": 1}',
    },
}


@pytest.mark.parametrize(
    ("kind", "train", "held_out"),
    [  # as commit 6b5133c computes them, which decoded and joined nothing
        ("alpaca", "238fa230ec54f95b", "0bdd623d26e053a3"),
        ("calls", "79299f99b7521d0d", "ada49703a03ba534"),
        ("text", "e7c2ea3600910efc", "b64d27953e3fd374"),
    ],
)
def test_rows_keep_their_hash_and_their_side_of_the_split(kind, train, held_out):
    sets = load_tasks(DataConfig(train=[ROWS[kind](n) for n in range(20)]))
    assert [digest[:16] for digest in sets.fingerprint.values()] == [train, held_out]


def test_a_resume_sees_other_prompts_from_the_same_rows(models, tmp_path):
    def train(steps, **data):
        data["train"] = [ROWS["alpaca"](n) for n in range(4)]
        data["eval"] = [ROWS["alpaca"](9)]
        return sapwood.train(**quick_settings(models(), tmp_path, steps=steps, data=data))

    train(1)
    with pytest.raises(BadInput, match="`train` gives other prompts"):
        train(2, prompt="instruction")
    manifest = json.loads((path := tmp_path / "manifest.json").read_text())
    del manifest["reading"]  # as in an older run
    path.write_text(json.dumps(manifest))
    train(2)
    assert json.loads(path.read_text())["steps"] == 2
