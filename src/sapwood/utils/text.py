"""Makes text safe to show: hides the secrets in URLs, and escapes terminal control codes."""

import re
from typing import Any

_URL = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+]{1,15}://)(?P<user>[^/\s]*@)?(?P<rest>[^\s?#\"']*)(?P<query>[?#][^\s\"']*)?",
    re.IGNORECASE,
)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def redact(text: str) -> str:
    """Hides the user, password, query and fragment of every URL."""
    return _URL.sub(_redacted_url, text)


def _redacted_url(url: re.Match[str]) -> str:
    user = "***@" if url["user"] else ""
    query = "?***" if url["query"] else ""
    return url["scheme"] + user + url["rest"] + query


def printable(text: str) -> str:
    """Escapes control codes, text-direction overrides and lone surrogates. Tabs and newlines are kept."""
    return _CONTROL.sub(lambda code: code[0].encode("unicode_escape").decode(), text)


def is_url(value: object) -> bool:
    return isinstance(value, str) and "://" in value


def shortened(text: str, limit: int) -> str:
    """Returns the text or, if it has more than `limit` characters, its two ends with a note between them."""
    if len(text) <= limit:
        return text
    kept = (limit - 100) // 2
    return f"{text[:kept]}\n[... {len(text) - 2 * kept:,} characters are left out ...]\n{text[-kept:]}"


def shortened_messages(observation: Any, limit: int) -> Any:
    """Shortens the text of each message in a list. Anything else is returned as it is."""
    if not isinstance(observation, list):
        return observation
    return [
        message | {"content": shortened(message["content"], limit)}
        if isinstance(message, dict) and isinstance(message.get("content"), str)
        else message
        for message in observation
    ]
