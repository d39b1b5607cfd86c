"""The bundled recipes and the examples, on a tiny model."""

import asyncio
import json
import runpy
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
from safetensors.torch import load_file

import sapwood
from sapwood import recipes
from sapwood.config import reading
from sapwood.config.reading import read_recipe
from sapwood.recipes import agent, code_tasks, quickstart
from sapwood.trainer.task_sets import read_tasks
from support.runs import exported, lines
from support.scoring import rewards_of
from support.scripts import Stage, play

ROOT = Path(__file__).parents[2]
SMALL = {"steps": 1, "rollout": {"prompts": 1, "group_size": 2, "max_tokens": 4}}
# The other bundled recipes have their own tests.
REWARDS = {"agent": "math", "code": "unit_tests", "gsm8k": "math", "qa": "f1", "quickstart": "right_call"}
OWN_ROWS = {
    "gsm8k": [{"question": f"What is {n} + 1?", "answer": f"{n} + 1\n#### {n + 1}"} for n in range(40)],
    "qa": [{"context": f"It is {n}.", "question": "What?", "answers": {"text": [str(n)]}} for n in range(40)],
}


def checksum(completion):
    return zlib.crc32(str(completion).encode()) / 2**32


@pytest.mark.parametrize("name", REWARDS)
def test_it_trains(name, models, tmp_path):
    data = {"eval_limit": 2} | ({"train": OWN_ROWS[name]} if name in OWN_ROWS else {})
    # A random model earns nothing from the recipe's reward, so a second one gives the step a gradient.
    rewards = {**read_recipe(name).rewards, checksum: 1.0}
    run = sapwood.train(name, model=models(), out=tmp_path / "run", data=data, rewards=rewards, **SMALL)
    (line,) = lines(run.path)
    assert (run.status, line["unscored"], line["optimizer_steps"]) == ("finished", 0, 1)
    assert line["parts"][REWARDS[name]] == 0 and line["grad_norm"] > 0
    assert [
        (one["step"], one["count"]) for one in lines(run.path, "evals.jsonl") if one["set"] == "held_out"
    ] == [(0, 2), (1, 2)]
    start = load_file(Path(models(), "model.safetensors"))
    assert any(not weight.equal(start[key]) for key, weight in exported(run.path).items())


@pytest.mark.parametrize(
    ("name", "right_reply"),
    [
        ("agent", "The answer is {answer}."),
        ("code", "```python\n{code}\n```"),
        ("gsm8k", "{answer}"),
        ("qa", "{answers[text][0]}"),
        ("quickstart", "calc({answer} + 0)"),
    ],
)
def test_its_reward_tells_a_right_reply_from_a_wrong_one(name, right_reply):
    recipe = read_recipe(name, data=OWN_ROWS[name]) if name in OWN_ROWS else read_recipe(name)
    task = read_tasks(recipe).train[0]
    replies = [right_reply.format(**task.columns), "I do not know."]
    assert rewards_of(recipe.rewards, *replies, task=task) == pytest.approx([1, 0])


@pytest.mark.parametrize("name", ["quickstart", "agent", "code"])
def test_no_generated_held_out_task_is_trained_on(name):
    tasks = read_tasks(read_recipe(name))
    trained = {task.messages[-1]["content"] for task in tasks.train}
    assert trained and "held_out" in tasks.held_out
    for held_out in tasks.held_out.values():
        assert len(held_out) == 100 and not trained & {task.messages[-1]["content"] for task in held_out}


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        ("calc(3 * (2 + 2))", 1),
        ("So: calc(24 / 2).", 1),
        ("12", 0),
        ("calc(1) calc(12)", 0),
        ("calc(1/0)", 0),
    ],
)
def test_the_quickstart_reward(reply, reward):
    assert quickstart.right_call(reply, "12") == reward


def test_the_agents_questions_can_be_answered_with_its_tool():
    for row in agent.generate(3, seed=1):
        (template,) = (
            kind.format(**dict(zip("abc", order, strict=False)))
            for kind, wordings in agent.KINDS.items()
            for order in [numbers_in(row["question"])]
            if any(
                wording.format(**dict(zip("abc", order, strict=True))) == row["question"]
                for wording in wordings
            )
        )
        episode = play([f"<python>print({template})</python>", "done"], tools=["python"])
        assert episode.completion[1]["content"] == row["answer"]


def numbers_in(question):
    """The generator's three numbers have four, three and two digits."""
    found = {len(word): word for word in "".join(c if c.isdigit() else " " for c in question).split()}
    return [found.get(digits, "0") for digits in (4, 3, 2)]


def test_every_kind_of_code_task_passes_with_its_reference_and_not_with_the_identity():
    rows = {row["text"]: row for row in code_tasks.tasks()}.values()
    assert len(rows) == 5 * len(code_tasks.KINDS)  # each with the numbers 2 to 6
    for row in rows:
        tests = "\n".join(row["test_list"])
        exec(f"{row['code']}\n{tests}", {})
        with pytest.raises(AssertionError):
            exec(f"{row['code'].splitlines()[0]} return xs\n{tests}", {})


def test_the_hints_of_the_example_environment_lead_to_every_number_in_four_guesses():
    game = runpy.run_path(str(ROOT / "examples/guess_number.py"))["GuessNumber"]()

    async def bisect(seed):
        await game.reset(sapwood.Task("row 1", "", seed=seed))
        low, high = 1, 9
        for _ in range(4):
            guess = (low + high) // 2
            step = await game.step({"content": f"I say {guess}."})
            if step.done:
                return guess
            low, high = {"Higher.": (guess + 1, high), "Lower.": (low, guess - 1)}[step.observation]
        return None

    assert {asyncio.run(bisect(seed)) for seed in range(60)} == set(range(1, 10))


def test_the_example_environment_pays_for_the_number_and_charges_for_a_reply_without_one():
    path = ROOT / "examples/guess_number.py"
    stage = Stage(["no", *"123456789"], env=runpy.run_path(str(path))["GuessNumber"], max_turns=10)
    (episode,) = stage.play()
    assert episode.reward == pytest.approx(0.9) and episode.parts == {"format": -0.1, "found": 1, "env": 0}


def test_the_example_that_joins_passages(tmp_path):
    (tmp_path / "questions").write_text('{"question": "Q", "gold_ids": ["b"]}\n')
    (tmp_path / "corpus").write_text('{"id": "a", "text": "A"}\n{"id": "b", "text": "B\u2028C"}\n', "utf-8")
    command = [sys.executable, ROOT / "examples/join_passages.py", "questions", "corpus"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True, timeout=60).stdout
    assert json.loads(printed)["context"] == "B\u2028C"


def test_the_card_has_the_prompt_and_entropy_alone_makes_no_update(models, tmp_path, capsys):
    settings = {"data": {"eval_limit": 2}, "algorithm": {"entropy": 0.05}, **SMALL}
    run = sapwood.train("quickstart", model=models(), out=tmp_path / "run", **settings)
    card = (run.model_path / "README.md").read_text()
    assert '{"role": "assistant", "content": "calc(9 - 4)"}' in card and "Write one calculator call" in card
    assert "(no update)" in capsys.readouterr().err


def test_a_run_of_an_earlier_quickstart_resumes_as_it_began(models, tmp_path, monkeypatch):
    settings = {"model": models(), "out": tmp_path / "run", "data": {"eval_limit": 2}, **SMALL}
    (earlier,) = recipes.earlier_versions("quickstart")
    with monkeypatch.context() as patch:  # The earlier release had that text in the bundled file.
        read_toml = reading._read_toml
        patch.setattr(reading, "_read_toml", lambda path: read_toml(earlier))
        sapwood.train("quickstart", **settings)
    assert sapwood.train("quickstart", **settings | {"steps": 2}).summary["steps"] == 2
    assert read_recipe("quickstart", out=tmp_path / "run").optimizer.name == "adamw"
    assert read_recipe("quickstart", out=tmp_path / "new").optimizer.name == "muon"
