"""`sapwood chat`: a conversation in the terminal or, with a port, a server for agents."""

import asyncio
import contextlib
import json
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from cachetools import LRUCache

from sapwood.envs.catalog import find_tools
from sapwood.envs.chat import ChatEnv, SingleTurnEnv
from sapwood.episode import Message, Task
from sapwood.errors import BadInput
from sapwood.rollout.endpoint.calls import Json, ModelCall, ModelResult, assistant_message
from sapwood.rollout.endpoint.fields import Refusal
from sapwood.rollout.endpoint.server import ClientAccount, ModelServer
from sapwood.runs.terminal import Terminal
from sapwood.settings import PYTHON_OBJECT
from sapwood.trainer.serving import REMEMBERED_REPLIES, LoadedModel, TrainedModel, find_model
from sapwood.utils.background import BackgroundLoop
from sapwood.utils.text import printable

_STORED_ITEMS = 8 * REMEMBERED_REPLIES  # One response is several items.


def run_chat(source: str, overrides: Sequence[str], port: int | None, show: Callable[[str], None]) -> None:
    terminal = Terminal()
    with ExitStack() as stack:
        stack.callback(terminal.close)
        trained = find_model(source, overrides, terminal)
        model = LoadedModel(trained, stack)
        background = BackgroundLoop()
        stack.callback(background.close)
        if port is None:
            _TerminalChat(trained, model, background, terminal).run()
        else:
            _serve(model, Path(trained.recipe.model or source).name, port, background, show)


def _serve(
    model: LoadedModel, name: str, port: int, background: BackgroundLoop, show: Callable[[str], None]
) -> None:
    endpoint = ModelServer(name, ClientAccount(model, LRUCache(_STORED_ITEMS), LRUCache(REMEMBERED_REPLIES)))
    try:
        background.run(endpoint.start(port))
    except OSError as error:
        raise BadInput(f"--port: {port} cannot be used: {error.strerror}") from None
    earlier_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        show(f"Serving {name} at {endpoint.url}/v1 for any API key. Press Ctrl-C to stop.")
        _serve_until_interrupted(background)
    finally:
        signal.signal(signal.SIGTERM, earlier_handler)
        background.run(endpoint.close())
        show(
            f"Replies: {model.replies}. Prompt tokens: {model.prompt_tokens}. "
            f"Completion tokens: {model.completion_tokens}."
        )


def _serve_until_interrupted(background: BackgroundLoop) -> None:
    background.run(asyncio.Event().wait())  # The model's passes run on this thread while it waits.


class _TerminalChat:
    """Runs the recipe's own tools. For an environment's or an agent's, the user types the result."""

    def __init__(
        self, trained: TrainedModel, model: LoadedModel, background: BackgroundLoop, terminal: Terminal
    ) -> None:
        self._model, self._background, self._terminal = model, background, terminal
        self._recipe = recipe = trained.recipe
        named = [tool for tool in recipe.tools if not str(tool).startswith(PYTHON_OBJECT)]
        self._runnable = find_tools(named, recipe.sandbox)
        schemas = [*trained.tools, *(tool.schema for tool in self._runnable)]
        self._tools = list({schema["function"]["name"]: schema for schema in schemas}.values())
        self._opening = trained.opening
        self._messages = list(self._opening)

    def run(self) -> None:
        for message in self._opening[:1]:
            self._terminal.say(f"{message['role']}: {message['content']}")
        if self._tools:
            self._terminal.say(f"tools: {', '.join(tool['function']['name'] for tool in self._tools)}")
        self._terminal.say("An empty line begins a new conversation. Press Ctrl-D to leave.")
        with contextlib.suppress(EOFError):
            while True:
                text = _read_line("> ")
                if not text.strip():
                    self._messages = list(self._opening)
                    continue
                before = len(self._messages)
                self._messages.append({"role": "user", "content": text})
                try:
                    self._answer()
                except Refusal as refusal:
                    del self._messages[before:]
                    self._terminal.warn(str(refusal))

    def _answer(self) -> None:
        for _ in range(max(self._recipe.max_turns, 2)):
            result = self._background.run(self._model.complete(ModelCall(list(self._messages), self._tools)))
            calls = [{key: call[key] for key in ("type", "function")} for call in result.tool_calls]
            self._messages.append(assistant_message(result.text, result.reasoning, calls))
            self._show(result)
            if not calls:
                return
            self._messages += [self._result_of(call) for call in calls]
        self._terminal.warn("The model is still calling tools after rollout.max_turns replies.")

    def _show(self, result: ModelResult) -> None:
        if result.reasoning:
            self._terminal.say(f"reasoning: {result.reasoning}")
        if result.text or not result.tool_calls:
            print(printable(result.text), flush=True)
        if result.finish == "length":
            self._terminal.warn("The reply was cut off. For longer ones, add rollout.max_tokens=N.")

    def _result_of(self, call: Json) -> Message:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        print(printable(f"{name}({json.dumps(arguments, ensure_ascii=False)})"), flush=True)
        if all(tool.name != name for tool in self._runnable):
            return {"role": "tool", "name": name, "content": _read_line("result> ")}
        message = self._background.run(self._run_tool(call))
        print(printable(f"result: {message['content']}"), flush=True)
        return message

    async def _run_tool(self, call: Json) -> Message:
        env = ChatEnv(SingleTurnEnv, self._runnable, self._recipe.rollout.timeout)
        try:
            await env.reset(Task("the chat", self._messages))
            return (await env.step({"tool_calls": [call]})).observation[0]
        finally:
            await env.close()


def _read_line(prompt: str) -> str:
    return input(prompt if sys.stdin.isatty() else "")
