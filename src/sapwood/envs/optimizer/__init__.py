"""An environment in which the agent is the optimizer of a small inner model."""

from sapwood.envs.optimizer.env import OptimizerEnv

__all__ = ["OptimizerEnv"]
