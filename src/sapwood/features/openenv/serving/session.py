"""Adapts Sapwood's episodes to the `Environment` interface that the OpenEnv server calls."""

import asyncio
import contextlib
import secrets
import traceback
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from openenv.core.env_server import Action, Environment, Observation, State
from openenv.core.env_server.types import EnvironmentMetadata
from pydantic import BaseModel, ConfigDict, ValidationError

from sapwood.features.openenv.package import ENV_FAILED_PREFIX
from sapwood.features.openenv.serving.episodes import ServedStep
from sapwood.features.openenv.serving.served_env import ServedEnv
from sapwood.utils.text import redact


class SessionError(Exception):
    """A reset or a step could not be carried out. The client is shown this exception's message."""


def unchecked_action_class(env: ServedEnv) -> type[Action]:
    """Returns an action class that publishes the environment's schema, but accepts any fields.

    The session validates the action instead. If OpenEnv did, its client would show only "Invalid message",
    and an error that a custom validator raised would end the session.
    """

    class UncheckedAction(Action):
        model_config = ConfigDict(extra="allow")

        @classmethod
        def model_json_schema(cls, *arguments: Any, **options: Any) -> dict[str, Any]:
            schema = env.action.model_json_schema(*arguments, **options)
            return schema | {"properties": schema["properties"] | Action.model_json_schema()["properties"]}

    return UncheckedAction


class _AnyObservation(Observation):
    model_config = ConfigDict(extra="allow")


def _observation(result: ServedStep) -> Observation:
    fields = {**result.fields, "reward": result.reward, "done": result.done, "metadata": result.metadata}
    return _AnyObservation.model_validate(fields)


def _validate_action(action_class: type[BaseModel], values: Any) -> BaseModel:
    """Parses a client's action, or raises ValueError that names the first few wrong fields."""
    try:
        return action_class.model_validate(values)
    except ValidationError as error:
        problems = []
        for problem in error.errors()[:5]:
            place = ".".join(str(key)[:40] for key in ("action", *problem["loc"]))
            got = "" if problem["type"] == "missing" else f" (got {problem['input']!r:.40})"
            problems.append(f"{place}: {problem['msg']}{got}")
        raise ValueError("; ".join(problems)) from None


class Session(Environment):
    """One client's connection, which plays one episode at a time.

    While it has an episode it is in `active_sessions`, so that the server can close the episode as it stops.
    """

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(
        self, env: ServedEnv, active_sessions: set["Session"], report: Callable[[str], None]
    ) -> None:
        super().__init__()
        self._env = env
        self._active_sessions = active_sessions
        self._report = report
        self._episode: Any = None
        self._closing: asyncio.Task[None] | None = None
        self._state = State()
        self._no_episode_reason = (
            "there is no episode yet: call reset first. Episodes need the WebSocket route /ws"
        )

    @contextlib.contextmanager
    def _explain_errors(self) -> Iterator[None]:
        """Turns an error in the block into a `SessionError`, with any secrets redacted.

        A ValueError is the client's mistake, and the episode goes on. Any other error ends the episode.
        """
        try:
            yield
        except ValueError as error:
            raise SessionError(redact(str(error))[:2000]) from None
        except Exception as error:
            self._report(f"An episode failed:\n{''.join(traceback.format_exception(error, limit=-4))}")
            cause = redact(str(error)) or type(error).__name__
            self._no_episode_reason = f"{ENV_FAILED_PREFIX}{cause:.2000}"
            self._begin_closing()
            raise SessionError(self._no_episode_reason) from None

    async def reset_async(self, seed: Any = None, episode_id: Any = None, **arguments: Any) -> Observation:
        self._no_episode_reason = "the last reset failed: call reset again"
        await self.end()
        with self._explain_errors():
            seed = secrets.randbits(32) if seed is None else seed
            if type(seed) is not int or not 0 <= seed < 2**64:
                raise ValueError(f"seed: must be a whole number from 0 to 2^64 - 1 (got {seed!r:.40})")
            task = self._env.task(seed, arguments)
            self._state = State(episode_id=str(episode_id or uuid.uuid4())[:255], seed=seed)
            self._episode = self._env.new_episode()
            self._active_sessions.add(self)
            try:
                return _observation(await self._episode.begin(task))
            except BaseException:
                self._begin_closing()
                raise

    async def step_async(self, action: Action, timeout_s: float | None = None, **_: Any) -> Observation:
        if self._episode is None:
            raise SessionError(self._no_episode_reason)
        with self._explain_errors():
            result = await self._episode.act(_validate_action(self._env.action, action.model_extra))
        self._state.step_count += 1
        if result.done:
            self._no_episode_reason = "the episode has ended: call reset to start another"
            self._begin_closing()
        return _observation(result)

    def _begin_closing(self) -> None:
        """Detaches the current episode, if there is one, and closes it in the background."""

        async def close(episode: Any) -> None:
            try:
                await episode.close()
            except Exception as error:
                self._report(f"An environment failed to close: {type(error).__name__}: {error}")
            self._active_sessions.discard(self)

        if self._episode is not None:
            self._closing = asyncio.create_task(close(self._episode))
            self._episode = None

    async def end(self) -> None:
        """Closes the current episode, and waits until it is closed."""
        self._begin_closing()
        if self._closing is not None:
            await asyncio.shield(self._closing)

    def close(self) -> None:
        """Schedules `end` without waiting, since OpenEnv may call this on the event loop's own thread."""
        if self._episode is not None:
            self._env.background.start(self.end())

    @property
    def state(self) -> State:
        return self._state

    def get_metadata(self) -> EnvironmentMetadata:
        return EnvironmentMetadata(name=self._env.name, description=self._env.description)

    def reset(self, *arguments: Any, **options: Any) -> Observation:
        raise TypeError("the server calls reset_async")

    def step(self, *arguments: Any, **options: Any) -> Observation:
        raise TypeError("the server calls step_async")
