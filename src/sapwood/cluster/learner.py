"""The learners of a cluster, as one learner. Every rank is given every call."""

import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import ray

from sapwood.cluster.worker_config import pack
from sapwood.cluster.worker_group import WorkerGroup
from sapwood.episode import Episode
from sapwood.errors import RunFailed
from sapwood.learner.epochs import BaseLearner
from sapwood.protocols import LearningRates, Metrics, Objective, Target

WEIGHTS_PHASE = "sending new weights to the samplers"


class ClusterLearner(BaseLearner):
    def __init__(self, crew: WorkerGroup, names: Sequence[str]) -> None:
        self._crew, self._names = crew, names

    def _everywhere(self, phase: str, method: str, *arguments: Any) -> list[Any]:
        self._crew.require_whole()
        shared = ray.put(pack(arguments, "the episodes"))
        return [
            pickle.loads(one) for one in self._crew.call(phase, self._crew.learners, "learn", method, shared)
        ]

    def begin(self, objective: Objective, targets: Sequence[Target], rates: LearningRates | float) -> Metrics:
        return self._everywhere("updating the policy", "begin", objective, targets, rates)[0]

    def epoch(self, number: int) -> tuple[Metrics, list[str]]:
        return self._everywhere("updating the policy", "epoch", number)[0]

    def weights(self) -> dict[str, None]:
        """Only their names: the values go from worker to worker, and never pass through the launcher."""
        return dict.fromkeys(self._names)

    def publish(self) -> list[Any]:
        """Puts each rank's rows in the object store of its own node, for as long as the result is held."""
        self._crew.require_whole()
        calls = {one: one.actor.publish.options(num_returns=2).remote() for one in self._crew.learners}
        self._crew.wait(WEIGHTS_PHASE, {member: done for member, (done, _) in calls.items()})
        return [rows for _, rows in calls.values()]

    def logprobs(self, episodes: Sequence[Episode]) -> list[np.ndarray]:
        return self._everywhere("testing the sampler's weights", "logprobs", episodes)[0]

    def save(self, folder: Path) -> None:
        self._everywhere("saving a checkpoint", "save", folder.absolute())
        if (found := len(list(folder.glob("*.safetensors")))) != (written := 2 * len(self._crew.learners)):
            raise RunFailed(f"{folder}: the learners wrote {written} files, and the launcher sees {found}")

    def load(self, folder: Path) -> None:
        self._everywhere("loading a checkpoint", "load", folder.absolute())

    def export(self, folder: Path, adapter: bool = False, prove: bool = True) -> None:
        self._everywhere("exporting the model", "export", folder.absolute(), adapter, prove)

    def memory(self) -> tuple[int, int]:
        return max(self._everywhere("measuring memory", "memory"), key=lambda pair: pair[0] / pair[1])
