"""What whole commands say of tools, templates and rewards."""

import json

import sapwood
from support import tiny
from support.runs import command, letters, lines, quick_settings

CALL = '<tool_call>{"name": "add", "arguments": %s}</tool_call>'
ADD = {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}, "required": ["a"]}}


def write(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_check_and_the_run_quote_the_commonest_error(models, tmp_path, capsys):
    (tmp_path / "mine.py").write_text('def look(word: str):\n    raise KeyError("no such word")\n')
    write(tmp_path / "rows.jsonl", {"prompt": "Go.", "demonstration": ["<look>a</look>"] * 2})
    (recipe := tmp_path / "recipe.toml").write_text(
        f'model = "{models()}"\nout = "run"\nsteps = 1\ntools = ["mine.py:look"]\nrollout.max_turns = 2\n'
        'rewards.tool_syntax = 1\nalgorithm = { name = "sft", min_reward = 0 }\n'
        'data = { train = "rows.jsonl", eval_fraction = 0 }\n'
    )
    for name in ("check", "train"):
        assert command(name, recipe) == 0
        said = " ".join("".join(capsys.readouterr()).split())
        assert "KeyError: 'no such word'" in said and "ended by rollout.max_turns" in said
    (line,) = lines(tmp_path / "run")
    assert (line["tool_calls"], line["tool_errors"], line["reward"]) == (8, 8, 1)


def test_reasoning_that_the_template_cannot_write_is_warned_of(models, tmp_path):
    talk = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    rows = [{"messages": talk}, {"messages": [talk[0], {**talk[1], "reasoning_content": "c"}]}]
    data = {"train": rows, "eval_fraction": 0}
    run = sapwood.train(model=models(), out=tmp_path / "run", steps=1, data=data, algorithm={"name": "sft"})
    assert any("reasoning is left out" in line["message"] for line in lines(run.path, "warnings.jsonl"))


def test_a_template_that_drops_the_replies_serves_only_one_turn(tmp_path, capsys):
    template = tiny.CHATML.replace("m.content", "m.content if m.role == 'user'")
    model = tiny.save_model(tmp_path / "model", template=template)
    assert command("check", "agent", f"model={model}", f"out={tmp_path / 'run'}") == 2
    assert "leaves out the text of an assistant's message" in " ".join(capsys.readouterr().err.split())
    assert sapwood.train(**quick_settings(model, tmp_path / "run", steps=1)).status == "finished"


def test_score_reads_the_calls_of_written_replies(tmp_path, capsys):
    replies = [CALL % '{"a": 1}', CALL % '{"a": 1}' + CALL % "{}", "No."]
    rows = write(tmp_path / "rows.jsonl", *({"tools": [ADD], "completion": reply} for reply in replies))
    (tmp_path / "recipe.toml").write_text("rewards.tool_syntax = 1\n")
    assert command("score", tmp_path / "recipe.toml", rows) == 0
    assert [json.loads(line)["reward"] for line in capsys.readouterr().out.splitlines()] == [1, 0.5, 0]


def test_a_trl_reward_gets_the_epoch_and_its_columns_as_they_were_written(models, tmp_path):
    seen = set()

    def reward(completions, trainer_state, answers, **columns):
        seen.add((trainer_state.epoch, trainer_state.num_train_epochs, answers[0]))
        return [letters(completion) for completion in completions]

    rows = [{"prompt": f"task {number}", "answers": '["a"]'} for number in range(4)]
    data = {"train": rows, "eval": None, "eval_fraction": 0}
    sapwood.train(**quick_settings(models(), tmp_path / "run", steps=3, data=data, rewards=[reward]))
    assert seen == {(epoch, 2, '["a"]') for epoch in (0, 0.5, 1)}
