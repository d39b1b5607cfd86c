"""A small Gaussian policy over continuous actions. A turn is one decision."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from sapwood.episode import Episode
from sapwood.errors import RunFailed
from sapwood.features.optimizer.controller import FILE, WIDTHS, mean_outputs, read_controller
from sapwood.models.base import MicroBatch, Scores

_FIRST_STD = 0.5
_VALUE_SCALE = 30.0  # returns are tens of steps, and a network learns outputs near 1 best
_PACK_TURNS = 65_536


class _Layers(nn.Module):
    def __init__(self, widths: Sequence[int], seed: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        layers = [nn.utils.skip_init(nn.Linear, *sizes) for sizes in pairwise(widths)]
        for layer in layers:
            nn.init.orthogonal_(layer.weight, 0.01 if layer is layers[-1] else 1, generator)
            nn.init.zeros_(layer.bias)
        self.layers = nn.ModuleList(layers)

    def forward(self, x: Tensor) -> Tensor:
        for number, layer in enumerate(self.layers):
            x = layer(x.tanh() if number else x)
        return x


class _GaussianActor(_Layers):
    def __init__(self, seed: int) -> None:
        super().__init__(WIDTHS, seed)
        self.log_std = nn.Parameter(torch.full(WIDTHS[-1:], math.log(_FIRST_STD)))

    def choices(self, features: Tensor, temperature: float) -> torch.distributions.Normal:
        return torch.distributions.Normal(
            self(features), temperature * self.log_std.exp(), validate_args=False
        )


class _Model(nn.Module):
    def __init__(self, seed: int) -> None:
        super().__init__()
        self.model = _GaussianActor(seed)
        self.critic: _Layers | None = None

    def value(self, features: Tensor) -> Tensor:
        assert self.critic is not None
        return _VALUE_SCALE * self.critic(features)[:, 0]


@dataclass(frozen=True)
class _ControlInputs:
    features: Tensor
    chosen: Tensor
    lengths: list[int]
    after: list[np.ndarray | None]


class ControlPolicy:
    gap_tolerance = 0.01
    no_tree: str | None = None

    def __init__(self, start: Path | None, temperature: float, seed: int) -> None:
        self.model, self.temperature = _Model(seed), temperature
        if start is not None:
            weights = read_controller(start)
            self.model.model.load_state_dict({name: torch.tensor(one) for name, one in weights.items()})

    def facts(self) -> dict[str, object]:
        parameters = list(self.model.parameters())
        return {
            "device": "cpu",
            "precision": "float32",
            "parameters": sum(parameter.numel() for parameter in parameters),
            "trainable": sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
        }

    def add_critic(self, model: str | None, seed: int) -> None:
        self.model.critic = _Layers((*WIDTHS[:-1], 1), seed)

    def keep_reference(self) -> None:
        self._reference = copy.deepcopy(self.model.model)

    def recompute_activations(self) -> None:
        """There are too few to be worth it."""

    def pack(self, episodes: Sequence[Episode], shares: int = 1) -> list[MicroBatch]:
        count = max(shares, math.ceil(sum(len(episode.turns) for episode in episodes) / _PACK_TURNS))
        packs = []
        for members in np.array_split(np.arange(len(episodes)), min(count, len(episodes))):
            own = [episodes[index].turns for index in members]
            turns = [turn for some in own for turn in some]
            inputs = _ControlInputs(
                torch.from_numpy(np.array([turn.payload["features"] for turn in turns])),
                torch.from_numpy(np.concatenate([turn.decisions for turn in turns])),
                [len(some) for some in own],
                [some[-1].payload.get("after") for some in own],
            )
            packs.append(MicroBatch(members.tolist(), len(turns), inputs))
        return packs

    def score(self, pack: MicroBatch, entropy: bool = False) -> Scores:
        choices = self.model.model.choices(pack.inputs.features, self.temperature)
        return Scores(
            choices.log_prob(pack.inputs.chosen).sum(1),
            choices.entropy().sum(1) if entropy else None,
            values=None if self.model.critic is None else self.model.value(pack.inputs.features),
        )

    @torch.no_grad()
    def score_reference(self, pack: MicroBatch) -> Tensor:
        return (
            self._reference.choices(pack.inputs.features, self.temperature)
            .log_prob(pack.inputs.chosen)
            .sum(1)
        )

    def values(self, pack: MicroBatch) -> Tensor:
        inputs, value = pack.inputs, self.model.value
        values = value(inputs.features)
        pieces = []
        for own, after in zip(values.split(inputs.lengths), inputs.after, strict=True):
            pieces += [own, torch.zeros(1) if after is None else value(torch.tensor(after)[None])]
        return torch.cat(pieces)

    def export(self, folder: Path, adapter: bool = False, prove: bool = True) -> None:
        safetensors.torch.save_file(self.model.model.state_dict(), folder / FILE)
        features = torch.randn(64, WIDTHS[0], generator=torch.Generator().manual_seed(0))
        written = mean_outputs(read_controller(folder), features.numpy())
        if not np.allclose(written, self.model.model(features).detach().numpy(), atol=1e-3):
            raise RunFailed("the export's outputs differ from the live policy's")
