"""The spec of `policy = "memory"`: a causal model that sees one interaction and keeps the rest in slots."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sapwood.engines.base import Sampler
from sapwood.episode import Episode, Task
from sapwood.errors import BadInput
from sapwood.features.memory.actor import MemoryChatSetup
from sapwood.features.memory.carry_over import MemoryCarryOver
from sapwood.features.memory.config import MemoryConfig
from sapwood.policies.base import CardText, ParameterGroup, first_set
from sapwood.policies.causal import CausalSpec
from sapwood.rollout.source import CarryOver
from sapwood.rollout.stage_data import StageData

if TYPE_CHECKING:
    from sapwood.config.recipe import Recipe
    from sapwood.features.memory.policy import MemoryPolicy


def _config(recipe: "Recipe") -> MemoryConfig:
    return recipe.section("memory") or MemoryConfig()


class MemorySpec(CausalSpec):
    chat_class = MemoryChatSetup

    @classmethod
    def check_recipe(cls, recipe: "Recipe") -> None:
        unsupported = {
            "engine": recipe.engine,
            "rollout.cache_tokens": recipe.rollout.cache_tokens,
            "tools": recipe.tools,
            "teacher": recipe.has_branches,
        }
        if key := first_set(unsupported):
            raise ValueError(f'`{key}` does not work with policy = "memory"')
        if not _config(recipe).inherits:
            return
        if recipe.algorithm.is_supervised:
            raise ValueError(f'memory.reset_probability has no effect with "{recipe.algorithm.name}"')
        if recipe.rollout.max_staleness or recipe.rollout.refill:
            raise ValueError(
                "memory.reset_probability: a step inherits from the very step before, "
                "so leave out rollout.max_staleness and rollout.refill"
            )

    def load(self) -> "MemoryPolicy":
        from sapwood.features.memory.policy import MemoryPolicy

        data = self.recipe.data
        chat = {"system": data.system, "chat": data.chat, "rollout": self.exported_rollout_settings()}
        return MemoryPolicy(**self.policy_arguments(), shape=_config(self.recipe).shape, chat=chat)

    def sampler(self, policy: Any, overlap: bool) -> Sampler:
        from sapwood.engines.local import LocalSampler
        from sapwood.features.memory.engine import MemoryEngine

        return LocalSampler(policy, self.recipe.rollout.max_batch, overlap, MemoryEngine)

    def check_prompts(self, data: StageData) -> list[str]:
        for task in data.written_tasks:
            self._check_task(task, data, data.conversations(task))
        for task in data.played_tasks:
            self._check_task(task, data, [data.env_demonstration(task) or []])
        return self._unreached_epochs(data.epoch_of(self.recipe.steps))

    def _check_task(self, task: Task, data: StageData, conversations: Sequence[Sequence[Any]]) -> None:
        assert isinstance(self.actors, MemoryChatSetup)
        if data.tools_of(task):
            raise BadInput(f"{task.place}: it has tools, and a memory policy calls none")
        for exchanges in conversations:
            messages = [message for observation, reply in exchanges for message in (*observation, reply)]
            self.actors.check(task.place, messages or task.messages)

    def _unreached_epochs(self, last_epoch: int) -> list[str]:
        """Returns a warning for each setting that would begin only after the stage has ended."""
        config = _config(self.recipe)
        starts = {f"unfreeze.{phase}": epoch for phase, epoch in config.starts.items()}
        starts["reset_from"] = config.reset_from
        return [
            f"memory.{key} has no effect: it starts at epoch {epoch}, and the last is {last_epoch}."
            for key, epoch in starts.items()
            if epoch > last_epoch
        ]

    def parameter_groups(self) -> list[ParameterGroup]:
        config = _config(self.recipe)
        return [
            ParameterGroup(f"memory.{path}", config.lr, config.weight_decay) for path in ("write", "read")
        ]

    def learning_rates(self, epoch: int) -> dict[str, float]:
        return _config(self.recipe).learning_rate_overrides(epoch)

    def carry_over(self, epoch_of: Callable[[int], int], state: Mapping[str, Any] | None) -> CarryOver | None:
        config = _config(self.recipe)
        return MemoryCarryOver(config, epoch_of, state) if config.inherits else None

    def show_episode(self, episode: Episode) -> Sequence[tuple[str, bool]]:
        from sapwood.features.memory.policy import written

        decode = self.actors.template.decode
        pieces = []
        for turn in episode.turns:
            for ids in written(turn.payload):
                pieces.append((f"[written to memory: {decode(ids, True)}]\n", False))
            pieces.append((decode(turn.payload["context"].tolist(), True), False))
            pieces.append((decode(turn.decisions.tolist(), True), True))
            pieces.append(("\n", False))
        return pieces

    def card_text(self, base_name: str, adapter: bool) -> CardText:
        if adapter:
            return super().card_text(base_name, adapter)
        how_to_load = "`sapwood.MemoryChat` loads it; transformers alone leaves out its memory."
        return CardText(Path(base_name).name, "sapwood", how_to_load)
