"""The memory itself: a fixed set of slots, the network that writes to them, and the layers that read them.

A token points at the same slots when it is written as when it is read. So from the first step, a question
finds what was said with its words, and training need only learn which words matter.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, layer_norm, scaled_dot_product_attention

HEADS = 4
_SHARPNESS = 3.0  # How sharply a token picks its slots before any training.
_WIDEST_GATE = 0.9999  # A gate below 1 keeps a logarithm finite.


class Shape(NamedTuple):
    """The size of a memory: its number of slots, the width of each, and its number of read layers."""

    slots: int = 16
    width: int = 64
    reads: int = 4  # This many of the decoder's blocks are followed by a read.


def _normed(x: Tensor) -> Tensor:
    return layer_norm(x, x.shape[-1:])


def _linear(inputs: int, outputs: int, gain: float = 1.0) -> nn.Linear:
    """Returns a linear layer without bias, initialised so that it scales its input by about `gain`."""
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=gain * inputs**-0.5)
    return layer


def _split_heads(x: Tensor) -> Tensor:
    return x.unflatten(-1, (HEADS, -1)).transpose(-2, -3)


def _join_heads(x: Tensor) -> Tensor:
    return x.transpose(-2, -3).flatten(-2)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, is_token: Tensor | None = None) -> Tensor:
    """Computes multi-head attention. `is_token` is False for the keys that are padding."""
    mask = None if is_token is None else is_token[:, None, None]
    queries, keys, values = (_split_heads(x) for x in (queries, keys, values))
    return _join_heads(scaled_dot_product_attention(queries, keys, values, mask))


def _positions(length: int, width: int, device: torch.device) -> Tensor:
    """Returns sinusoidal position embeddings."""
    frequencies = 1000 ** -torch.linspace(0, 1, width // 2, device=device)
    angles = torch.arange(length, device=device)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], 1)


class _EncoderLayer(nn.Module):
    """One bidirectional transformer layer, which reads the text of an interaction."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = _linear(width, 3 * width, 0.5)
        self.out = _linear(width, width, 0.1)
        self.up = _linear(width, 2 * width)
        self.down = _linear(2 * width, width, 0.1)

    def forward(self, x: Tensor, is_token: Tensor) -> Tensor:
        queries, keys, values = self.qkv(_normed(x)).chunk(3, -1)
        x = x + self.out(_attend(queries, keys, values, is_token))
        return x + self.down(gelu(self.up(_normed(x))))


class MemoryWriter(nn.Module):
    """Writes an interaction to the slots: `encode` reads its text, and `forward` updates a memory with it."""

    def __init__(self, shape: Shape, embedding_width: int) -> None:
        super().__init__()
        width = shape.width
        # Each slot has a learned name, without which blank slots would all act alike.
        self.names = nn.Parameter(torch.randn(shape.slots, width))
        self.address = _linear(embedding_width, width)  # Maps a token to the slots that it points at.
        self.entry = _linear(embedding_width, width)  # Maps a token to the encoder's input.
        self.encoder = _EncoderLayer(width)
        self.aim = _linear(width, width, 0.1)  # Adjusts a token's pointer by its context.
        self.strength = _linear(width, HEADS, 0.1)  # Decides how strongly a token writes.
        self.query = _linear(width, width, 0.1)
        self.keys_values = _linear(width, 2 * width)

    def pointers(self, embedded: Tensor) -> Tensor:
        """Returns the query with which each token picks slots by name, in writing and in reading alike."""
        return _SHARPNESS * self.address(_normed(embedded))

    def encode(self, embedded: Tensor, is_token: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each token's key and value, concatenated, and the gates that say how far each slot moves.

        Neither depends on the memory, so all the texts of a batch are encoded at once.
        """
        x = self.entry(_normed(embedded))
        x = _normed(self.encoder(x + _positions(x.shape[1], x.shape[2], x.device) / 4, is_token))
        pointers = _split_heads(self.pointers(embedded) + self.aim(x))
        names = _split_heads(self.names)
        shares = (pointers @ names.mT / names.shape[-1] ** 0.5).softmax(-1)
        strengths = (self.strength(x).sigmoid() * is_token[..., None]).mT[..., None]
        keys_values = self.keys_values(x)
        # A slot stays as it is only so far as every token leaves it alone.
        unchanged = (1 - strengths * shares * _WIDEST_GATE).log().sum(-2).exp()
        return keys_values, 1 - unchanged

    def forward(self, memory: Tensor, encoded: Tensor, gates: Tensor, is_token: Tensor) -> Tensor:
        """Returns the memory after one write.

        Each slot moves part of the way to a normalised value, so no entry can exceed √width.
        """
        keys, values = encoded.chunk(2, -1)
        attended = _normed(_attend(self.query(memory + self.names), keys, values, is_token))
        return _join_heads(torch.lerp(_split_heads(memory), _split_heads(attended), gates[..., None]))


class _MemoryReader(nn.Module):
    """A cross-attention layer, which adds what it reads from the slots to the decoder's hidden states."""

    def __init__(self, width: int, hidden_width: int) -> None:
        super().__init__()
        self.query = _linear(hidden_width, width, 0.1)
        self.key = _linear(width, width, 0.1)
        self.out = _linear(width, hidden_width, 0.0)  # At zero, an untrained reader changes nothing.

    def forward(self, hidden: Tensor, pointers: Tensor, names: Tensor, memory: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            state = hidden.float()
            attended = _attend(pointers + self.query(_normed(state)), names + self.key(memory), memory)
            # The change is scaled to the state, whose size differs a hundredfold between models and layers.
            change = self.out(attended) * state.square().mean(-1, keepdim=True).sqrt()
        return hidden + change.to(hidden.dtype)


class Slots(nn.Module):
    """The trainable part of a memory, which is one writer and several readers.

    The contents of the slots are not stored here. They are a tensor that belongs to each conversation.
    """

    def __init__(self, shape: Shape, embedding_width: int, hidden_width: int) -> None:
        super().__init__()
        self.shape = shape
        self.write = MemoryWriter(shape, embedding_width)
        self.read = nn.ModuleList(_MemoryReader(shape.width, hidden_width) for _ in range(shape.reads))

    @contextmanager
    def reading(self, embeddings: nn.Module, blocks: Sequence[nn.Module], memory: Tensor) -> Iterator[None]:
        """Hooks the readers in after `blocks`, so that each row of a batch reads its own row of `memory`.

        The hooks are removed when the `with` block ends.
        """
        pointers: list[Tensor] = []

        def compute_pointers(module: nn.Module, arguments: Any, embedded: Tensor) -> None:
            with torch.autocast(embedded.device.type, enabled=False):
                pointers[:] = [self.write.pointers(embedded.float())]

        def read(reader: nn.Module, block: nn.Module, arguments: Any, output: Any) -> Any:
            if isinstance(output, Tensor):
                return reader(output, *pointers, self.write.names, memory)
            return (read(reader, block, arguments, output[0]), *output[1:])

        with ExitStack() as hooks:
            hooks.enter_context(embeddings.register_forward_hook(compute_pointers))
            for block, reader in zip(blocks, self.read, strict=True):
                hooks.enter_context(block.register_forward_hook(partial(read, reader)))
            yield
