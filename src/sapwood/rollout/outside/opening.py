"""Turns a recipe's `agent` into what plays its episodes, in the launcher or on a cluster's worker."""

import contextlib
import os
import resource
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from sapwood.rollout.agent import Agent
from sapwood.rollout.chat import ChatSetup
from sapwood.rollout.outside.config import CommandConfig
from sapwood.rollout.outside.programs import CommandProgram, FunctionProgram, Program
from sapwood.rollout.outside.threads import tracking_processes
from sapwood.utils.background import BackgroundLoop
from sapwood.utils.usercode import load_object

if TYPE_CHECKING:
    from sapwood.config.recipe import Recipe

# Without these, a framework would send each episode to its maker, or fetch a price list.
_NO_TELEMETRY = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}


@contextlib.contextmanager
def _process_ready_for_agents() -> Iterator[None]:
    """Turns frameworks' telemetry off, keeps loopback from any proxy, and allows more open files."""
    changes = {name: value for name, value in _NO_TELEMETRY.items() if name not in os.environ}
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if exempt != "*":
        changes |= dict.fromkeys(("no_proxy", "NO_PROXY"), f"{exempt},127.0.0.1" if exempt else "127.0.0.1")
    before = {name: os.environ.get(name) for name in changes}
    open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    os.environ.update(changes)
    with contextlib.suppress(ValueError, OSError):  # An episode holds up to six, and the usual limit is 1024.
        resource.setrlimit(resource.RLIMIT_NOFILE, (open_files[1], open_files[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, open_files)
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def open_program(recipe: "Recipe", stack: ExitStack) -> Program:
    """Returns what runs the user's agent. Raises BadInput if it could never run."""
    stack.enter_context(_process_ready_for_agents())  # Frameworks read the environment when imported.
    if isinstance(recipe.agent, Mapping):
        return CommandProgram(CommandConfig(**recipe.agent), recipe.data.answer)
    stack.enter_context(tracking_processes())
    return FunctionProgram(load_object(recipe.agent) if isinstance(recipe.agent, str) else recipe.agent)


def start_agent(
    program: Program, chat: ChatSetup, recipe: "Recipe", background: BackgroundLoop, stack: ExitStack
) -> Agent:
    """Starts the endpoint, which serves until `stack` is closed."""
    from sapwood.rollout.outside.agent import OutsideAgent  # Only now, since its server is slow to import.

    agent = OutsideAgent(program, chat, Path(recipe.model or "model").name)
    stack.callback(lambda: background.run(agent.close()))
    background.run(agent.start())
    return agent
