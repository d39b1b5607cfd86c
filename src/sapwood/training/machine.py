"""Builds the parts that need the model: the policy, its learner, its sampler and the player."""

from contextlib import ExitStack
from pathlib import Path

from sapwood.engines.base import Sampler
from sapwood.engines.local import LocalSampler
from sapwood.errors import BadInput
from sapwood.hardware import choose_device
from sapwood.learner import state
from sapwood.learner.local import LocalLearner
from sapwood.learner.ranks import Ranks
from sapwood.objectives.policy_gradient import PolicyGradient
from sapwood.policies.causal.files import ModelFiles
from sapwood.policies.causal.policy import CausalPolicy
from sapwood.recipe import Recipe
from sapwood.rollout.chat import Chat
from sapwood.rollout.player import Player
from sapwood.rollout.template import TEMPLATE_ERRORS, Template
from sapwood.runs.terminal import Terminal
from sapwood.seams import Learner
from sapwood.seeds import keyed_seed
from sapwood.training.inputs import Inputs


def load_policy(recipe: Recipe, files: ModelFiles, checkpoint: Path | None = None) -> CausalPolicy:
    policy = CausalPolicy(
        files,
        choose_device(recipe.device),
        lora=recipe.lora,
        precision=recipe.precision,
        temperature=recipe.rollout.temperature,
        pack_tokens=recipe.update.pack_tokens,
        seed=keyed_seed(recipe.seed, "lora"),
    )
    if checkpoint is not None:
        trained = {name: p for name, p in policy.model.named_parameters() if p.requires_grad}
        state.load_weights(checkpoint, trained, Ranks())
    return policy


def build_learner(recipe: Recipe, policy: CausalPolicy) -> LocalLearner:
    if recipe.algorithm.kl:
        policy.keep_reference()
    if recipe.update.activation_checkpointing:
        policy.recompute_activations()
    return LocalLearner(policy, recipe.optimizer.build(policy.model), recipe.optimizer.max_grad_norm)


class Machine:
    """Making one reads the tokenizer and checks every prompt. The weights load only in `start`."""

    learner: Learner
    sampler: Sampler
    player: Player

    def __init__(self, inputs: Inputs, terminal: Terminal, stack: ExitStack) -> None:
        assert inputs.recipe.model is not None
        self._inputs, self._terminal, self._stack = inputs, terminal, stack
        self.files = ModelFiles.read(inputs.recipe.model)
        self.recipe = recipe = inputs.recipe.for_model(self.files.context)
        assert recipe.rollout.context and recipe.rollout.max_tokens and recipe.rollout.max_turns
        if recipe.rollout.context > self.files.context:
            raise BadInput(f"rollout.context: the model's own context is only {self.files.context} tokens")
        if recipe.rollout.max_tokens >= recipe.rollout.context:
            raise BadInput(
                f"rollout.max_tokens: must be below the context, of {recipe.rollout.context} tokens"
            )
        try:
            template = Template(self.files.tokenizer, self.files.eos_ids, recipe.rollout.template_options)
        except TEMPLATE_ERRORS as error:
            raise BadInput(f"model: its chat template does not work: {error}") from None
        self.chat = Chat(template, recipe.rollout, recipe.data.chat)
        self.chat.check_prompts(inputs.prompts())
        self.objective = PolicyGradient(
            recipe.algorithm, recipe.rollout.max_turns * recipe.rollout.max_tokens
        )
        self.notices: list[str] = []
        self.facts: dict[str, object] = {}

    def start(self) -> None:
        """For training."""
        recipe, policy = self.recipe, self._load()
        if recipe.engine is None:
            self._play_with(LocalSampler(policy, recipe.rollout.max_batch, recipe.rollout.max_staleness > 0))
        self.learner = build_learner(recipe, policy)
        if recipe.engine is not None:
            self._play_with(self._connect(policy.gap_tolerance))

    def _connect(self, gap_tolerance: float) -> Sampler:
        from sapwood.engines.servers.sampler import ServerSampler

        recipe = self.recipe
        assert recipe.engine is not None and recipe.out is not None
        return ServerSampler(
            recipe.engine,
            self.files,
            self.learner,
            Path(recipe.out),
            recipe.rollout.temperature,
            gap_tolerance,
            recipe.rollout.context,
        )

    def start_sampling(self, checkpoint: Path | None) -> None:
        """For evaluation alone."""
        self._play_with(LocalSampler(self._load(checkpoint), self.recipe.rollout.max_batch))

    def _load(self, checkpoint: Path | None = None) -> CausalPolicy:
        policy = load_policy(self.recipe, self.files, checkpoint)
        self.facts = policy.facts()
        if reason := policy.model.no_tree:
            self.notices.append(
                f"The prefix tree cannot serve this model, because {reason}. Plain batches are used: "
                "the results are the same, but shared prompts are computed again for each attempt."
            )
        return policy

    def _play_with(self, sampler: Sampler) -> None:
        inputs = self._inputs
        self._stack.callback(sampler.close)
        self._stack.callback(inputs.background.cancel_all)
        self.sampler = sampler
        self.player = Player(
            self.recipe.rollout, inputs.new_env, self.chat, sampler, inputs.ledger, self._terminal.warn
        )
