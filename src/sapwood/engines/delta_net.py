"""A faster decoding step for the gated delta net of Qwen3.5 and Qwen3-Next on a CPU.

The model's own step allocates five tensors of the state's size, which takes about as long as the matrix
products of the pass. This one updates the state in place.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sapwood.models.recurrent import State

_MIXERS = {"Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet", "Qwen3NextGatedDeltaNet"}


def shorten_delta_nets(model: nn.Module) -> None:
    """Gives each supported mixer the faster step, which `recurrent.decode` then calls."""
    mixer: Any
    for mixer in model.modules():
        if type(mixer).__name__ in _MIXERS and mixer.activation == "silu" and mixer.A_log.is_cpu:
            mixer.decode_step = partial(_step, mixer)


def _projections(mixer: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the convolution's input, the output gate, and the raw write strength and decay."""
    if hasattr(mixer, "in_proj_qkv"):
        layers = mixer.in_proj_qkv, mixer.in_proj_z, mixer.in_proj_b, mixer.in_proj_a
        inputs, gate, strength, decay = (layer(hidden) for layer in layers)
        return inputs, gate, strength, decay
    rows = hidden[:, None]
    parts = mixer.fix_query_key_value_ordering(mixer.in_proj_qkvz(rows), mixer.in_proj_ba(rows))
    query, key, value, gate, strength, decay = (part.flatten(1) for part in parts)
    return torch.cat([query, key, value], 1), gate, strength, decay


def _step(mixer: Any, hidden: Tensor, state: State) -> Tensor:
    """Reads one token for each row of `state`. `hidden` and the result are [rows, width]."""
    inputs, gate, strength, decay = _projections(mixer, hidden)
    previous = state[mixer.layer_idx, "conv", 0]
    taps = [*previous.unbind(2), inputs]
    weights = mixer.conv1d.weight[:, 0].T.contiguous()
    mixed = torch.zeros_like(inputs, dtype=torch.float32)
    for index, tap in enumerate(taps):
        mixed.addcmul_(tap, weights[index])
        if index:
            taps[index - 1].copy_(tap)
    query_key, value = nn.functional.silu(mixed).split([2 * mixer.key_dim, mixer.value_dim], 1)
    with torch.autocast("cpu", enabled=False):  # The state is float32 at any precision.
        # Below, each head of each row is one entry of the first dimension.
        query_key = query_key.unflatten(1, (2, mixer.num_k_heads, -1)).transpose(1, 2)
        query_key = query_key * torch.rsqrt(query_key.square().sum(-1, keepdim=True) + 1e-6)
        query_key = query_key.repeat_interleave(mixer.num_v_heads // mixer.num_k_heads, 1).flatten(0, 1)
        query, key = query_key.split(1, 1)
        decay = (-mixer.A_log.exp() * nn.functional.softplus(decay + mixer.dt_bias)).exp().view(-1, 1, 1)
        memory = state[mixer.layer_idx, "recurrent", 0].view(-1, mixer.head_k_dim, mixer.head_v_dim)
        answer, predicted = (torch.bmm(query_key, memory) * decay).split(1, 1)
        delta = (value.reshape(predicted.shape) - predicted) * strength.sigmoid().view(-1, 1, 1)
        memory.mul_(decay).addcmul_(key.mT, delta)
        output = (answer + (query * key).sum(-1, keepdim=True) * delta) * mixer.head_k_dim**-0.5
    output = mixer.norm(output[:, 0].to(gate.dtype), gate.reshape(-1, mixer.head_v_dim))
    return mixer.out_proj(output.view(len(hidden), -1))
