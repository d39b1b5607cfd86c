"""The built-in engine for models with recurrent layers, which have a state that cannot be rolled back."""

import math
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np
import torch
from torch import Tensor

from sapwood.engines.decoding import SequenceState, extend
from sapwood.engines.model_runner import ModelRunner
from sapwood.models.attention import Layout, Store
from sapwood.models.recurrent import Scan, State, TreeScan, decode, with_scan
from sapwood.models.tree import Branch, Tree, sort_key
from sapwood.utils.transfer import to_device

_PREFILL_TOKENS = 2048  # A forward pass reads about this many prompt tokens.


class _KeyPool:
    """The keys and values of the attention layers. A slot is free once no path holds it."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._holders = np.zeros(0, np.int64)
        self._free: list[int] = []
        self._layers: dict[tuple[int, int], Tensor] = {}

    @property
    def room(self) -> int:
        return self.capacity - len(self._holders) + len(self._free)

    def take(self, wanted: int) -> np.ndarray:
        """Returns free slots, each held once."""
        size = len(self._holders)
        if wanted > len(self._free):
            grown = max(size + wanted - len(self._free), min(self.capacity, (size + wanted) * 3 // 2))
            self._free[:0] = range(grown - 1, size - 1, -1)
            self._holders = np.pad(self._holders, (0, grown - size))
        slots = np.array([self._free.pop() for _ in range(wanted)], np.int64)
        self.hold(slots)
        return slots

    def hold(self, slots: np.ndarray) -> None:
        self._holders[slots] += 1

    def release(self, slots: np.ndarray) -> None:
        self._holders[slots] -= 1
        self._free += slots[self._holders[slots] == 0][::-1].tolist()

    def writer(self, slots: Tensor) -> Store:
        """Returns the store of one forward pass, which writes each layer's keys and values to `slots`."""
        layers = count()

        def write(name: tuple[int, int], new: Tensor) -> Tensor:
            pool = self._layers.get(name, new[:0])
            if missing := len(self._holders) - len(pool):
                pool = self._layers[name] = torch.cat([pool, new.new_zeros((missing, *new.shape[1:]))])
            return pool.index_copy_(0, slots, new)

        def store(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            layer = next(layers)
            return write((layer, 0), key), write((layer, 1), value)

        return store


@dataclass(frozen=True)
class _Prefix:
    """All that the model has made of some tokens, from which a sequence that starts with them can go on."""

    slots: np.ndarray
    state: State
    hidden: Tensor  # Of the last token.


class HybridEngine:
    """Generates sequences of any lengths in one batch. Each has a row of state, and they share their keys.

    A forward pass either reads waiting prompts, as a prefix tree, or decodes one token of every sequence. The
    states at the ends of the latest prompts and completions are kept, for later rollouts and later turns.

    `cache_tokens` gives the cache's size, when it begins to fill. A state counts as the tokens whose keys and
    values would take as much memory.
    """

    def __init__(self, runner: ModelRunner, max_batch: int, cache_tokens: Callable[[], int]) -> None:
        self.runner = runner
        self.max_batch = max_batch
        self.waiting: deque[SequenceState] = deque()
        # Each running sequence maps to the slots of all its tokens but the last, in the order of the rows.
        self.running: dict[SequenceState, np.ndarray] = {}
        self.tokens_computed = 0
        self._cache_tokens = cache_tokens
        token_bytes = runner.network.cache_width * runner.dtype.itemsize
        self._state_tokens = math.ceil(runner.network.state_bytes / token_bytes)
        self._pool = _KeyPool(0)
        self._state: State = {}
        self._prefixes: dict[bytes, _Prefix] = {}  # By their tokens, oldest first.

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def clear_cache(self) -> None:
        """Frees all keys and states. Unfinished sequences keep their tokens, and go back to be read again."""
        self.waiting.extendleft(reversed(self.running))
        self.running.clear()
        self._pool = _KeyPool(0)
        self._state = {}
        self._prefixes = {}

    def step(self, version: int) -> list[SequenceState]:
        """Runs one forward pass, which adds a token to some sequences, and returns those that finish."""
        self._pool.capacity = self._pool.capacity or self._cache_tokens()
        with self.runner.computing():
            if admitted := self._admit():
                sequences = list(admitted)
                hidden, rows = self._prefill(admitted)
                logits = self.runner.network.head(hidden)[rows]
                hidden = hidden[rows]
            else:
                hidden = self._decode()
                sequences = list(self.running)
                logits = self.runner.network.head(hidden)
            extend(sequences, logits, version)
            first_row = len(self.running) - len(sequences)
            for index, sequence in enumerate(sequences):
                if sequence.done and self.runner.network.resumes_state:
                    state = {key: part[first_row + index, None].clone() for key, part in self._state.items()}
                    prefix = _Prefix(self.running[sequence], state, hidden[index].clone())
                    self._keep(sort_key(np.array(sequence.tokens[:-1])), prefix)
            done = [sequence for sequence in sequences if sequence.done]
            self._remove(done)
        return done

    def _admit(self) -> dict[SequenceState, bytes]:
        """Takes the waiting sequences that fit in the next pass, each with its longest kept prefix."""
        admitted: dict[SequenceState, bytes] = {}
        origins: dict[bytes, bytes] = {}
        new_tokens = 0
        while self.waiting and len(self.running) + len(admitted) < self.max_batch:
            name = sort_key(np.array(self.waiting[0].tokens))
            if name not in origins:
                origin = self._longest_prefix(name)
                added = len(self.waiting[0].tokens) - len(self._slots_of(origin))
                if admitted and added and new_tokens + added > _PREFILL_TOKENS:
                    break
                origins[name] = origin
                new_tokens += added
            # There must be room to decode as well, or the sequence would be sent back at once.
            rows = len(self.running) + len(admitted)
            new_states = len(admitted) + 1 + len(origins)
            wanted = new_tokens + rows + 1 + new_states * self._state_tokens
            if not self._make_room(wanted, set(origins.values())) and rows:
                break
            admitted[self.waiting.popleft()] = origins[name]
        return admitted

    def _longest_prefix(self, name: bytes) -> bytes:
        if name in self._prefixes:
            return name
        usable = self._prefixes if self.runner.network.resumes_state else ()
        return max(filter(name.startswith, usable), key=len, default=b"")

    def _slots_of(self, name: bytes) -> np.ndarray:
        return self._prefixes[name].slots if name else np.zeros(0, np.int64)

    def _prefill(self, admitted: dict[SequenceState, bytes]) -> tuple[Tensor, list[int]]:
        """Starts these sequences. Returns the distinct last hidden states, and the row of each sequence."""
        names = {sequence: sort_key(np.array(sequence.tokens)) for sequence in admitted}
        unread: dict[bytes, dict[bytes, np.ndarray]] = defaultdict(dict)
        for sequence, origin in admitted.items():
            if origin != names[sequence]:
                unread[origin][names[sequence]] = np.array(sequence.tokens[len(self._slots_of(origin)) :])
        new, taken = self._read(unread) if unread else ({}, np.zeros(0, np.int64))
        prefixes = {name: new.get(name) or self._prefixes[name] for name in names.values()}
        states = [self._state] if self.running else []
        for sequence, name in names.items():
            self.running[sequence] = prefixes[name].slots
            self._pool.hold(prefixes[name].slots)
            states.append(prefixes[name].state)
        for key in states[-1]:  # One tensor at a time, so that the batch's state is never in memory twice.
            self._state[key] = torch.cat([state[key] for state in states])
        for name, prefix in new.items():
            self._keep(name, prefix)
        self._pool.release(taken)
        rows = {name: row for row, name in enumerate(prefixes)}
        return torch.stack([prefix.hidden for prefix in prefixes.values()]), [rows[n] for n in names.values()]

    def _read(self, unread: dict[bytes, dict[bytes, np.ndarray]]) -> tuple[dict[bytes, _Prefix], np.ndarray]:
        """Computes the tokens that follow each kept prefix. Returns the new prefixes, and the slots taken."""
        tokens, taken, branches = [], [], []
        paths: dict[bytes, np.ndarray] = {}
        last_rows = []
        size = 0
        for origin, continuations in unread.items():
            tree = Tree.grow(list(continuations.values()))
            known, slots = self._slots_of(origin), self._pool.take(len(tree.tokens))
            for branch in tree.branches:
                path = np.concatenate([known, slots[branch.slots]])
                branches.append(Branch(path, len(known) + branch.start))
            for name, indices in zip(continuations, tree.slots, strict=True):
                paths[name] = np.concatenate([known, slots[indices]])
                last_rows.append(size + int(indices[-1]))
            tokens.append(tree.tokens)
            taken.append(slots)
            size += len(slots)
        states = {
            int(self._slots_of(origin)[-1]): self._prefixes[origin].state for origin in unread if origin
        }
        ends = [int(path[-1]) for path in paths.values()]
        scan = TreeScan(branches, self.runner.device, self.runner.network.resumes_state, states, ends)
        hidden = self._forward(np.concatenate(tokens), np.concatenate(taken), branches, scan)[last_rows]
        prefixes = map(_Prefix, paths.values(), [states[end] for end in ends], hidden)
        return dict(zip(paths, prefixes, strict=True)), np.concatenate(taken)

    def _decode(self) -> Tensor:
        """Computes the last token of each running sequence. If the cache is full, the newest ones wait."""
        while not self._make_room(len(self.running), set()) and len(self.running) > 1:
            self.waiting.appendleft(next(reversed(self.running)))
            self._remove([self.waiting[0]])
        slots = self._pool.take(len(self.running))
        for sequence, slot in zip(self.running, slots, strict=True):
            self.running[sequence] = np.append(self.running[sequence], slot)
        branches = [Branch(path, len(path) - 1) for path in self.running.values()]
        tokens = np.array([sequence.tokens[-1] for sequence in self.running])
        return self._forward(tokens, slots, branches, partial(decode, self._state))

    def _forward(self, tokens: np.ndarray, slots: np.ndarray, branches: list[Branch], scan: Scan) -> Tensor:
        device = self.runner.device
        layout = Layout(branches, device, self._pool.writer(to_device(slots, device)))
        self.tokens_computed += len(tokens)
        return self.runner.network.tree_body(tokens, with_scan(layout, scan))

    def _remove(self, sequences: list[SequenceState]) -> None:
        """Takes sequences out of the batch."""
        if not sequences:
            return
        rows = {sequence: row for row, sequence in enumerate(self.running)}
        for sequence in sequences:
            self._pool.release(self.running.pop(sequence))
        staying = torch.tensor(
            [rows[one] for one in self.running], dtype=torch.long, device=self.runner.device
        )
        for key, tensor in self._state.items():
            self._state[key] = tensor.index_select(0, staying)

    def _keep(self, name: bytes, prefix: _Prefix) -> None:
        """Keeps a prefix for later sequences. States are large, so no more are kept than a batch has."""
        if name not in self._prefixes:
            self._pool.hold(prefix.slots)
            self._prefixes[name] = prefix
        if len(self._prefixes) > self.max_batch:
            self._pool.release(self._prefixes.pop(next(iter(self._prefixes))).slots)

    def _make_room(self, tokens: int, needed: set[bytes]) -> bool:
        """Drops the oldest prefixes but `needed` until the tokens fit, and returns whether they do."""
        if tokens > self._room:
            for name in [name for name in self._prefixes if name not in needed]:
                self._pool.release(self._prefixes.pop(name).slots)
                if tokens <= self._room:
                    break
        return tokens <= self._room

    @property
    def _room(self) -> int:
        return self._pool.room - (len(self.running) + len(self._prefixes)) * self._state_tokens
