"""The causal language model as a policy: it packs episodes into prefix trees, and scores them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sapwood.episode import Episode
from sapwood.hardware import Precision, choose_dtype, compute_in, return_free_memory
from sapwood.policies.base import Pack, Scores
from sapwood.policies.causal.attention import Layout
from sapwood.policies.causal.config import LoraConfig
from sapwood.policies.causal.export import export_model, prove_export
from sapwood.policies.causal.files import ModelFiles
from sapwood.policies.causal.loading import load_model, recompute_activations, snapshot
from sapwood.policies.causal.logprobs import chosen_logprobs
from sapwood.policies.causal.network import Network
from sapwood.policies.causal.tree import Branch, Tree, cut


@dataclass(frozen=True)
class _Inputs:
    tokens: np.ndarray  # a flat tree, or padded rows
    branches: list[Branch] | None
    slots: np.ndarray  # for each decision, the token that it followed
    chosen: np.ndarray


def _paths(episode: Episode) -> list[np.ndarray]:
    """Each turn in the context that it was sampled in. Turns that extend each other merge in the tree."""
    return [np.concatenate([turn.payload["context"], turn.decisions[:-1]]) for turn in episode.turns]


class _Scoring(Network):
    """All of a pack's work happens inside `forward`, where a sharded model has its weights."""

    def forward(self, inputs: _Inputs, temperature: float, entropy: bool) -> tuple[Tensor, Tensor | None]:
        if inputs.branches is not None:
            hidden = self.tree_body(inputs.tokens, Layout(inputs.branches, self.device))
        else:  # padding is on the right, where no causal layer can see it
            hidden = self.body(torch.as_tensor(inputs.tokens, device=self.device)).flatten(0, 1)
        return chosen_logprobs(
            self.head, self.vocabulary, hidden, inputs.slots, inputs.chosen, temperature, entropy
        )


class CausalPolicy:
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
        model, self._wrapper = load_model(files.name, lora, self.dtype, seed)
        vocabulary = min(
            max(files.tokenizer.get_vocab().values()) + 1, len(model.get_input_embeddings().weight)
        )
        self.model = _Scoring(model, vocabulary).to(device)
        self.model.choose_path()
        self.reference: Network | None = None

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
        recompute_activations(self.model.model)

    def pack(self, episodes: Sequence[Episode], shares: int = 1) -> list[Pack]:
        paths = [_paths(episode) for episode in episodes]
        plain = self.model.no_tree is not None
        packs = []
        for members in self._cut_rows(paths) if plain else cut(paths, self.pack_tokens, shares):
            tree = Tree.grow([path for index in members for path in paths[index]])
            turns = [turn for index in members for turn in episodes[index].turns]
            tokens, slots = _as_rows(tree) if plain else (tree.tokens, tree.slots)
            inputs = _Inputs(
                tokens,
                None if plain else tree.branches,
                np.concatenate([own[-len(turn.decisions) :] for own, turn in zip(slots, turns, strict=True)]),
                np.concatenate([turn.decisions for turn in turns]),
            )
            packs.append(Pack(members, tokens.size, inputs))
        return packs

    def _cut_rows(self, paths: list[list[np.ndarray]]) -> list[list[int]]:
        batches: list[list[int]] = []
        rows = 0
        for index in sorted(range(len(paths)), key=lambda index: max(map(len, paths[index]))):
            own = len(_leaves(Tree.grow(paths[index])))
            if not batches or (rows + own) * max(map(len, paths[index])) > self.pack_tokens:
                batches.append([])
                rows = 0
            batches[-1].append(index)
            rows += own
        return batches

    def score(self, pack: Pack, entropy: bool = False) -> Scores:
        with compute_in(self.dtype, self.device):
            return Scores(*self.model(pack.inputs, self.temperature, entropy))

    @torch.no_grad()
    def score_reference(self, pack: Pack) -> Tensor:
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
