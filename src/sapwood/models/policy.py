"""The causal language model as a policy: it packs episodes into prefix trees, and scores them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sapwood.episode import Episode, Turn
from sapwood.models.attention import Layout
from sapwood.models.base import MicroBatch, Scores
from sapwood.models.config import LoraConfig
from sapwood.models.critic import Critic, load_body
from sapwood.models.export import export_model, prove_export
from sapwood.models.files import ModelFiles
from sapwood.models.loading import load_model, recompute_activations, snapshot
from sapwood.models.logprobs import chosen_logprobs
from sapwood.models.network import Network
from sapwood.models.rotary import mark, readings
from sapwood.models.tree import Branch, Tree, cut
from sapwood.utils.hardware import Precision, choose_dtype, compute_in, keep_freed_memory, return_free_memory


@dataclass(frozen=True)
class PackedInputs:
    tokens: np.ndarray  # a flat tree, or padded rows
    branches: list[Branch] | None
    slots: np.ndarray  # for each decision, the token that it followed
    chosen: np.ndarray
    valued: np.ndarray  # as `slots`, with one more for each episode: where it was cut, or -1


def _decided(episode: Episode) -> list[Turn]:
    return [turn for turn in episode.turns if len(turn.decisions)]


def _readings(episode: Episode, switch: int | None) -> list[tuple[np.ndarray, int]]:
    """Each turn in the context that it was sampled in. Turns that extend each other merge in the tree."""
    return [
        reading
        for turn in _decided(episode)
        for reading in readings(turn.payload["context"], turn.decisions, switch)
    ]


def _hidden(network: Network, inputs: PackedInputs, layout: Layout | None) -> Tensor:
    if layout is not None:
        return network.tree_body(inputs.tokens, layout)
    # Padding is on the right, where no causal layer can see it.
    return network.body(torch.as_tensor(inputs.tokens, device=network.device)).flatten(0, 1)


class ScoringNetwork(Network):
    """All of a pack's work happens inside `forward`, where a sharded model has its weights."""

    critic: Critic | None

    def __init__(self, model: Any, vocabulary: int) -> None:
        super().__init__(model, vocabulary)
        self.critic = None

    def hidden(self, inputs: PackedInputs, layout: Layout | None) -> Tensor:
        return _hidden(self, inputs, layout)

    def forward(
        self, inputs: PackedInputs, temperature: float | None, entropy: bool = False
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """Log-probabilities, entropy and values. Without a temperature, only what `Policy.values` gives."""
        layout = None if inputs.branches is None else Layout(inputs.branches, self.device)
        own = None if self.critic is None else self.critic.body
        hidden = self.hidden(inputs, layout) if temperature or own is None else _hidden(own, inputs, layout)
        values = None
        if self.critic is not None:
            # Detached, so that the critic's errors never move the policy.
            states = _hidden(own, inputs, layout) if temperature and own is not None else hidden.detach()
            slots = torch.as_tensor(inputs.slots if temperature else inputs.valued, device=self.device)
            values = torch.where(slots >= 0, self.critic(states[slots]), 0)
        if not temperature:
            return None, None, values
        scores = chosen_logprobs(
            self.head, self.vocabulary, hidden, inputs.slots, inputs.chosen, temperature, entropy
        )
        return *scores, values


class CausalPolicy:
    network = ScoringNetwork

    def __init__(
        self,
        files: ModelFiles,
        device: torch.device,
        *,
        lora: LoraConfig | None = None,
        precision: Precision = "auto",
        temperature: float = 1.0,
        pack_tokens: int = 2048,
        seed: int = 0,
    ) -> None:
        self.files, self.device, self.temperature, self.pack_tokens = files, device, temperature, pack_tokens
        self.dtype = choose_dtype(precision, device, files.width)
        self.gap_tolerance = (0.15 if self.dtype == torch.bfloat16 else 0.01) / min(temperature, 1)
        if (
            device.type == "cuda"
        ):  # cuDNN's attention builds a plan for each new shape, and tiles seldom repeat
            torch.backends.cuda.enable_cudnn_sdp(False)
        model, self._wrapper = load_model(files.name, lora, self.dtype, seed, files.load)
        vocabulary = min(
            max(files.tokenizer.get_vocab().values()) + 1, len(model.get_input_embeddings().weight)
        )
        self.model = self.network(model, vocabulary).to(device)
        self.model.choose_path(self.dtype)
        if device.type == "cpu":
            return_free_memory()
            keep_freed_memory()
            embeddings = model.get_input_embeddings()
            # The few rows that were looked up are then added to the head's gradient, not to a table of zeros.
            embeddings.sparse = embeddings.weight is model.get_output_embeddings().weight
        self.no_tree = self.model.no_tree
        self.reference: Network | None = None
        self._lora = lora

    def facts(self) -> dict[str, object]:
        parameters = list(self.model.parameters())
        return {
            "device": str(self.device),
            "precision": str(self.dtype).removeprefix("torch."),
            "packing": "plain batches" if self.model.no_tree else "prefix tree",
            "parameters": sum(parameter.numel() for parameter in parameters),
            "trainable": sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
        }

    def keep_reference(self) -> None:
        """Freezes a copy of the policy as it is now. With LoRA it shares all but the adapter."""
        self.reference = snapshot(self.model)

    def recompute_activations(self) -> None:
        """Call it after every copy has been made: the wrapped layers would be shared with later ones."""
        for model in self.stacks():
            recompute_activations(model)

    def stacks(self) -> list[Any]:
        """The transformers models in it: the policy's, and a separate critic's."""
        body = self.model.critic and self.model.critic.body
        return [self.model.model, *([body.model] if body else [])]

    def add_critic(self, name: str | None, seed: int) -> None:
        """A head on the policy, or on the model of that name. Call it after the sampler has made its copy."""
        body = load_body(name, self.model, self._lora, self.dtype, seed) if name else None
        head = (body or self.model).model.get_output_embeddings()
        self.model.critic = Critic(head.weight.shape[1], body).to(self.device)

    def pack(self, episodes: Sequence[Episode], shares: int = 1) -> list[MicroBatch]:
        scored = [_readings(episode, self.model.rope_switch) for episode in episodes]
        paths = [[path for path, _ in own] for own in scored]
        for episode, own_paths in zip(episodes, paths, strict=True):
            if (
                self.model.critic is not None
                and (after := episode.turns[-1].payload.get("after")) is not None
            ):
                own_paths.append(after + mark(len(after), self.model.rope_switch))
        plain = self.model.no_tree is not None
        packs = []
        for members in self._cut_rows(paths, shares) if plain else cut(paths, self.pack_tokens, shares):
            tree = Tree.grow([path for index in members for path in paths[index]])
            tokens, slots = _as_rows(tree) if plain else (tree.tokens, tree.slots)
            places, decided, valued = iter(slots), [], []
            for index in members:
                own = [next(places)[-count:] for _, count in scored[index]]
                decided += own
                valued += [*own, next(places)[-1:] if len(paths[index]) > len(own) else np.array([-1])]
            chosen = [turn.decisions for index in members for turn in _decided(episodes[index])]
            arrays = map(np.concatenate, (decided, chosen, valued))
            packs.append(
                MicroBatch(
                    members, tokens.size, PackedInputs(tokens, None if plain else tree.branches, *arrays)
                )
            )
        return packs

    def _cut_rows(self, paths: list[list[np.ndarray]], shares: int) -> list[list[int]]:
        most = -(-len(paths) // shares)  # episodes in one
        batches: list[list[int]] = []
        rows = 0
        for index in sorted(range(len(paths)), key=lambda index: max(map(len, paths[index]))):
            own = len(_leaves(Tree.grow(paths[index])))
            is_full = (rows + own) * max(map(len, paths[index])) > self.pack_tokens
            if not batches or is_full or len(batches[-1]) == most:
                batches.append([])
                rows = 0
            batches[-1].append(index)
            rows += own
        return batches

    def score(self, pack: MicroBatch, entropy: bool = False) -> Scores:
        with compute_in(self.dtype, self.device):
            logprobs, entropies, values = self.model(pack.inputs, self.temperature, entropy)
        return Scores(logprobs, entropies, values=values)

    def values(self, pack: MicroBatch) -> Tensor:
        with compute_in(self.dtype, self.device):
            return self.model(pack.inputs, None)[2]

    @torch.no_grad()
    def score_reference(self, pack: MicroBatch) -> Tensor:
        assert self.reference is not None
        with compute_in(self.dtype, self.device):
            return self.reference(pack.inputs, self.temperature, False)[0]

    def export(self, folder: Path, adapter: bool = False, prove: bool = True) -> None:
        return_free_memory()
        export_model(self.model, self._wrapper, self.files, folder, adapter)
        if prove:
            prove_export(self.model, self.files, folder, adapter)


def _leaves(tree: Tree) -> list[np.ndarray]:
    """The paths that no other path extends."""
    following = [branch.start for branch in tree.branches[1:]] + [-1]
    return [b.slots for b, start in zip(tree.branches, following, strict=True) if start != len(b.slots)]


def _as_rows(tree: Tree) -> tuple[np.ndarray, list[np.ndarray]]:
    leaves = _leaves(tree)
    rows = np.zeros((len(leaves), max(map(len, leaves))), np.int64)
    place = np.zeros(len(tree.tokens), np.int64)
    for index, leaf in enumerate(leaves):
        rows[index, : len(leaf)] = tree.tokens[leaf]
        place[leaf] = index * rows.shape[1] + np.arange(len(leaf))
    return rows, [place[slots] for slots in tree.slots]
