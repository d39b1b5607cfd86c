"""The recipe: every setting of a run. Each part owns its own section."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator, model_validator

from sapwood.algorithms.base import AlgorithmConfig, CriticConfig
from sapwood.config import stages
from sapwood.config.cluster import ClusterConfig
from sapwood.data.tasks import DataConfig
from sapwood.engines.servers.config import EngineConfig
from sapwood.features.diffusion.config import USUAL_LENGTH, DiffusionConfig
from sapwood.features.memory.config import SHAPE_KEYS, MemoryConfig
from sapwood.features.search.teacher import TeacherConfig
from sapwood.learner.optim.config import OptimizerConfig
from sapwood.models.config import LoraConfig
from sapwood.rollout.config import RolloutConfig
from sapwood.runs.checkpoints import CheckpointConfig
from sapwood.runs.ledger import BudgetConfig
from sapwood.runs.sinks import LogConfig
from sapwood.sandbox import SandboxConfig
from sapwood.settings import Config, nearest, parse

_ROLLOUT_OF_TEXT = ("max_tokens", "context", "stop", "template_options")


def _as_table(rewards: Any) -> Any:
    """From Python, rewards may be one function or name, or a list of them, each with weight 1."""
    if isinstance(rewards, str) or callable(rewards):
        rewards = [rewards]
    return dict.fromkeys(rewards, 1.0) if isinstance(rewards, list | tuple) else rewards


class EvalConfig(Config):
    every: NonNegativeInt = 0  # 0 is before and after training only
    rewards: dict[Any, Any] | None = None  # the training rewards
    stop_at: float | None = None
    patience: PositiveInt | None = None
    min_gain: NonNegativeFloat = 0.0

    _rewards = field_validator("rewards", mode="before")(_as_table)

    @property
    def stops_early(self) -> bool:
        return self.stop_at is not None or self.patience is not None


class UpdateConfig(Config):
    pack_tokens: PositiveInt = 2048
    activation_checkpointing: bool = False


class Recipe(Config):
    policy: Literal["causal", "control", "memory", "diffusion"] = "causal"
    model: str | None = None
    out: str | None = None
    steps: PositiveInt = 100
    epochs: PositiveInt | None = None  # passes over the training tasks, in place of `steps`
    seed: NonNegativeInt = 0
    device: str = "auto"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    accept_changes: list[str] = Field([])
    tools: list[Any] = Field([])
    env: Any = None
    env_options: dict[str, Any] = Field({})
    freeze: list[str] = Field([])
    callbacks: list[Any] = Field([])
    stages: list[dict[str, Any]] = Field([], repr=False)

    data: DataConfig = DataConfig()
    rewards: dict[Any, Any] = Field({})
    rollout: RolloutConfig = RolloutConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    critic: CriticConfig | None = None
    teacher: TeacherConfig | None = None
    lora: LoraConfig | None = None
    memory: MemoryConfig | None = None
    diffusion: DiffusionConfig | None = None
    update: UpdateConfig = UpdateConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    budget: BudgetConfig = BudgetConfig()
    sandbox: SandboxConfig = SandboxConfig()
    log: LogConfig = LogConfig()
    engine: EngineConfig | None = None
    cluster: ClusterConfig | None = None

    _rewards = field_validator("rewards", mode="before")(_as_table)

    @field_validator("accept_changes", "tools", "freeze", "callbacks", mode="before")
    @classmethod
    def _split_names(cls, value: Any) -> Any:
        return value.split(",") if isinstance(value, str) else value

    @model_validator(mode="after")
    def _has_effect(self) -> Self:
        if self.epochs and "steps" in self.model_fields_set:
            raise ValueError("give either `steps` or `epochs`; the value none removes the other")
        if self.stages:  # the rest need make sense only in each stage
            used = {stage.algorithm.name for stage in self.each_stage()}
            if self.algorithm.name not in used and self.algorithm != AlgorithmConfig(
                name=self.algorithm.name
            ):
                raise ValueError(
                    "[algorithm] has no effect, since every stage names another; set it in the stages"
                )
            if len(set(names := [name for name in self.stage_names if name])) < len(names):
                raise ValueError("stages: two have the same name")
            if self.critic and "ppo" not in used:
                raise ValueError('[critic] needs a stage with algorithm.name = "ppo"')
            return self
        if self.policy == "control":
            self._check_control()
        if self.policy == "diffusion":
            self._check_diffusion()
        elif self.diffusion:
            raise ValueError('[diffusion] needs policy = "diffusion"')
        if self.policy == "memory":
            self._check_memory()
        elif self.memory or (self.env_options.get("teacher_forcing") and self.env == "recall"):
            raise ValueError(f'{"[memory]" if self.memory else "`teacher_forcing`"} needs policy = "memory"')
        if self.env == "recall" and self.data.examples:
            raise ValueError('data.examples: with env = "recall" they would be taken for part of each record')
        name = self.algorithm.name
        if self.algorithm.compares_attempts and self.rollout.group_size < 2:
            raise ValueError(
                "rollout.group_size: must be at least 2: attempts are compared with the others in their group"
            )
        if name == "ppo" and self.rollout.prompts * self.rollout.group_size < 2:
            raise ValueError("rollout.prompts: PPO needs at least 2 episodes in a step")
        if self.rollout.refill and self.rollout.group_size < 2:
            raise ValueError(
                "rollout.refill compares the attempts of a group, so it needs a group_size above 1"
            )
        if name != "ppo" and (self.critic or "critic" in self.freeze):
            raise ValueError(f'there is no critic with algorithm.name = "{name}"; it needs "ppo"')
        if self.teacher and "search" not in self.rewards:
            raise ValueError(
                "[teacher] rewrites the queries that the reward `search` finds bad; add that reward"
            )
        if self.teacher and (name == "ppo" or (name == "sft" and self.algorithm.min_reward is None)):
            raise ValueError(f'[teacher] has no effect with algorithm.name = "{name}"; set teacher = "none"')
        if self.algorithm.imitation and not self.teacher:
            raise ValueError("algorithm.imitation needs a [teacher]")
        if self.rollout.refill and name == "sft":
            raise ValueError('rollout.refill has no effect with algorithm.name = "sft"')
        if self.eval.stops_early and not self.eval.every:
            raise ValueError("eval.stop_at and eval.patience need eval.every")
        if self.eval.min_gain and not self.eval.patience:
            raise ValueError("eval.min_gain needs eval.patience")
        if self.env_options and self.env is None:
            raise ValueError("`env_options` needs an `env`")
        if (self.rollout.max_turns or 1) > 1 and not self.has_turns:
            raise ValueError("rollout.max_turns above 1 needs `tools` or an `env`")
        return self

    def _check_diffusion(self) -> None:
        given = {
            "engine": self.engine,
            "teacher": self.teacher,
            "rollout.stop": self.rollout.stop,
            'algorithm.name = "ppo"': self.algorithm.name == "ppo",
        }
        if idle := [key for key, value in given.items() if value]:
            raise ValueError(f'`{idle[0]}` does not work with policy = "diffusion"')
        (self.diffusion or DiffusionConfig()).schedule(self.rollout.max_tokens or USUAL_LENGTH)

    def _check_memory(self) -> None:
        given = {key: getattr(self, key) for key in ("engine", "tools", "teacher")}
        for key, value in (given | {"critic.model": self.critic and self.critic.model}).items():
            if value:
                raise ValueError(f'`{key}` does not work with policy = "memory"')
        if self.memory and self.memory.inherits:
            if self.algorithm.name in ("sft", "dpo"):
                raise ValueError(f'memory.reset_probability has no effect with "{self.algorithm.name}"')
            if self.rollout.max_staleness or self.rollout.refill:
                raise ValueError(
                    "memory.reset_probability: a step inherits from the very step before, "
                    "so leave out rollout.max_staleness and rollout.refill"
                )

    def _check_control(self) -> None:
        if self.env != "optimizer":
            raise ValueError('policy = "control" needs env = "optimizer"')
        if self.cluster or self.device not in ("auto", "cpu") or self.precision == "bfloat16":
            raise ValueError(
                'policy = "control" runs in one process, on the CPU, in float32, so leave out [cluster], '
                "`device` and `precision`: its steps take less time than sending them elsewhere would"
            )
        given = {
            **{key: getattr(self, key) for key in ("lora", "engine", "tools", "rewards")},
            **{f"rollout.{key}": getattr(self.rollout, key) for key in _ROLLOUT_OF_TEXT},
            "eval.rewards": self.eval.rewards,
            "critic.model": self.critic and self.critic.model,
            "data.system": self.data.system,
            "data.examples": self.data.examples,
            "update.activation_checkpointing": self.update.activation_checkpointing,
            f'algorithm.name = "{self.algorithm.name}"': self.algorithm.name in ("sft", "dpo"),
        }
        if idle := [key for key, value in given.items() if value]:
            raise ValueError(
                f'`{idle[0]}` is for a language model, and has no effect with policy = "control"'
            )

    def each_stage(self) -> list["Recipe"]:
        """A whole recipe for each. A recipe without stages is its own only one."""
        recipes = []
        for number, stage in enumerate(self.stages):
            for key in (key for key in stage if key not in stages.KEYS):
                if key in type(self).model_fields:
                    raise ValueError(
                        f"stages.{number}: `{key}` holds for the whole run; set it above the stages"
                    )
                raise ValueError(f"stages.{number}: unknown key `{key}`; {nearest(key, stages.KEYS)}")
            recipes.append(parse(Recipe, stages.merge(stages.given(self), stage), f"stages.{number}"))
            if (recipes[-1].memory or MemoryConfig()).shape != (self.memory or MemoryConfig()).shape:
                raise ValueError(
                    f"stages.{number}: memory's {', '.join(SHAPE_KEYS)} hold for the whole run; "
                    "set them above the stages"
                )
        if any(one._trusts_code != self._trusts_code for one in recipes):
            raise ValueError("diffusion.trust_remote_code holds for the whole run; set it above the stages")
        return recipes or [self]

    @property
    def _trusts_code(self) -> bool:
        return bool(self.diffusion and self.diffusion.trust_remote_code)

    @property
    def stage_names(self) -> list[str | None]:
        return [None if (name := stage.get("name")) is None else str(name) for stage in self.stages] or [None]

    @property
    def has_turns(self) -> bool:
        return bool(self.tools) or self.env is not None

    @property
    def max_turns(self) -> int:
        return self.rollout.max_turns or (8 if self.has_turns else 1)

    def for_model(self, context: int) -> "Recipe":
        """With the defaults that depend on the model or on other settings filled in."""
        context = self.rollout.context or context
        usual = USUAL_LENGTH if self.policy == "diffusion" else max(1, min(256, context // 4))
        rollout = {
            "context": context,
            "max_tokens": self.rollout.max_tokens or usual,
            "max_turns": self.max_turns,
            "temperature": 1.0 if self.algorithm.name in ("sft", "dpo") else self.rollout.temperature,
        }
        lr = self.optimizer.lr if self.optimizer.lr is not None else 2e-4 if self.lora else 1e-5
        return self._filled(rollout, lr)

    def for_control(self) -> "Recipe":
        lr = 3e-3 if self.optimizer.lr is None else self.optimizer.lr
        return self._filled({"max_turns": self.rollout.max_turns or 100}, lr)

    def _filled(self, rollout: dict[str, Any], lr: float) -> "Recipe":
        return self.model_copy(
            update={
                "rollout": self.rollout.model_copy(update=rollout),
                "optimizer": self.optimizer.model_copy(update={"lr": lr}),
            }
        )
