"""The chat templates that TRL ships, each with a byte tokenizer that has its family's special tokens."""

import asyncio
import importlib.util
import re
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from sapwood.chat.template import Template
from sapwood.engines.decoding import SequenceState
from sapwood.envs.catalog import env_maker, find_tools
from sapwood.episode import Task
from sapwood.rewards.scorer import Scorer
from sapwood.rollout.chat import ChatSetup
from sapwood.rollout.config import RolloutConfig
from sapwood.rollout.env_agent import EnvAgent
from sapwood.rollout.player import Player, Timers
from sapwood.runs.ledger import Ledger
from sapwood.sandbox import SandboxConfig

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))

_SPECIAL = re.compile(
    r'<\|[\w"]+\|?>|<\w+\|>|<\uff5c[^\uff5c<>]+\uff5c>|<(?:start|end)_of_\w+>|</?assistant>|\[/?[A-Z_]{4,}\]'
)


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer_for(source, special=()):
    """Its only end token is one that no template spells, so the others must be learned from the template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(sorted({"<bos>", "<eos>", *special, *_SPECIAL.findall(source)}))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<bos>", eos_token="<eos>", chat_template=source
    )


def chat_of(words, **rollout):
    config = RolloutConfig(**{"context": 32768, "max_tokens": 2000, "max_turns": 4, **rollout})
    return ChatSetup(Template(words, [words.eos_token_id], config.template_options), config)


class Reciter:
    """A sampler that says the given texts in turn, and stops each by the built-in sampler's rule."""

    forward_passes = 0

    def __init__(self, words, replies):
        self.words, self.replies = words, iter(replies)

    def submit(self, requests, fresh=False):
        return [asyncio.ensure_future(self.answer(request)) for request in requests]

    async def answer(self, request):
        draft = SequenceState(request, self.words.decode)
        for token in self.words.encode(next(self.replies), add_special_tokens=False):
            draft.add(token, -1.0, 0)
            if draft.done:
                break
        return draft.reply()


def play(chat, replies, task=None, tools=(), env=None, rewards=None):
    """A reply that has no end token counts as cut off."""
    ledger, sandbox = Ledger(), SandboxConfig()
    agent = EnvAgent(env_maker(env, {}, find_tools(tools, sandbox), 10), chat.config.max_turns)
    player = Player(chat.config, agent, chat, Reciter(chat.template.tokenizer, replies), ledger, print)
    scorer = Scorer(rewards or {}, sandbox=sandbox, ledger=ledger, turns=4)

    async def playing():
        try:
            return await player.play([task or Task("row 1", "Which way?")], 1, scorer, Timers())
        finally:
            await scorer.close()

    return asyncio.run(playing())[0].episodes[0]
