"""One client's session, in the shape that the official server drives."""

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

from sapwood.features.openenv.package import FAILED
from sapwood.features.openenv.serving.episodes import Answer
from sapwood.features.openenv.serving.served_env import ServedEnv
from sapwood.utils.text import redact


class Declined(Exception):
    """Its text is what the client is told."""


def wire_action(offer: ServedEnv) -> type[Action]:
    """Publishes the environment's schema and leaves the check to the session.

    Of a failed check the official client shows only "Invalid message", and one that a validator raised
    would end the session.
    """

    class Unchecked(Action):
        model_config = ConfigDict(extra="allow")

        @classmethod
        def model_json_schema(cls, *arguments: Any, **options: Any) -> dict[str, Any]:
            schema = offer.action.model_json_schema(*arguments, **options)
            return schema | {"properties": schema["properties"] | Action.model_json_schema()["properties"]}

    return Unchecked


class _Fields(Observation):
    model_config = ConfigDict(extra="allow")


def _observation(answer: Answer) -> Observation:
    fields = {**answer.fields, "reward": answer.reward, "done": answer.done, "metadata": answer.metadata}
    return _Fields.model_validate(fields)


def _checked(form: type[BaseModel], values: Any) -> BaseModel:
    try:
        return form.model_validate(values)
    except ValidationError as error:
        problems = []
        for problem in error.errors()[:5]:
            place = ".".join(str(key)[:40] for key in ("action", *problem["loc"]))
            got = "" if problem["type"] == "missing" else f" (got {problem['input']!r:.40})"
            problems.append(f"{place}: {problem['msg']}{got}")
        raise ValueError("; ".join(problems)) from None


class Session(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, offer: ServedEnv, playing: set["Session"], report: Callable[[str], None]) -> None:
        super().__init__()
        self._offer, self._playing, self._report = offer, playing, report
        self._episode: Any = None
        self._closing: asyncio.Task[None] | None = None
        self._state = State()
        self._why_not = "there is no episode yet: call reset first. Episodes need the WebSocket route /ws"

    @contextlib.contextmanager
    def _in_words(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise Declined(redact(str(error))[:2000]) from None
        except Exception as error:
            self._report(f"An episode failed:\n{''.join(traceback.format_exception(error, limit=-4))}")
            self._why_not = f"{FAILED}{redact(str(error)) or type(error).__name__:.2000}"
            self._let_go()
            raise Declined(self._why_not) from None

    async def reset_async(self, seed: Any = None, episode_id: Any = None, **arguments: Any) -> Observation:
        self._why_not = "the last reset failed: call reset again"
        await self.end()
        with self._in_words():
            seed = secrets.randbits(32) if seed is None else seed
            if type(seed) is not int or not 0 <= seed < 2**64:
                raise ValueError(f"seed: must be a whole number from 0 to 2^64 - 1 (got {seed!r:.40})")
            task = self._offer.task(seed, arguments)
            self._state = State(episode_id=str(episode_id or uuid.uuid4())[:255], seed=seed)
            self._episode = self._offer.new_episode()
            self._playing.add(self)
            try:
                return _observation(await self._episode.begin(task))
            except BaseException:
                self._let_go()
                raise

    async def step_async(self, action: Action, timeout_s: float | None = None, **_: Any) -> Observation:
        if self._episode is None:
            raise Declined(self._why_not)
        with self._in_words():
            answer = await self._episode.act(_checked(self._offer.action, action.model_extra))
        self._state.step_count += 1
        if answer.done:
            self._why_not = "the episode has ended: call reset to start another"
            self._let_go()
        return _observation(answer)

    def _let_go(self) -> None:
        async def close(episode: Any) -> None:
            try:
                await episode.close()
            except Exception as error:
                self._report(f"An environment failed to close: {type(error).__name__}: {error}")
            self._playing.discard(self)

        if self._episode is not None:
            self._closing, self._episode = asyncio.create_task(close(self._episode)), None

    async def end(self) -> None:
        self._let_go()
        if self._closing is not None:
            await asyncio.shield(self._closing)

    def close(self) -> None:
        """It is called on the event loop or beside it, so it cannot wait."""
        if self._episode is not None:
            self._offer.background.start(self.end())

    @property
    def state(self) -> State:
        return self._state

    def get_metadata(self) -> EnvironmentMetadata:
        return EnvironmentMetadata(name=self._offer.name, description=self._offer.description)

    def reset(self, *arguments: Any, **options: Any) -> Observation:
        raise TypeError("the server calls reset_async")

    def step(self, *arguments: Any, **options: Any) -> Observation:
        raise TypeError("the server calls step_async")
