"""A toy policy, algorithm and environment, written as a user would write them outside the package."""

import asyncio
from typing import Annotated

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

from sapwood import Step
from sapwood.algorithms.base import Algorithm
from sapwood.episode import Turn
from sapwood.models.base import MicroBatch, Scores
from sapwood.policies.base import PolicySpec
from sapwood.protocols import Plan, Target
from sapwood.settings import FREE_ON_RESUME

ARMS, BEST_ARM = 4, 2


class Arms:
    async def reset(self, task):
        return {}

    async def step(self, action):
        return Step(reward=float(action["arm"] == BEST_ARM), done=True)

    async def outcome(self):
        return {}

    async def close(self):
        pass


class Reinforce(Algorithm):
    baseline: float = 0.0
    label: Annotated[str, FREE_ON_RESUME] = ""

    def plan(self, groups):
        advantages = {one: one.reward - self.baseline for group in groups for one in group.episodes}
        return Plan(
            [Target(one, value, 1 / len(advantages)) for one, value in advantages.items()], advantages
        )

    def compute_loss(self, targets, scores):
        factors = torch.tensor([target.advantage * target.weight for target in targets])
        return -(factors * scores.logprobs).sum(), {}


class Logits:
    """The policy is one logit for each arm."""

    gap_tolerance, why_no_tree = 1e-5, None

    def __init__(self):
        self.model = nn.ModuleDict({"model": nn.ParameterDict({"logits": torch.zeros(ARMS)})})
        self.logits = self.model.model["logits"]

    def facts(self):
        return {"device": "cpu", "precision": "float32", "parameters": ARMS, "trainable": ARMS}

    def pack(self, episodes, shares=1):
        arms = [one.turns[0].action["arm"] for one in episodes]
        return [MicroBatch(list(range(len(arms))), len(arms), arms)]

    def score(self, micro_batch, entropy=False):
        return Scores(self.logits.log_softmax(0)[micro_batch.inputs])

    def export(self, folder, adapter=False, prove=True):
        save_file({"logits": self.logits.detach()}, folder / "model.safetensors")


class LogitsSampler:
    forward_passes = 0

    def __init__(self, policy):
        self.policy, self.version = policy, 0

    def submit(self, requests, fresh=False):
        return [asyncio.ensure_future(self.pull(*request)) for request in requests]

    async def pull(self, seed, greedy):
        logprobs = self.policy.logits.detach().log_softmax(0).numpy()
        noise = 0 if greedy else np.random.default_rng(seed).gumbel(size=ARMS)
        arm = int(np.argmax(logprobs + noise))
        return Turn({}, {"arm": arm}, np.array([arm]), logprobs[[arm]], np.array([self.version]))

    def load(self, weights, version):
        self.version = version

    def close(self):
        pass


class Puller:
    """Both the actor of one episode and, as a class, their factory."""

    max_turn_tokens = 1

    def __init__(self, ask, request):
        self.ask, self.request = ask, request

    @classmethod
    def new(cls, task, options, ask, seed, greedy):
        return cls(ask, (seed, greedy))

    async def act(self, observation):
        return await self.ask(self.request), None


class BanditSpec(PolicySpec):
    actors = Puller

    def __init__(self, recipe):
        super().__init__(recipe.with_settings(rollout={"max_turns": 1}))

    @classmethod
    def identity(cls, recipe):
        return {"name": "equal logits", "sha256": "0"}

    def load(self):
        return Logits()

    def sampler(self, policy, overlap):
        return LogitsSampler(policy)

    def show_episode(self, episode):
        return [(f"arm {episode.turns[0].action['arm']}", True)]
