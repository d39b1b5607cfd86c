import json
import math
from dataclasses import replace

import pytest
import torch

import sapwood
from sapwood.data.demonstrations import conversations
from sapwood.data.tasks import DataConfig, to_task
from sapwood.episode import Group, Turn
from sapwood.rollout.demonstrations import DemonstrationEncoder
from support import tiny
from support.batches import episode, objective, plain_scores, policy_for, turn
from support.runs import command, lines
from support.scripts import chat_for

USER, GOOD, BAD = (
    {"role": role, "content": text} for role, text in [("user", "Q"), ("assistant", "y"), ("assistant", "n")]
)


@pytest.mark.parametrize("pack_tokens", [1, 2048])
def test_the_loss_and_its_gradient_are_those_of_the_plain_model(models, pack_tokens):
    pairs = [
        (
            episode(turn([5, 6], [7, 8]), turn([5, 6, 7, 8, 9], [4]), reward=1),
            episode(turn([5, 6], [7, 9, 3])),
        ),
        (episode(turn([4], [6]), reward=1), episode(turn([4], [8, 8]))),
    ]
    policy, plain, start = (
        policy_for(models(), pack_tokens=pack_tokens),
        *map(tiny.plain_model, [models()] * 2),
    )
    policy.keep_reference()
    for model in (policy.model.model, plain):
        model.model.norm.weight.data *= 3
    goal = objective(name="dpo", beta=0.5)
    targets = goal.plan([Group(pairs[0]), Group(pairs[1][::-1]), Group(pairs[1][:1] * 2)]).targets
    ours = 0
    for pack in policy.pack([target.episode for target in targets]):
        scores = replace(policy.score(pack), reference=policy.score_reference(pack))
        ours += goal.compute_loss([targets[index] for index in pack.members], scores)[0]

    def gain(one):
        return plain_scores(plain, one).sum() - plain_scores(start, one).sum().detach()

    expected = sum(-torch.log(torch.sigmoid(0.5 * (gain(good) - gain(bad)))) for good, bad in pairs) / 2
    (ours + expected).backward()
    assert ours.item() == pytest.approx(expected.item(), abs=1e-5) and abs(ours.item() - math.log(2)) > 1e-3
    for one, other in zip(policy.model.model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(one.grad, other.grad, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("reward", "decisions"), [(1.0, [[4], [9]]), (0.0, [[9], [4]]), (0.5, None), (None, None)]
)
def test_a_branch_meets_its_original_where_they_part_and_the_better_is_chosen(reward, decisions):
    original = episode(turn([5], [6]), turn([5, 6, 7], [9]), reward=0.5)
    branch = replace(episode(Turn([], {}), turn([5, 6, 7], [4]), reward=reward), branch_of=1)
    plan = objective(name="dpo", has_branches=True).plan(
        [Group((episode(turn([5], [8]), reward=9), original, branch))]
    )
    found = [[one.decisions.tolist() for one in target.episode.turns] for target in plan.targets]
    assert found == ([decisions] if decisions else [])


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [USER, GOOD], "rejected": [USER, BAD]},
        {"prompt": "Q", "Chosen": [USER, GOOD], "Rejected": [USER, BAD], "messages": [USER, GOOD]},
    ],
)
def test_each_of_trls_forms_gives_the_same_pair(row):
    def ids(row):
        group = DemonstrationEncoder(
            chat_for(), lambda task: conversations(task, DataConfig(), True), lambda _: []
        ).group(to_task("row", row, DataConfig()))
        turns = [turn for one in group.episodes for turn in one.turns]
        return [(turn.payload["context"].tolist(), turn.decisions.tolist()) for turn in turns]

    assert ids(row) == ids({"prompt": "Q", "chosen": "y", "rejected": "n"})


def test_a_prompt_keeps_its_system_message_beside_whole_conversations():
    prompt = [{"role": "system", "content": "S"}, USER]
    for sides in ([[USER, GOOD], [USER, BAD]], [[GOOD, USER, GOOD], [GOOD, USER, BAD]]):
        task = to_task("row", {"prompt": prompt, "chosen": sides[0], "rejected": sides[1]}, DataConfig())
        for exchanges in conversations(task, DataConfig(), True):
            assert exchanges[0][0] == prompt


def test_it_learns_from_a_file(models, tmp_path):
    rows = [{"prompt": f"task {n}", "chosen": "yes", "rejected": "no"} for n in range(20)]
    (path := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {"algorithm": {"name": "dpo"}, "optimizer": {"lr": 1e-2}, "data": {"train": path}}
    run = sapwood.train(model=models(), out=tmp_path / "run", steps=4, **settings)
    first, *_, last = lines(run.path)
    assert (
        first["loss"] == pytest.approx(math.log(2))
        and first["logprob_gap"] is None
        and first["tokens_sampled"] == 0
    )
    assert last["margin"] > 0 and last["pairs_right"] == 1 and run.summary["eval"]["change"] > 1
    assert command("verify", run.path) == command("check", run.path / "recipe.toml") == 0


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Q", "chosen": "y"}, "row 1: DPO needs text or a list of messages in `rejected`"),
        ({"prompt": "Q", "chosen": [USER, GOOD], "rejected": [BAD]}, "must answer the same prompt"),
        ({"prompt": [USER, GOOD], "chosen": "y", "rejected": "n"}, "must not end with an assistant's"),
        ({"prompt": "Q"}, "DPO needs rows with `chosen` and `rejected`"),
    ],
)
def test_bad_rows_are_refused(row, message, tmp_path):
    with pytest.raises(sapwood.BadInput, match=message):
        sapwood.train(
            model="unread", out=tmp_path, data={"train": [row], "eval_fraction": 0}, algorithm={"name": "dpo"}
        )
