"""The search environment: an agent that searches, reads and answers."""

from sapwood.envs.search.env import SearchEnv

__all__ = ["SearchEnv"]
