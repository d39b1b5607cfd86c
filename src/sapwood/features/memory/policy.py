"""The memory policy: a causal model that sees one interaction at a time, and keeps earlier ones in slots."""

import copy
import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sapwood.episode import Episode
from sapwood.errors import BadInput, RunFailed
from sapwood.features.memory.config import BLANK
from sapwood.features.memory.files import (
    KINDS,
    SETTINGS,
    Memory,
    load_memory_weights,
    read_settings,
    save_memory_weights,
)
from sapwood.features.memory.layers import Shape
from sapwood.features.memory.replay import MemoryState, Replay, padded
from sapwood.models.base import MicroBatch
from sapwood.models.files import ModelFiles
from sapwood.models.loading import blocks
from sapwood.models.policy import CausalPolicy
from sapwood.models.rotary import readings
from sapwood.models.scoring import PackedInputs, ScoringNetwork
from sapwood.utils.pretrained import model_folder


@dataclass(frozen=True)
class _MemoryInputs(PackedInputs):
    """A micro-batch's padded rows, with the plan of the writes that produce the memories they read."""

    replay: Replay
    states: list[MemoryState]  # The memory that each row reads.
    prompts: list[tuple[int, ...]]  # The start of each row, without its completion.


class MemoryNetwork(ScoringNetwork):
    """A language model that reads from memory slots after some of its blocks."""

    memory: Memory

    def add_slots(self, shape: Shape, seed: int) -> None:
        """Adds an untrained writer and readers."""
        self.use_plain_batches("each conversation reads its own memory")
        layers = blocks(self.model)
        if shape.reads > len(layers):
            raise BadInput(f"memory.reads: the model has only {len(layers)} blocks for a read to follow")
        self._blocks = list(layers)
        table = self.model.get_input_embeddings().weight
        hidden_width = self.model.config.get_text_config().hidden_size
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.memory = KINDS[shape.kind](shape, table, hidden_width).to(self.device)

    def remember(self, replay: Replay, states: Sequence[MemoryState]) -> Tensor:
        """Runs the replay's writes, and returns the memory at each of `states`."""
        return replay.run(self.memory, self.model.get_input_embeddings(), states, self.device)

    def reading(self, memory: Tensor, prompts: Sequence[Any]) -> AbstractContextManager[None]:
        """Returns a context in which each row of a forward pass reads its own row of `memory`.

        `prompts` has the token ids of each row's prompt.
        """
        return self.memory.reading(self.model.get_input_embeddings(), self._blocks, memory, prompts)

    def hidden(self, inputs: PackedInputs, layout: Any) -> Tensor:
        assert isinstance(inputs, _MemoryInputs)
        with self.reading(self.remember(inputs.replay, inputs.states), inputs.prompts):
            return super().hidden(inputs, layout)


def written(payload: Mapping[str, np.ndarray]) -> list[list[int]]:
    """Returns the token ids of each interaction that was written to memory since the previous turn."""
    ids = payload.get("written", BLANK).tolist()
    ends = payload.get("ends", BLANK).tolist()
    return [ids[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def _token_count(episode: Episode) -> int:
    """Counts the tokens that scoring the episode reads: its contexts, its writes and its completions."""
    return sum(
        len(turn.payload["context"]) + len(turn.payload.get("written", ())) + len(turn.decisions)
        for turn in episode.turns
    )


class MemoryPolicy(CausalPolicy):
    """A causal policy with memory slots.

    Each episode is replayed from the memory that it began with, so gradients reach every write.
    """

    model: MemoryNetwork
    network = MemoryNetwork

    def __init__(
        self,
        files: ModelFiles,
        device: torch.device,
        *,
        shape: Mapping[str, Any],
        chat: Mapping[str, Any],
        seed: int = 0,
        **settings: Any,
    ) -> None:
        """Loads the model and adds slots of that `shape`, or the slots saved with the model or its adapter.

        `chat` holds the settings that the export needs in order to hold a conversation.
        """
        super().__init__(files, device, seed=seed, **settings)
        self.why_no_tree = None
        self._chat = chat
        saved = self._find_saved_slots()
        if saved:
            actual_shape, _ = read_settings(saved)
        else:
            block_count = len(blocks(self.model.model)) or 1
            usual = KINDS[shape.get("kind", "gated")].default_shape
            actual_shape = usual._replace(reads=min(usual.reads, block_count))._replace(**shape)
        for key, value in shape.items():
            if value != getattr(actual_shape, key):
                raise BadInput(f"memory.{key}: {saved} has {getattr(actual_shape, key)}; leave it out")
        self.model.add_slots(actual_shape, seed)
        if saved:
            load_memory_weights(self.model.memory, saved)

    def add_critic(self, name: str | None, seed: int) -> None:
        """A separate critic gets its own writer and readers, so that its errors never move the policy."""
        super().add_critic(name, seed)
        body = self.model.critic.body if self.model.critic else None
        if isinstance(body, MemoryNetwork):
            shape = self.model.memory.shape
            body.add_slots(shape._replace(reads=min(shape.reads, len(blocks(body.model)) or 1)), seed)

    def _find_saved_slots(self) -> Path | None:
        """Returns the folder of the LoRA adapter, or else of the model, if it holds trained slots."""
        names = [self.files.name]
        if self._lora and self._lora.adapter:
            names.insert(0, self._lora.adapter)
        for name in names:
            folder = model_folder(name, "model", weights=True)
            if (folder / SETTINGS).exists():
                return folder
        return None

    def pack(self, episodes: Sequence[Episode], shares: int = 1) -> list[MicroBatch]:
        """Cuts the episodes, in their order, into micro-batches with about equal numbers of tokens."""
        sizes = [_token_count(episode) for episode in episodes]
        batch_count = max(shares, math.ceil(sum(sizes) / self.pack_tokens))
        tokens_before = np.cumsum(sizes) - sizes
        batch_of = tokens_before * batch_count // sum(sizes)
        return [
            self._replayed_batch(episodes, np.flatnonzero(batch_of == batch).tolist())
            for batch in np.unique(batch_of)
        ]

    def _replayed_batch(self, episodes: Sequence[Episode], members: list[int]) -> MicroBatch:
        """Builds one micro-batch, with a row for each distinct pair of a memory and a token sequence."""
        replay = Replay()
        rows: dict[tuple[MemoryState, int, tuple[int, ...]], int] = {}
        # These three have one entry for each action token.
        row_of: list[int] = []
        column_of: list[int] = []
        chosen: list[int] = []
        episode_ends = []
        for index in members:
            for turn_number, turn in enumerate(episodes[index].turns):
                # A later turn can start afresh too, since a DPO pair is two conversations in one episode.
                if turn_number == 0 or "memory" in turn.payload:
                    state = replay.start(turn.payload.get("memory", BLANK))
                state = replay.write(state, written(turn.payload))
                prompt = turn.payload["context"]
                for path, count in readings(prompt, turn.decisions, self.model.rope_switch):
                    row = rows.setdefault((state, len(prompt), tuple(path.tolist())), len(rows))
                    row_of += [row] * count
                    column_of += range(len(path) - count, len(path))
                chosen += turn.decisions.tolist()
            episode_ends.append(len(chosen))
        tokens = padded([row_tokens for _, _, row_tokens in rows])
        slots = np.array(row_of) * tokens.shape[1] + np.array(column_of)
        inputs = _MemoryInputs(
            tokens=tokens,
            branches=None,
            slots=slots,
            chosen=np.array(chosen),
            value_slots=np.insert(slots, episode_ends, -1),
            replay=replay,
            states=[state for state, _, _ in rows],
            prompts=[row_tokens[:length] for _, length, row_tokens in rows],
        )
        return MicroBatch(members, tokens.size + replay.size, inputs)

    def export(self, folder: Path, adapter: bool = False, prove: bool = True, bfloat16: bool = False) -> None:
        """Writes the model or adapter, and the memory's writer and readers beside it."""
        super().export(folder, adapter, prove, bfloat16)
        live = self.model.memory
        save_memory_weights(live, folder, self._chat)
        if prove:
            loaded = copy.deepcopy(live)
            load_memory_weights(loaded, folder)
            if not all(map(torch.equal, live.state_dict().values(), loaded.state_dict().values())):
                raise RunFailed("the export's memory differs from the live policy's")
