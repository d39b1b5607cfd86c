"""Runs recurrent layers (linear attention, state spaces, short convolutions) on a flattened prefix tree.

Such a layer, called a mixer, has a state in place of keys. The tree is cut at its forks into runs of tokens,
and the mixer's own code reads each run from the state that the run before it left. Its projections need no
state, so they run once, on the whole tree.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from sapwood.models.attention import Layout
from sapwood.models.multimodal import language_model
from sapwood.models.tree import Branch
from sapwood.utils.transfer import to_device

START = -1  # The slot before a sequence's first token, at which there is no state.

# A shorter run is read again by each run that follows it, which is cheaper than a call of its own.
_SHORTEST_RUN = 4
_CHUNK_TOKENS = 64

# Maps a layer's index, a kind of state and its number to a tensor with a row for each sequence.
State = dict[tuple[int, str, int], Tensor]
# Computes a mixer's output for the tokens of one forward pass. Both tensors are [tokens, width].
Scan = Callable[[Any, Tensor], Tensor]

_scans: WeakKeyDictionary[Layout, Scan] = WeakKeyDictionary()


class _StateCache:
    """Stands in for transformers' cache in one call of a mixer.

    That cache overwrites its tensors. This one replaces them, so gradients flow through the state.
    """

    def __init__(self, state: State, layer: int) -> None:
        self.state = state
        self._layer = layer

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> None:
        """Returns nothing, which keeps the mixer from the convolution that works in place."""

    def update_conv_state(
        self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int
    ) -> Tensor:
        """Returns the convolution's inputs with the previous ones before them, and keeps the last few."""
        key = layer_idx, "conv", state_idx
        previous = self.state.get(key)
        if previous is None:
            previous = inputs.new_zeros((*inputs.shape[:-1], conv_kernel_size - 1))
        joined = torch.cat([previous, inputs], -1)
        self.state[key] = joined[..., inputs.shape[-1] :].contiguous()
        return joined

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.state.get((layer_idx, "recurrent", state_idx))

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        self.state[layer_idx, "recurrent", state_idx] = state
        return state

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0

    def has_previous_state(self, layer_idx: int, state_idx: int = 0) -> bool:
        return (layer_idx, "conv", state_idx) in self.state

    @property
    def layers(self) -> dict[int, SimpleNamespace]:
        """The states as earlier releases of transformers read them."""
        index = self._layer
        states = [self.get_recurrent_state(index)]
        return {index: SimpleNamespace(record_past=True, conv_states=[None], recurrent_states=states)}


def _call(mixer: Any, rows: Tensor, state: State, **options: Any) -> Tensor:
    """Runs the mixer's own code on [rows, tokens, width], and moves `state` on to the end of the rows."""
    return type(mixer).forward(mixer, rows, _StateCache(state, mixer.layer_idx), **options)


def _stack(states: Sequence[State], layer: int) -> State:
    """Returns one layer's state with the rows of all these states."""
    return {key: torch.cat([state[key] for state in states]) for key in states[0] if key[0] == layer}


@dataclass(frozen=True)
class _Stretch:
    """Tokens that a mixer reads one after another."""

    origin: int  # The slot whose state it starts from.
    tokens: np.ndarray  # Indices into the tokens of the forward pass.
    end: int | None  # The slot of its last token, or None if nothing needs the state there.


def _runs(branches: Sequence[Branch], ends: Collection[int], resumes: bool) -> list[_Stretch]:
    """Cuts branches into runs, at forks and at the slots `ends`. Unless `resumes`, all begin at a root."""
    parents = [int(branch.slots[branch.start - 1]) if branch.start else START for branch in branches]
    stops = {*parents, *ends}
    runs = []
    unread: dict[int, tuple[int, list[int]]] = {}  # The origin and tokens of forks at which no run ends.
    index = 0
    for branch, parent in zip(branches, parents, strict=True):
        origin, shared = unread.get(parent, (parent, []))
        tokens = list(shared)
        for slot in branch.slots[branch.start :].tolist():
            tokens.append(index)
            index += 1
            if slot not in stops:
                continue
            if slot in ends or (resumes and len(tokens) >= _SHORTEST_RUN):
                runs.append(_Stretch(origin, np.array(tokens), slot))
                if resumes:
                    origin, tokens = slot, []
            unread[slot] = origin, list(tokens)
        if int(branch.slots[-1]) not in stops:
            runs.append(_Stretch(origin, np.array(tokens), None))
    return runs


def _batches(runs: Sequence[_Stretch]) -> list[list[_Stretch]]:
    """Groups runs into calls of the mixer, each after the calls whose states it starts from.

    Padding would leak into a state, so only runs whose state is not needed are batched with longer ones.
    """
    depths: dict[int, int] = {}
    batches = defaultdict(list)
    for run in runs:
        if run.end is None:
            depth, size = len(runs), (len(run.tokens) - 1).bit_length()
        else:
            depths[run.end] = depths.get(run.origin, -1) + 1
            depth, size = depths[run.end], len(run.tokens)
        batches[depth, size, run.origin == START].append(run)
    return [batches[key] for key in sorted(batches)]


class TreeScan:
    """Runs mixers over the branches of one forward pass.

    A sampler passes `states`, which holds the state at each slot that a branch continues from an earlier
    pass. The states at the slots `ends` are added to it.
    """

    def __init__(
        self,
        branches: Sequence[Branch],
        device: torch.device,
        resumes: bool,
        states: dict[int, State] | None = None,
        ends: Collection[int] = (),
    ) -> None:
        self._states = {} if states is None else states
        self._ends = set(ends)
        self._batches = _batches(_runs(branches, self._ends, resumes))
        self._shapes = []
        sources = np.zeros(sum(len(branch.slots) - branch.start for branch in branches), np.int64)
        padded = []
        offset = 0
        for batch in self._batches:
            length = max(len(run.tokens) for run in batch)
            if batch[0].end is None:
                length = max(length, 2)  # On a single token, mixers take a path that has no gradient.
            self._shapes.append((len(batch), length))
            for run in batch:
                padded.append(np.pad(run.tokens, (0, length - len(run.tokens)), "edge"))
                sources[run.tokens] = offset + np.arange(len(run.tokens))
                offset += length
        self._padded = to_device(np.concatenate(padded), device)
        self._sources = to_device(sources, device)

    def _as_rows(self, tensor: Tensor) -> list[Tensor]:
        """Turns [tokens, width] into one [runs, length, width] for each batch."""
        parts = tensor.index_select(0, self._padded).split([runs * length for runs, length in self._shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def __call__(self, mixer: Any, hidden: Tensor) -> Tensor:
        inputs = self._as_rows(hidden)
        batch_of = {id(rows): index for index, rows in enumerate(inputs)}
        projected = cache(lambda layer: self._as_rows(layer(hidden)))

        def project(layer: nn.Module, rows: Tensor) -> Tensor:
            return projected(layer)[batch_of[id(rows)]] if id(rows) in batch_of else layer(rows)

        # `core` is the mixer without its projections. It looks up the first ones, and skips the last.
        core = copy.copy(mixer)
        for name, layer in mixer.named_children():
            if name.startswith("in_proj"):
                vars(core)[name] = partial(project, layer)
        vars(core)["out_proj"] = lambda rows: rows
        states = {START: {}, **self._states}
        outputs = []
        for batch, rows in zip(self._batches, inputs, strict=True):
            state = _stack([states[run.origin] for run in batch], mixer.layer_idx)
            outputs.append(_call(core, rows, state, **_fit_chunks(core, rows)).flatten(0, 1))
            if batch[0].end is not None:
                parts = {key: tensor.split(1) for key, tensor in state.items()}
                for row, run in enumerate(batch):
                    assert run.end is not None
                    states[run.end] = {key: parts[key][row] for key in parts}
        for end in self._ends:
            self._states.setdefault(end, {}).update(states[end])
        output = torch.cat(outputs).index_select(0, self._sources)
        return mixer.out_proj(output) if hasattr(mixer, "out_proj") else output


def _fit_chunks(core: Any, rows: Tensor) -> dict[str, int]:
    """Sizes the scan's chunks to the rows, since it pads them to whole chunks. Returns options for the call.

    A GPU's kernels are compiled for their chunk size, so it stays as it is there.
    """
    if not rows.is_cpu:
        return {}
    chunks = -(-rows.shape[1] // _CHUNK_TOKENS)
    size = -(-rows.shape[1] // chunks)
    if hasattr(core, "chunk_size"):
        core.chunk_size = size
    return {"chunk_size": size} if type(core).__name__.endswith("GatedDeltaNet") else {}


def decode(state: State, mixer: Any, hidden: Tensor) -> Tensor:
    """Reads one token for each row of `state`, and moves the state on. With `state` bound, it is a `Scan`."""
    if hasattr(mixer, "decode_step"):  # The sampler's copy of a mixer may have a faster step.
        return mixer.decode_step(hidden, state)
    return _call(mixer, hidden[:, None], state)[:, 0]


def with_scan(layout: Layout, scan: Scan) -> Layout:
    """Makes the mixers run by `scan` in this layout's forward pass, and returns the layout."""
    _scans[layout] = scan
    return layout


def _block_forward(forward: Callable[..., Any], mixer: Any, resumes: bool, *args: Any, **kwargs: Any) -> Any:
    """Runs a block, whose mixer follows the layout if the pass has one. Not every block hands it on."""
    layout = kwargs.get("layout")
    if layout is None:
        return forward(*args, **kwargs)

    def follow_layout(hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        if layout not in _scans:
            _scans[layout] = TreeScan(layout.branches, hidden_states.device, resumes)
        layout.layers_seen += 1
        return _scans[layout](mixer, hidden_states[0])[None]

    mixer.forward = follow_layout
    try:
        return forward(*args, **kwargs)
    finally:
        del mixer.forward


def find_mixers(model: Any) -> dict[nn.Module, nn.Module]:
    """Maps each recurrent layer, which is known by its convolution over the sequence, to its block."""
    return {
        module: block
        for block in language_model(model).modules()
        for module in block.children()
        if hasattr(module, "layer_idx") and any(isinstance(child, nn.Conv1d) for child in module.children())
    }


@torch.enable_grad()
def _resumes(mixer: Any, width: int) -> bool:
    """Returns whether the mixer reads several tokens from a state, and passes the gradient back through it.

    Mamba 1 takes a state only for a single token, and otherwise ignores it without a word.
    """
    rows = torch.ones((1, _SHORTEST_RUN, width), device=next(mixer.parameters()).device, requires_grad=True)
    state: State = {}
    _call(mixer, rows, state)
    if not all(tensor.requires_grad for tensor in state.values()):
        return False
    state = {key: tensor.detach().requires_grad_() for key, tensor in state.items()}
    before = list(state.values())
    gradients = torch.autograd.grad(_call(mixer, rows, state).sum(), before, allow_unused=True)
    return all(gradient is not None for gradient in gradients)


def wrap_mixers(mixers: Mapping[nn.Module, nn.Module], width: int) -> bool:
    """Makes the mixers follow the layout of each pass, and returns whether they resume from a state.

    If they do not, each path is scanned from its root. The rest of the model still computes each token once.
    """
    one_of_each_type = {type(mixer): mixer for mixer in mixers}
    resumes = all(_resumes(mixer, width) for mixer in one_of_each_type.values())
    for mixer, block in mixers.items():
        block.forward = partial(_block_forward, block.forward, mixer, resumes)
    return resumes
