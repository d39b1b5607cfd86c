"""Puts together the parts that need the model, in this process or on a cluster."""

import gc
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sapwood.cluster.connection import connected
from sapwood.config.recipe import Recipe
from sapwood.engines.base import Sampler
from sapwood.episode import Episode
from sapwood.errors import BadInput
from sapwood.features.memory.carry_over import MemoryCarryOver
from sapwood.learner import parameters
from sapwood.models.base import TrainablePolicy, episode_logprobs
from sapwood.policies.causal import Causal, kind_of
from sapwood.policies.learners import build_learner, build_objective
from sapwood.protocols import Learner, LearningRates, Source
from sapwood.rollout.collector import GroupCollector
from sapwood.rollout.demonstrations import DemonstrationSource
from sapwood.rollout.order import TaskOrder
from sapwood.rollout.player import GroupPlayer, Player
from sapwood.rollout.source import RolloutSource
from sapwood.runs.terminal import Terminal
from sapwood.trainer.inputs import StageInputs


class StageRuntime:
    """Making one reads the tokenizer and checks every prompt. The weights load only in `start`."""

    learner: Learner
    sampler: Sampler
    player: GroupPlayer
    logprobs: Callable[[Sequence[Episode]], list[np.ndarray]]

    def __init__(self, inputs: StageInputs, terminal: Terminal, stack: ExitStack) -> None:
        self._inputs, self._terminal = inputs, terminal
        self._stack = stack.enter_context(ExitStack())
        self.kind = kind_of(inputs.recipe)
        self.recipe = recipe = self.kind.recipe
        self._actors = self.kind.prepare(inputs)
        assert recipe.rollout.max_turns
        self._longest_episode = recipe.rollout.max_turns * self._actors.decisions_per_turn
        self.objective = build_objective(recipe, self._longest_episode)
        self._passes = 0
        self.notices: list[str] = []
        self.facts: dict[str, object] = {}

    @property
    def language(self) -> Causal:
        """For what a recipe allows only with a language model."""
        assert isinstance(self.kind, Causal)
        return self.kind

    def start(self, checkpoint: Path | None = None) -> None:
        """For training, from the checkpoint with which the stage before ended."""
        if self.recipe.cluster is not None:
            self._start_cluster(checkpoint)
        else:
            self._start_here(checkpoint)
        self.logprobs = self.learner.logprobs

    def check_freeze(self, stage: Recipe) -> None:
        """That of a later stage, once this one has started."""
        matched = parameters.matching(self._weight_names, stage.freeze)
        critic_trains = stage.algorithm.name == "ppo" and "critic" not in stage.freeze
        if ("policy" in stage.freeze or len(matched) == len(self._weight_names)) and not critic_trains:
            raise BadInput(parameters.ALL_FROZEN)

    def close(self) -> None:
        """Frees the device for the next stage."""
        self._passes = self.forward_passes
        self._stack.close()
        for part in ("learner", "sampler", "player", "logprobs"):
            vars(self).pop(part, None)
        gc.collect()  # the sampler and the model refer to each other

    @property
    def forward_passes(self) -> int:
        return self.sampler.forward_passes if hasattr(self, "sampler") else self._passes

    def source(
        self, seed: int, state: Mapping[str, Any] | None, last_step: int, check: Callable[[], None]
    ) -> Source:
        inputs, rollout = self._inputs, self.recipe.rollout
        order = TaskOrder(inputs.tasks.train, seed, state)
        if inputs.is_offline:
            return DemonstrationSource(self.language.demonstrator, order, rollout.prompts)
        inheritance, start = None, last_step - self.recipe.steps
        if (memory := self.recipe.memory) and memory.inherits:
            inheritance = MemoryCarryOver(memory, lambda step: inputs.epoch_of(step - start), state)
        return RolloutSource(rollout, order, self.collector, inputs.background, last_step, check, inheritance)

    def rates(self, step: int) -> LearningRates:
        """Of a step that is counted within the stage."""
        recipe = self.recipe
        own = recipe.memory.own_rates(self._inputs.epoch_of(step)) if recipe.memory else {}
        return LearningRates(recipe.optimizer.rate_factor(step, recipe.steps), own)

    @property
    def collector(self) -> GroupCollector:
        inputs, screens = self._inputs, self.recipe.algorithm.min_reward is not None
        return GroupCollector(
            self.player, inputs.scorer, self.recipe.rollout.group_size, inputs.teacher, screens
        )

    def _start_here(self, checkpoint: Path | None) -> None:
        recipe, policy = self.recipe, self._load(checkpoint)
        if recipe.engine is None:
            self._play_with(self.kind.sampler(policy, recipe.rollout.max_staleness > 0))
        self.learner = build_learner(recipe, policy, checkpoint)
        if recipe.engine is not None:
            self._play_with(self._connect(policy.gap_tolerance))

    def _start_cluster(self, checkpoint: Path | None) -> None:
        recipe, inputs, warn = self.recipe, self._inputs, self._terminal.warn
        assert recipe.cluster is not None
        self._check_cluster()
        self._stack.enter_context(connected(recipe.cluster.address))

        from sapwood.cluster.learner import ClusterLearner  # only now, since Ray is an extra
        from sapwood.cluster.player import ClusterPlayer
        from sapwood.cluster.samplers import ClusterSamplers
        from sapwood.cluster.start import start

        scorers = [inputs.scorer, inputs.eval_scorer]
        started = start(recipe, scorers, [task for task, _ in inputs.prompts()], self._stack, checkpoint)
        crew, policy = started.crew, started.policy
        counts = {"learners": recipe.cluster.learners, "samplers": recipe.cluster.samplers or 0}
        self._describe(policy["facts"] | counts, policy["no_tree"])
        self._weight_names = policy["kept"]
        self.learner = learner = ClusterLearner(crew, policy["names"])
        server = None if recipe.engine is None else self._connect(policy["gap_tolerance"])
        if server is not None:
            self._play_with(server)
        if crew.players:
            self.sampler = samplers = ClusterSamplers(
                crew, started.briefing, learner, server, recipe.cluster.sampler_restarts, warn
            )
            self._stack.callback(samplers.close)
            self._stack.callback(inputs.background.cancel_all)
            self.player = ClusterPlayer(crew, samplers, scorers, inputs.ledger, self._longest_episode, warn)

    def _check_cluster(self) -> None:
        recipe = self.recipe
        assert recipe.cluster is not None
        if recipe.device not in ("auto", "cpu", "cuda"):
            raise BadInput(
                f'device: with [cluster] it is "auto", "cpu" or "cuda" (got `{recipe.device}`). Ray deals '
                "out the GPUs; CUDA_VISIBLE_DEVICES says which it may use"
            )
        players = recipe.cluster.samplers or (0 if recipe.engine else recipe.cluster.learners)
        if recipe.rollout.max_envs < players:
            raise BadInput(f"rollout.max_envs: must be at least {players}, one for each of the samplers")

    def _connect(self, gap_tolerance: float) -> Sampler:
        from sapwood.engines.servers.sampler import ServerSampler

        recipe = self.recipe
        assert recipe.engine is not None and recipe.out is not None
        return ServerSampler(
            recipe.engine,
            self.language.files,
            self.learner,
            Path(recipe.out),
            recipe.rollout.temperature,
            gap_tolerance,
            recipe.rollout.context,
        )

    def start_sampling(self, checkpoint: Path | None) -> None:
        """For evaluation alone."""
        policy = self._load(checkpoint)
        self._play_with(self.kind.sampler(policy, False))
        self.logprobs = partial(episode_logprobs, policy)

    def _load(self, checkpoint: Path | None = None) -> TrainablePolicy:
        policy = self.kind.load(checkpoint)
        self._describe(policy.facts(), policy.no_tree)
        self._weight_names = list(parameters.kept(policy.model))
        return policy

    def _describe(self, facts: dict[str, object], no_tree: str | None) -> None:
        self.facts = facts
        if no_tree:
            self.notices.append(
                f"The prefix tree cannot serve this model, because {no_tree}. Plain batches are used: "
                "the results are the same, but shared prompts are computed again for each attempt."
            )

    def _play_with(self, sampler: Sampler) -> None:
        inputs = self._inputs
        self._stack.callback(sampler.close)
        self._stack.callback(inputs.background.cancel_all)
        self.sampler = sampler
        self.player = Player(
            self.recipe.rollout, inputs.new_env, self._actors, sampler, inputs.ledger, self._terminal.warn
        )
