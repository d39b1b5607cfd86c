"""The recipe's `[cluster]`."""

from pydantic import PositiveInt

from sapwood.config import Config


class ClusterConfig(Config):
    learners: PositiveInt = 1
