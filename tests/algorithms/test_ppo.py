from dataclasses import replace

import numpy as np
import pytest
import torch

import sapwood
from sapwood.config.recipe import Recipe
from sapwood.episode import Group
from sapwood.errors import BadInput
from support import tiny
from support.batches import episode, learner_of, objective, plain_scores, random_groups, sampled_by, turn
from support.scripts import play


def credit(episodes, values, scored_at_end=False, **options):
    goal = objective(scored_at_end, **{"name": "ppo", "advantage": "raw", **options})
    # They are treated as part of a step in which other episodes got other rewards.
    targets = [replace(one, step_has_signal=True) for one in goal.plan([Group(tuple(episodes))]).targets]
    return goal.use_values(targets, [np.array(own, float) for own in values])[0]


def learner_for(model, algorithm=None, **settings):
    recipe = Recipe(model=model, device="cpu", algorithm={"name": "ppo", **(algorithm or {})}, **settings)
    learner, algorithm = learner_of(recipe)
    torch.manual_seed(0)
    learner.policy.model.critic.weight.data.normal_(std=0.1)
    return learner, algorithm


@pytest.mark.parametrize("observation", [2, 50])
def test_observations_neither_discount_nor_cut_the_credit(observation):
    one = episode(turn([5], [6]), turn([5, 6] + [9] * observation, [7]), reward=1.0)
    assert credit([one], [[0, 0, 0]], gamma=0.5, lam=1)[0].returns.tolist() == [0.5, 1]


def test_rewards_sit_on_the_last_token_of_their_turn_and_never_cross_episodes():
    paid = episode(replace(turn([5], [6, 7]), reward=2.0), turn([5, 6, 7, 8], [9, tiny.END]), reward=3.0)
    other = episode(turn([5], [6, 7, tiny.END]), reward=8.0)
    first, second = credit([paid, other], [[0] * 5, [0] * 4], gamma=0.5, lam=1)
    assert first.returns.tolist() == [1.125, 2.25, 0.5, 1] and second.returns.tolist() == [2, 4, 8]


def test_over_turns_a_turn_is_one_action():
    one = episode(replace(turn([5], [6, 7]), reward=2.0), turn([5, 6, 7, 8], [9, 9, 9]), reward=3.0)
    (target,) = credit([one], [[0.5, 99, 0.25, 99, 99, 0]], gamma=0.5, lam=0.5, gae_over="turns")
    assert target.advantages.tolist() == [2 + 0.125 - 0.5 + 0.25 * 0.75] * 2 + [0.75] * 3
    assert target.begins_action.tolist() == [True, False, True, False, False]


@pytest.mark.parametrize(("scored_at_end", "expected"), [(False, 1 + 0.5 * 4), (True, 1)])
def test_a_cut_episode_is_worth_what_would_have_followed(scored_at_end, expected):
    one = episode(turn([5], [6]), reward=1.0)
    assert credit([one], [[0, 4]], scored_at_end, gamma=0.5)[0].returns.tolist() == [expected]


@pytest.mark.parametrize(("ending", "cut"), [("cap", True), ("done", False), ("outcome", False)])
def test_only_an_episode_that_was_cut_keeps_the_next_context(ending, cut):
    class Talk(sapwood.Env):
        async def step(self, action):
            return sapwood.Step("more", reward=1, done=ending == "done")

        def outcome(self):
            return 1 if ending == "outcome" else {}

    after = play(["one"], env=Talk, max_turns=1).turns[-1].payload.get("after")
    assert (after is not None) == cut
    if cut:
        assert after.tolist() == play(["one"], env=Talk, max_turns=2).turns[1].payload["context"].tolist()


def test_advantages_are_normalised_over_the_step_and_the_unscored_are_left_out():
    episodes = [episode(turn([5], [6] * n), reward=r) for n, r in [(1, 0.0), (3, 1.0), (2, None)]]
    found = np.concatenate([one.advantages for one in credit(episodes, [[0] * 2, [0] * 4], advantage="std")])
    assert (len(found), found.mean(), found.std()) == pytest.approx((4, 0, 1), abs=1e-5)


def plain_values(model, head, context, count):
    hidden = model.model(torch.tensor([list(map(int, context))])).last_hidden_state[0, -count:]
    features = (hidden - hidden.mean(1, keepdim=True)) / (
        hidden.var(1, unbiased=False, keepdim=True) + 1e-5
    ).sqrt()
    return features @ head.weight[0].detach()


@pytest.mark.parametrize(("architecture", "separate"), [("llama", False), ("llama", True), ("hybrid", True)])
def test_values_and_gradients_equal_the_plain_models(models, architecture, separate):
    """One sequence at a time, with Monte Carlo returns."""
    folder, other = models(architecture), models("qwen3")
    algorithm = {"epochs": 1, "entropy": 0, "gamma": 1, "lam": 1, "advantage": "raw"}
    critic = {"model": other} if separate else {}
    learner, goal = learner_for(
        folder, algorithm, critic=critic, update={"pack_tokens": 40}, optimizer={"max_grad_norm": 0}
    )
    plain, model = tiny.plain_model(folder), learner.policy.model
    body = tiny.plain_model(other) if separate else tiny.plain_model(folder)
    episodes = [one for group in sampled_by(plain, random_groups(prompts=2)) for one in group.episodes]
    last = episodes[0].turns[-1]
    after = np.concatenate([last.payload["context"], last.decisions, [8, 9]])
    episodes[0] = replace(episodes[0], turns=(replace(last, payload={**last.payload, "after": after}),))
    total, errors = sum(one.length for one in episodes), 0
    for one in episodes:
        values = torch.cat(
            [
                plain_values(body, model.critic, [*t.payload["context"], *t.decisions[:-1]], len(t.decisions))
                for t in one.turns
            ]
        )
        future = plain_values(body, model.critic, after, 1).item() if one is episodes[0] else 0
        surprise = one.reward + future - values
        errors += (error := surprise.square().sum() / 2 / total).item()
        (error - surprise.detach() @ plain_scores(plain, one) / total).backward()

    gradients = {}
    learner.optimizer.step = lambda: gradients.update({n: p.grad for n, p in model.named_parameters()})
    metrics = learner.update(goal, goal.plan([Group(tuple(episodes))]).targets, 1.0)
    assert metrics["value_loss"] == pytest.approx(errors, rel=1e-4)
    for prefix, reference in [("model.", plain), *([("critic.body.model.", body)] if separate else [])]:
        for name, parameter in reference.named_parameters():
            assert (gradients[prefix + name] - parameter.grad).abs().max() < 1e-4, name
    assert all(name.startswith("model.") for name in learner.weights())


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_the_critic_has_its_own_rate_and_decay(models, optimizer):
    critic = {"lr": 0.01, "weight_decay": 0.5}
    learner, goal = learner_for(
        models(), {"epochs": 1}, critic=critic, optimizer={"name": optimizer, "lr": 0}
    )
    model = learner.policy.model
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    learner.update(goal, goal.plan(sampled_by(tiny.plain_model(models()), random_groups())).targets, 1.0)
    moved = {name for name, p in model.named_parameters() if not torch.equal(p, before[name])}
    assert moved == {"critic.weight", "critic.bias"}
    # Adam's first step has the size of the rate.
    step = model.critic.weight.detach() - before["critic.weight"] * (1 - 0.01 * 0.5)
    torch.testing.assert_close(step.abs(), torch.full_like(step, 0.01), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("target_kl", "steps"), [(1e-6, 1), (100, 4)])
def test_the_epochs_stop_at_the_target_kl(models, target_kl, steps):
    learner, goal = learner_for(models(), {"epochs": 4, "target_kl": target_kl}, optimizer={"lr": 1e-2})
    metrics = learner.update(
        goal, goal.plan(sampled_by(tiny.plain_model(models()), random_groups())).targets, 1.0
    )
    assert (metrics["optimizer_steps"], metrics["skipped"]) == (steps, None) and metrics["step_kl"] > 1e-6


def test_a_critic_with_another_tokenizer_is_refused(settings_for, tmp_path):
    words = tiny.tokenizer()
    words.add_tokens(["extra"])
    words.save_pretrained(tiny.save_model(tmp_path / "critic"))
    with pytest.raises(BadInput, match=r"critic\.model: .* another tokenizer"):
        sapwood.train(**settings_for(algorithm={"name": "ppo"}, critic={"model": tmp_path / "critic"}))
