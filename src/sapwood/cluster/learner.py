"""Makes the learners of a cluster look like one learner to the training loop."""

import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import ray

from sapwood.cluster.worker_config import serialize
from sapwood.cluster.worker_group import WorkerGroup
from sapwood.episode import Episode
from sapwood.errors import RunFailed
from sapwood.learner.epochs import BaseLearner, StepResult, Update
from sapwood.learner.step_size import Distance
from sapwood.protocols import Metrics

WEIGHT_SYNC_PHASE = "sending new weights to the samplers"

_UPDATE_PHASE = "updating the policy"
_CHECKPOINT_FILES_PER_RANK = 2  # One holds the rank's weights, and the other its optimizer state.


class ClusterLearner(BaseLearner):
    """Passes every call to every rank, since the ranks must all make the same collective calls."""

    def __init__(self, workers: WorkerGroup, trainable_names: Sequence[str]) -> None:
        self._workers = workers
        self._trainable_names = trainable_names

    def begin(self, update: Update) -> Metrics:
        return self._call_ranks(_UPDATE_PHASE, "begin", update)[0]

    def step(self, epoch: int, minibatch: int) -> StepResult:
        return self._call_ranks(_UPDATE_PHASE, "step", epoch, minibatch)[0]

    def distance(self) -> Distance | None:
        return self._call_ranks(_UPDATE_PHASE, "distance")[0]

    def rescale_update(self, factor: float) -> None:
        self._call_ranks(_UPDATE_PHASE, "rescale_update", factor)

    def finish(self) -> Metrics:
        return self._call_ranks(_UPDATE_PHASE, "finish")[0]

    def weights(self) -> dict[str, None]:
        """Returns only the names of the weights, because their values never pass through the launcher."""
        return dict.fromkeys(self._trainable_names)

    def publish_shards(self) -> list[ray.ObjectRef]:
        """Puts each rank's shard of the weights in its node's object store, and returns references to them.

        Ray frees a shard when the last reference to it is dropped.
        """
        self._workers.raise_if_failed()
        done_calls, shards = {}, []
        for learner in self._workers.learners:
            # The launcher waits for the first result, which is empty, so that it does not fetch the shard.
            done_calls[learner], shard = learner.actor.publish_shard.options(num_returns=2).remote()
            shards.append(shard)
        self._workers.wait(WEIGHT_SYNC_PHASE, done_calls)
        return shards

    def logprobs(self, episodes: Sequence[Episode], float32: bool = False) -> list[np.ndarray]:
        return self._call_ranks("computing log-probabilities", "logprobs", episodes, float32)[0]

    def teacher_kl(self, episodes: Sequence[Episode]) -> tuple[list[np.ndarray], int]:
        return self._call_ranks("comparing with the teacher", "teacher_kl", episodes)[0]

    def save(self, folder: Path) -> None:
        self._call_ranks("saving a checkpoint", "save", folder.absolute())
        written = _CHECKPOINT_FILES_PER_RANK * len(self._workers.learners)
        found = len(list(folder.glob("*.safetensors")))
        if found != written:
            raise RunFailed(f"{folder}: the learners wrote {written} files, and the launcher sees {found}")

    def load(self, folder: Path) -> None:
        self._call_ranks("loading a checkpoint", "load", folder.absolute())

    def export(self, folder: Path, adapter: bool = False, prove: bool = True, bfloat16: bool = False) -> None:
        self._call_ranks("exporting the model", "export", folder.absolute(), adapter, prove, bfloat16)

    def memory(self) -> tuple[int, int]:
        """Returns the peak and the total memory of the rank that used the largest share of its own."""
        by_rank = self._call_ranks("measuring memory", "memory")
        return max(by_rank, key=lambda memory: memory[0] / memory[1])

    def _call_ranks(self, phase: str, method: str, *arguments: Any) -> list[Any]:
        """Calls a method of every rank's learner, and returns the results by rank."""
        self._workers.raise_if_failed()
        shared_arguments = ray.put(serialize(arguments, "the episodes"))
        results = self._workers.call(phase, self._workers.learners, "call_learner", method, shared_arguments)
        return [pickle.loads(result) for result in results]
