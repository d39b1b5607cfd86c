"""A fixed set of slots: how an interaction is written to them, and how a decoder reads them.

A token points at the same slots when it is written as when it is read. So a question finds what was said
with its words from the first step, and training need only learn which words matter.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, layer_norm, scaled_dot_product_attention

HEADS = 4
_SHARPNESS = 3.0  # with which a token picks its slots, at first
_WIDEST_GATE = 0.9999  # keeps a logarithm finite


class Shape(NamedTuple):
    slots: int = 16
    width: int = 64
    reads: int = 4  # how many of the decoder's blocks are followed by a read


def _normed(x: Tensor) -> Tensor:
    return layer_norm(x, x.shape[-1:])


def _linear(inputs: int, outputs: int, gain: float = 1.0) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=gain * inputs**-0.5)
    return layer


def _heads(x: Tensor) -> Tensor:
    return x.unflatten(-1, (HEADS, -1)).transpose(-2, -3)


def _joined(x: Tensor) -> Tensor:
    return x.transpose(-2, -3).flatten(-2)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, real: Tensor | None = None) -> Tensor:
    mask = None if real is None else real[:, None, None]
    return _joined(scaled_dot_product_attention(_heads(queries), _heads(keys), _heads(values), mask))


def _positions(length: int, width: int, device: torch.device) -> Tensor:
    rates = 1000 ** -torch.linspace(0, 1, width // 2, device=device)
    angles = torch.arange(length, device=device)[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], 1)


class _EncoderLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.out = _linear(width, 3 * width, 0.5), _linear(width, width, 0.1)
        self.up, self.down = _linear(width, 2 * width), _linear(2 * width, width, 0.1)

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        queries, keys, values = self.qkv(_normed(x)).chunk(3, -1)
        x = x + self.out(_attend(queries, keys, values, real))
        return x + self.down(gelu(self.up(_normed(x))))


class MemoryWriter(nn.Module):
    def __init__(self, shape: Shape, embedding_width: int) -> None:
        super().__init__()
        width = shape.width
        self.names = nn.Parameter(torch.randn(shape.slots, width))  # or blank slots would all act alike
        self.address, self.entry = _linear(embedding_width, width), _linear(embedding_width, width)
        self.encoder = _EncoderLayer(width)
        self.aim, self.strength = _linear(width, width, 0.1), _linear(width, HEADS, 0.1)
        self.query, self.keys_values = _linear(width, width, 0.1), _linear(width, 2 * width)

    def pointers(self, embedded: Tensor) -> Tensor:
        return _SHARPNESS * self.address(_normed(embedded))

    def encode(self, embedded: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
        """Keys with values, and each slot's gate. The memory plays no part, so a batch's are made at once."""
        x = self.entry(_normed(embedded))
        x = _normed(self.encoder(x + _positions(x.shape[1], x.shape[2], x.device) / 4, real))
        pointers, names = _heads(self.pointers(embedded) + self.aim(x)), _heads(self.names)
        shares = (pointers @ names.mT / names.shape[-1] ** 0.5).softmax(-1)
        strengths = (self.strength(x).sigmoid() * real[..., None]).mT[..., None]
        # A slot stays as it is only so far as every token leaves it alone.
        return self.keys_values(x), 1 - (1 - strengths * shares * _WIDEST_GATE).log().sum(-2).exp()

    def forward(self, memory: Tensor, encoded: Tensor, gates: Tensor, real: Tensor) -> Tensor:
        """Each slot moves part of the way to a normalised value, so no entry can pass √width."""
        keys, values = encoded.chunk(2, -1)
        found = _normed(_attend(self.query(memory + self.names), keys, values, real))
        return _joined(torch.lerp(_heads(memory), _heads(found), gates[..., None]))


class _MemoryReader(nn.Module):
    def __init__(self, width: int, hidden_width: int) -> None:
        super().__init__()
        self.query, self.key = _linear(hidden_width, width, 0.1), _linear(width, width, 0.1)
        self.out = _linear(width, hidden_width, 0.0)  # so that an untrained adapter changes nothing

    def forward(self, hidden: Tensor, pointers: Tensor, names: Tensor, memory: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            state = hidden.float()
            found = _attend(pointers + self.query(_normed(state)), names + self.key(memory), memory)
            # In proportion to the state, whose size differs a hundredfold between models and layers.
            change = self.out(found) * state.square().mean(-1, keepdim=True).sqrt()
        return hidden + change.to(hidden.dtype)


class Slots(nn.Module):
    def __init__(self, shape: Shape, embedding_width: int, hidden_width: int) -> None:
        super().__init__()
        self.shape = shape
        self.write = MemoryWriter(shape, embedding_width)
        self.read = nn.ModuleList(_MemoryReader(shape.width, hidden_width) for _ in range(shape.reads))

    @contextmanager
    def reading(self, embeddings: nn.Module, blocks: Sequence[nn.Module], memory: Tensor) -> Iterator[None]:
        """Meanwhile each row of the decoder's batch reads its row of `memory`, after each of `blocks`."""
        pointers: list[Tensor] = []

        def point(module: nn.Module, arguments: Any, embedded: Tensor) -> None:
            with torch.autocast(embedded.device.type, enabled=False):
                pointers[:] = [self.write.pointers(embedded.float())]

        def read(reader: nn.Module, block: nn.Module, arguments: Any, output: Any) -> Any:
            if isinstance(output, Tensor):
                return reader(output, *pointers, self.write.names, memory)
            return (read(reader, block, arguments, output[0]), *output[1:])

        with ExitStack() as hooks:
            hooks.enter_context(embeddings.register_forward_hook(point))
            for block, reader in zip(blocks, self.read, strict=True):
                hooks.enter_context(block.register_forward_hook(partial(read, reader)))
            yield
