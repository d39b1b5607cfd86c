"""Checks newly started workers, sends them the user's code and their config, and has them load the model."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import ray

from sapwood.cluster import code, consistency
from sapwood.cluster.building import PolicyInfo
from sapwood.cluster.worker import NodeInfo
from sapwood.cluster.worker_config import WorkerConfig, serialize
from sapwood.cluster.worker_group import WorkerGroup, WorkerHandle
from sapwood.errors import BadInput
from sapwood.utils.pretrained import model_folder

_PHASE = "starting"
# Loading holds a bfloat16 file and its float32 copy, which is 3 bytes for each byte of the file. That is
# doubled, to leave half of the node's memory for everything else.
_MEMORY_PER_FILE_BYTE = 6


def loading_rounds(
    workers: Sequence[WorkerHandle], node_memory: Mapping[WorkerHandle, int], model_bytes: int
) -> list[list[WorkerHandle]]:
    """Splits the workers into rounds that load the model one after another, so no node runs out of memory.

    Every worker holds the whole model while it loads, even if it then keeps only a shard.
    """
    rounds: dict[int, list[WorkerHandle]] = defaultdict(list)
    assigned_on_node: Counter[str | None] = Counter()
    for worker in workers:
        per_round = max(1, node_memory[worker] // (_MEMORY_PER_FILE_BYTE * model_bytes))
        rounds[assigned_on_node[worker.node] // per_round].append(worker)
        assigned_on_node[worker.node] += 1
    return list(rounds.values())


class WorkerSetup:
    """Sets up the workers of a stage. Call `check_software` and then `build`.

    The user's code is read once, so a worker that replaces a dead one gets the same code as the others even
    if a file has since been edited.
    """

    def __init__(
        self, group: WorkerGroup, learner_config: WorkerConfig, rollout_config: WorkerConfig
    ) -> None:
        self._group = group
        self._model_names = learner_config.model_names
        sources = code.collect_sources()
        # A module that is not sent must be installed on the workers, so its hash is compared.
        self._learner_modules = [name for name in learner_config.user_modules() if name not in sources]
        self._rollout_modules = [name for name in rollout_config.user_modules() if name not in sources]
        self._software_versions = consistency.software_versions(self._learner_modules + self._rollout_modules)
        self._sources = ray.put(sources)
        self._working_folder = str(Path.cwd())
        self._learner_config = serialize(learner_config, "the recipe")
        self._rollout_config = serialize(rollout_config, "the recipe")
        self._node_memory: dict[WorkerHandle, int] = {}

    def check_software(self, workers: Sequence[WorkerHandle]) -> None:
        """Records each worker's node, and raises BadInput if its software differs from the launcher's."""
        calls = {}
        for worker in workers:
            modules = self._rollout_modules if worker.is_rollout_worker else self._learner_modules
            calls[worker] = worker.actor.describe_node.remote(modules)
        nodes: list[NodeInfo] = self._group.wait(_PHASE, calls)
        for worker, node in zip(workers, nodes, strict=True):
            worker.node = node.address
            self._node_memory[worker] = node.memory_bytes
            consistency.require_same(str(worker), node.software_versions, self._software_versions)

    def check_shared_folder(self, out: Path) -> None:
        """Raises BadInput if a learner cannot see the run folder, which would fail the first checkpoint."""
        existing = next(folder for folder in (out, *out.parents) if folder.is_dir())
        learners = self._group.learners
        with tempfile.NamedTemporaryFile(dir=existing, prefix=".") as marker:
            results = self._group.call(_PHASE, learners, "path_exists", marker.name)
        for learner, sees_marker in zip(learners, results, strict=True):
            if not sees_marker:
                raise BadInput(
                    f"out: {learner} does not see {existing}. Each learner writes its part of a checkpoint, "
                    "so `out` must be on a file system that they share with the launcher, at the same path"
                )

    def build(self, workers: Sequence[WorkerHandle]) -> PolicyInfo | None:
        """Makes the workers ready to work, and returns what the first of them reports about the policy."""
        self._configure(workers)
        learners = [worker for worker in workers if worker.is_learner]
        if len(learners) > 1:
            self._connect(learners)

        folder = model_folder(self._model_names["model"], "model", weights=True)
        model_bytes = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
        policy_infos = []
        for loading_now in loading_rounds(workers, self._node_memory, model_bytes):
            calls = {
                worker: worker.actor.build.remote(worker.is_learner, worker.is_rollout_worker)
                for worker in loading_now
            }
            policy_infos += self._group.wait("loading the model", calls)
        for worker in workers:
            worker.is_built = True
        return policy_infos[0]

    @cached_property
    def _model_hashes(self) -> dict[str, str]:
        return consistency.model_hashes(self._model_names)

    def _configure(self, workers: Sequence[WorkerHandle]) -> None:
        """Sends the code and the config, and raises BadInput if a worker's model files are other ones."""
        calls = {}
        for worker in workers:
            config = self._rollout_config if worker.is_rollout_worker else self._learner_config
            calls[worker] = worker.actor.configure.remote(self._sources, self._working_folder, config)
        launcher_hashes = self._model_hashes  # The launcher hashes its files while the workers hash theirs.
        for worker, hashes in zip(workers, self._group.wait(_PHASE, calls), strict=True):
            consistency.require_same(str(worker), hashes, launcher_hashes)

    def _connect(self, learners: Sequence[WorkerHandle]) -> None:
        """Joins the learners in a process group of torch.distributed."""
        [rendezvous] = self._group.call(_PHASE, learners[:1], "open_rendezvous")
        calls = {
            learner: learner.actor.join_process_group.remote(rank, len(learners), rendezvous)
            for rank, learner in enumerate(learners)
        }
        self._group.wait("connecting the learners", calls)
