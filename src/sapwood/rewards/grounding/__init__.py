"""The reward for staying with the evidence."""

from sapwood.rewards.grounding.reward import Grounding, GroundingConfig

__all__ = ["Grounding", "GroundingConfig"]
