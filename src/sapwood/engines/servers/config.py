"""The settings of a recipe's `[engine]` table."""

import re
from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from sapwood.settings import Config


class EngineConfig(Config):
    """Names the vLLM or SGLang server that samples rollouts in place of the built-in engine."""

    name: Literal["vllm", "sglang"]
    url: str | None = None  # Without one, Sapwood starts the server, and the last four settings apply.
    key_env: str | None = None
    timeout: PositiveFloat = 600.0  # Each request may take this many seconds.
    concurrency: PositiveInt = 256
    command: list[str] | None = Field(default=None, min_length=1)  # The program, if not `name` on the PATH.
    flags: list[str] = Field(default=[])  # Further flags for the server.
    take_turns: bool | None = None  # Whether it sleeps during the update. None is when it shares the GPU.
    merge_lora: bool = False  # Sends merged weights, for an adapter that the server cannot take.

    @model_validator(mode="after")
    def _has_effect(self) -> Self:
        for_own_server = self.command or self.flags or self.take_turns is not None or self.merge_lora
        if self.url and for_own_server:
            raise ValueError(
                "`command`, `flags`, `take_turns` and `merge_lora` are for a server with no `url`"
            )
        if not self.url and self.key_env:
            raise ValueError("`key_env` needs a `url`; a server that Sapwood starts gets a random key")
        if self.take_turns and self.name != "vllm":
            raise ValueError("`take_turns` is only for vLLM")
        return self

    @field_validator("url")
    @classmethod
    def _is_plain_address(cls, url: str | None) -> str | None:
        """Returns the URL without a trailing `/v1`. No error repeats the URL, since it may hold a secret."""
        if url is None:
            return None
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid or not re.fullmatch(r"[!-~]+", url):
            raise ValueError("must be an address such as http://127.0.0.1:8000")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError("must hold no user, password or query; give a key with `key_env`")
        return url.rstrip("/").removesuffix("/v1")

    @field_validator("key_env")
    @classmethod
    def _is_variable_name(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError("must be the name of an environment variable, not the key itself")
        return name
