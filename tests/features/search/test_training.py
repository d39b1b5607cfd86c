"""The two search recipes, from start to end on a tiny model."""

import json
import re

import pyarrow.parquet
import pytest

import sapwood
from sapwood.episode import Task
from sapwood.recipes import search as world
from support import searching
from support.judge_server import JudgeServer, Reply
from support.runs import assert_same_run, command, episodes, interrupt_after, lines

ROWS = [
    {
        **searching.ROW,
        "question": f"Where {n}?",
        "demonstration": [searching.search("zebra"), searching.answer("y")],
    }
    for n in range(6)
]


def test_no_held_out_name_occurs_in_training():
    def names(rows):
        gold = {name for row in rows for name in row["gold_ids"]}
        text = json.dumps([rows, [one for one in world.passages() if one["id"] in gold]])
        return set(re.findall(r"[A-Z]\w+", text)) - {"Name"}

    held_out = names(list(world.held_out()))
    assert len(held_out) > 80 and not held_out & names(list(world.questions()))


def test_its_demonstrations_are_perfect_and_its_teacher_finds_them_without_the_facts():
    stage = searching.stage_for([], corpus=list(world.passages()), top_k=2)
    for row in list(world.held_out())[::7]:
        stage.sampler.script = row["demonstration"]
        (episode,) = stage.play(Task("row", row["question"], row["answer"], row))
        rounds = [{"result": episode.result_of(turn)} for turn in range(len(episode.turns))]
        queries = [world.teacher(row["question"], rounds[: turn + 1]) for turn in range(len(rounds))]
        assert episode.reward == 1.1 and queries[-1] is None
        assert list(map(searching.search, queries[:-1])) == row["demonstration"][:-1]
    assert world.teacher("Who?", [{"result": ""}]) is None


def test_search_runs_as_a_copy(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert command("init", "search") == 0 and sorted(one.name for one in tmp_path.iterdir()) == [
        "search.py",
        "search.toml",
    ]
    small = [f"model={models()}", "data.eval_limit=2", "rollout.max_turns=3", "rollout.context=1024"]
    small += [f"stages.{stage}.{key}=1" for stage in range(3) for key in ("steps", "rollout.prompts")]
    assert command("train", "search.toml", *small) == command("verify", "runs/search") == 0
    assert lines("runs/search")[0]["kept"] == 1 and len(lines("runs/search")) == 3
    assert (
        command("eval", "runs/search", "env_options.corpus=none", "env_options.retriever=search.py:nothing")
        == 0
    )


@pytest.fixture(scope="module")
def searcher(models, tmp_path_factory):
    """A tiny model that follows the protocol, and mostly asks badly."""
    better = {**ROWS[0], "demonstration": [searching.search("Mira"), searching.answer("y")]}
    return sapwood.train(
        model=models(),
        out=tmp_path_factory.mktemp("searcher") / "run",
        steps=100,
        env="search",
        env_options={"corpus": searching.CORPUS},
        data={"train": [*ROWS, better], "eval_fraction": 0},
        rewards=["search"],
        algorithm={"name": "sft", "min_reward": 0.1},
        rollout={"prompts": 2},
        optimizer={"name": "adamw", "lr": 1e-2},
    ).model_path


def three_stages(model, out):
    return {
        "model": model,
        "out": out,
        "env": "search",
        "env_options": {"corpus": searching.CORPUS},
        "data": {"train": ROWS[:4], "eval": ROWS[4:]},
        "rewards": ["search"],
        "teacher": {"function": mira},
        "rollout": {"prompts": 2, "group_size": 2, "max_tokens": 24, "max_turns": 3},
        "steps": 2,
        "stages": [
            {"algorithm": {"name": "sft", "min_reward": 1.1}, "teacher": None, "steps": 1},
            {"algorithm": {"name": "dpo"}},
            {"algorithm": {"imitation": 1.0, "credit": "turns"}},
        ],
    }


def mira(question, rounds):
    return "Mira"


def test_three_stages_with_branches_resume_exactly(searcher, tmp_path):
    run = sapwood.train(**three_stages(searcher, tmp_path / "whole"))
    screened, *rest = lines(run.path)
    assert (screened["kept"], screened["optimizer_steps"], rest[0]["pairs"] > 0) == (0, 0, True)
    assert all(
        line["branch_gain"] > 0 and line["optimizer_steps"] and line["logprob_gap"] < 1e-4 for line in rest
    )
    branch = next(one for one in episodes(run.path) if "branch_of" in one and one["trained"])
    assert branch["turns"][0]["given"] and branch["turns"][0]["verdict"]["good"]
    assert run.summary["spent"]["teacher_requests"] == sum(line["branches"] for line in rest)
    assert command("verify", run.path) == 0
    interrupt_after(2, three_stages(searcher, tmp_path / "broken"))
    assert_same_run(run.path, sapwood.train(**three_stages(searcher, tmp_path / "broken")).path)


def test_search_3b_on_search_r1s_data_and_retriever(searcher, tmp_path, monkeypatch):
    rows = [
        {
            "question": f"Where {n}?",
            "data_source": "nq",
            "prompt": [{"role": "user", "content": f"Where {n}?"}],
            "reward_model": {"style": "rule", "ground_truth": {"target": ["y"]}},
        }
        for n in range(4)
    ]
    monkeypatch.chdir(tmp_path)
    for name, some in {"train.parquet": rows[:2], "test.parquet": rows[2:]}.items():
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(some), name)

    def retrieve(_, request):
        return 200, {"result": [[{"document": {"id": request["queries"][0], "contents": "z"}, "score": 1}]]}

    def reply(request):
        text = request["messages"][1]["content"]
        return Reply("<search>Mira</search>" if "ROUNDS" in text else f"SCORE-{{tag}}: {int('Mira' in text)}")

    with searching.retrieval_server(retrieve) as url, JudgeServer(reply) as server:
        words = [
            f"env_options.retriever={url}",
            f"rewards.search.judge.url={server.url}",
            f"teacher.url={server.url}",
        ]
        words += [f"model={searcher}", "rollout.context=512", "rollout.max_tokens=24", "rollout.prompts=2"]
        words += [f"stages.{stage}.steps=1" for stage in range(3)]
        assert command("init", "search_3b") == command("train", "search_3b.toml", *words) == 0
        assert command("verify", "runs/search_3b") == 0
    assert lines("runs/search_3b")[1]["pairs"] > 0
    assert "search/f1/nq" in lines("runs/search_3b", "evals.jsonl")[0]["parts"]
    assert len(json.loads((tmp_path / "runs/search_3b/manifest.json").read_text())["judges"]) > 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": ["f1"]}, "add that reward"),
        ({"teacher": {"function": mira, "model": "m"}}, "either `model` or `function`"),
        ({"teacher": {"function": mira, "max_tokens": 9}}, "no effect on a `function`"),
        ({"algorithm": {"name": "ppo"}}, "has no effect with algorithm.name"),
        ({"algorithm": {"beta": 0.1}}, "`beta` has no effect"),
        ({"env": None, "env_options": {}, "rollout": {}}, 'needs env = "search"'),
        ({"teacher": None, "rewards": []}, "gives no reward itself"),
        ({"teacher": None, "algorithm": {"imitation": 1}}, "needs a .teacher"),
        ({"data": {}}, "data.train is missing"),
        ({"data": [{**ROWS[0], "question": ""}, ROWS[1]]}, "row 1: no question"),
    ],
)
def test_bad_recipes_are_refused(changes, message, tmp_path):
    with pytest.raises(sapwood.BadInput, match=message):
        sapwood.train(**three_stages("unread", tmp_path / "run") | {"stages": []} | changes)
