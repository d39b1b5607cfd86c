"""Hand-made episodes of token ids, and a policy to score them."""

from dataclasses import replace

import numpy as np
import torch

from sapwood.algorithms.base import StageFacts, read_algorithm
from sapwood.episode import Episode, Group, Task, Turn
from sapwood.learner.local import LocalLearner
from sapwood.models.files import ModelFiles
from sapwood.models.policy import CausalPolicy
from sapwood.policies.base import make_spec
from sapwood.policies.learners import build_learner, load_policy
from support import tiny


def policy_for(folder, device="cpu", **options):
    return CausalPolicy(ModelFiles.read(str(folder)), torch.device(device), **options)


def objective(has_rewards=True, has_branches=False, **options):
    return read_algorithm(options).for_stage(StageFacts(20, has_rewards, has_branches))


def learner_of(recipe):
    """A learner in this process, and the algorithm that a stage of the recipe would give it."""
    spec = make_spec(recipe)
    algorithm = recipe.algorithm.for_stage(StageFacts(has_rewards=bool(recipe.rewards)))
    return build_learner(spec, load_policy(spec)), algorithm


def turn(context, sampled, logprobs=None):
    logprobs = np.zeros(len(sampled)) if logprobs is None else logprobs
    return Turn(
        [],
        {"role": "assistant", "content": ""},
        np.array(sampled, np.int32),
        np.array(logprobs, np.float32),
        np.zeros(len(sampled), np.int32),
        {"context": np.array(context, np.int32)},
    )


def episode(*turns, reward=0.0):
    return Episode(Task("row", ""), turns, reward=reward)


def random_groups(seed=0, prompts=3, attempts=5, system=9):
    """Shared prompts, shared openings, twins, second turns, and histories that were rewritten."""
    random = np.random.default_rng(seed)

    def ids(low, high):
        return random.integers(0, 200, random.integers(low, high)).tolist()

    opening, groups = ids(system, system + 1), []
    for _ in range(prompts):
        prompt, start, members = opening + ids(2, 9), ids(2, 3), []
        for attempt in range(attempts):
            reply = start if attempt < 2 else start[: attempt % 3] + ids(1, 9)
            turns = [turn(prompt, reply)]
            if attempt == 2:
                turns.append(turn(prompt + reply + ids(1, 6), ids(1, 6)))
            if attempt == 3:
                turns.append(turn(prompt + ids(1, 6), ids(1, 6)))
            members.append(episode(*turns, reward=float(random.random())))
        groups.append(Group(tuple(members)))
    return groups


def plain_scores(model, one, temperature=1.0):
    return torch.cat(
        [tiny.plain_logprobs(model, t.payload["context"], t.decisions, temperature) for t in one.turns]
    )


@torch.no_grad()
def sampled_by(model, groups):
    """Gives the episodes the log-probabilities that this model would have sampled them with."""

    def scored(one):
        turns = [
            replace(t, logprobs=tiny.plain_logprobs(model, t.payload["context"], t.decisions).numpy())
            for t in one.turns
        ]
        return replace(one, turns=tuple(turns))

    return [Group(tuple(map(scored, group.episodes))) for group in groups]


def sgd_step(policy, goal, groups):
    """The gradient, read off one step of plain gradient descent at rate 1, and the step's metrics."""
    trainable = {name: p for name, p in policy.model.named_parameters() if p.requires_grad}
    before = {name: p.detach().clone() for name, p in trainable.items()}
    learner = LocalLearner(policy, torch.optim.SGD(trainable.values(), lr=1.0), max_grad_norm=0)
    metrics = learner.update(goal, goal.plan(groups).targets, 1.0)
    return {name: before[name] - p.detach() for name, p in trainable.items()}, metrics


def long_groups(lengths=(300, 280, 9)):
    """Groups with prompts of these lengths, unequal numbers of replies, and some second turns."""
    random, groups = np.random.default_rng(0), []
    for number, length in enumerate(lengths):
        prompt, members = random.integers(0, 200, length).tolist(), []
        for member in range(6 - number):
            reply = random.integers(0, 200, 12 + member).tolist()
            turns = [turn(prompt, reply), turn([*prompt, *reply, 7, 8], [9, 10])][: 1 + member % 2]
            members.append(episode(*turns, reward=float(random.random())))
        groups.append(Group(tuple(members)))
    return groups
