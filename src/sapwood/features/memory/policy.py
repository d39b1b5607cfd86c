"""A causal model that sees one interaction at a time, and has the rest in its slots."""

import copy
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
from sapwood.features.memory.files import SETTINGS, fill_slots, read_settings, write_slots
from sapwood.features.memory.replay import Replay, State, padded
from sapwood.features.memory.slots import Shape, Slots
from sapwood.models.base import MicroBatch
from sapwood.models.files import ModelFiles
from sapwood.models.loading import blocks
from sapwood.models.policy import CausalPolicy, PackedInputs, ScoringNetwork
from sapwood.models.rotary import readings
from sapwood.utils.pretrained import locate


@dataclass(frozen=True)
class _Replayed(PackedInputs):
    replay: Replay
    states: list[State]  # what each row reads


class MemoryNetwork(ScoringNetwork):
    memory: Slots

    def add_slots(self, shape: Shape) -> None:
        self.use_plain_batches("each conversation reads its own memory")
        layers = blocks(self.model)
        if shape.reads > len(layers):
            raise BadInput(f"memory.reads: the model has only {len(layers)} blocks for a read to follow")
        self._read_after = [layers[n * len(layers) // shape.reads] for n in range(shape.reads)]
        embedding_width = self.model.get_input_embeddings().weight.shape[1]
        hidden_width = self.model.config.get_text_config().hidden_size
        self.memory = Slots(shape, embedding_width, hidden_width).to(self.device)

    def remember(self, replay: Replay, states: Sequence[State]) -> Tensor:
        return replay.run(self.memory, self.model.get_input_embeddings(), states, self.device)

    def reading(self, memory: Tensor) -> AbstractContextManager[None]:
        return self.memory.reading(self.model.get_input_embeddings(), self._read_after, memory)

    def hidden(self, inputs: PackedInputs, layout: Any) -> Tensor:
        assert isinstance(inputs, _Replayed)
        with self.reading(self.remember(inputs.replay, inputs.states)):
            return super().hidden(inputs, layout)


def written(payload: Mapping[str, np.ndarray]) -> list[list[int]]:
    """The interactions that were written since the turn before."""
    ids, ends = (payload.get(key, BLANK).tolist() for key in ("written", "ends"))
    return [ids[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def _cost(episode: Episode) -> int:
    payloads = [(turn.payload, len(turn.decisions)) for turn in episode.turns]
    return sum(len(own["context"]) + len(own.get("written", ())) + decided for own, decided in payloads)


class MemoryPolicy(CausalPolicy):
    """Each episode is replayed from the memory that it began with, so gradients reach every write."""

    model: MemoryNetwork
    network = MemoryNetwork

    def __init__(
        self,
        files: ModelFiles,
        device: torch.device,
        *,
        shape: Mapping[str, int],
        chat: Mapping[str, Any],
        seed: int = 0,
        **settings: Any,
    ) -> None:
        """`chat` is kept for the export. A model or LoRA adapter that has slots already brings its own."""
        super().__init__(files, device, seed=seed, **settings)
        self.no_tree, self._chat = None, chat
        names = filter(None, (self._lora.adapter if self._lora else None, files.name))
        folders = (locate(name, "model", weights=True) for name in names)
        saved = next((folder for folder in folders if (folder / SETTINGS).exists()), None)
        usual = Shape(reads=min(Shape().reads, len(blocks(self.model.model)) or 1))
        own = read_settings(saved)[0] if saved else usual._replace(**shape)
        for key, value in shape.items():
            if value != getattr(own, key):
                raise BadInput(f"memory.{key}: {saved} has {getattr(own, key)}; leave it out")
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.model.add_slots(own)
        if saved:
            fill_slots(self.model.memory, saved)

    def pack(self, episodes: Sequence[Episode], shares: int = 1) -> list[MicroBatch]:
        costs = [*map(_cost, episodes)]
        count = max(shares, -(-sum(costs) // self.pack_tokens))
        places = (np.cumsum(costs) - costs) * count // sum(costs)
        return [self._pack(episodes, np.flatnonzero(places == place).tolist()) for place in np.unique(places)]

    def _pack(self, episodes: Sequence[Episode], members: list[int]) -> MicroBatch:
        replay = Replay()
        rows: dict[tuple[State, tuple[int, ...]], int] = {}
        column_of: list[int] = []
        row_of, chosen, ends = [], [], []
        for index in members:
            for at, turn in enumerate(episodes[index].turns):
                if not at or "memory" in turn.payload:  # a pair for DPO is two conversations in one episode
                    state = replay.start(turn.payload.get("memory", BLANK))
                state = replay.write(state, written(turn.payload))
                for path, count in readings(turn.payload["context"], turn.decisions, self.model.rope_switch):
                    row_of += [rows.setdefault((state, tuple(path.tolist())), len(rows))] * count
                    column_of += range(len(path) - count, len(path))
                chosen += turn.decisions.tolist()
            ends.append(len(chosen))
        tokens = padded([row for _, row in rows])
        slots = np.array(row_of) * tokens.shape[1] + np.array(column_of)
        states = [state for state, _ in rows]
        inputs = _Replayed(tokens, None, slots, np.array(chosen), np.insert(slots, ends, -1), replay, states)
        return MicroBatch(members, tokens.size + replay.size, inputs)

    def export(self, folder: Path, adapter: bool = False, prove: bool = True) -> None:
        super().export(folder, adapter, prove)
        write_slots(live := self.model.memory, folder, self._chat)
        if prove:
            fill_slots(loaded := copy.deepcopy(live), folder)
            if not all(map(torch.equal, live.parameters(), loaded.parameters())):
                raise RunFailed("the export's memory differs from the live policy's")
