"""The recipe's `agent`, which is a function, the name of one, or a table with a command."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field

from sapwood.rewards.code_hash import hash_code
from sapwood.runs.hashes import hash_value
from sapwood.settings import PYTHON_OBJECT, Config, parse
from sapwood.utils.text import redact
from sapwood.utils.usercode import split_reference

_SOURCE_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".pl", ".php", ".go", ".java", ".jar")


class CommandConfig(Config):
    command: list[str] = Field(min_length=1)
    folder: str = "."  # Where it runs. Reading a recipe makes this the recipe's own folder.


def read_agent(agent: Any) -> Any:
    """Validates the setting, and returns it as it is."""
    if isinstance(agent, Mapping):
        parse(CommandConfig, agent, "")
    elif isinstance(agent, str):
        if not (split_reference(agent) or agent.startswith(PYTHON_OBJECT)):
            raise ValueError(f"give file.py:function, or {{ command = [...] }} (got {redact(agent)!r:.60})")
    elif agent is not None and not callable(agent):
        raise ValueError(f"give a function, file.py:function, or {{ command = [...] }} (got {agent!r:.60})")
    return agent


def hash_agent(agent: Any) -> str:
    """Hashes a function as a tool is hashed. For a command, it hashes the words and the code they name."""
    if not isinstance(agent, Mapping):
        return hash_code(agent)
    config = CommandConfig(**agent)
    words = []
    for index, word in enumerate(config.command):
        path = Path(config.folder, word)
        is_code = word.endswith(_SOURCE_SUFFIXES) or (index == 0 and word.startswith("./"))
        if is_code and os.path.isfile(path):  # noqa: PTH113  Path's own raises on a word that is long.
            words.append([path.name, hash_value(path.read_bytes().hex())])
        else:  # An interpreter may be installed elsewhere, or be upgraded.
            words.append([path.name if index == 0 else redact(word)])
    return hash_value(words)
