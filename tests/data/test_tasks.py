import json
import random
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sapwood.data.json_rows import DECODER
from sapwood.data.prompts import unwrapped_prompt
from sapwood.data.tasks import DataConfig, load_tasks, to_task
from sapwood.errors import BadInput
from sapwood.settings import parse

USER, REPLY = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
SYSTEM = {"role": "system", "content": "s"}


def task_of(row, **options):
    return to_task("here", row, DataConfig(**options))


def sums(count):
    return [{"question": f"{n} + 1?", "answer": n + 1, "family": n // 10} for n in range(count)]


def prompts(tasks):
    return {task.prompt for task in tasks}


@pytest.mark.parametrize(
    ("row", "options", "prompt", "answer"),
    [
        ({"Question": "q", "Final Answer": 0}, {}, "q", 0),
        ({"problem": "q", "solution": "long", "answer": "a"}, {}, "q", "a"),
        ({"prompt": None, "text": "q"}, {}, "q", None),
        ({"prompt": [USER], "reward_model": {"ground_truth": "a"}}, {}, [USER], "a"),
        ({"messages": [SYSTEM, USER, REPLY]}, {}, [SYSTEM, USER], "a"),
        ({"messages": [{"role": "User", "content": [{"type": "text", "text": "q"}]}]}, {}, [USER], None),
        ({"x": "q", "y": {"z": ["a"]}}, {"prompt": "x", "answer": "y.z[0]"}, "q", "a"),
        ({"messages": [USER]}, {"system": "s"}, [SYSTEM, USER], None),
    ],
)
def test_schemas(row, options, prompt, answer):
    before = json.dumps(row)
    task = task_of(row, **options)
    assert (task.prompt, task.answer, json.dumps(task.columns)) == (prompt, answer, before)


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (r"{q} Use \boxed{} or \boxed{answer}.", r"{n} Use \boxed{} or \boxed{answer}."),
        (r"{n} in \boxed{{}}, \sqrt{{{n}}}", r"1.50 in \boxed{}, \sqrt{1.50}"),
        (
            r"{n} \frac{a}{b} \frac{1}{\sqrt{2}} x^{k} x^{n}",
            r"1.50 \frac{a}{b} \frac{1}{\sqrt{2}} x^{k} x^1.50",
        ),
        ('{"a": {"b": {n}}}', '{"a": {"b": 1.50}}'),
        ('{{"a": {{"b": {n}}}}} {{q}}', '{"a": {"b": 1.50}} {q}'),
        ("{m.list[0]} {m[list][1]} {m.list} {n:.3f}", '1e3 é [1e3, "é"] 1.500'),
        (r"a\n{n}", r"a\n1.50"),
    ],
)
def test_templates(template, text):
    row = DECODER.decode('{"q": "{n}", "n": 1.50, "answer": 9, "m": {"list": [1e3, "é"]}}')
    assert task_of(row, prompt=template).prompt == text


def test_system_and_examples_come_before_the_prompt():
    task = task_of({"prompt": "mine"}, system="s", examples=[{"user": "q", "assistant": "a"}])
    assert task.prompt == [SYSTEM, USER, REPLY, {"role": "user", "content": "mine"}]
    assert unwrapped_prompt(task) == "mine"


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"q": "a"}, {}, "row 1: no prompt .* the row has: q"),
        ({"question": "a"}, {"prompt": "qestion"}, "did you mean `question`"),
        ({"question": "a"}, {"prompt": "Q: {qestion}"}, "did you mean `question`"),
        ({"question": "a", "c": None}, {"prompt": "{c} {question}"}, "has no value"),
        ({"question": "a", "gold": 1}, {"answer": "gld"}, "did you mean `gold`"),
        ({"question": None}, {}, r"\(`question`\) is empty"),
        ({"question": " "}, {}, "is empty"),
        ({"question": "\ud83d"}, {}, "half of a character"),
        ({"messages": [REPLY]}, {}, "nothing to reply to"),
        ({"messages": ["hi"]}, {}, "message 1 must be an object"),
        ({"messages": [{"role": "usr", "content": "a"}]}, {}, "did you mean `user`"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, {}, "other than text"),
        ({"messages": [SYSTEM, USER]}, {"system": "t"}, "its own system message"),
        ({"question": "a"}, {}, "nothing can be held out"),
        ({"question": "a"}, {"split_by": "topic"}, "no value for `topic`"),
        ({"question": "a"}, {"chat": False, "system": "s"}, "need chat = true"),
        ({"question": "a"}, {"eval": ["b"], "eval_fraction": 0.3}, "no effect"),
        ({"question": "a"}, {"eval": []}, "data.eval: .* no rows"),
        ({"question": "a"}, {"extra_eval": {"train": ["b"]}}, "is taken"),
    ],
)
def test_bad_input(row, options, message):
    with pytest.raises(BadInput, match=message):
        load_tasks(parse(DataConfig, {"train": [row], **options}, "data"))


def test_a_row_to_be_scored_needs_no_prompt():
    task = to_task("here", {"completion": "4", "answer": 4}, DataConfig(prompt="{q}"), need_prompt=False)
    assert (task.prompt, task.answer) == ("", 4)


@pytest.mark.parametrize(
    ("count", "options", "held"), [(100, {}, 10), (3, {}, 1), (900, {"eval_limit": 20}, 20)]
)
def test_the_split_loses_nothing_and_ignores_order(count, options, held):
    sets = load_tasks(DataConfig(train=sums(count), **options))
    assert (len(sets.held_out["held_out"]), len(sets.train), sets.warnings) == (held, count - held, [])
    shuffled = load_tasks(DataConfig(train=random.Random(0).sample(sums(count), count), **options))
    assert prompts(shuffled.train) == prompts(sets.train)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30))), st.floats(0.01, 0.99))
def test_neither_prompts_nor_families_straddle_the_split(pairs, fraction):
    rows = [{"prompt": f"p{prompt}", "family": family} for prompt, family in [*pairs, (-1, -1), (-2, -2)]]
    sets = load_tasks(DataConfig(train=rows, split_by="family", eval_fraction=fraction))
    for column in ("prompt", "family"):
        train, held = (
            {task.columns[column] for task in side} for side in (sets.train, *sets.held_out.values())
        )
        assert train and held and not train & held


def test_a_large_evaluation_set_is_sampled_throughout():
    sets = load_tasks(DataConfig(train=["x"], eval=sums(1000), eval_limit=100, extra_eval={"hard": ["y"]}))
    families = [task.columns["family"] for task in sets.held_out["held_out"]]
    assert len(families) == 100 and {family // 10 for family in families} == set(range(10))
    assert list(sets.fingerprint) == ["train", "held_out", "hard"]
    assert load_tasks(DataConfig(train=["x"], eval=["y"], eval_fraction=0)).held_out == {}


def test_overlap_is_reported_with_both_places():
    (warning,) = load_tasks(DataConfig(train=["a", "Two  words"], eval=["two words", "c"])).warnings
    assert "(1 of 2)" in warning and "data.eval row 1 (at data.train row 2)" in warning


@pytest.mark.parametrize(
    ("prompt", "hint"), [(None, "does not see `context`"), (r"{question} \bar{context}", "stays as")]
)
def test_a_column_that_the_model_will_not_see_is_reported(prompt, hint):
    config = DataConfig(train=[{"question": "q", "context": "c"}], prompt=prompt, eval_fraction=0)
    assert hint in load_tasks(config).warnings[0]


def test_fingerprints_follow_content_and_not_place_or_process(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps(sums(20)))
    script = (
        "import sys, sapwood.data.tasks as t, sapwood.rewards.scorer, sapwood.rewards.math.reward;"
        "print(t.load_tasks(t.DataConfig(train=sys.argv[1])).fingerprint,"
        "{'torch', 'transformers'} & {*sys.modules})"
    )
    rows = sums(20)
    first = load_tasks(DataConfig(train=rows)).fingerprint
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == f"{first} set()\n"
    rows[0]["family"] = 99
    second = load_tasks(DataConfig(train=rows)).fingerprint
    assert sum(first[name] != second[name] for name in first) == 1
