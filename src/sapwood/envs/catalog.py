"""Turns a recipe's `env` and `tools` into a function that makes an environment for each episode."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from sapwood import registry
from sapwood.envs.base import BuiltInEnv
from sapwood.envs.calculator import calculator
from sapwood.envs.chat import ChatEnv, SingleTurnEnv, follows_trl
from sapwood.envs.python_tool import python_tool
from sapwood.envs.tools import Tool
from sapwood.errors import BadInput
from sapwood.sandbox import Sandbox, SandboxConfig
from sapwood.settings import nearest
from sapwood.utils.text import is_url
from sapwood.utils.usercode import load_object, split_reference

# The tools that a recipe can name by a word. Each entry makes the tool's function.
_BUILT_IN_TOOLS: dict[str, Callable[[SandboxConfig], Any]] = {
    "calculator": lambda _: calculator,
    "python": lambda sandbox: python_tool(Sandbox(**sandbox.model_dump())),
}


def find_tools(entries: Sequence[Any], sandbox: SandboxConfig) -> list[Tool]:
    """Returns the recipe's `tools`, each of which is a built-in name, `file.py:function` or a function."""
    tools = []
    for entry in entries:
        if not isinstance(entry, str):
            function = entry
        elif entry in _BUILT_IN_TOOLS:
            function = _BUILT_IN_TOOLS[entry](sandbox)
        elif split_reference(entry):
            function = load_object(entry)
        else:
            hint = nearest(entry, _BUILT_IN_TOOLS)
            raise BadInput(f"tools: unknown tool `{entry}`; {hint} (or file.py:function)")
        tools.append(Tool.of(function))
    for name, count in Counter(tool.name for tool in tools).items():
        if count > 1:
            raise BadInput(f"tools: two tools are called `{name}`")
    return tools


def built_in_class(env: Any) -> type[BuiltInEnv] | None:
    """Returns the class of the built-in environment that `env` names, or None if it names none."""
    return registry.load("env", env) if env in registry.names("env") else None


def open_built_in(env: Any, options: Mapping[str, Any]) -> BuiltInEnv | None:
    """Returns the built-in environment that `env` names, made from its options, or None if it names none."""
    env_class = built_in_class(env)
    if env_class is None:
        return None
    check_options(env_class, options)
    return env_class(**options)


def find_env(env: Any) -> Any:
    """Returns the class that a built-in name or `file.py:Class` stands for. A class is returned as it is."""
    if not isinstance(env, str):
        return env
    if env_class := built_in_class(env):
        return env_class
    if not split_reference(env):
        hint = nearest(env, registry.names("env"))
        raise BadInput(f"env: unknown environment `{env}`; {hint} (or file.py:Class)")
    return load_object(env)


def source_options(env: Any) -> tuple[str, ...]:
    """Returns the keys of `env_options` that may name a file or hold rows."""
    env_class = built_in_class(env)
    return env_class.source_options if env_class else ()


def check_options(env_class: type, options: Mapping[str, Any]) -> None:
    try:
        inspect.signature(env_class).bind(**options)
    except TypeError as error:
        raise BadInput(f"env_options: do not fit {env_class.__name__}: {error}") from None


def env_maker(
    env: Any,
    options: Mapping[str, Any],
    tools: Sequence[Tool],
    timeout: float,
    chat: bool = True,
    sandbox: SandboxConfig | None = None,
) -> Callable[[], Any]:
    """Returns a function that makes the environment of one episode.

    With `chat`, its observations and actions are messages. A policy that is not a language model sets it to
    False, and gets a built-in environment's observations as they are.
    """
    if is_url(env):
        return registry.load("hook", "remote_env")(env, options, tools, timeout)
    built_in = env if isinstance(env, BuiltInEnv) else open_built_in(env, options)
    if built_in:
        built_in.sandbox = sandbox or built_in.sandbox
        return (
            partial(ChatEnv, built_in.episode_factory(chat), tools, timeout)
            if chat
            else built_in.episode_factory(chat)
        )
    factory = SingleTurnEnv if env is None else find_env(env)
    if not callable(factory):
        raise BadInput(f"env: give the class, not an instance: each episode makes its own (got {env!r:.60})")
    if inspect.isclass(factory):
        follows_trl(factory)  # This refuses a class that has no `reset`.
        check_options(factory, options)
    if not chat:
        return partial(factory, **options)
    return partial(ChatEnv, partial(factory, **options), tools, timeout)
