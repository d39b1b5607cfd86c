"""One rank of a learner whose weights, gradients and optimizer state are sharded over several processes."""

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
from sapwood.learner.minibatches import Minibatch, TokenValues
from sapwood.learner.weights import OneByOne
from sapwood.models.base import in_float32
from sapwood.models.export import EXPORT_TOLERANCE
from sapwood.models.loading import blocks
from sapwood.models.network import disagreement
from sapwood.models.policy import CausalPolicy


class ShardedLearner(LocalLearner):
    """A learner that holds one FSDP2 shard. Every rank must make the same calls with the same arguments."""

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
        """Shards the policy. It may still be in host memory, as only this rank's rows move to the device."""
        self._export_copy = _without_weights(policy)
        if recompute:
            policy.recompute_activations()
        # Blocks can be gathered one by one only if every rank runs each of them exactly once in a pass.
        models = policy.transformers_models() if policy.model.runs_blocks_once else []
        ranks.shard(policy.model, [block for model in models for block in blocks(model)])
        policy.device = ranks.device
        # Autocast's cache would hold a whole bfloat16 copy of the model until the end of each pass.
        torch.set_autocast_cache_enabled(False)
        # Scores are views, and no objective changes them in place.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
        super().__init__(policy, make_optimizer(policy.model), max_grad_norm, ranks)
        self._reference_rows = [rows.clone() for rows in self._local_rows()] if reference else []

    @torch.no_grad()
    def _references(self, minibatches: Sequence[Minibatch]) -> TokenValues:
        """Scores under the reference weights, which are swapped in so that no second model is needed."""

        def swap() -> None:
            for rows, stored in zip(self._local_rows(), self._reference_rows, strict=True):
                previous = rows.clone()
                rows.copy_(stored)
                stored.copy_(previous)

        swap()
        try:
            return self._collect(minibatches, self._logprobs)
        finally:
            swap()

    def weights(self) -> Mapping[str, Tensor]:
        """Returns the policy's trainable weights. Each is gathered from the ranks when it is looked up."""
        return OneByOne(list(self.parameters), lambda name: self.ranks.whole(self.parameters[name]))

    def export(self, folder: Path, adapter: bool = False, prove: bool = True, bfloat16: bool = False) -> None:
        """Collects the weights in rank 0's host memory and writes them there, so no device holds them all."""
        live_logprobs = _probe(self.policy) if prove else None
        with self._collected() as whole_policy:
            if self.ranks.rank != 0:
                return
            whole_policy.export(folder, adapter, prove, bfloat16)
            if live_logprobs is None:
                return
            gap = disagreement(_probe(whole_policy), live_logprobs)
            if gap > EXPORT_TOLERANCE:
                raise RunFailed(
                    f"the export's log-probabilities differ from the learners' by {gap:.2g} of their size"
                )

    @contextmanager
    def _collected(self) -> Iterator[CausalPolicy]:
        """Yields an unsharded copy of the policy on the CPU. Only rank 0's has weights, inside the block."""
        copies = dict(self._export_copy.model.named_parameters())
        try:
            for name, parameter in self.policy.model.named_parameters():
                whole = self.ranks.whole(parameter)
                if self.ranks.rank == 0:
                    copies[name].data = whole.cpu()
            yield self._export_copy
        finally:
            for copied in copies.values():
                copied.data = torch.empty(0)


def _without_weights(policy: CausalPolicy) -> CausalPolicy:
    """Returns a copy of the policy on the CPU whose parameters are empty, and tied as the original's are."""
    memo: dict[int, Any] = {id(policy.files): policy.files}
    for parameter in policy.model.parameters():
        memo[id(parameter)] = nn.Parameter(torch.empty(0), parameter.requires_grad)
    weightless = copy.deepcopy(policy, memo)
    weightless.device = torch.device("cpu")
    weightless.model.to(weightless.device)
    return weightless


@torch.no_grad()
def _probe(policy: CausalPolicy) -> Tensor:
    """Returns the policy's log-probabilities on a fixed probe, in float32 so that no rounding hides a gap."""
    blank = np.zeros(0)
    turns = [
        Turn(None, None, path[1:], blank, blank, {"context": path[:1]}) for path in policy.model.probe_paths()
    ]
    with in_float32(policy):
        micro_batch = policy.pack([Episode(Task("the probe", ""), tuple(turns))])[0]
        logprobs = policy.score(micro_batch).logprobs
        return logprobs[logprobs != -torch.inf]  # The probe may hold a token that the policy never writes.
