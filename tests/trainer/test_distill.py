"""Whole runs of on-policy distillation."""

import json
import shutil

import pytest
import torch

import sapwood
from sapwood.models import policy
from sapwood.models.teacher import TeacherModel
from support import runs, tiny
from support.outside import TOOLS, openai_client, say


@pytest.fixture
def distilling(models, settings_for):
    def settings(algorithm=None, **changes):
        algorithm = {"name": "distill", **(algorithm or {"teacher": models(seed=1)})}
        return settings_for(algorithm=algorithm, **{"rewards": {}} | changes)

    return settings


@pytest.fixture
def seen_by_teacher(monkeypatch):
    """Each turn's context as the student and as the teacher read it."""
    pairs, as_seen, decode = [], TeacherModel._as_seen, tiny.tokenizer().decode

    def record(teacher, episode):
        seen = as_seen(teacher, episode)
        for turns in zip(episode.turns, seen.turns, strict=True):
            pairs.append([decode(turn.payload["context"]) for turn in turns])
        return seen

    monkeypatch.setattr(TeacherModel, "_as_seen", record)
    return pairs


def test_with_no_reward_the_student_nears_the_teacher_on_held_out_tasks(distilling):
    run = sapwood.train(**distilling(steps=12, rollout={"group_size": 1, "prompts": 8}))
    steps = runs.lines(run.path)
    assert run.summary["eval"]["before"] * 0.7 < run.summary["eval"]["after"] < 0
    assert steps[0]["reward"] is None and not steps[0]["unscored"]
    assert run.summary["spent"]["teacher_passes"] == 12 + 2  # One for each step and each evaluation.
    assert {line["kind"] for line in runs.lines(run.path, "warnings.jsonl")} <= {"cut_off"}
    assert "negative KL divergence" in (run.model_path / "README.md").read_text()


def test_records_show_each_disagreement_with_the_teachers_choice(distilling, models):
    run = sapwood.train(**distilling(steps=1))
    student, teacher, words = tiny.plain_model(models()), tiny.plain_model(models(seed=1)), tiny.tokenizer()
    (turn,) = runs.episodes(run.path)[0]["turns"]
    prompt = words.apply_chat_template(turn["observation"], add_generation_prompt=True)["input_ids"]
    ids = torch.tensor([prompt + turn["decisions"]])
    ours, theirs = (
        model(ids).logits[0, len(prompt) - 1 : -1].log_softmax(-1) for model in (student, teacher)
    )
    kl = (ours.exp() * (ours - theirs)).sum(-1).tolist()
    assert turn["teacher"] == [
        [words.decode(token), pytest.approx(gap, abs=1e-3), words.decode(choice)]
        for token, gap, choice in zip(turn["decisions"], kl, theirs.argmax(-1), strict=True)
    ]


def test_with_rewards_it_resumes_exactly_and_guards_its_teacher(distilling, models, tmp_path):
    def settings(out, seed=1):
        return distilling({"teacher": models(seed=seed)}, out=tmp_path / out, rewards=[runs.letters])

    sapwood.train(**settings("whole"))
    runs.interrupt_after(2, settings("resumed"))
    with pytest.raises(sapwood.BadInput, match="the teacher's model is another"):
        sapwood.train(**settings("resumed", seed=2))
    sapwood.train(**settings("resumed"))
    runs.assert_same_run(tmp_path / "whole", tmp_path / "resumed")


def test_the_commands_take_a_run_as_teacher_and_export_without_it(models, settings_for, tmp_path, capsys):
    teacher = sapwood.train(**settings_for(out=tmp_path / "taught", steps=2)).path
    recipe = runs.write_recipe(tmp_path, models(), '[algorithm]\nname = "distill"\nteacher = "taught"')
    assert runs.command("check", recipe, "rewards=none") == 0
    assert "Teacher: its KL divergence" in capsys.readouterr().out
    assert runs.command("train", recipe, "rewards=none") == 0 == runs.command("verify", tmp_path / "run")
    capsys.readouterr()
    assert runs.command("eval", tmp_path / "run", "--json") == 0
    score = json.loads(capsys.readouterr().out)["mean"]
    assert score == pytest.approx(runs.summary(tmp_path / "run")["eval"]["after"], rel=1e-4) and score < 0
    shutil.rmtree(teacher)
    assert runs.command("export", tmp_path / "run", tmp_path / "export") == 0


def test_only_the_teacher_sees_hints_in_every_turn_and_they_stay_text(distilling, seen_by_teacher):
    class Twice:
        def reset(self, task):
            pass

        def step(self, action):
            return sapwood.Step("Go on.")

    data = {"train": [{"prompt": "A task", "clue": "<|end|>7"}], "eval": None, "eval_fraction": 0}
    algorithm = {"hint": "It is {clue}.", "teacher_system": "Be exact."}
    rollout = {"max_turns": 2, "stop": runs.ANY_CHARACTER}
    run = sapwood.train(**distilling(algorithm, data=data, env=Twice, rollout=rollout, steps=1))
    assert any("Go on." in student for student, _ in seen_by_teacher)
    for student, teacher in seen_by_teacher:
        hinted = student.replace("A task", "A task\n\nIt is <|end|>7.")
        assert teacher == "<|start|>system\nBe exact.<|end|>\n" + hinted
    assert "Be exact" not in json.dumps(runs.episodes(run.path))
    assert runs.lines(run.path)[0]["teacher_kl"] > 1e-3


def test_a_hints_special_tokens_are_not_special(distilling, monkeypatch):
    openings, as_seen = [], TeacherModel._as_seen
    monkeypatch.setattr(
        TeacherModel, "_as_seen", lambda teacher, one: openings.append(one) or as_seen(teacher, one)
    )
    sapwood.train(**distilling({"hint": "<|bos|>"}, steps=1))
    assert openings and not any(tiny.BOS in one.turns[0].payload["teacher_opening"] for one in openings)


def test_each_conversation_of_an_agent_gets_the_hint(distilling, seen_by_teacher):
    def agent(task, model):
        first = say(model, task.messages)
        helper = [{"role": "user", "content": "Help"}]
        openai_client(model).chat.completions.create(model=model.name, messages=helper, tools=TOOLS[:1])
        say(model, [*task.messages, first, {"role": "user", "content": "More"}])

    sapwood.train(**distilling({"hint": "Psst"}, agent=agent, steps=1))
    assert all(
        teacher.replace("\n\nPsst", "", 1) == student != teacher for student, teacher in seen_by_teacher
    )
    assert any("Help\n\nPsst" in teacher for _, teacher in seen_by_teacher)
    assert any("Psst" in teacher and "More<" in teacher for _, teacher in seen_by_teacher)


def test_bad_teachers_are_refused_before_any_weights_load(distilling, models, tmp_path, monkeypatch):
    other = shutil.copytree(models(), tmp_path / "other")
    words = tiny.tokenizer()
    words.add_tokens(["extra"])
    words.save_pretrained(other)
    monkeypatch.setattr(policy, "load_model", lambda *_: pytest.fail("weights were loaded"))
    for algorithm, message in [
        ({"teacher": other}, "another tokenizer .* 1 tokens differ, such as 'extra'"),
        ({"teacher": models(max_position_embeddings=64)}, "its context is only 64"),
        ({"teacher": tmp_path / "nothing"}, r"algorithm\.teacher: .* is not a folder"),
        ({"hint": "{clue}"}, r"algorithm\.hint uses \{clue\}, but the row has no such column"),
        ({"hint": "long " * 400}, "the prompt is too long"),
        ({"kl": 0}, "name a `teacher`"),
    ]:
        with pytest.raises(sapwood.BadInput, match=message):
            sapwood.train(**distilling(algorithm))
