"""A reward that asks a language model to grade each rollout against a rubric."""

from sapwood.rewards.judge.reward import Judge, JudgeConfig

__all__ = ["Judge", "JudgeConfig"]
