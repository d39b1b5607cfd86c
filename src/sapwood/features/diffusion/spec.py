"""The spec of `policy = "diffusion"`: a masked language model that fills in a reply over several steps."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sapwood.data.tasks import PROMPT_SETTINGS
from sapwood.engines.base import Sampler
from sapwood.features.diffusion.actor import DiffusionChatSetup
from sapwood.features.diffusion.config import DEFAULT_LENGTH, DiffusionConfig
from sapwood.policies.base import CardText, first_set
from sapwood.policies.causal import CausalSpec
from sapwood.runs.hashes import hash_file, hash_value

if TYPE_CHECKING:
    from sapwood.config.recipe import Recipe
    from sapwood.features.diffusion.policy import DiffusionPolicy
    from sapwood.models.files import ModelFiles


def _config(recipe: "Recipe") -> DiffusionConfig:
    return recipe.section("diffusion") or DiffusionConfig()


class DiffusionSpec(CausalSpec):
    chat_class = DiffusionChatSetup

    @classmethod
    def check_recipe(cls, recipe: "Recipe") -> None:
        unsupported = {
            "engine": recipe.engine,
            "rollout.cache_tokens": recipe.rollout.cache_tokens,
            "teacher": recipe.has_branches,
            "optimizer.update_kl": recipe.optimizer.update_kl,
            "rollout.stop": recipe.rollout.stop,
            f'algorithm.name = "{recipe.algorithm.name}"': recipe.algorithm.needs_critic,
        }
        if key := first_set(unsupported):
            raise ValueError(f'`{key}` does not work with policy = "diffusion"')
        # This refuses steps and blocks that do not divide the reply.
        _config(recipe).schedule(recipe.rollout.max_tokens or DEFAULT_LENGTH)

    @classmethod
    def identity(cls, recipe: "Recipe") -> dict[str, Any]:
        from sapwood.utils.pretrained import model_folder

        identity = super().identity(recipe)
        if _config(recipe).trust_remote_code:
            code = model_folder(identity["name"], "model", weights=True, code=True).glob("*.py")
            identity["code_sha256"] = hash_value({path.name: hash_file(path) for path in code})
        return identity

    def read_files(self, recipe: "Recipe") -> "ModelFiles":
        from sapwood.features.diffusion.files import MaskedFiles

        assert recipe.model is not None
        return MaskedFiles.read(recipe.model, _config(recipe).trust_remote_code)

    def default_max_tokens(self, context: int) -> int:
        return DEFAULT_LENGTH

    def load(self) -> "DiffusionPolicy":
        from sapwood.features.diffusion.policy import DiffusionPolicy

        wording = self.recipe.data.model_dump(include=set(PROMPT_SETTINGS))
        return DiffusionPolicy(
            **self.policy_arguments(),
            config=_config(self.recipe),
            denoises=self.recipe.algorithm.is_supervised,
            chat={"data": wording, "rollout": self.exported_rollout_settings()},
        )

    def sampler(self, policy: Any, overlap: bool) -> Sampler:
        from sapwood.engines.local import LocalSampler
        from sapwood.features.diffusion.engine import DiffusionEngine

        new_engine = partial(DiffusionEngine, config=policy.config)
        return LocalSampler(policy, self.recipe.rollout.max_batch, overlap, new_engine)

    def card_text(self, base_name: str, adapter: bool) -> CardText:
        if adapter:
            return super().card_text(base_name, adapter)
        how_to_load = "`sapwood.DiffusionModel` generates from it; transformers loads it as a masked model."
        return CardText(Path(base_name).name, "sapwood", how_to_load)
