"""The spec of `policy = "control"`: a small network that sets an optimizer's hyperparameters at each step."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sapwood.engines.base import Sampler
from sapwood.episode import Episode
from sapwood.features.optimizer.actor import ControlActorFactory
from sapwood.features.optimizer.controller import read_controller
from sapwood.features.optimizer.sampler import ControlSampler
from sapwood.policies.base import CardText, PolicySpec, first_set
from sapwood.runs.hashes import hash_value
from sapwood.utils.seeds import keyed_seed

if TYPE_CHECKING:
    from sapwood.config.recipe import Recipe
    from sapwood.features.optimizer.policy import ControlPolicy

_LEARNING_RATE = 3e-3
_MAX_TURNS = 100
_SHOWN_TURNS = 5


class ControlSpec(PolicySpec):
    has_request_temperature = True

    def __init__(self, recipe: "Recipe") -> None:
        lr = _LEARNING_RATE if recipe.optimizer.lr is None else recipe.optimizer.lr
        max_turns = recipe.rollout.max_turns or _MAX_TURNS
        super().__init__(recipe.with_settings(rollout={"max_turns": max_turns}, optimizer={"lr": lr}))

    @classmethod
    def check_recipe(cls, recipe: "Recipe") -> None:
        if recipe.env != "optimizer":
            raise ValueError('policy = "control" needs env = "optimizer"')
        if recipe.cluster or recipe.device not in ("auto", "cpu") or recipe.precision == "bfloat16":
            raise ValueError(
                'policy = "control" runs in one process, on the CPU, in float32, so leave out [cluster], '
                "`device` and `precision`: its steps take less time than sending them elsewhere would"
            )
        for_text_only = {
            "lora": recipe.lora,
            "engine": recipe.engine,
            "tools": recipe.tools,
            "rewards": recipe.rewards,
            "rollout.max_tokens": recipe.rollout.max_tokens,
            "rollout.cache_tokens": recipe.rollout.cache_tokens,
            "rollout.context": recipe.rollout.context,
            "rollout.stop": recipe.rollout.stop,
            "rollout.template_options": recipe.rollout.template_options,
            "eval.rewards": recipe.eval.rewards,
            "critic.model": recipe.critic and recipe.critic.model,
            "data.system": recipe.data.system,
            "data.examples": recipe.data.examples,
            "update.activation_checkpointing": recipe.update.activation_checkpointing,
            f'algorithm.name = "{recipe.algorithm.name}"': recipe.algorithm.is_supervised,
        }
        if key := first_set(for_text_only):
            raise ValueError(f'`{key}` is for a language model, and has no effect with policy = "control"')

    @classmethod
    def identity(cls, recipe: "Recipe") -> dict[str, Any]:
        weights = read_controller(Path(recipe.model)) if recipe.model else {}
        digest = hash_value({name: weights[name].tolist() for name in sorted(weights)})
        return {"name": recipe.model or "a new controller", "sha256": digest}

    def load(self) -> "ControlPolicy":
        from sapwood.features.optimizer.policy import ControlPolicy

        recipe = self.recipe
        start = None if recipe.model is None else Path(recipe.model)
        return ControlPolicy(start, recipe.rollout.temperature, keyed_seed(recipe.seed, "control"))

    def sampler(self, policy: Any, overlap: bool) -> Sampler:
        from sapwood.learner import parameters

        weights = parameters.only("policy", dict(policy.model.named_parameters()))
        return ControlSampler(weights, policy.temperature)

    @property
    def actors(self) -> ControlActorFactory:
        return ControlActorFactory()

    def show_episode(self, episode: Episode) -> Sequence[tuple[str, bool]]:
        pieces = []
        for turn in episode.turns[:_SHOWN_TURNS]:
            action = ", ".join(f"{name} {value:.3g}" for name, value in turn.action.items())
            pieces += [(f"loss {turn.observation['loss']:.3g}: ", False), (action, True), ("\n", False)]
        return [*pieces, (f"[{len(episode.turns)} turns in all]", False)]

    def card_text(self, base_name: str, adapter: bool) -> CardText:
        return CardText(
            "A controller", "sapwood", "`sapwood.LearnedOptimizer` loads it.", has_base_model=False
        )
