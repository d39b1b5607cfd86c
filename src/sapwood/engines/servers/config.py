"""The settings of a recipe's `[engine]` table."""

import re
from typing import Literal
from urllib.parse import urlsplit

from pydantic import PositiveFloat, PositiveInt, field_validator

from sapwood.settings import Config


class EngineConfig(Config):
    """Names the vLLM or SGLang server that samples rollouts in place of the built-in engine."""

    name: Literal["vllm", "sglang"]
    url: str
    key_env: str | None = None
    timeout: PositiveFloat = 600.0  # Each request may take this many seconds.
    concurrency: PositiveInt = 256

    @field_validator("url")
    @classmethod
    def _is_plain_address(cls, url: str) -> str:
        """Returns the URL without a trailing `/v1`. No error repeats the URL, since it may hold a secret."""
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
