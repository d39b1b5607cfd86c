"""The recipe: every setting of a run. Each part owns its own section."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from sapwood.cluster.config import ClusterConfig
from sapwood.config import Config
from sapwood.data.tasks import DataConfig
from sapwood.engines.servers.config import EngineConfig
from sapwood.objectives.config import AlgorithmConfig
from sapwood.optim.config import OptimizerConfig
from sapwood.policies.causal.config import LoraConfig
from sapwood.rollout.config import RolloutConfig
from sapwood.runs.checkpoints import CheckpointConfig
from sapwood.runs.ledger import BudgetConfig
from sapwood.runs.sinks import LogConfig
from sapwood.sandbox import SandboxConfig


def _as_table(rewards: Any) -> Any:
    """From Python, rewards may be one function or name, or a list of them, each with weight 1."""
    if isinstance(rewards, str) or callable(rewards):
        rewards = [rewards]
    return dict.fromkeys(rewards, 1.0) if isinstance(rewards, list | tuple) else rewards


class EvalConfig(Config):
    every: NonNegativeInt = 0  # 0 is before and after training only
    rewards: dict[Any, Any] | None = None  # the training rewards

    _rewards = field_validator("rewards", mode="before")(_as_table)


class UpdateConfig(Config):
    pack_tokens: PositiveInt = 2048
    activation_checkpointing: bool = False


class Recipe(Config):
    model: str | None = None
    out: str | None = None
    steps: PositiveInt = 100
    seed: NonNegativeInt = 0
    device: str = "auto"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    accept_changes: list[str] = Field([])
    tools: list[Any] = Field([])
    env: Any = None
    env_options: dict[str, Any] = Field({})

    data: DataConfig = DataConfig()
    rewards: dict[Any, Any] = Field({})
    rollout: RolloutConfig = RolloutConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    lora: LoraConfig | None = None
    update: UpdateConfig = UpdateConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    budget: BudgetConfig = BudgetConfig()
    sandbox: SandboxConfig = SandboxConfig()
    log: LogConfig = LogConfig()
    engine: EngineConfig | None = None
    cluster: ClusterConfig | None = None

    _rewards = field_validator("rewards", mode="before")(_as_table)

    @field_validator("accept_changes", "tools", mode="before")
    @classmethod
    def _split_names(cls, value: Any) -> Any:
        return value.split(",") if isinstance(value, str) else value

    @model_validator(mode="after")
    def _has_effect(self) -> Self:
        if self.env_options and self.env is None:
            raise ValueError("`env_options` needs an `env`")
        if (self.rollout.max_turns or 1) > 1 and not self.has_turns:
            raise ValueError("rollout.max_turns above 1 needs `tools` or an `env`")
        return self

    @property
    def has_turns(self) -> bool:
        return bool(self.tools) or self.env is not None

    def for_model(self, context: int) -> "Recipe":
        """With the defaults that depend on the model or on other settings filled in."""
        context = self.rollout.context or context
        rollout = {
            "context": context,
            "max_tokens": self.rollout.max_tokens or max(1, min(256, context // 4)),
            "max_turns": self.rollout.max_turns or (8 if self.has_turns else 1),
        }
        lr = self.optimizer.lr if self.optimizer.lr is not None else 2e-4 if self.lora else 1e-5
        return self.model_copy(
            update={
                "rollout": self.rollout.model_copy(update=rollout),
                "optimizer": self.optimizer.model_copy(update={"lr": lr}),
            }
        )
