"""Servers on loopback for a test: Sapwood's own, and the official one around environments written for it."""

import asyncio
import contextlib
import socket
import threading
import time
from typing import Literal

import pytest

from sapwood.errors import BadInput
from sapwood.features.openenv.package import load_package
from sapwood.features.openenv.serving.served_env import ServedEnv
from sapwood.features.openenv.serving.server import Server

try:
    load_package("these tests")
except BadInput as error:
    pytest.skip(str(error), allow_module_level=True)

import uvicorn
from fastmcp import FastMCP
from openenv.core import env_server as official
from openenv.core.generic_client import GenericEnvClient as GenericEnvClient
from pydantic import Field


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextlib.contextmanager
def served(name, *overrides, report=print):
    with contextlib.ExitStack() as stack:
        offer = ServedEnv(str(name), overrides, stack)
        server = Server(offer, 0, report)
        running = offer.background.start(server.run())
        try:
            yield server.url
        finally:
            server.stop()
            running.result(60)


class Official:
    """`requests` holds the query and headers of each, and `made` every environment."""

    def __init__(self, env, action, observation, places=None):
        self.requests, self.made = [], []

        def new():
            self.made.append(env())
            return self.made[-1]

        app = official.create_fastapi_app(new, action, observation, places)
        self.made.clear()

        async def recording(scope, receive, send):
            self.requests.append((scope["query_string"].decode(), dict(scope["headers"])))
            await app(scope, receive, send)

        config = uvicorn.Config(
            recording, lifespan="off", log_config=None, log_level="critical", timeout_graceful_shutdown=1
        )
        self._server, listening = uvicorn.Server(config), socket.create_server(("127.0.0.1", 0))
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://127.0.0.1:{listening.getsockname()[1]}"
        self._thread = threading.Thread(target=self._server.run, args=([listening],), daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._server.should_exit = True
        self._thread.join(60)

    def drop_connections(self):
        for connection in list(self._server.server_state.connections):
            connection.loop.call_soon_threadsafe(connection.transport.abort)


class Say(official.Action):
    message: str


class Heard(official.Observation):
    text: str


class Recording(official.Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = official.State()

    def __init__(self):
        super().__init__()
        self.arguments, self.actions, self.paid = None, [], []


class Letters(Recording):
    """Two turns, which pay for letters at a rate that only the server knows."""

    def reset(self, seed=None, **arguments):
        self.arguments = {"seed": seed, **arguments}
        return Heard(text=f"Say {seed}", metadata={"answer": "hidden"})

    def step(self, action):
        raise NotImplementedError

    async def step_async(self, action):
        self.actions.append(action.message)
        if action.message == "slow":
            await asyncio.sleep(60)
        self.paid.append(0.375 * sum(map(str.isalpha, action.message)))
        return Heard(text="More", reward=self.paid[-1], done=len(self.actions) == 2)


class Move(official.Action):
    """Moves along a line."""

    way: Literal["left", "right"]
    cells: int = Field(ge=1, le=3)


class Place(official.Observation):
    at: int
    note: str | None = None


class Line(Recording):
    def reset(self):
        self.at = 0
        return Place(at=0)

    def step(self, action):
        if action.way == "left":
            raise ValueError("there is a wall")
        self.at += action.cells
        return Place(at=self.at, reward=action.cells, done=self.at >= 4)


class Adder(official.MCPEnvironment):
    state = official.State()

    def __init__(self):
        tools = FastMCP("adder")

        @tools.tool
        def add(a: int, b: int) -> int:
            """Adds two numbers."""
            return a + b

        super().__init__(tools)

    def reset(self):
        return official.Observation(metadata={"question": "Add 2 and 3."})

    async def step_async(self, action):
        observation = await super().step_async(action)
        observation.reward = 1.0 if getattr(observation, "result", None) else None
        return observation

    def _step_impl(self, action, **_):
        raise NotImplementedError
