"""The frozen model that a student is distilled from. It reads the student's episodes as a prefix tree."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sapwood.episode import Episode
from sapwood.errors import RunFailed
from sapwood.models.attention import Layout
from sapwood.models.base import MicroBatch, Policy
from sapwood.models.logprobs import TeacherStates
from sapwood.models.policy import CausalPolicy
from sapwood.models.prefix import SharedPrefix, sharing_prefixes
from sapwood.models.scoring import PackedInputs, ScoringNetwork
from sapwood.utils.transfer import to_device


class _TeacherNetwork(ScoringNetwork):
    def score(self, inputs: PackedInputs, layout: Layout | None, temperature: float, entropy: bool) -> Any:
        """Returns hidden states, which are far smaller than logits. The student's pass applies the head."""
        return self.hidden(inputs, layout)[to_device(inputs.slots, self.device)]


class TeacherModel(CausalPolicy):
    network = _TeacherNetwork
    is_frozen = True
    passes = 0  # The forward passes that it has made.

    @torch.no_grad()
    def read(self, episodes: Sequence[Episode]) -> list[Tensor]:
        """Returns, for each episode, the hidden states that predict its action tokens, in host memory."""
        episodes = [self._as_seen(episode) for episode in episodes]
        states: dict[int, Tensor] = {}
        for batch in sharing_prefixes(self.pack(episodes) if episodes else [], _prefix_of):
            hidden = self._forward(self.model, batch, self.temperature, False).to("cpu", self.dtype)
            lengths = [episodes[index].length for index in batch.members]
            states.update(zip(batch.members, hidden.split(lengths), strict=True))
            self.passes += 1
        return [states[index] for index in range(len(episodes))]

    def attach(self, micro_batch: MicroBatch, states: Sequence[Tensor]) -> MicroBatch:
        """Returns the student's micro-batch with the states that `read` gave for its episodes."""
        teacher = TeacherStates(self.model.head, torch.cat(list(states)).to(self.device).float())
        return replace(micro_batch, inputs=replace(micro_batch.inputs, teacher=teacher))

    @torch.no_grad()
    def divergences(self, student: Policy, episodes: Sequence[Episode]) -> tuple[list[np.ndarray], int]:
        """Returns KL(student || teacher) at each action token of each episode, and the teacher's passes."""
        self.passes = 0
        states = self.read(episodes)
        by_episode: dict[int, Tensor] = {}
        for batch in sharing_prefixes(student.pack(episodes), _prefix_of):
            scores = student.score(self.attach(batch, [states[index] for index in batch.members]))
            assert scores.teacher_kl is not None
            lengths = [episodes[index].length for index in batch.members]
            by_episode.update(zip(batch.members, scores.teacher_kl.cpu().split(lengths), strict=True))
        return [by_episode[index].numpy() for index in range(len(episodes))], self.passes

    def _as_seen(self, episode: Episode) -> Episode:
        """Returns the episode with the teacher's own opening, which `rollout.hints` adds, in each context."""
        turns = []
        for turn in episode.turns:
            context = turn.payload["context"]
            if "teacher_opening" in turn.payload:
                rest = context[int(turn.payload["student_opening_length"]) :]
                context = np.concatenate([turn.payload["teacher_opening"], rest])
            if len(context) + len(turn.decisions) > self.files.context:
                raise RunFailed(
                    f"{episode.task.place}: with its hint, the episode is longer than the teacher's context "
                    f"of {self.files.context} tokens. Lower rollout.context"
                )
            turns.append(replace(turn, payload={"context": context}))
        return replace(episode, turns=tuple(turns))


def _prefix_of(micro_batch: MicroBatch) -> SharedPrefix | None:
    return micro_batch.prefix
