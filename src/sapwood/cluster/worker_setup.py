"""Takes new workers from their start to the point where they hold their parts."""

import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import ray

from sapwood.cluster import code, consistency
from sapwood.cluster.worker_config import WorkerConfig, pack
from sapwood.cluster.worker_group import WorkerGroup, WorkerHandle
from sapwood.errors import BadInput
from sapwood.utils.pretrained import locate

_PHASE = "starting"
# Loading holds a bfloat16 file and its float32 copy, and half of the memory is left to the rest.
_MEMORY_PER_FILE_BYTE = 6


def turns(
    members: Sequence[WorkerHandle], memory: Mapping[WorkerHandle, int], file_bytes: int
) -> list[list[WorkerHandle]]:
    """Each worker loads the whole model first, so those on one node may have to take turns."""
    groups: dict[int, list[WorkerHandle]] = defaultdict(list)
    before: dict[str | None, int] = defaultdict(int)
    for member in members:
        at_once = max(1, memory[member] // (_MEMORY_PER_FILE_BYTE * file_bytes))
        groups[before[member.node] // at_once].append(member)
        before[member.node] += 1
    return list(groups.values())


class WorkerSetup:
    """Made once, so that a worker that replaces another gets the very same code."""

    def __init__(self, crew: WorkerGroup, learning: WorkerConfig, playing: WorkerConfig) -> None:
        self._crew, self._learning, self._relay = crew, learning, playing.relay
        sources = code.gather()
        self._modules = [name for name in playing.modules() if name not in sources]
        self._software = consistency.software(self._modules)
        self._sources, self._folder = ray.put(sources), str(Path.cwd())
        self._orders = {False: pack(learning, "the recipe"), True: pack(playing, "the recipe")}
        self._memory: dict[WorkerHandle, int] = {}

    @cached_property
    def _models(self) -> dict[str, str]:
        return consistency.model_hashes(self._learning.model_names, weights=True)

    def admit(self, members: Sequence[WorkerHandle]) -> None:
        calls = {one: one.actor.describe.remote(self._modules if one.plays else []) for one in members}
        for member, found in zip(members, self._crew.wait(_PHASE, calls), strict=True):
            member.node, self._memory[member] = found["node"], found["memory"]
            consistency.require_same(str(member), found["software"], self._software)

    def require_shared(self, out: Path) -> None:
        """Now, and not when the first checkpoint is due."""
        nearest = next(folder for folder in (out, *out.parents) if folder.is_dir())
        with tempfile.NamedTemporaryFile(dir=nearest, prefix=".") as sign:
            seen = self._crew.call(_PHASE, self._crew.learners, "sees", sign.name)
        for member, sees in zip(self._crew.learners, seen, strict=True):
            if not sees:
                raise BadInput(
                    f"out: {member} does not see {nearest}. Each learner writes its part of a checkpoint, "
                    "so `out` must be on a file system that they share with the launcher, at the same path"
                )

    def equip(self, members: Sequence[WorkerHandle]) -> dict[str, Any]:
        """Gives what the first of them found out about the policy."""
        crew = self._crew
        calls = {
            one: one.actor.receive.remote(
                self._sources, self._folder, self._orders[one.plays], one.learns or not self._relay
            )
            for one in members
        }
        ours = self._models  # while the workers hash theirs
        for member, hashes in zip(members, crew.wait(_PHASE, calls), strict=True):
            consistency.require_same(str(member), hashes, ours)
        if len(learners := [member for member in members if member.learns]) > 1:
            [place] = crew.call(_PHASE, learners[:1], "listen")
            joins = {
                one: one.actor.join.remote(rank, len(learners), place) for rank, one in enumerate(learners)
            }
            crew.wait("connecting the learners", joins)
        folder = locate(self._learning.model_names["model"], "model", weights=True)
        built = []
        for turn in turns(members, self._memory, sum(f.stat().st_size for f in folder.glob("*.safetensors"))):
            built += crew.wait(
                "loading the model", {m: m.actor.build.remote(m.learns, m.plays) for m in turn}
            )
        for member in members:
            member.is_equipped = True
        return built[0]
