"""Loads a run's result, or any model, for `sapwood chat`, and answers calls to it outside training."""

import secrets
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cachetools import LRUCache

from sapwood.config.reading import read_recipe
from sapwood.config.recipe import Recipe
from sapwood.engines.base import Sampler
from sapwood.episode import Message
from sapwood.errors import BadInput
from sapwood.policies.base import make_spec
from sapwood.policies.causal import served_chat
from sapwood.rollout.chat import ChatSetup
from sapwood.rollout.endpoint.calls import ModelCall, ModelResult
from sapwood.rollout.endpoint.transcript import Transcript
from sapwood.runs.checkpoints import Checkpoints
from sapwood.runs.files import read_json, read_lines
from sapwood.runs.folder import RunFolder
from sapwood.runs.journal import recorded_tools
from sapwood.runs.terminal import Terminal
from sapwood.trainer.saved import subject_in_run
from sapwood.trainer.starting_model import SavedModel

REMEMBERED_REPLIES = 512  # A conversation whose last reply is older than these is rendered afresh.


@dataclass(frozen=True)
class TrainedModel:
    """A model, and what it was shown in training."""

    recipe: Recipe
    checkpoint: Path | None
    opening: list[Message]  # The system message and any examples.
    tools: list[Any]


def find_model(source: str, overrides: Sequence[str], terminal: Terminal) -> TrainedModel:
    """`source` is a run folder, one of its checkpoints, a model's folder or a name on the Hub."""
    saved = SavedModel.at(source)
    if saved is None:
        if source.endswith(".toml"):
            raise BadInput(f"{source}: is a recipe; name the run folder that it trained, or a model")
        recipe = read_recipe(None, [f"model={source}", *overrides])
        tools_file = Path(source, "tools.json")
        tools: Any = read_json(tools_file) if tools_file.is_file() else []
        return TrainedModel(recipe, None, recipe.data.opening, tools)
    subject = subject_in_run(saved.run, overrides, saved.checkpoint, terminal)
    checkpoint = None if subject.step is None else Checkpoints(saved.run).path(subject.step)
    opening = subject.recipe.data.opening or _recorded_system_message(saved.run)
    return TrainedModel(
        subject.recipe, checkpoint, opening, recorded_tools(RunFolder(saved.run), subject.stage)
    )


def _recorded_system_message(run: Path) -> list[Message]:
    """Returns the system message that an agent or the rows gave, if all of the last step had the same."""
    files = sorted(run.glob("episodes/train-*.jsonl"))
    episodes = read_lines(files[-1]) if files else []
    firsts = [episode["turns"][0]["observation"][0] for episode in episodes if episode["turns"]]
    is_shared = firsts and firsts[0]["role"] == "system" and all(first == firsts[0] for first in firsts)
    return firsts[:1] if is_shared else []


class LoadedModel:
    """Answers calls as training did, by continuing from the sampled tokens. It implements `ModelBackend`."""

    def __init__(self, model: TrainedModel, stack: ExitStack) -> None:
        from sapwood.policies.learners import load_policy  # This imports torch.

        spec = make_spec(model.recipe)
        self.chat: ChatSetup = served_chat(spec, "`sapwood chat`")
        self._temperature = model.recipe.eval_temperature
        self._sampler: Sampler = spec.sampler(load_policy(spec, model.checkpoint), overlap=False)
        stack.callback(self._sampler.close)
        self._transcript = Transcript(self.chat, LRUCache(REMEMBERED_REPLIES))
        self.replies = self.prompt_tokens = self.completion_tokens = 0

    async def complete(self, call: ModelCall) -> ModelResult:
        opened = self._transcript.open(call)
        temperature = self._temperature if call.temperature is None else call.temperature
        max_tokens = call.max_tokens or self.chat.max_turn_tokens
        request = self._transcript.request(opened, max_tokens, temperature, secrets.randbits(32))
        (future,) = self._sampler.submit([request])
        reply = await future
        self.replies += 1
        self.prompt_tokens += len(request.prompt)
        self.completion_tokens += len(reply.tokens)
        turn = opened.conversation.take(opened.observation, request, reply)
        return self._transcript.close(opened, turn, reply.stopped, secrets.token_hex(8))[1]
