"""Plays episodes against a sampler that says what a script tells it to."""

import asyncio

import numpy as np

from sapwood.chat.template import Template
from sapwood.engines.base import Generation
from sapwood.envs.catalog import env_maker, find_tools
from sapwood.episode import Task
from sapwood.rewards.scorer import Scorer
from sapwood.rollout.chat import ChatSetup
from sapwood.rollout.config import RolloutConfig
from sapwood.rollout.env_agent import EnvAgent
from sapwood.rollout.player import Player, Timers
from sapwood.runs.ledger import Ledger
from sapwood.sandbox import SandboxConfig
from support import tiny

WITH_TOOLS = (
    "{% if tools %}<|start|>system\n{{ tools | tojson }}<|end|>\n{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor "
    "%}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# An outside agent whose second call has another system message, so that its episodes have two branches.
AGENT = """
import httpx

def run(task, model):
    def say(*texts):
        roles = ["system", "user", "assistant", "user"]
        body = {"messages": [{"role": role, "content": text} for role, text in zip(roles, texts)]}
        url, key = model.base_url + "/chat/completions", {"x-api-key": model.api_key}
        (choice,) = httpx.post(url, json=body, headers=key, verify=False, timeout=120).json()["choices"]
        return choice["message"]["content"]

    first = say("Be kind.", task.prompt * 20)
    return say("Be kind, now.", task.prompt * 20, first, "Again.")
"""


class ScriptedSampler:
    """Each line is text, which gets an end token, or ids. The last line repeats."""

    forward_passes = 0

    def __init__(self, words, script):
        self.words, self.script = words, script
        self.batches, self.turn_of = [], {}

    def submit(self, requests, fresh=False):
        self.batches.append(requests)
        return [asyncio.ensure_future(self.answer(request)) for request in requests]

    async def answer(self, request):
        turn = self.words.decode(request.prompt).lower().count("assistant") - 1
        line = self.script[min(max(turn, 0), len(self.script) - 1)]
        ids = (
            [*self.words.encode(line, add_special_tokens=False), tiny.END] if isinstance(line, str) else line
        )
        kept = np.array(ids[: request.max_tokens], np.int32)
        return Generation(
            kept, -np.ones(len(kept), np.float32), np.zeros(len(kept), np.int32), len(kept) == len(ids)
        )


def chat_for(template=tiny.CHATML, adds_bos=False, use_template=True, **rollout):
    config = RolloutConfig(**{"context": 4096, "max_tokens": 200, "max_turns": 5, **rollout})
    return ChatSetup(
        Template(tiny.tokenizer(template, adds_bos), [tiny.END], config.template_options),
        config,
        use_template,
    )


class Stage:
    def __init__(self, script, tools=(), env=None, rewards=None, env_options=None, **options):
        self.chat, self.notices, self.ledger = chat_for(**options), [], Ledger()
        self.sampler = ScriptedSampler(self.chat.template.tokenizer, script)
        self.scorer = Scorer(rewards or {}, sandbox=SandboxConfig(), ledger=self.ledger, turns=8)
        new_env = env_maker(
            env, env_options or {}, find_tools(tools, SandboxConfig(seconds=1)), self.chat.config.timeout
        )
        agent = EnvAgent(new_env, self.chat.config.max_turns)
        self.player = Player(
            self.chat.config, agent, self.chat, self.sampler, self.ledger, self.notices.append
        )

    def playing(self, task=None, attempts=1):
        return self.player.play([task or Task("row 1", "Q")], attempts, self.scorer, Timers())

    def play(self, task=None, attempts=1):
        return asyncio.run(self.playing(task, attempts))[0].episodes


def play(script, task=None, **options):
    return Stage(script, **options).play(task)[0]


def context_of(turn):
    return turn.payload["context"].tolist()
