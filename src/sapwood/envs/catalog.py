"""From a recipe's `env` and `tools` to a maker of environments."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from sapwood.envs.base import BuiltInEnv
from sapwood.envs.calculator import calculator
from sapwood.envs.chat import ChatEnv, OneReply, follows_trl
from sapwood.envs.python_tool import python_tool
from sapwood.envs.tools import Tool
from sapwood.errors import BadInput
from sapwood.features.openenv.remote import RemoteEnvs
from sapwood.sandbox import Sandbox, SandboxConfig
from sapwood.settings import nearest
from sapwood.utils.text import is_url
from sapwood.utils.usercode import load_object, split_reference

# Imported when they are asked for.
BUILT_IN = {
    "optimizer": "sapwood.features.optimizer.env:OptimizerEnv",
    "search": "sapwood.features.search.env:SearchEnv",
    "recall": "sapwood.features.memory.recall_env:RecallEnv",
}
SOURCE_OPTIONS = {"optimizer": ("text",), "search": ("corpus", "retriever")}  # which may name a file or code


def find_env(env: Any) -> Any:
    """The class that a built-in name or a reference stands for."""
    if not isinstance(env, str):
        return env
    if env not in BUILT_IN and not split_reference(env):
        raise BadInput(f"env: unknown environment `{env}`; {nearest(env, BUILT_IN)} (or file.py:Class)")
    return load_object(BUILT_IN.get(env, env))


def find_tools(named: Sequence[Any], sandbox: SandboxConfig) -> list[Tool]:
    own: dict[str, Callable[[], Any]] = {
        "calculator": lambda: calculator,
        "python": lambda: python_tool(Sandbox(**sandbox.model_dump())),
    }
    tools = []
    for entry in named:
        if isinstance(entry, str) and entry not in own and not split_reference(entry):
            raise BadInput(f"tools: unknown tool `{entry}`; {nearest(entry, own)} (or file.py:function)")
        if isinstance(entry, str):
            entry = own[entry]() if entry in own else load_object(entry)
        tools.append(Tool.of(entry))
    if twice := [name for name, count in Counter(tool.name for tool in tools).items() if count > 1]:
        raise BadInput(f"tools: two tools are called `{twice[0]}`")
    return tools


def _check_options(factory: type, options: Mapping[str, Any]) -> None:
    try:
        inspect.signature(factory).bind(**options)
    except TypeError as error:
        raise BadInput(f"env_options: do not fit {factory.__name__}: {error}") from None


def built_in(env: Any, options: Mapping[str, Any]) -> BuiltInEnv | None:
    if env not in list(BUILT_IN):
        return None
    _check_options(kind := find_env(env), options)
    return kind(**options)


def source_options(env: Any) -> tuple[str, ...]:
    return SOURCE_OPTIONS.get(env, ()) if isinstance(env, str) else ()


def env_maker(
    env: Any, options: Mapping[str, Any], tools: Sequence[Tool], timeout: float, chat: bool = True
) -> Callable[[], Any]:
    """Without `chat`, a built-in one's observations and actions pass as they are."""
    if is_url(env):
        return RemoteEnvs(env, options, tools, timeout)
    if own := env if isinstance(env, BuiltInEnv) else built_in(env, options):
        return partial(ChatEnv, own.maker(chat), tools, timeout) if chat else own.maker(chat)
    factory = OneReply if env is None else find_env(env)
    if not callable(factory):
        raise BadInput(f"env: give the class, not an instance: each episode makes its own (got {env!r:.60})")
    if inspect.isclass(factory):
        follows_trl(factory)
        _check_options(factory, options)
    return partial(ChatEnv, partial(factory, **options), tools, timeout)
