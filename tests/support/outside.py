"""Plays episodes with an outside agent, against a sampler that recites given replies."""

from contextlib import ExitStack
from types import SimpleNamespace

import anthropic
import httpx
import openai

from sapwood.data.tasks import DataConfig
from sapwood.episode import Task
from sapwood.rewards.scorer import Scorer
from sapwood.rollout.outside.opening import open_program, start_agent
from sapwood.rollout.player import Player, Timers
from sapwood.runs.ledger import Ledger
from sapwood.sandbox import SandboxConfig
from sapwood.utils.background import BackgroundLoop
from support import templates

END = "<|im_end|>"
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
ADD = {"name": "add", "description": "Adds.", "parameters": PARAMETERS}
TIMES = {"name": "times", "description": "Multiplies.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": function} for function in (ADD, TIMES)]
QUESTION = [{"role": "user", "content": "Which way?"}]


def chat_of(family="qwen2_5", **rollout):
    return templates.chat_of(templates.tokenizer_for(templates.source_of(family)), **rollout)


def call_text(name="add", arguments='{"b":2,  "a":1}'):
    """Its spacing is not the template's, so a context shows whether it was rendered again."""
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def openai_client(model, **options):
    """It raises if a response does not fit the SDK's own types."""
    return openai.OpenAI(
        base_url=model.base_url, api_key=model.api_key, _strict_response_validation=True, **options
    )


def anthropic_client(model):
    return anthropic.Anthropic(
        base_url=model.base_url, api_key=model.api_key, _strict_response_validation=True
    )


def post(model, body, route="/chat/completions", **headers):
    headers = {"authorization": f"Bearer {model.api_key}"} | headers
    return httpx.post(model.base_url + route, json=body, headers=headers, verify=False, timeout=120)


def say(model, messages=QUESTION, **fields):
    response = post(model, {"messages": messages, **fields})
    response.raise_for_status()
    return response.json()["choices"][0]["message"]


def play_group(agent, replies, chat=None, task=None, size=1, rewards=None, answer_column=None):
    chat, background, ledger = chat or chat_of(), BackgroundLoop(), Ledger()
    recipe = SimpleNamespace(agent=agent, model="a/tiny", data=DataConfig(answer=answer_column))
    with ExitStack() as stack:
        stack.callback(background.close)
        started = start_agent(open_program(recipe, stack), chat, recipe, background, stack)
        sampler = templates.Reciter(chat.template.tokenizer, replies)
        player = Player(chat.config, started, chat, sampler, ledger, print)
        scorer = Scorer(rewards or {}, sandbox=SandboxConfig(), ledger=ledger)
        tasks = task if isinstance(task, list) else [task or Task("row 1", "Which way?")]
        groups = background.run(player.play(tasks, size, scorer, Timers()))
    return [episode for group in groups for episode in group.episodes]


def play(agent, replies, **options):
    """An assertion that fails inside the agent fails the test."""
    (episode,) = play_group(agent, replies, **options)
    assert "error" not in episode.notes and "agent" not in episode.notes, episode.notes
    return episode


def context(turn, chat=None):
    return (chat or chat_of()).template.decode(turn.payload["context"].tolist(), True)


def continues_from_ids(earlier, later):
    known = [*earlier.payload["context"], *earlier.decisions]
    return later.payload["context"].tolist()[: len(known)] == known
