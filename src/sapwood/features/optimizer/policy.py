"""The control policy, a small Gaussian policy over continuous actions. Each turn has one action."""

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

_INITIAL_STD = 0.5
_VALUE_SCALE = 30.0  # Returns are tens of steps in size, and a network learns outputs near 1 best.
_MICRO_BATCH_TURNS = 65_536


class _Mlp(nn.Module):
    """A multilayer perceptron with tanh activations, initialised so that its outputs start near zero."""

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


class _GaussianActor(_Mlp):
    """The controller, which gives the means of a Gaussian whose standard deviations are learned constants."""

    def __init__(self, seed: int) -> None:
        super().__init__(WIDTHS, seed)
        self.log_std = nn.Parameter(torch.full(WIDTHS[-1:], math.log(_INITIAL_STD)))

    def distribution(self, features: Tensor, temperature: float) -> torch.distributions.Normal:
        mean = self(features)
        std = temperature * self.log_std.exp()
        return torch.distributions.Normal(mean, std, validate_args=False)


class _ActorCritic(nn.Module):
    """The actor and an optional critic, under the names `model` and `critic` that the learner expects."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.model = _GaussianActor(seed)
        self.critic: _Mlp | None = None

    def value(self, features: Tensor) -> Tensor:
        assert self.critic is not None
        return _VALUE_SCALE * self.critic(features)[:, 0]


@dataclass(frozen=True)
class _ControlInputs:
    """The inputs of one micro-batch, with a row of `features` and of `chosen` for each turn."""

    features: Tensor
    chosen: Tensor  # The actions that were sampled.
    lengths: list[int]  # The number of turns in each episode.
    after: list[np.ndarray | None]  # The features after each episode, if a limit cut it short.


class ControlPolicy:
    """The controller as a policy that the learner can train.

    `start` is the folder of one to continue from.
    """

    gap_tolerance = 0.01
    why_no_tree: str | None = None

    def __init__(self, start: Path | None, temperature: float, seed: int) -> None:
        self.model = _ActorCritic(seed)
        self.temperature = temperature
        if start is not None:
            weights = read_controller(start)
            self.model.model.load_state_dict({name: torch.tensor(weight) for name, weight in weights.items()})

    def facts(self) -> dict[str, object]:
        parameters = list(self.model.parameters())
        return {
            "device": "cpu",
            "precision": "float32",
            "parameters": sum(parameter.numel() for parameter in parameters),
            "trainable": sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
        }

    def add_critic(self, model: str | None, seed: int) -> None:
        self.model.critic = _Mlp((*WIDTHS[:-1], 1), seed)

    def keep_reference(self) -> None:
        self._reference = copy.deepcopy(self.model.model)

    def recompute_activations(self) -> None:
        """Does nothing, since this network has too few activations for checkpointing to help."""

    def pack(self, episodes: Sequence[Episode], shares: int = 1) -> list[MicroBatch]:
        turn_count = sum(len(episode.turns) for episode in episodes)
        batch_count = max(shares, math.ceil(turn_count / _MICRO_BATCH_TURNS))
        micro_batches = []
        for members in np.array_split(np.arange(len(episodes)), min(batch_count, len(episodes))):
            batch_episodes = [episodes[index] for index in members]
            turns = [turn for episode in batch_episodes for turn in episode.turns]
            inputs = _ControlInputs(
                features=torch.from_numpy(np.array([turn.payload["features"] for turn in turns])),
                chosen=torch.from_numpy(np.concatenate([turn.decisions for turn in turns])),
                lengths=[len(episode.turns) for episode in batch_episodes],
                after=[episode.turns[-1].payload.get("after") for episode in batch_episodes],
            )
            micro_batches.append(MicroBatch(members.tolist(), len(turns), inputs))
        return micro_batches

    def score(self, micro_batch: MicroBatch, entropy: bool = False) -> Scores:
        inputs: _ControlInputs = micro_batch.inputs
        distribution = self.model.model.distribution(inputs.features, self.temperature)
        return Scores(
            distribution.log_prob(inputs.chosen).sum(1),
            distribution.entropy().sum(1) if entropy else None,
            values=None if self.model.critic is None else self.model.value(inputs.features),
        )

    @torch.no_grad()
    def score_reference(self, micro_batch: MicroBatch) -> Tensor:
        inputs: _ControlInputs = micro_batch.inputs
        distribution = self._reference.distribution(inputs.features, self.temperature)
        return distribution.log_prob(inputs.chosen).sum(1)

    def values(self, micro_batch: MicroBatch) -> Tensor:
        inputs: _ControlInputs = micro_batch.inputs
        by_episode = self.model.value(inputs.features).split(inputs.lengths)
        pieces = []
        for values, after in zip(by_episode, inputs.after, strict=True):
            final_value = torch.zeros(1) if after is None else self.model.value(torch.tensor(after)[None])
            pieces += [values, final_value]
        return torch.cat(pieces)

    def export(self, folder: Path, adapter: bool = False, prove: bool = True, bfloat16: bool = False) -> None:
        """Writes the controller, and checks that the numpy version read from the file gives its outputs."""
        safetensors.torch.save_file(self.model.model.state_dict(), folder / FILE)
        features = torch.randn(64, WIDTHS[0], generator=torch.Generator().manual_seed(0))
        written = mean_outputs(read_controller(folder), features.numpy())
        if not np.allclose(written, self.model.model(features).detach().numpy(), atol=1e-3):
            raise RunFailed("the export's outputs differ from the live policy's")
