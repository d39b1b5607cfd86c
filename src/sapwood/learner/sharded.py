"""One rank of a learner whose weights, gradients and optimizer state are divided among several."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sapwood.episode import Episode, Task, Turn
from sapwood.errors import RunFailed
from sapwood.learner.fsdp import FsdpRanks
from sapwood.learner.local import LocalLearner
from sapwood.learner.weights import OneByOne
from sapwood.models.base import MicroBatch
from sapwood.models.export import EXPORT_TOLERANCE
from sapwood.models.loading import blocks
from sapwood.models.network import disagreement
from sapwood.models.policy import CausalPolicy


class ShardedLearner(LocalLearner):
    """Every rank must make the same calls, with the same arguments."""

    policy: CausalPolicy
    ranks: FsdpRanks

    def __init__(
        self,
        policy: CausalPolicy,
        make_optimizer: Callable[[nn.Module], torch.optim.Optimizer],
        max_grad_norm: float,
        ranks: FsdpRanks,
        *,
        reference: bool = False,
        recompute: bool = False,
    ) -> None:
        """The policy may still be in host memory: only this rank's rows of it move to the device."""
        self._hollow = _without_weights(policy)
        if recompute:
            policy.recompute_activations()
        # Otherwise the blocks run as often as the rank's own pack needs, and cannot be gathered in step.
        stacks = policy.stacks() if policy.model.runs_blocks_once else []
        ranks.shard(policy.model, [block for stack in stacks for block in blocks(stack)])
        policy.device = ranks.device
        # The cache would hold a whole bfloat16 copy of the model until the end of each pass.
        torch.set_autocast_cache_enabled(False)
        # Scores are views, and no objective changes them in place.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
        super().__init__(policy, make_optimizer(policy.model), max_grad_norm, ranks)
        self._initial = [rows.clone() for rows in self._own_rows()] if reference else []

    def _own_rows(self) -> list[Tensor]:
        return [self.ranks.part(parameter.detach()) for parameter in self.parameters.values()]

    @torch.no_grad()
    def _references(self, packs: Sequence[MicroBatch]) -> list[Tensor]:
        """The starting rows take today's place for a while, so no second model is needed."""

        def swap() -> None:
            for rows, other in zip(self._own_rows(), self._initial, strict=True):
                kept = rows.clone()
                rows.copy_(other)
                other.copy_(kept)

        swap()
        try:
            return [self.policy.score(pack).logprobs for pack in packs]
        finally:
            swap()

    def weights(self) -> Mapping[str, Tensor]:
        return OneByOne(list(self.parameters), lambda name: self.ranks.whole(self.parameters[name]))

    def export(self, folder: Path, adapter: bool = False, prove: bool = True) -> None:
        """Rank 0 collects the weights in host memory. No device ever holds them all."""
        live = _probe(self.policy) if prove else None
        with self._collected() as whole:
            if self.ranks.rank:
                return
            whole.export(folder, adapter, prove)
            if live is not None and (gap := disagreement(_probe(whole), live)) > EXPORT_TOLERANCE:
                raise RunFailed(
                    f"the export's log-probabilities differ from the learners' by {gap:.2g} of their size"
                )

    @contextmanager
    def _collected(self) -> Iterator[CausalPolicy]:
        places = dict(self._hollow.model.named_parameters())
        try:
            for name, parameter in self.policy.model.named_parameters():
                whole = self.ranks.whole(parameter)
                if not self.ranks.rank:
                    places[name].data = whole.cpu()
            yield self._hollow
        finally:
            for place in places.values():
                place.data = torch.empty(0)


def _without_weights(policy: CausalPolicy) -> CausalPolicy:
    """An unsharded copy on the CPU, with the same ties."""
    memo: dict[int, Any] = {id(policy.files): policy.files}
    memo |= {id(p): nn.Parameter(torch.empty(0), p.requires_grad) for p in policy.model.parameters()}
    hollow = copy.deepcopy(policy, memo)
    hollow.device = torch.device("cpu")
    hollow.model.to(hollow.device)
    return hollow


@torch.no_grad()
def _probe(policy: CausalPolicy) -> Tensor:
    """In float32, where rounding cannot hide a difference."""
    blank = np.zeros(0)
    turns = [
        Turn(None, None, path[1:], blank, blank, {"context": path[:1]}) for path in policy.model.probe_paths()
    ]
    dtype, policy.dtype = policy.dtype, torch.float32
    try:
        found = policy.score(policy.pack([Episode(Task("the probe", ""), tuple(turns))])[0]).logprobs
        return found[found != -torch.inf]  # the probe may hold a token that the policy never writes
    finally:
        policy.dtype = dtype
