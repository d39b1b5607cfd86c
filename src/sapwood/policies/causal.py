"""The default policy: a causal language model in a chat. Other language-model policies subclass its spec.

Modules that import torch are imported inside the methods, so that a bad recipe is refused without waiting.
"""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from sapwood.chat.template import TEMPLATE_ERRORS, Template
from sapwood.engines.base import Sampler
from sapwood.episode import Episode
from sapwood.errors import BadInput
from sapwood.policies.base import CardText, PolicySpec
from sapwood.policies.deployment import add_chat_files
from sapwood.policies.teacher import teacher_files
from sapwood.rollout.chat import ChatSetup
from sapwood.rollout.demonstrations import DemonstrationEncoder
from sapwood.rollout.stage_data import StageData
from sapwood.runs.hashes import hash_model, hash_value
from sapwood.utils.seeds import keyed_seed

if TYPE_CHECKING:
    from sapwood.config.recipe import Recipe
    from sapwood.models.files import ModelFiles
    from sapwood.models.policy import CausalPolicy

_FULL_LEARNING_RATE = 1e-5
_LORA_LEARNING_RATE = 2e-4
_MAX_TOKENS = 256


class CausalSpec(PolicySpec):
    is_language_model = True
    has_request_temperature = True
    chat_class: ClassVar[type[ChatSetup]] = ChatSetup

    def __init__(self, recipe: "Recipe") -> None:
        self.files = self.read_files(recipe)
        context = recipe.rollout.context or self.files.context
        rollout = {
            "context": context,
            "max_tokens": recipe.rollout.max_tokens or self.default_max_tokens(context),
            "max_turns": recipe.max_turns,
            "temperature": 1.0 if recipe.algorithm.is_supervised else recipe.rollout.temperature,
        }
        lr = recipe.optimizer.lr
        if lr is None:
            lr = _LORA_LEARNING_RATE if recipe.lora else _FULL_LEARNING_RATE
        super().__init__(recipe.with_settings(rollout=rollout, optimizer={"lr": lr}))

    def read_files(self, recipe: "Recipe") -> "ModelFiles":
        """Reads the model's config and tokenizer, but not its weights."""
        from sapwood.models.files import ModelFiles

        assert recipe.model is not None
        return ModelFiles.read(recipe.model)

    def default_max_tokens(self, context: int) -> int:
        return max(1, min(_MAX_TOKENS, context // 4))

    @classmethod
    def identity(cls, recipe: "Recipe") -> dict[str, Any]:
        from sapwood.utils.pretrained import model_folder

        def hash_weights(name: str, key: str) -> str:
            return hash_model(model_folder(name, key, weights=True))

        assert recipe.model is not None
        identity = {"name": recipe.model, "sha256": hash_weights(recipe.model, "model")}
        if recipe.lora and recipe.lora.adapter:
            identity["adapter_sha256"] = hash_weights(recipe.lora.adapter, "lora.adapter")
        critics = {stage.critic.model for stage in recipe.each_stage() if stage.critic and stage.critic.model}
        if critics:
            identity["critic_sha256"] = hash_value(
                sorted(hash_weights(name, "critic.model") for name in critics)
            )
        return identity

    def load(self) -> "CausalPolicy":
        from sapwood.models.policy import CausalPolicy

        return CausalPolicy(**self.policy_arguments())

    def policy_arguments(self) -> dict[str, Any]:
        """Returns the arguments that `CausalPolicy` and its subclasses all take."""
        from sapwood.utils.hardware import choose_device

        return {
            "files": self.files,
            "device": choose_device(self.recipe.device),
            "lora": self.recipe.lora,
            "precision": self.recipe.precision,
            "temperature": self.recipe.rollout.temperature,
            "pack_tokens": self.recipe.update.pack_tokens,
            "seed": keyed_seed(self.recipe.seed, "lora"),
        }

    def exported_rollout_settings(self) -> dict[str, Any]:
        """Returns the settings that an export must hold if Sapwood is to generate from it later."""
        return self.recipe.rollout.model_dump(include={"context", "max_tokens", "stop", "template_options"})

    def sampler(self, policy: Any, overlap: bool) -> Sampler:
        from sapwood.engines.local import LocalSampler

        rollout = self.recipe.rollout
        return LocalSampler(policy, rollout.max_batch, overlap, cache_tokens=rollout.cache_tokens)

    @cached_property
    def actors(self) -> ChatSetup:
        rollout = self.recipe.rollout
        try:
            template = Template(self.files.tokenizer, self.files.eos_ids, rollout.template_options)
            return self.chat_class(template, rollout, self.recipe.data.chat)
        except TEMPLATE_ERRORS as error:
            raise BadInput(f"model: its chat template cannot be followed: {error}") from None

    def demonstrations(self, data: StageData) -> DemonstrationEncoder:
        return DemonstrationEncoder(self.actors, data.conversations, data.tools_of)

    def check_tasks(self, data: StageData) -> list[str]:
        recipe, context = self.recipe, self.recipe.rollout.context
        assert context and recipe.rollout.max_tokens
        if context > self.files.context:
            raise BadInput(f"rollout.context: the model's own context is only {self.files.context} tokens")
        if recipe.rollout.max_tokens >= context:
            raise BadInput(f"rollout.max_tokens: must be below the context, of {context} tokens")
        if recipe.critic and recipe.critic.model:
            from sapwood.models.critic import check_fits

            check_fits(recipe.critic.model, self.files, context)
        if (
            recipe.algorithm.needs_teacher
            and (teacher := teacher_files(recipe, self.files)).context < context
        ):
            raise BadInput(
                f"algorithm.teacher: its context is only {teacher.context} tokens; lower rollout.context"
            )
        return self.check_prompts(data)

    def check_prompts(self, data: StageData) -> list[str]:
        """Checks that the chat template can write each task, and that it fits. Returns any warnings."""
        chat = self.actors
        self.demonstrations(data).check(data.written_tasks)
        chat.check_prompts([(task, data.tools_of(task)) for task in data.played_tasks])
        warnings = list(chat.warnings)
        has_tools = self.recipe.env or self.recipe.agent or any(map(data.tools_of, data.tasks.train))
        if chat.format.has_unread_calls and has_tools:
            warnings.append(
                "Sapwood cannot read the tool calls that this chat template writes, so tools are explained "
                "in tags instead. To train the model's own form, give its tokenizer a `response_template`."
            )
        return warnings

    def show_episode(self, episode: Episode) -> Sequence[tuple[str, bool]]:
        """Decodes the ids that the learner sees, and not the messages, which could hide a fault."""
        decode = self.actors.template.decode
        pieces = []
        shown: list[list[int]] = []  # For each turn, its context and its reply.
        for turn in (turn for turn in episode.turns if turn.payload):
            context = turn.payload["context"].tolist()
            parent = turn.link.continues if turn.link else len(shown) - 1
            known = shown[parent] if shown and parent is not None else []
            if shown and (not known or context[: len(known)] != known):
                cause = (turn.link and turn.link.cause) or "the template rewrote the history"
                pieces.append((f"\n[{cause}, so the context starts again]\n", False))
                known = []
            elif parent is not None and parent < len(shown) - 1:
                pieces.append((f"\n[this branch continues from reply {parent + 1}]\n", False))
            pieces.append((decode(context[len(known) :], True), False))
            pieces.append((decode(turn.decisions.tolist(), True), True))
            shown.append(context + turn.said.tolist())
        return pieces

    def complete_export(self, folder: Path, tools: Sequence[Any]) -> list[str]:
        return add_chat_files(folder, self.actors, tools)

    def card_text(self, base_name: str, adapter: bool) -> CardText:
        return CardText(Path(base_name).name, "peft" if adapter else "transformers")


def as_language_model(spec: PolicySpec, needed_for: str) -> CausalSpec:
    """Returns the spec, or raises BadInput if it is not that of a language model."""
    if not isinstance(spec, CausalSpec):
        raise BadInput(f'{needed_for} needs a language model, and policy = "{spec.recipe.policy}" is not one')
    return spec


def served_chat(spec: PolicySpec, needed_for: str) -> ChatSetup:
    """Returns the spec's chat setup, or raises BadInput if its replies cannot be served over HTTP."""
    chat = as_language_model(spec, needed_for).actors
    if type(chat) is not ChatSetup:
        raise BadInput(f'{needed_for} needs a plain causal model, and not policy = "{spec.recipe.policy}"')
    return chat
