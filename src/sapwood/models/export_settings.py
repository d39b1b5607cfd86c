"""The JSON file beside an export's weights, which holds the settings needed to generate from it."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sapwood.errors import BadInput

_FORMAT = 1


def write_settings(path: Path, settings: Mapping[str, Any]) -> None:
    path.write_text(json.dumps({"format": _FORMAT, **settings}, indent=1), encoding="utf-8")


@contextmanager
def reading_settings(path: Path, policy: str) -> Iterator[dict[str, Any]]:
    """Yields the file's settings. A missing or wrong value in the `with` block is blamed on the file."""
    try:
        settings = json.loads(path.read_bytes())
        if settings["format"] != _FORMAT:
            raise ValueError("it is from a later version of Sapwood")
        yield settings
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BadInput(f"{path}: not the settings of a {policy} policy: {error}") from None
