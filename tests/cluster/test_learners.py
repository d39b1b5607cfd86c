"""Several learners on a real Ray cluster do what one does. The tests share three workers."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import sapwood
from sapwood.cluster.learner import ClusterLearner
from sapwood.cluster.worker_config import make_learner_config
from sapwood.cluster.worker_group import WorkerGroup, WorkerHandle
from sapwood.cluster.worker_setup import WorkerSetup
from sapwood.config.recipe import Recipe
from sapwood.episode import Group
from sapwood.errors import BadInput, RunFailed
from sapwood.policies.base import make_spec
from support import tiny
from support.batches import (
    episode,
    learner_of,
    long_groups,
    objective,
    plain_scores,
    random_groups,
    sampled_by,
    turn,
)

TIMEOUT = 200


@pytest.fixture(scope="module")
def workers(connection):
    handles = [
        WorkerHandle(f"learner {rank}", is_learner=True, is_rollout_worker=False, resources={"CPU": 1})
        for rank in range(3)
    ]
    group = WorkerGroup(handles, TIMEOUT)
    group.start()
    yield handles
    group.close()


@pytest.fixture
def learners(workers):
    """Returns a function that builds `count` new learners, in worker processes that are already running."""

    def build(count, recipe):
        WorkerGroup(workers, TIMEOUT).call("closing", workers, "close")
        group = WorkerGroup(workers[:count], TIMEOUT)
        recipe = recipe.model_copy(update={"cluster": recipe.cluster.model_copy(update={"learners": count})})
        config = make_learner_config(recipe, "cpu", 1)
        setup = WorkerSetup(group, config, config)
        setup.check_software(group.handles)
        return ClusterLearner(group, setup.build(group.handles).trainable_names)

    return build


def on_each(workers, function, *arguments):
    """Runs `function(worker, *arguments)` inside each worker's process, and returns the results."""
    calls = {worker: worker.actor.__ray_call__.remote(function, *arguments) for worker in workers}
    return WorkerGroup(workers, TIMEOUT).wait("testing", calls)


def recipe_for(model, optimizer="adamw", lr=1e-2, max_grad_norm=1.0, **settings):
    optimizer = {"name": optimizer, "lr": lr, "weight_decay": 0.1, "max_grad_norm": max_grad_norm}
    return make_spec(Recipe(model=model, device="cpu", optimizer=optimizer, cluster={}, **settings)).recipe


def local_learner(recipe):
    return learner_of(recipe)[0]


def update(learner, groups, **algorithm):
    goal = objective(**algorithm)
    return learner.update(goal, goal.plan(groups).targets, 1.0)


@pytest.fixture
def state(tmp_path_factory):
    """Returns a function that saves a learner, and reads back its whole weights and optimizer state."""

    def read(learner):
        folder = tmp_path_factory.mktemp("state")
        learner.save(folder)
        whole = {}
        for kind in ("weights", "optimizer"):
            shards = [load_file(path) for path in sorted(folder.glob(f"{kind}-*"))]
            for name, first in shards[0].items():
                whole[name] = torch.cat([shard[name] for shard in shards]) if first.ndim else first.clone()
        return whole

    return read


def assert_same_change(before, ours, theirs, within=2e-3):
    """Compares two states relative to how far each tensor moved, since a step hardly changes a weight."""
    assert ours.keys() == theirs.keys()
    moved = {name: (tensor - before.get(name, 0)).norm() for name, tensor in theirs.items()}
    assert any(moved[name] > 0 for name in before)
    for name, tensor in theirs.items():
        assert (ours[name] - tensor).norm() <= within * moved[name] + 1e-9, name


def assert_same_metrics(ours, theirs):
    assert theirs["optimizer_steps"] > 0 and theirs["grad_norm"] > 0
    for name in ("loss", "grad_norm", "kl", "clip_share", "logprob_gap", "optimizer_steps"):
        if name == "kl" and theirs[name] is None:  # There is no reference policy.
            assert ours[name] is None
        else:
            assert ours[name] == pytest.approx(theirs[name], rel=2e-3, abs=1e-6), name


@pytest.mark.parametrize("lora", [None, {"rank": 3}], ids=["full", "lora"])
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_two_learners_give_the_gradient_and_update_of_one(learners, models, state, optimizer, lora):
    """The case has tied weights, a reference policy and gradient clipping.

    The gradients are compared through the optimizer's moments, which are part of the saved state.
    """
    model = models("qwen3")
    recipe = recipe_for(
        model, optimizer, max_grad_norm=0.1, lora=lora, algorithm={"kl": 0.5}, update={"pack_tokens": 48}
    )
    one, two = local_learner(recipe), learners(2, recipe)
    before = state(one)
    for seed in range(2):
        groups = sampled_by(tiny.plain_model(model), random_groups(seed, prompts=3, attempts=5))
        ours, theirs = update(two, groups, kl=0.5), update(one, groups, kl=0.5)
        assert_same_metrics(ours, theirs)
        assert theirs["grad_norm"] > 0.1
    assert theirs["kl"] > 1e-5
    assert_same_change(before, state(two), state(one))


@pytest.mark.parametrize(
    ("lengths", "settings"),
    [
        ((300, 280, 9), {"algorithm": {"kl": 0.5}}),
        ((300,), {"lora": {"rank": 3}, "update": {"activation_checkpointing": True}}),
        ((300, 280, 290), {"algorithm": {"name": "ppo"}, "update": {"activation_checkpointing": True}}),
    ],
)
def test_two_learners_compute_each_long_prompt_once(learners, models, state, lengths, settings):
    """The ranks get unequal numbers of prompts and of micro-batches, so both kinds of filler are needed."""
    model = models("qwen3")
    recipe = recipe_for(model, **settings | {"update": settings.get("update", {}) | {"pack_tokens": 100}})
    (one, algorithm), two = learner_of(recipe), learners(2, recipe)
    before, groups = state(one), sampled_by(tiny.plain_model(model), long_groups(lengths))
    for _ in range(2):
        ours, theirs = (each.update(algorithm, algorithm.plan(groups).targets, 1.0) for each in (two, one))
        assert_same_metrics(ours, theirs)
        assert ours["tokens_trained"] < sum(lengths) + 130 * len(lengths)
    assert_same_change(before, state(two), state(one))


@pytest.mark.parametrize("separate", [False, True])
def test_two_learners_give_the_ppo_update_of_one(learners, models, state, separate):
    """The value head has a single row, so the second rank's shard of it is empty."""
    critic = {"model": models("llama")} if separate else {}
    settings = {
        "algorithm": {"name": "ppo", "kl": 0.1},
        "update": {"pack_tokens": 48},
        "freeze": ["layers.0"],
    }
    recipe = recipe_for(models("qwen3"), "muon", critic=critic, **settings)
    one, goal = learner_of(recipe)
    two = learners(2, recipe)
    before = state(one)
    for seed in range(2):
        targets = goal.plan(sampled_by(tiny.plain_model(recipe.model), random_groups(seed))).targets
        ours, theirs = two.update(goal, targets, 1.0), one.update(goal, targets, 1.0)
        assert_same_metrics(ours, theirs)
        assert ours["advantages"] == pytest.approx(theirs["advantages"], abs=1e-3)
    assert theirs["value"] > 0
    assert_same_change(before, state(two), state(one), within=1e-2)


@pytest.mark.parametrize(("count", "pack_tokens"), [(2, 2048), (3, 4)], ids=["uneven", "empty"])
def test_the_gradient_is_the_mean_over_all_ranks_tokens(learners, models, state, count, pack_tokens):
    """Replies of 1 and 9 tokens go to different ranks. A third rank gets nothing."""
    model = models("qwen3")
    plain = tiny.plain_model(model)
    short, long = episode(turn([5, 6], [7]), reward=1.0), episode(turn([5, 6], range(10, 19)), reward=0.0)
    groups = sampled_by(plain, [Group((short, long))])
    several = learners(count, recipe_for(model, max_grad_norm=0, update={"pack_tokens": pack_tokens}))
    metrics = update(several, groups, name="dapo")
    assert metrics["update_passes"] == 2
    advantage = objective(name="dapo").plan(groups).advantages[groups[0].episodes[0]]
    assert metrics["loss"] == pytest.approx(advantage * (9 - 1) / 10, rel=1e-4)

    (advantage * (plain_scores(plain, long).sum() - plain_scores(plain, short).sum()) / 10).backward()
    saved = state(several)
    for name, parameter in plain.named_parameters():
        torch.testing.assert_close(saved[f"model.{name}/exp_avg"] / 0.1, parameter.grad, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("architecture", "count", "settings"),
    [
        ("experts", 2, {"update": {"activation_checkpointing": True, "pack_tokens": 64}}),
        ("hybrid", 2, {"update": {"activation_checkpointing": True, "pack_tokens": 64}}),
        ("gpt2", 3, {"lora": {"rank": 2}}),  # One rank holds no row of the adapter.
        ("own_head", 2, {"lora": {"rank": 2, "targets": ["q_proj"]}, "update": {"pack_tokens": 200}}),
    ],
)
def test_other_kinds_of_model_shard_too(learners, models, state, architecture, count, settings):
    model = models(architecture)
    recipe = recipe_for(model, "muon", **settings)
    groups = sampled_by(tiny.plain_model(model), random_groups(prompts=2))
    one, several = local_learner(recipe), learners(count, recipe)
    before = state(one)
    assert_same_metrics(update(several, groups), update(one, groups))
    assert_same_change(before, state(several), state(one))


def test_bfloat16_with_frozen_weights_that_stay_in_bfloat16(learners, models):
    model = models("qwen3", dtype=torch.bfloat16)
    recipe = recipe_for(model, lora={"rank": 2}, precision="bfloat16")
    groups = sampled_by(tiny.plain_model(model), random_groups())
    ours, theirs = update(learners(2, recipe), groups), update(local_learner(recipe), groups)
    assert 1e-4 < ours["logprob_gap"] < 0.05
    assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=0.05)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_checkpoint_resumes_on_any_number_of_ranks(learners, models, state, tmp_path, optimizer):
    model = models("qwen3")
    recipe = recipe_for(model, optimizer, algorithm={"kl": 0.5})
    first, second = (sampled_by(tiny.plain_model(model), random_groups(seed)) for seed in range(2))
    two = learners(2, recipe)
    update(two, first, kl=0.5)
    two.save(tmp_path)
    saved = state(two)
    assert len(load_file(tmp_path / "weights-0001.safetensors")["model.model.norm.weight"]) == 16

    def make_on_policy(learner):
        """Sets the episodes' log-probabilities to the learner's, as if it had sampled them."""
        for one, scores in zip(episodes, learner.logprobs(episodes), strict=True):
            ends = np.cumsum([len(each.logprobs) for each in one.turns])
            for each, values in zip(one.turns, np.split(scores, ends), strict=False):
                each.logprobs[:] = values

    episodes = [one for group in second for one in group.episodes]
    make_on_policy(two)
    unbroken_metrics, unbroken = update(two, second, kl=0.5), state(two)
    for count in (1, 2, 3):
        resumed = local_learner(recipe) if count == 1 else learners(count, recipe)
        resumed.load(tmp_path)
        assert all(torch.equal(tensor, saved[name]) for name, tensor in state(resumed).items())
        assert_same_metrics(update(resumed, second, kl=0.5), unbroken_metrics)
        assert_same_change(saved, state(resumed), unbroken, within=0 if count == 2 else 2e-3)


@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["full", "lora"])
def test_the_export_is_the_live_policy_and_stays_tied(learners, models, tmp_path, lora):
    model = models("qwen3")
    groups = sampled_by(tiny.plain_model(model), random_groups())
    two, one = learners(2, recipe_for(model, lora=lora)), groups[0].episodes[2]
    for number in range(2):  # The second round shows that an export leaves the learners able to train.
        update(two, groups)
        two.export(tmp_path / str(number))
    exported = tiny.plain_model(tmp_path / "1")
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    scores = plain_scores(exported, one).detach().numpy()
    np.testing.assert_allclose(two.logprobs([one])[0], scores, atol=1e-4)
    assert np.abs(scores - plain_scores(tiny.plain_model(tmp_path / "0"), one).detach().numpy()).max() > 0.01


def matrices(count, shape, zero):
    """Returns a model with `count` matrices for Muon and a head for AdamW, and two gradients for each."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(shape[1], shape[0], bias=False) for _ in range(count + 1)))
    return model, [torch.randn(2, *shape) * (not zero) for _ in model]


def muon_steps(worker, *case):
    """Returns the weights after two steps, and how many matrices this process orthogonalised in each.

    The model is sharded if this runs on a worker, and whole if `worker` is None.
    """
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import distribute_tensor

    from sapwood.learner.optim import muon

    model, gradients = matrices(*case)
    seen, real = [], muon.orthogonalise
    if worker:
        fully_shard(model, mesh=worker.learner.ranks.mesh)
    optimizer = sapwood.Muon(model, lr=0.1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(muon, "_STACK_ELEMENTS_ON_CPU", 1)  # Matrices go one by one, as in a large model.
        patch.setattr(muon, "orthogonalise", lambda stack, dtype: seen.extend(stack) or real(stack, dtype))
        for step in range(2):
            for weight, both in zip(model.parameters(), gradients, strict=True):
                layout = worker and (weight.device_mesh, weight.placements)
                weight.grad = distribute_tensor(both[step], *layout) if worker else both[step]
            optimizer.step()
    return [(p.full_tensor() if worker else p).detach().numpy() for p in model.parameters()], len(seen) // 2


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        (2, [(1, (7, 5), False), (2, (7, 5), True)]),
        (3, [(1, (7, 5), False), (4, (7, 5), False), (5, (8, 20), False), (4, (2, 9), False)]),
    ],
)
def test_muon_gives_the_unsharded_update_and_shares_the_work(learners, workers, models, ranks, cases):
    learners(ranks, recipe_for(models("qwen3")))
    for case in cases:
        expected, _ = muon_steps(None, *case)
        results = on_each(workers[:ranks], muon_steps, *case)
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(results[0][0], expected, atol=1e-5)
        shares = [share for _, share in results]
        assert sum(shares) == case[0] and max(shares) - min(shares) <= 1


def test_a_worker_with_other_model_files_is_refused(workers, tmp_path):
    group = WorkerGroup(workers[:1], TIMEOUT)
    config = make_learner_config(recipe_for(tiny.save_model(tmp_path)), "cpu", 1)
    setup = WorkerSetup(group, config, config)
    setup.check_software(group.handles)
    assert setup._model_hashes  # The launcher hashes the files now, before they change.
    tiny.save_model(tmp_path, seed=1)
    with pytest.raises(BadInput, match=r"(?s)learner 0 .* is refused.*`model`: \w+ there"):
        setup.build(group.handles)


def spoil_the_gathering(worker):
    real = worker.learner.ranks.whole
    worker.learner.ranks.whole = lambda tensor: real(tensor).flip(0)


def test_an_export_that_differs_from_the_learners_is_refused(learners, workers, models, tmp_path):
    """This must be the last test of the file, because a failure ends the shared workers."""
    two = learners(2, recipe_for(models("qwen3")))
    on_each(workers[:2], spoil_the_gathering)
    with pytest.raises(RunFailed, match="export's log-probabilities differ from the learners'"):
        two.export(tmp_path)
