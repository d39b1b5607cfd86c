"""Makes text safe to show: hides the secrets in URLs, and escapes terminal control codes."""

import re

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
