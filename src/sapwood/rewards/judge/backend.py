"""What the client needs of a model, wherever it runs."""

import json
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Protocol, Self

import httpx
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from sapwood.episode import Message
from sapwood.runs.hashes import hash_model, hash_value
from sapwood.settings import Config, Mark

# Room for what a server's chat template adds: role markers, a date, a default preamble.
_TEMPLATE_TOKENS = 256
_ENDPOINT_ONLY = ("key_env", "concurrency", "retries", "temperature", "max_tokens_field", "extra_body")
# Fields that `extra_body` may not set, because the cost or the reading of a completion depends on them.
_OWN_FIELDS = {
    "model": "use the option `model`",
    "temperature": "use the option `temperature`",
    "max_tokens": "use the option `max_tokens`",
    "max_completion_tokens": "use the options `max_tokens` and `max_tokens_field`",
    "messages": "Sapwood writes the messages",
    "stream": "Sapwood reads whole completions",
    "n": "Sapwood reads, and budgets for, one completion",
}


class ClientConfig(Config):
    refused: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ("key", "api_key"), "put the key in an environment variable, and name that in `key_env`"
    )

    model: Annotated[str, Mark.MODEL] = Field(min_length=1)
    url: str | None = Field(None, repr=False)
    key_env: str | None = None
    max_tokens: PositiveInt = 512
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    temperature: NonNegativeFloat | Literal["omit"] = 0.0  # a word, since TOML has no null
    extra_body: dict[str, Any] = Field({})
    concurrency: PositiveInt = 8
    timeout: PositiveFloat = 60.0
    retries: int = Field(2, ge=0, le=10)
    input_price: NonNegativeFloat | None = None  # dollars for a million tokens
    output_price: NonNegativeFloat | None = None

    @field_validator("temperature", mode="wrap")
    @classmethod
    def _check_temperature(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(value)
        except ValueError:
            raise ValueError(f'give a number from 0 up, or "omit" to send none (got {value!r:.60})') from None

    @field_validator("extra_body")
    @classmethod
    def _check_extra_body(cls, fields: dict[str, Any]) -> dict[str, Any]:
        for name, value in fields.items():
            if name in _OWN_FIELDS:
                raise ValueError(f"`{name}` cannot be set here: {_OWN_FIELDS[name]}")
            try:
                json.dumps(value, allow_nan=False)
            except (TypeError, ValueError):
                raise ValueError(f"`{name}` cannot be sent as JSON") from None
        return fields

    @model_validator(mode="after")
    def _check(self) -> Self:
        # No message repeats `url` or `key_env`: either may hold a secret.
        if (self.input_price is None) != (self.output_price is None):
            raise ValueError("give both `input_price` and `output_price`, or neither")
        if self.key_env is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.key_env):
            raise ValueError("`key_env` is the name of an environment variable, in capitals, and not the key")
        if self.url is None:
            for key in _ENDPOINT_ONLY:
                if getattr(self, key) != ClientConfig.model_fields[key].default:
                    raise ValueError(f"`{key}` has no effect on a local model: remove it, or give `url`")
            return self
        try:
            url = httpx.URL(self.url)
        except httpx.InvalidURL:
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host or re.search(r"[\s\"']", self.url):
            raise ValueError("`url` must look like http://localhost:8000/v1, with no spaces or quotes")
        if url.userinfo and self.key_env:
            raise ValueError("give a user and password in `url`, or `key_env`, but not both")
        return self

    def body_identity(self) -> dict[str, str]:
        """Empty without `extra_body`, so that runs from before that option keep their fingerprints."""
        return {"extra_body_sha256": hash_value(self.extra_body)} if self.extra_body else {}

    def weights_identity(self, name: str) -> dict[str, str]:
        """A local model's files may change under one name. A server's cannot be seen."""
        if self.url or not self.model:
            return {}
        from sapwood.utils.pretrained import locate

        return {"sha256": hash_model(locate(self.model, f"{name}.model", weights=True))}


@dataclass(frozen=True)
class Usage:
    prompt: int
    completion: int


@dataclass(frozen=True)
class Completion:
    text: str
    model: str  # as the server names it, which may be more exact than the name asked for
    cut_off: bool
    usage: Usage | None  # None if the server did not say


class RequestFailed(Exception):
    """A request gave no completion. The message holds no secret."""

    def __init__(self, message: str, *, transient: bool, free: bool = False, wait: float = 0.0) -> None:
        super().__init__(message)
        self.transient = transient  # asking again may help
        self.free = free  # certain to have used no tokens
        self.wait = wait  # seconds that the server asked for


class TooLong(RequestFailed):
    """The messages do not fit in the model's context."""

    def __init__(self, message: str) -> None:
        super().__init__(message, transient=False, free=True)


class Backend(Protocol):
    reserved_words: Sequence[str]  # special tokens, as far as they are known

    def prompt_tokens(self, messages: Sequence[Message]) -> int:
        """At least as many as the model will count."""

    async def complete(self, messages: Sequence[Message]) -> Completion: ...

    async def close(self) -> None: ...


def most_tokens(text: str) -> int:
    """No tokenizer spends more than a token on a byte, but some normalise the text first."""
    forms = (text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFKC", text))
    return max(len(form.encode(errors="backslashreplace")) for form in forms)


def most_prompt_tokens(messages: Sequence[Message]) -> int:
    return _TEMPLATE_TOKENS + sum(most_tokens(message["content"]) for message in messages)
