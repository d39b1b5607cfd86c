"""Lets a language model train on an environment that runs on an OpenEnv server."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from sapwood.chat.reasoning import answer_of
from sapwood.envs.base import Step, has_deadline
from sapwood.envs.chat import ChatEnv
from sapwood.envs.schemas import ACT, Schema, tool_schema
from sapwood.envs.tools import Tool
from sapwood.episode import Message, Task
from sapwood.errors import BadInput
from sapwood.features.openenv import actions
from sapwood.features.openenv.actions import ActionStyle
from sapwood.features.openenv.address import Address
from sapwood.features.openenv.package import load_package

if TYPE_CHECKING:
    from sapwood.features.openenv.client import ClientSession, ServerClient

_SCHEMA_SECONDS = 20.0


class RemoteEnvs:
    """Makes an environment for each episode on the server at `url`.

    The agent calls `room` to learn how many episodes the server admits at once.
    """

    def __init__(self, url: str, options: Mapping[str, Any], tools: Sequence[Tool], timeout: float) -> None:
        address = Address(url)
        schema = actions.without_metadata(address.action_schema(min(timeout, _SCHEMA_SECONDS)))
        load_package("An `env` that is a URL")
        from sapwood.features.openenv.client import ServerClient

        server = ServerClient(address, timeout)
        self.room = server.room
        self._new_env = partial(ChatEnv, partial(RemoteEnv, server, schema, options), tools, timeout)
        if actions.style_of(schema) is ActionStyle.CALL and any(tool.name == ACT for tool in tools):
            raise BadInput(f"tools: `{ACT}` is the name of the server's action, so rename your tool")

    def __call__(self) -> ChatEnv:
        return self._new_env()


class RemoteEnv:
    """One episode on an OpenEnv server. It translates between chat messages and the server's schemas."""

    def __init__(self, server: "ServerClient", schema: Schema, options: Mapping[str, Any]) -> None:
        self._server = server
        self._schema = schema
        self._options = options
        self._style = actions.style_of(schema)
        self._session: ClientSession | None = None
        self.tools: list[dict[str, Any]] = []

    @has_deadline
    async def reset(self, task: Task) -> str | list[Message]:
        arguments = {"seed": task.seed, **self._options, **task.columns}
        arguments = json.loads(json.dumps(arguments, default=str))  # A value that JSON lacks becomes text.
        session, first = await self._server.open(arguments)
        self._session = session
        if first.done:
            raise RuntimeError("the server's episode was over at its reset")
        if self._style is ActionStyle.MESSAGES:
            self.tools = first.observation["tools"]
            preamble = task.messages[:-1]
            messages = first.observation["messages"]
            if preamble:  # The task's opening messages take the place of the server's system message.
                messages = [message for message in messages if message["role"] != "system"]
            return [*preamble, *messages]
        if self._style is ActionStyle.MCP:
            listed = (await session.ask(session.step({"type": "list_tools"}))).observation
            if not listed.get("tools"):
                raise RuntimeError(f"the server lists no tools: {listed!r:.200}")
            self.tools = [
                tool_schema(tool["name"], tool["description"], tool["input_schema"])
                for tool in listed["tools"]
            ]
        elif self._style is ActionStyle.CALL:
            description = self._schema.get("description", "Takes an action.")
            self.tools = [tool_schema(ACT, description, self._schema)]
        parts = (task.messages[-1]["content"], actions.observation_text(first.observation))
        return "\n\n".join(filter(None, parts))

    @has_deadline
    async def step(self, action: Message) -> Step:
        calls = action.get("tool_calls", [])
        if self._style is ActionStyle.MESSAGES:
            # Unfinished reasoning is left out. The server does not know the chat template, so it could not
            # tell that the prompt had opened a reasoning block.
            is_unfinished = "reasoning_content" in action and "</think>" not in action["content"]
            reply = {
                "content": answer_of(action) if is_unfinished else action["content"],
                "tool_calls": calls,
            }
            return await self._send(reply, lambda observation: observation["messages"])
        if self._style is ActionStyle.TEXT:
            (field,) = self._schema["properties"]
            return await self._send({field: answer_of(action)}, actions.observation_text)
        if not calls and self._style is ActionStyle.MCP:
            return Step(done=True)  # As with local tools, a reply that calls none is the final answer.
        if not calls:
            return Step(f"Error: act by calling the tool `{ACT}`.")
        results = []
        reward = 0.0
        for call in calls:
            step = await self._call(call)
            results.append({"role": "tool", "name": call["function"]["name"], "content": step.observation})
            reward += step.reward  # type: ignore[operator]
            if step.done:
                break
        return Step(results, reward, step.done)

    async def _call(self, call: Mapping[str, Any]) -> Step:
        """Sends one tool call as an action. A malformed or unknown call gets an error as its result."""
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        names = [schema["function"]["name"] for schema in self.tools]
        if "error" in call:
            return Step(f"Error: {call['error']}")
        if name not in names:
            return Step(f"Error: there is no tool `{name}`. The tools are: {', '.join(names)}")
        if self._style is ActionStyle.CALL:
            return await self._send(arguments, actions.observation_text)
        return await self._send(
            {"type": "call_tool", "tool_name": name, "arguments": arguments}, actions.result_text
        )

    async def _send(self, action: Mapping[str, Any], render: Callable[[Any], Any]) -> Step:
        """Sends an action, and returns a step whose observation `render` has prepared for the model."""
        from sapwood.features.openenv.client import Refused

        assert self._session is not None
        try:
            result = await self._session.ask(self._session.step(action))
        except Refused as refusal:
            return Step(f"Error: {refusal}")
        reward = 0.0 if result.reward is None else float(result.reward)
        return Step(render(result.observation), reward, result.done)

    @has_deadline
    async def close(self) -> None:
        if self._session is not None:
            await self._server.close(self._session)
