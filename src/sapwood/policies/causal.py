"""The kinds of policy. Each says how it is loaded, how it samples and how it takes its turns."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from sapwood.config.recipe import Recipe
from sapwood.engines.base import Sampler
from sapwood.engines.local import LocalSampler
from sapwood.episode import Episode
from sapwood.errors import BadInput
from sapwood.features.memory.actor import MemoryChatSetup
from sapwood.features.memory.policy import written
from sapwood.features.optimizer.actor import ControlActorFactory
from sapwood.features.optimizer.policy import ControlPolicy
from sapwood.features.optimizer.sampler import ControlSampler
from sapwood.learner import parameters
from sapwood.models.base import TrainablePolicy
from sapwood.models.critic import check_fits
from sapwood.models.policy import CausalPolicy
from sapwood.policies.deployment import add_chat_files
from sapwood.policies.learners import build_chat, load_policy, read_files, restore
from sapwood.rollout.actor import ActorFactory
from sapwood.rollout.demonstrations import DemonstrationEncoder
from sapwood.trainer.inputs import StageInputs
from sapwood.utils.seeds import keyed_seed

_SHOWN_TURNS = 5


class Kind(Protocol):
    """Making one loads no weights."""

    recipe: Recipe  # with its defaults filled in

    def prepare(self, inputs: StageInputs) -> ActorFactory:
        """Refuses tasks that the policy cannot play."""

    def load(self, checkpoint: Path | None) -> TrainablePolicy: ...

    def sampler(self, policy: Any, overlap: bool) -> Sampler: ...

    def pieces(self, episode: Episode) -> Sequence[tuple[str, bool]]:
        """The episode as text, each piece with whether it is trained."""

    def complete_export(self, folder: Path, tools: Sequence[Any]) -> list[str]:
        """Adds what the weights alone do not say, and returns the model card's lines about it."""


class Causal:
    def __init__(self, recipe: Recipe) -> None:
        self.files = read_files(recipe)
        self.recipe = recipe.for_model(self.files.context)

    def prepare(self, inputs: StageInputs) -> ActorFactory:
        recipe = self.recipe
        assert recipe.rollout.context and recipe.rollout.max_tokens
        if recipe.rollout.context > self.files.context:
            raise BadInput(f"rollout.context: the model's own context is only {self.files.context} tokens")
        if recipe.rollout.max_tokens >= recipe.rollout.context:
            raise BadInput(
                f"rollout.max_tokens: must be below the context, of {recipe.rollout.context} tokens"
            )
        if recipe.critic and recipe.critic.model:
            check_fits(recipe.critic.model, self.files, recipe.rollout.context)
        self.chat = build_chat(recipe, self.files)
        self.demonstrator = DemonstrationEncoder(self.chat, inputs.conversations, inputs.tools_of)
        self._check_tasks(inputs)
        return self.chat

    def _check_tasks(self, inputs: StageInputs) -> None:
        prompts = inputs.prompts()
        if inputs.is_offline:
            held_out = [one for tasks in inputs.tasks.held_out.values() for one in tasks]
            self.demonstrator.check([*inputs.tasks.train, *held_out * inputs.by_likelihood])
            prompts = [] if inputs.by_likelihood else prompts[len(inputs.tasks.train) :]
        self.chat.check_prompts(prompts)
        inputs.warnings += self.chat.warnings
        if self.chat.format.has_unread_calls and (
            self.recipe.env or any(map(inputs.tools_of, inputs.tasks.train))
        ):
            inputs.warnings.append(
                "Sapwood cannot read the tool calls that this chat template writes, so tools are explained "
                "in tags instead. To train the model's own form, give its tokenizer a `response_template`."
            )

    def load(self, checkpoint: Path | None) -> CausalPolicy:
        return load_policy(self.recipe, self.files, checkpoint)

    def sampler(self, policy: CausalPolicy, overlap: bool) -> Sampler:
        return LocalSampler(policy, self.recipe.rollout.max_batch, overlap)

    def pieces(self, episode: Episode) -> Sequence[tuple[str, bool]]:
        """From the ids that the learner sees, not from the messages."""
        decode, pieces = self.chat.template.decode, []
        seen: list[int] = []
        for turn in (turn for turn in episode.turns if turn.payload):
            context, sampled = turn.payload["context"].tolist(), turn.decisions.tolist()
            if context[: len(seen)] != seen:
                pieces.append(("\n[the template rewrote the history, so the context starts again]\n", False))
                seen = []
            pieces += [(decode(context[len(seen) :], True), False), (decode(sampled, True), True)]
            seen = context + turn.said.tolist()
        return pieces

    def complete_export(self, folder: Path, tools: Sequence[Any]) -> list[str]:
        return add_chat_files(folder, build_chat(self.recipe, self.files), tools)


class Memory(Causal):
    chat: MemoryChatSetup

    def _check_tasks(self, inputs: StageInputs) -> None:
        for number, (task, tools) in enumerate(inputs.prompts()):
            if tools:
                raise BadInput(f"{task.place}: it has tools, and a memory policy calls none")
            is_written = inputs.by_likelihood or (inputs.is_offline and number < len(inputs.tasks.train))
            for exchanges in inputs.conversations(task) if is_written else [inputs.shown_by_env(task)]:
                messages = [one for seen, reply in exchanges or () for one in (*seen, reply)]
                self.chat.check(task.place, messages or task.messages)

    def pieces(self, episode: Episode) -> Sequence[tuple[str, bool]]:
        decode, pieces = self.chat.template.decode, []
        for turn in episode.turns:
            pieces += [
                (f"[written to memory: {decode(ids, True)}]\n", False) for ids in written(turn.payload)
            ]
            context, sampled = turn.payload["context"].tolist(), turn.decisions.tolist()
            pieces += [(decode(context, True), False), (decode(sampled, True), True), ("\n", False)]
        return pieces


class Control:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe.for_control()

    def prepare(self, inputs: StageInputs) -> ActorFactory:
        return ControlActorFactory()

    def load(self, checkpoint: Path | None) -> ControlPolicy:
        recipe = self.recipe
        start = None if recipe.model is None else Path(recipe.model)
        policy = ControlPolicy(start, recipe.rollout.temperature, keyed_seed(recipe.seed, "control"))
        restore(recipe, policy, checkpoint)
        return policy

    def sampler(self, policy: ControlPolicy, overlap: bool) -> Sampler:
        weights = parameters.only("policy", dict(policy.model.named_parameters()))
        return ControlSampler(weights, policy.temperature)

    def pieces(self, episode: Episode) -> Sequence[tuple[str, bool]]:
        pieces = []
        for turn in episode.turns[:_SHOWN_TURNS]:
            action = ", ".join(f"{name} {value:.3g}" for name, value in turn.action.items())
            pieces += [(f"loss {turn.observation['loss']:.3g}: ", False), (action, True), ("\n", False)]
        return [*pieces, (f"[{len(episode.turns)} turns in all]", False)]

    def complete_export(self, folder: Path, tools: Sequence[Any]) -> list[str]:
        return []


def kind_of(recipe: Recipe) -> Kind:
    kinds: dict[str, type[Causal | Control]] = {"control": Control, "memory": Memory}
    return kinds.get(recipe.policy, Causal)(recipe)
