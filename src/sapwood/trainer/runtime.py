"""Puts together the parts of a stage that need the model, in this process or on a cluster."""

import gc
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from sapwood.algorithms.base import Algorithm, StageFacts
from sapwood.cluster.connection import connected
from sapwood.config.recipe import Recipe
from sapwood.engines.base import Sampler
from sapwood.engines.servers.managed import ManagedServer, ServedPolicy, find_program, start_server
from sapwood.engines.servers.sampler import ServerSampler
from sapwood.episode import Episode, EpisodeOrigin
from sapwood.errors import BadInput
from sapwood.learner import parameters
from sapwood.learner.step_size import StepSize
from sapwood.models.base import episode_logprobs
from sapwood.models.lora import largest_rank
from sapwood.policies.base import make_spec
from sapwood.policies.causal import as_language_model
from sapwood.policies.learners import build_learner, load_policy
from sapwood.policies.teacher import load_teacher
from sapwood.protocols import Learner, LearningRates, Source, Target
from sapwood.rollout.adaptive import AdaptiveSource
from sapwood.rollout.balanced import BalancedOrder
from sapwood.rollout.collector import GroupCollector
from sapwood.rollout.demonstrations import DemonstrationSource
from sapwood.rollout.hints import HintedPlayer
from sapwood.rollout.mix import MixOrder
from sapwood.rollout.order import TaskOrder
from sapwood.rollout.player import GroupPlayer, Player
from sapwood.rollout.source import RolloutSource
from sapwood.runs.disagreement import mark_replies
from sapwood.runs.terminal import Terminal
from sapwood.trainer.entries import Entries
from sapwood.trainer.inputs import StageInputs
from sapwood.utils.pretrained import model_folder


class StageRuntime:
    """A stage's learner, sampler and player.

    Making one reads the tokenizer and checks every prompt. The weights load only in `start`.
    """

    algorithm: Algorithm
    learner: Learner
    sampler: Sampler
    player: GroupPlayer
    logprobs: Callable[[Sequence[Episode]], list[np.ndarray]]
    teacher_kl: Callable[[Sequence[Episode]], tuple[list[np.ndarray], int]]

    def __init__(
        self, inputs: StageInputs, terminal: Terminal, stack: ExitStack, samples_on_server: bool = True
    ) -> None:
        """`samples_on_server` is false where `[engine]` is ignored, as in `sapwood eval`."""
        self.inputs, self.terminal = inputs, terminal
        self._stack = stack.enter_context(ExitStack())
        self.spec = make_spec(inputs.recipe)
        self.recipe = recipe = self.spec.recipe
        needs_language_model = {
            "[cluster]": recipe.cluster,
            "[engine]": recipe.engine,
            "training on the rows' own replies": inputs.data.origin.is_offline,
        }
        for use in (use for use, is_used in needs_language_model.items() if is_used):
            as_language_model(self.spec, use)
        if recipe.engine and not recipe.engine.url and samples_on_server:
            find_program(recipe.engine)
        if recipe.optimizer.update_kl and inputs.data.origin.is_offline:
            raise BadInput(
                "optimizer.update_kl is measured on sampled episodes, and this algorithm samples none"
            )
        self.entries = entries = Entries(inputs, self.spec)
        self._check_eval_sampling()
        self.recipe = recipe = recipe.with_settings(rollout={"max_turns": entries.max_turns})
        self._longest_episode = entries.max_turns * entries.actors.max_turn_tokens
        self._passes_when_closed = 0
        self.step_size = StepSize(recipe.optimizer.update_kl, samples_ahead=recipe.rollout.max_staleness > 0)
        self.notices: list[str] = []  # Warnings from loading the model.
        self.facts: dict[str, Any] = {}  # The device, the precision and the numbers of weights.

    def _check_eval_sampling(self) -> None:
        temperature = self.inputs.recipe.eval_temperature
        if temperature and self.inputs.data.by_likelihood:
            self.inputs.warnings.append(
                "eval.samples and eval.temperature have no effect where no reward is set, since held-out "
                "rows are then scored by the likelihood of their replies."
            )
        elif (
            temperature not in (0, self.recipe.rollout.temperature) and not self.spec.has_request_temperature
        ):
            raise BadInput(
                f'eval.temperature: policy = "{self.recipe.policy}" is either greedy or samples at '
                "rollout.temperature; leave it out"
            )

    def prepare_algorithm(self) -> None:
        """Sets `algorithm`, and tries any loss or advantage of the user's. Evaluation does without this."""
        entries = self.inputs.entries
        unrewarded = [name for name, entry in entries.items() if not entry.recipe.rewards]
        has_rewards = len(unrewarded) < len(entries)
        facts = StageFacts(self._longest_episode, has_rewards, self.recipe.has_branches, unrewarded)
        self.algorithm = self.recipe.algorithm.for_stage(facts)

    def start(self, checkpoint: Path | None = None) -> None:
        """Loads the model for training, from the checkpoint with which the previous stage ended."""
        if self.recipe.cluster is not None:
            self._start_cluster(checkpoint)
        else:
            self._start_here(checkpoint)
        self.logprobs, self.teacher_kl = self.learner.logprobs, self.learner.teacher_kl
        if self.step_size.target or (
            self.recipe.update.measure_kl and not self.inputs.data.origin.is_offline
        ):
            self.learner.step_size = self.step_size

    def start_sampling(self, checkpoint: Path | None) -> None:
        """Loads the model for evaluation alone, in this process and with no learner."""
        policy = self._load(checkpoint)
        self._play_with(self.spec.sampler(policy, overlap=False))
        self.logprobs = partial(episode_logprobs, policy)
        teacher = cache(partial(load_teacher, self.recipe, policy))  # Only a score without rewards needs it.
        self.teacher_kl = lambda episodes: teacher().divergences(policy, episodes)

    def check_freeze(self, stage: Recipe) -> None:
        """Checks any stage's `freeze` against the names of the weights, which are known once started."""
        frozen = parameters.matching(self._weight_names, stage.freeze)
        policy_is_frozen = "policy" in stage.freeze or len(frozen) == len(self._weight_names)
        critic_trains = stage.algorithm.needs_critic and "critic" not in stage.freeze
        if policy_is_frozen and not critic_trains:
            raise BadInput(parameters.ALL_FROZEN)

    def close(self) -> None:
        """Frees the device for the next stage."""
        self._passes_when_closed = self.forward_passes
        self._stack.close()
        for part in ("learner", "sampler", "player", "logprobs", "teacher_kl"):
            vars(self).pop(part, None)
        gc.collect()  # The sampler and the model refer to each other.

    @property
    def forward_passes(self) -> int:
        """The number of forward passes that sampling has made in this stage."""
        return self.sampler.forward_passes if hasattr(self, "sampler") else self._passes_when_closed

    def mark_replies(
        self, targets: Sequence[Target], teacher_scores: Sequence[tuple[np.ndarray, np.ndarray]]
    ) -> dict[Episode, Any]:
        """Returns each trained episode's replies, with the places marked where the teacher disagreed."""
        template = as_language_model(self.spec, "a teacher").actors.template
        return {
            target.episode: mark_replies(target.episode, *scores, lambda ids: template.decode(ids, True))
            for target, scores in zip(targets, teacher_scores, strict=True)
            if scores[0].any()  # `target_kl` may have ended the update before this episode.
        }

    def order(self, seed: int, state: Mapping[str, Any] | None = None) -> TaskOrder:
        tasks, weights = self.inputs.tasks.train, self.recipe.mix_weights
        if self.recipe.data.sampling == "balanced":
            return BalancedOrder(tasks, seed, state, self.recipe.data.call_share)
        return MixOrder(tasks, weights, seed, state) if weights else TaskOrder(tasks, seed, state)

    @property
    def collector(self) -> GroupCollector:
        inputs = self.inputs
        follows_scripts = inputs.data.origin is EpisodeOrigin.SCRIPTS
        group_size = self.recipe.rollout.group_size
        return GroupCollector(self.player, inputs.scorer, group_size, inputs.brancher, follows_scripts)

    def source(
        self, seed: int, state: Mapping[str, Any] | None, start: int, check_stop: Callable[[], None]
    ) -> Source:
        """Returns the source of batches for a stage that began after step `start`, from a saved `state`."""
        inputs, rollout = self.inputs, self.recipe.rollout
        order = self.order(seed, state)
        if inputs.data.origin.is_offline:
            return DemonstrationSource(self.entries.demonstration, order, rollout.prompts)
        carry_over = self.spec.carry_over(lambda step: inputs.data.epoch_of(step - start), state)
        last_step = start + self.recipe.steps
        arguments = (rollout, order, self.collector, inputs.background, last_step, check_stop, carry_over)
        if self.recipe.data.sampling == "adaptive":
            return AdaptiveSource(*arguments, state=state)
        return RolloutSource(*arguments)

    def learning_rates(self, step: int) -> LearningRates:
        """Returns the learning rates of a step that is counted from 1 within the stage."""
        factor = self.recipe.optimizer.lr_factor(step, self.recipe.steps)
        return LearningRates(factor, self.spec.learning_rates(self.inputs.data.epoch_of(step)))

    def _start_here(self, checkpoint: Path | None) -> None:
        recipe, policy = self.recipe, self._load(checkpoint)
        if recipe.engine is None:
            self._play_with(self.spec.sampler(policy, overlap=recipe.rollout.max_staleness > 0))
        self.learner = learner = build_learner(self.spec, policy, checkpoint)
        if recipe.engine is not None:
            managed = None if recipe.engine.url else self._start_server(policy)
            server = self._connect_to_server(policy.gap_tolerance, managed)
            self._play_with(server)
            if managed and managed.takes_turns:
                learner.device_turn = server.asleep
            elif managed and learner.memory_plan:
                learner.memory_plan.measure_room()  # The server may have taken part of it for good.

    def _start_server(self, policy: Any) -> ManagedServer:
        recipe = self.recipe
        assert recipe.engine and recipe.model and recipe.rollout.context
        served = ServedPolicy(
            folder=model_folder(recipe.model, "model", weights=True),
            precision=self.facts["precision"],
            context=recipe.rollout.context,
            device=policy.device,
            trainable=sum(weight.numel() for weight in parameters.trainable(policy.model).values()),
            lora_rank=largest_rank(policy.model.model),
            samples_ahead=recipe.rollout.max_staleness > 0,
        )
        managed = start_server(recipe.engine, served, self.terminal.say)
        self._stack.callback(managed.process.close)
        return managed

    def _start_cluster(self, checkpoint: Path | None) -> None:
        recipe, inputs, warn = self.recipe, self.inputs, self.terminal.warn
        assert recipe.cluster is not None
        _check_cluster(recipe)
        self._stack.enter_context(connected(recipe.cluster.address))

        from sapwood.cluster.learner import ClusterLearner  # Only now, since Ray is an extra.
        from sapwood.cluster.player import ClusterPlayer
        from sapwood.cluster.samplers import ClusterSamplers
        from sapwood.cluster.start import start_workers
        from sapwood.cluster.worker_config import Played

        scorers = [inputs.scorer, inputs.eval_scorer]
        entries = {
            name: Played(
                self.entries.specs[name].recipe, [entry.scorer, entry.eval_scorer], entry.data.all_tasks
            )
            for name, entry in inputs.entries.items()
        }
        started = start_workers(recipe, entries, self._stack, checkpoint)
        workers, policy = started.workers, started.policy_info
        counts = {"learners": recipe.cluster.learners, "samplers": recipe.cluster.samplers or 0}
        self._note_facts(policy.facts | counts, policy.why_no_tree)
        self._weight_names = policy.weight_names
        self.learner = learner = ClusterLearner(workers, policy.trainable_names)
        server = None if recipe.engine is None else self._connect_to_server(policy.gap_tolerance)
        if server is not None:
            self._play_with(server)
        if workers.rollout_workers:
            restarts = recipe.cluster.sampler_restarts
            self.sampler = samplers = ClusterSamplers(workers, started.setup, learner, server, restarts, warn)
            self._stack.callback(samplers.close)
            self._stack.callback(inputs.background.cancel_all)
            self._use(ClusterPlayer(workers, samplers, scorers, inputs.ledger, self._longest_episode, warn))

    def _connect_to_server(self, gap_tolerance: float, managed: ManagedServer | None = None) -> ServerSampler:
        recipe = self.recipe
        assert recipe.engine is not None and recipe.out is not None
        return ServerSampler(
            recipe.engine,
            as_language_model(self.spec, "[engine]").files,
            self.learner,
            Path(recipe.out),
            recipe.rollout.temperature,
            gap_tolerance,
            recipe.rollout.context,
            managed,
        )

    def _load(self, checkpoint: Path | None) -> Any:
        policy = load_policy(self.spec, checkpoint)
        self._note_facts(policy.facts(), policy.why_no_tree)
        self._weight_names = list(parameters.kept(policy.model))
        return policy

    def _note_facts(self, facts: dict[str, Any], why_no_tree: str | None) -> None:
        self.facts = facts
        if why_no_tree:
            self.notices.append(
                f"The prefix tree cannot serve this model, because {why_no_tree}. Plain batches are used: "
                "the results are the same, but shared prompts are computed again for each rollout."
            )

    def _play_with(self, sampler: Sampler) -> None:
        inputs = self.inputs
        self._stack.callback(sampler.close)
        agent = self.entries.open_agent(self._stack)
        self._stack.callback(inputs.background.cancel_all)
        self.sampler = sampler
        self._use(
            Player(
                self.recipe.rollout, agent, self.entries.actors, sampler, inputs.ledger, self.terminal.warn
            )
        )

    def _use(self, player: GroupPlayer) -> None:
        self.player = HintedPlayer(player, self.entries.hints) if self.entries.hints else player


def _check_cluster(recipe: Recipe) -> None:
    assert recipe.cluster is not None
    if recipe.device not in ("auto", "cpu", "cuda"):
        raise BadInput(
            f'device: with [cluster] it is "auto", "cpu" or "cuda" (got `{recipe.device}`). Ray deals '
            "out the GPUs; CUDA_VISIBLE_DEVICES says which it may use"
        )
    players = recipe.cluster.samplers or (0 if recipe.engine else recipe.cluster.learners)
    if recipe.rollout.max_envs < players:
        raise BadInput(f"rollout.max_envs: must be at least {players}, one for each of the samplers")
