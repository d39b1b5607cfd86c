"""Text with something taken out: secrets for files, and control codes for terminals."""

import re

_URL = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+]{1,15}://)(?P<user>[^/\s]*@)?(?P<rest>[^\s?#\"']*)(?P<query>[?#][^\s\"']*)?",
    re.IGNORECASE,
)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def redact(text: str) -> str:
    """Hides the user, password, query and fragment of every URL."""
    return _URL.sub(
        lambda url: url["scheme"] + "***@" * bool(url["user"]) + url["rest"] + "?***" * bool(url["query"]),
        text,
    )


def printable(text: str) -> str:
    return _CONTROL.sub(lambda code: code[0].encode("unicode_escape").decode(), text)


def is_url(value: object) -> bool:
    return isinstance(value, str) and "://" in value
