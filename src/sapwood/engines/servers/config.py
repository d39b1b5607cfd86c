"""The recipe's `[engine]`."""

from typing import Literal

from sapwood.config import Config


class EngineConfig(Config):
    name: Literal["vllm", "sglang"]
    url: str
