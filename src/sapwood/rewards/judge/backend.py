"""The settings and the interface of a model that judges or teaches, whether it is local or on a server."""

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
_SERVER_ONLY_OPTIONS = ("key_env", "concurrency", "retries", "temperature", "max_tokens_field", "extra_body")
# Fields that `extra_body` may not set, because the cost or the reading of a completion depends on them.
_RESERVED_BODY_FIELDS = {
    "model": "use the option `model`",
    "temperature": "use the option `temperature`",
    "max_tokens": "use the option `max_tokens`",
    "max_completion_tokens": "use the options `max_tokens` and `max_tokens_field`",
    "messages": "Sapwood writes the messages",
    "stream": "Sapwood reads whole completions",
    "n": "Sapwood reads, and budgets for, one completion",
}


class ClientConfig(Config):
    """Says which model to call, and how. With `url` it is on a server, and without it is loaded locally."""

    refused: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ("key", "api_key"), "put the key in an environment variable, and name that in `key_env`"
    )

    model: Annotated[str, Mark.MODEL] = Field(min_length=1)
    url: str | None = Field(None, repr=False)
    key_env: str | None = None
    max_tokens: PositiveInt = 512
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    temperature: NonNegativeFloat | Literal["omit"] = 0.0  # "omit" sends none; TOML has no null.
    extra_body: dict[str, Any] = Field({})
    concurrency: PositiveInt = 8
    timeout: PositiveFloat = 60.0
    retries: int = Field(2, ge=0, le=10)
    input_price: NonNegativeFloat | None = None  # Prices are in dollars for a million tokens.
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
            if name in _RESERVED_BODY_FIELDS:
                raise ValueError(f"`{name}` cannot be set here: {_RESERVED_BODY_FIELDS[name]}")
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
            for key in _SERVER_ONLY_OPTIONS:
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
        """Returns a hash of `extra_body` for the run's fingerprint.

        It is empty without `extra_body`, so that runs which do not use the option keep their fingerprints.
        """
        return {"extra_body_sha256": hash_value(self.extra_body)} if self.extra_body else {}

    def weights_identity(self, name: str) -> dict[str, str]:
        """Returns a hash of a local model's files for the run's fingerprint, since they may change.

        It is empty for a model on a server, whose files cannot be seen. `name` is the recipe's section, for
        error messages.
        """
        if self.url or not self.model:
            return {}
        from sapwood.utils.pretrained import model_folder

        return {"sha256": hash_model(model_folder(self.model, f"{name}.model", weights=True))}


@dataclass(frozen=True)
class Usage:
    """The numbers of tokens that one request used."""

    prompt: int
    completion: int


@dataclass(frozen=True)
class Completion:
    """The model's response to one request."""

    text: str
    model: str  # The name that the server reports, which may be more exact than the name asked for.
    cut_off: bool  # It reached `max_tokens`.
    usage: Usage | None  # This is None if the server did not report it.


class RequestFailed(Exception):
    """A request gave no completion. The message holds no secret."""

    def __init__(self, message: str, *, transient: bool, free: bool = False, wait: float = 0.0) -> None:
        super().__init__(message)
        self.transient = transient  # A retry may succeed.
        self.free = free  # The request is certain to have used no tokens.
        self.wait = wait  # The seconds that the server asked to wait before a retry.


class TooLong(RequestFailed):
    """The messages do not fit in the model's context."""

    def __init__(self, message: str) -> None:
        super().__init__(message, transient=False, free=True)


class Backend(Protocol):
    """Gets chat completions from one model, either over HTTP or in this process."""

    reserved_words: Sequence[str]  # The model's special tokens, as far as they are known.

    def prompt_tokens(self, messages: Sequence[Message]) -> int:
        """Returns an upper bound on the number of tokens in the prompt."""

    async def complete(self, messages: Sequence[Message]) -> Completion: ...

    async def close(self) -> None: ...


def token_upper_bound(text: str) -> int:
    """Returns an upper bound on the number of tokens in the text, for an unknown tokenizer.

    A token is at least a byte, but some tokenizers first normalise the text, which can lengthen it.
    """
    forms = (text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFKC", text))
    return max(len(form.encode(errors="backslashreplace")) for form in forms)


def most_prompt_tokens(messages: Sequence[Message]) -> int:
    """Returns an upper bound on the tokens in a prompt, for an unknown tokenizer and chat template."""
    return _TEMPLATE_TOKENS + sum(token_upper_bound(message["content"]) for message in messages)
