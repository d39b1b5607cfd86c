"""The recipe: every setting of a run. A section's class lives beside the code that reads it."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    TypeAdapter,
    field_validator,
    model_validator,
)

from sapwood import registry
from sapwood.algorithms.base import Algorithm, read_algorithm
from sapwood.config import stages
from sapwood.config.cluster import ClusterConfig
from sapwood.config.mix import check_entries, entry_table
from sapwood.config.sections import EvalConfig, FeatureSection, UpdateConfig, as_reward_table
from sapwood.data.tasks import DataConfig
from sapwood.engines.servers.config import EngineConfig
from sapwood.envs.catalog import built_in_class
from sapwood.learner.optim.config import OptimizerConfig
from sapwood.models.config import CriticConfig, LoraConfig
from sapwood.policies.base import find_policy
from sapwood.rollout.config import RolloutConfig
from sapwood.rollout.outside.config import read_agent
from sapwood.runs.checkpoints import CheckpointConfig
from sapwood.runs.ledger import BudgetConfig
from sapwood.runs.sinks import LogConfig
from sapwood.sandbox import SandboxConfig
from sapwood.settings import FREE_ON_RESUME, HASHED, LAUNCHER_ONLY, WHOLE_RUN, Config, Mark, nearest, parse

_DEFAULT_MAX_TURNS = 8


def _split_at_commas(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) else value


CommaList = BeforeValidator(_split_at_commas)  # So that an override can say tools=calculator,python.


class Recipe(Config):
    """A whole recipe. `settings.Mark` explains the marks, and features add sections of their own."""

    model_config = ConfigDict(extra="allow")  # The extra keys are the features' sections, and nothing else.

    policy: Annotated[str, WHOLE_RUN, HASHED, Mark.CODE] = "causal"
    model: Annotated[str | None, WHOLE_RUN, HASHED, Mark.MODEL] = None
    out: Annotated[str | None, WHOLE_RUN, FREE_ON_RESUME, LAUNCHER_ONLY, Mark.FOLDER] = None
    steps: Annotated[PositiveInt, FREE_ON_RESUME] = 100
    epochs: Annotated[PositiveInt | None, FREE_ON_RESUME] = None  # Passes over the tasks, instead of `steps`.
    seed: Annotated[NonNegativeInt, WHOLE_RUN] = 0
    device: Annotated[str, WHOLE_RUN, FREE_ON_RESUME] = "auto"
    precision: Annotated[Literal["auto", "float32", "bfloat16"], WHOLE_RUN, FREE_ON_RESUME] = "auto"
    accept_changes: Annotated[list[str], CommaList, WHOLE_RUN, FREE_ON_RESUME] = Field([])
    tools: Annotated[list[Any], CommaList, HASHED, LAUNCHER_ONLY, Mark.CODE] = Field([])
    env: Annotated[Any, HASHED, LAUNCHER_ONLY, Mark.CODE] = None
    env_options: Annotated[dict[str, Any], HASHED, LAUNCHER_ONLY] = Field({})
    agent: Annotated[Any, AfterValidator(read_agent), HASHED, LAUNCHER_ONLY, Mark.AGENT] = None
    freeze: Annotated[list[str], CommaList] = Field([])
    callbacks: Annotated[list[Any], CommaList, FREE_ON_RESUME, LAUNCHER_ONLY, Mark.CODE] = Field([])
    stages: Annotated[list[dict[str, Any]], WHOLE_RUN, LAUNCHER_ONLY] = Field([], repr=False)
    mix: Annotated[list[dict[str, Any]], AfterValidator(check_entries), LAUNCHER_ONLY] = Field([], repr=False)

    data: Annotated[DataConfig, LAUNCHER_ONLY] = DataConfig()
    rewards: Annotated[dict[Any, Any], HASHED, LAUNCHER_ONLY, Mark.REWARDS] = Field({})
    rollout: RolloutConfig = RolloutConfig()
    algorithm: Annotated[Algorithm, BeforeValidator(read_algorithm)] = read_algorithm({})
    optimizer: OptimizerConfig = OptimizerConfig()
    critic: CriticConfig | None = None
    lora: Annotated[LoraConfig | None, WHOLE_RUN] = None
    update: UpdateConfig = UpdateConfig()
    eval: Annotated[EvalConfig, LAUNCHER_ONLY] = EvalConfig()
    checkpoint: Annotated[CheckpointConfig, WHOLE_RUN, FREE_ON_RESUME, LAUNCHER_ONLY] = CheckpointConfig()
    budget: Annotated[BudgetConfig, WHOLE_RUN, FREE_ON_RESUME, LAUNCHER_ONLY] = BudgetConfig()
    sandbox: Annotated[SandboxConfig, FREE_ON_RESUME] = SandboxConfig()
    log: Annotated[LogConfig, WHOLE_RUN, FREE_ON_RESUME, LAUNCHER_ONLY] = LogConfig()
    engine: Annotated[EngineConfig | None, WHOLE_RUN, FREE_ON_RESUME, LAUNCHER_ONLY] = None
    cluster: Annotated[ClusterConfig | None, WHOLE_RUN, FREE_ON_RESUME] = None

    _read_rewards = field_validator("rewards", mode="before")(as_reward_table)

    @classmethod
    def known_keys(cls) -> list[str]:
        return [*cls.model_fields, *registry.names("section")]

    @classmethod
    def marks(cls, key: str) -> set[Mark]:
        if key in registry.names("section"):
            return set(registry.load("section", key).section_marks)
        return super().marks(key)

    @classmethod
    def section_class(cls, key: str) -> type[Config] | None:
        if key in registry.names("section"):
            return registry.load("section", key)
        return super().section_class(key)

    @classmethod
    def stage_keys(cls) -> list[str]:
        """Returns the keys that a table of `[[stages]]` may hold."""
        return ["name", *(key for key in cls.known_keys() if WHOLE_RUN not in cls.marks(key))]

    @property
    def feature_sections(self) -> dict[str, FeatureSection]:
        """The features' sections that this recipe has, by name."""
        return {name: section for name, section in (self.model_extra or {}).items() if section is not None}

    def section(self, name: str) -> Any:
        """Returns a section or a setting by its key. A feature's section is None if it is left out."""
        return getattr(self, name, None)

    @property
    def has_branches(self) -> bool:
        """Whether a feature adds episodes to each group that branch off from the sampled ones."""
        return any(section.adds_branches for section in self.feature_sections.values())

    def without_branches(self) -> "Recipe":
        names = [name for name, section in self.feature_sections.items() if section.adds_branches]
        return self.model_copy(update=dict.fromkeys(names))

    @property
    def has_turns(self) -> bool:
        return bool(self.tools) or self.env is not None or self.agent is not None

    @property
    def can_pay_itself(self) -> bool:
        """Whether what plays the episodes may reward them, so that `[rewards]` may be empty."""
        return self.env is not None or (self.agent is not None and not isinstance(self.agent, Mapping))

    @property
    def max_turns(self) -> int:
        return self.rollout.max_turns or (_DEFAULT_MAX_TURNS if self.has_turns else 1)

    @property
    def eval_temperature(self) -> float:
        """By default one sample is greedy, which is 0, and several are sampled as in training."""
        if self.eval.temperature is not None:
            return self.eval.temperature
        return self.rollout.temperature if self.eval.samples > 1 else 0.0

    @property
    def critic_name(self) -> str | None:
        """The critic's model, or "head" for a head on the policy. None if the algorithm has no critic."""
        if not self.algorithm.needs_critic:
            return None
        return self.critic.model if self.critic and self.critic.model else "head"

    @property
    def stage_names(self) -> list[str | None]:
        names = [stage.get("name") for stage in self.stages]
        return [None if name is None else str(name) for name in names] or [None]

    def with_settings(self, **sections: Mapping[str, Any]) -> "Recipe":
        """Returns a copy with some keys of some sections replaced. The new values are not validated."""
        changed = {name: getattr(self, name).model_copy(update=keys) for name, keys in sections.items()}
        return self.model_copy(update=changed)

    def each_stage(self) -> list["Recipe"]:
        """Returns a whole recipe for each stage. A recipe without stages is its own only stage."""
        recipes = []
        for number, stage in enumerate(self.stages):
            place = f"stages.{number}"
            for key in stage:
                if WHOLE_RUN in self.marks(key):
                    raise ValueError(f"{place}: `{key}` holds for the whole run; set it above the stages")
                if key != "name" and key not in self.known_keys():
                    raise ValueError(f"{place}: unknown key `{key}`; {nearest(key, self.stage_keys())}")
            recipes.append(parse(Recipe, stages.merge(self, stage), place))
            if changed := stages.changed_whole_run_keys(self, recipes[-1]):
                raise ValueError(f"{place}: `{changed[0]}` holds for the whole run; set it above the stages")
        return recipes or [self]

    @property
    def mix_weights(self) -> dict[str, float]:
        return {entry["name"]: entry.get("weight", 1) for entry in self.mix}

    def each_entry(self) -> dict[str | None, "Recipe"]:
        """Returns a whole recipe for each entry of a stage's mix, by name, or else this one under None."""
        recipes: dict[str | None, Recipe] = {
            entry["name"]: parse(Recipe, entry_table(self, entry), f"mix.{entry['name']}")
            for entry in self.mix
        }
        return recipes or {None: self}

    @model_validator(mode="before")
    @classmethod
    def _read_feature_sections(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        values = dict(values)
        for name in registry.names("section"):
            if values.get(name) is not None:
                # Validated inside a table, so that an error's place begins with the section's name.
                table_type: Any = dict.__class_getitem__((str, cls.section_class(name)))
                values |= TypeAdapter(table_type).validate_python({name: values[name]})
        return values

    @model_validator(mode="after")
    def _has_effect(self) -> Self:
        """Refuses a setting that would do nothing, or that does not work with another."""
        if self.epochs and "steps" in self.model_fields_set:
            raise ValueError("give either `steps` or `epochs`; the value none removes the other")
        if self.stages:  # The other settings need to make sense only within each stage.
            self._check_stages()
            return self
        if self.mix:
            if self.policy != "causal" or self.has_branches:
                raise ValueError('[[mix]] needs policy = "causal", and does not work with [teacher]')
            self.each_entry()
            return self
        find_policy(self.policy).check_recipe(self)
        for section in self.feature_sections.values():
            section.check_recipe(self)
        if env_class := built_in_class(self.env):
            env_class.check_recipe(self)
        self.algorithm.check_recipe(self)
        self._check_core_sections()
        self._check_sampling()
        return self

    def _check_sampling(self) -> None:
        rollout = self.rollout
        if rollout.most_kept and (self.engine or self.policy != "causal"):
            raise ValueError(
                "rollout.top_p and rollout.top_k need the set of tokens that each token was sampled from. "
                'Only the built-in sampler of policy = "causal" records it, and a server does not'
            )
        if rollout.top_k == 1:
            raise ValueError("rollout.top_k: at 1 every rollout is the greedy one, so nothing can be learned")
        if self.data.sampling == "balanced" and self.mix:
            raise ValueError('data.sampling: a mix has weights of its own, so it cannot be "balanced"')
        if self.data.sampling == "adaptive":
            if not self.algorithm.compares_groups:
                raise ValueError(
                    f'data.sampling: "adaptive" skips groups with equal rewards, but "{self.algorithm.name}" '
                    "does not compare rewards within groups alone"
                )
            if rollout.group_size < 4:
                raise ValueError('data.sampling: "adaptive" needs a rollout.group_size of at least 4')
            if rollout.refill or self.has_branches or self.policy != "causal":
                raise ValueError(
                    'data.sampling: "adaptive" needs policy = "causal", and no rollout.refill or [teacher]'
                )

    def _check_stages(self) -> None:
        algorithms = [stage.algorithm for stage in self.each_stage()]
        name = self.algorithm.name
        has_settings = self.algorithm != read_algorithm({"name": name})
        if has_settings and all(algorithm.name != name for algorithm in algorithms):
            raise ValueError(
                "[algorithm] has no effect, since every stage names another; set it in the stages"
            )
        names = [name for name in self.stage_names if name]
        if len(set(names)) < len(names):
            raise ValueError("stages: two have the same name")
        if self.critic and not any(algorithm.needs_critic for algorithm in algorithms):
            raise ValueError('[critic] needs a stage with algorithm.name = "ppo"')

    def _check_core_sections(self) -> None:
        if self.rollout.refill and self.rollout.group_size < 2:
            raise ValueError(
                "rollout.refill compares the rollouts of a group, so it needs a group_size above 1"
            )
        if not self.algorithm.needs_critic and (self.critic or "critic" in self.freeze):
            raise ValueError(
                f'there is no critic with algorithm.name = "{self.algorithm.name}"; it needs "ppo"'
            )
        if self.eval.stops_early and not self.eval.every:
            raise ValueError("eval.stop_at and eval.patience need eval.every")
        if self.eval.min_gain and not self.eval.patience:
            raise ValueError("eval.min_gain needs eval.patience")
        if self.rollout.cache_tokens and self.engine:
            raise ValueError("rollout.cache_tokens has no effect with [engine]; the server has its own cache")
        if self.engine and not self.engine.url and self.cluster:
            raise ValueError(
                "with [cluster], Ray deals out the GPUs, so start the server and give engine.url"
            )
        if self.engine and self.engine.take_turns and self.rollout.max_staleness:
            raise ValueError(
                "engine.take_turns cannot sample during the update, as rollout.max_staleness asks"
            )
        if self.lora and self.lora.quantize and (self.engine or (self.cluster and self.cluster.learners > 1)):
            other = "[engine], whose server would run" if self.engine else "several learners, which shard"
            raise ValueError(f"lora.quantize does not work with {other} the weights unquantized")
        if self.env_options and self.env is None:
            raise ValueError("`env_options` needs an `env`")
        if self.max_turns > 1 and not self.has_turns:
            raise ValueError("rollout.max_turns above 1 needs `tools` or an `env`, or an `agent`")
        if self.agent is not None and (self.tools or self.env is not None):
            other = "tools" if self.tools else "env"
            raise ValueError(
                f'an `agent` brings its own tools and turns; remove `{other}`, or set it to "none"'
            )
