"""The policy for causal language models, which packs episodes into prefix trees and scores their tokens."""

import gc
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sapwood.episode import Episode, Turn
from sapwood.models.base import MicroBatch, Scores
from sapwood.models.config import LoraConfig
from sapwood.models.critic import Critic, load_body
from sapwood.models.export import export_model, prove_export, rounding_effect, with_original_weights
from sapwood.models.files import ModelFiles
from sapwood.models.loading import load_model, recompute_activations, snapshot
from sapwood.models.logprobs import KeptSets
from sapwood.models.network import Network
from sapwood.models.packing import Packing, pack_episodes
from sapwood.models.prefix import SharedPrefix
from sapwood.models.quantized import is_quantized, weight_count
from sapwood.models.rotary import LONG, mark, readings
from sapwood.models.scoring import PackedInputs, ScoringNetwork
from sapwood.models.tree import Branch, Tree, shared_length
from sapwood.utils.hardware import Precision, choose_dtype, compute_in, keep_freed_memory, return_free_memory


def _kept_sets(turns: Sequence[Turn]) -> KeptSets | None:
    if not any("kept" in turn.payload for turn in turns):
        return None
    tokens = [turn.payload["kept"] for turn in turns if "kept" in turn.payload]
    counts = [turn.payload.get("kept_counts", np.zeros(len(turn.decisions), np.int32)) for turn in turns]
    return KeptSets(np.concatenate(tokens), np.concatenate(counts))


def _turns_with_actions(episode: Episode) -> list[Turn]:
    return [turn for turn in episode.turns if len(turn.decisions)]


def _readings(episode: Episode, switch: int | None) -> list[tuple[np.ndarray, int]]:
    """Returns the sequences that score an episode, each with its number of action tokens.

    Every turn is read in the context that it was sampled in. Turns that extend each other merge in the tree.
    """
    return [
        reading
        for turn in _turns_with_actions(episode)
        for reading in readings(turn.payload["context"], turn.decisions, switch)
    ]


def _prompt(paths: Sequence[np.ndarray], action_counts: Sequence[int], switch: int | None) -> np.ndarray:
    """Returns the tokens with which all of an episode's paths begin, and none of which predicts an action."""
    first = paths[0]
    length = min(len(path) - count for path, count in zip(paths, action_counts, strict=False))
    length = min(length, *(shared_length(first, path) for path in paths))
    # On its own, a short beginning of a long sequence would not get longrope's long factors.
    return first[:0] if switch is not None and first[0] >= LONG and length <= switch else first[:length]


class CausalPolicy:
    """A causal language model, with or without LoRA, that the learner can train.

    `pack_tokens` is the token budget of one micro-batch. A subclass sets `network` to use another network
    class.
    """

    network = ScoringNetwork
    is_frozen = False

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
        self.files = files
        self.device = device
        self.temperature = temperature
        self.pack_tokens = pack_tokens
        self.dtype = choose_dtype(precision, device, files.width)
        self.gap_tolerance = (0.15 if self.dtype == torch.bfloat16 else 0.01) / min(temperature, 1)
        if device.type == "cuda":
            # cuDNN's attention builds a plan for each new shape, and the shapes of tiles seldom repeat.
            torch.backends.cuda.enable_cudnn_sdp(False)
        model, self._wrapper = load_model(
            files.name, lora, self.dtype, seed, files.load, device, self.is_frozen
        )
        tokenizer_size = max(files.tokenizer.get_vocab().values()) + 1
        vocabulary = min(tokenizer_size, len(model.get_input_embeddings().weight))
        self.model = self.network(model, vocabulary).to(device)
        self.model.choose_path(self.dtype)
        if device.type == "cpu":
            return_free_memory()
            keep_freed_memory()
            embeddings = model.get_input_embeddings()
            # With tied weights, a sparse gradient adds the few rows that were looked up to the head's
            # gradient, and no table of zeros has to be allocated.
            embeddings.sparse = embeddings.weight is model.get_output_embeddings().weight
        self.why_no_tree = self.model.why_no_tree
        self.reference: Network | None = None
        self._lora = lora

    def facts(self) -> dict[str, object]:
        """Returns the device, precision, packing and parameter counts, for the run's record."""
        parameters = list(self.model.parameters())
        return {
            "device": str(self.device),
            "precision": str(self.dtype).removeprefix("torch."),
            "packing": "plain batches" if self.model.why_no_tree else "prefix tree",
            "parameters": weight_count(self.model),
            "trainable": sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
        }

    def keep_reference(self) -> None:
        """Freezes a copy of the policy as the reference. With LoRA, only the adapter is copied."""
        self.reference = snapshot(self.model)

    def recompute_activations(self) -> None:
        """Turns on gradient checkpointing.

        Call it after every copy of the model has been made, since a later copy would share the wrapped
        layers.
        """
        for model in self.transformers_models():
            recompute_activations(model)

    def transformers_models(self) -> list[Any]:
        """Returns the policy's transformers model, followed by the critic's if it has a separate one."""
        models = [self.model.model]
        critic = self.model.critic
        if critic is not None and critic.body is not None:
            models.append(critic.body.model)
        return models

    def add_critic(self, name: str | None, seed: int) -> None:
        """Adds a value head, on the policy itself or on a separate model of that name.

        Call it after the sampler has made its copy of the policy.
        """
        body = load_body(name, self.model, self._lora, self.dtype, seed) if name else None
        head = (body or self.model).model.get_output_embeddings()
        self.model.critic = Critic(head.weight.shape[1], body).to(self.device)

    def pack(self, episodes: Sequence[Episode], shares: int = 1) -> list[MicroBatch]:
        """Groups the episodes into micro-batches, each a prefix tree or else a batch of padded rows."""
        paths: list[list[np.ndarray]] = []
        action_counts: list[list[int]] = []
        for episode in episodes:
            scored = _readings(episode, self.model.rope_switch)
            paths.append([path for path, _ in scored])
            action_counts.append([count for _, count in scored])
            # The critic also values the state at which a limit cut the episode short.
            after = None if self.model.critic is None else episode.turns[-1].payload.get("after")
            if after is not None:
                paths[-1].append(after + mark(len(after), self.model.rope_switch))
        if self.model.why_no_tree is None:
            prompts = [
                _prompt(*pair, self.model.rope_switch) for pair in zip(paths, action_counts, strict=True)
            ]
            packings = pack_episodes(paths, prompts, self.pack_tokens, shares, self._can_carry_keys)
        else:
            packings = [Packing(0, self._cut_rows(paths, shares))]
        micro_batches = []
        for prefix_length, batches in packings:
            own = [
                self._micro_batch(members, episodes, paths, action_counts, prefix_length)
                for members in batches
            ]
            if prefix_length:
                prefix = SharedPrefix(paths[batches[0][0]][0][:prefix_length].astype(np.int64))
                own = [replace(micro_batch, prefix=prefix) for micro_batch in own]
                own[0] = replace(own[0], size=own[0].size + prefix_length)
            micro_batches += own
        return micro_batches

    @property
    def _can_carry_keys(self) -> bool:
        """Whether keys and values are all that later tokens need from a prefix."""
        critic_body = self.model.critic.body if self.model.critic else None
        return not (self.model.is_recurrent or (critic_body is not None and critic_body.is_recurrent))

    def _micro_batch(
        self,
        members: list[int],
        episodes: Sequence[Episode],
        paths: list[list[np.ndarray]],
        action_counts: list[list[int]],
        skipped: int,
    ) -> MicroBatch:
        """Builds the micro-batch of the episodes whose indices are `members`, less `skipped` first tokens.

        An episode has one action count for each of its paths, except a last path that only the critic reads.
        """
        tree = Tree.grow([path[skipped:] for index in members for path in paths[index]])
        if self.model.why_no_tree is None:
            tokens = tree.tokens
            # The skipped tokens' keys come before the tree's own.
            branches = [
                Branch(np.concatenate([np.arange(skipped), skipped + branch.slots]), skipped + branch.start)
                for branch in tree.branches
            ]
            path_slots = iter(tree.slots)
        else:
            tokens, slots_in_rows = _as_rows(tree)
            branches = None
            path_slots = iter(slots_in_rows)
        action_slots = []
        value_slots = []
        for index in members:
            slots = [next(path_slots)[-count:] for count in action_counts[index]]
            was_cut_short = len(paths[index]) > len(slots)
            final_slot = next(path_slots)[-1:] if was_cut_short else np.array([-1])
            action_slots += slots
            value_slots += [*slots, final_slot]
        turns = [turn for index in members for turn in _turns_with_actions(episodes[index])]
        inputs = PackedInputs(
            tokens,
            branches,
            np.concatenate(action_slots),
            np.concatenate([turn.decisions for turn in turns]),
            np.concatenate(value_slots),
            kept=_kept_sets(turns),
        )
        return MicroBatch(members, tokens.size, inputs)

    def _cut_rows(self, paths: list[list[np.ndarray]], shares: int) -> list[list[int]]:
        """Splits episodes into padded batches of similar lengths, and returns the episode indices of each."""
        most_episodes = math.ceil(len(paths) / shares)
        batches: list[list[int]] = []
        rows = 0
        for index in sorted(range(len(paths)), key=lambda index: max(map(len, paths[index]))):
            new_rows = len(_leaves(Tree.grow(paths[index])))
            is_full = (rows + new_rows) * max(map(len, paths[index])) > self.pack_tokens
            if not batches or is_full or len(batches[-1]) == most_episodes:
                batches.append([])
                rows = 0
            batches[-1].append(index)
            rows += new_rows
        return batches

    def score(self, micro_batch: MicroBatch, entropy: bool = False) -> Scores:
        token_scores, values = self._forward(self.model, micro_batch, self.temperature, entropy)
        return Scores(**token_scores._asdict(), values=values)

    def values(self, micro_batch: MicroBatch) -> Tensor:
        return self._forward(self.model, micro_batch, None, False)

    @torch.no_grad()
    def score_reference(self, micro_batch: MicroBatch) -> Tensor:
        assert self.reference is not None
        return self._forward(self.reference, micro_batch, self.temperature, False)[0].logprobs

    def _forward(
        self, network: Network, micro_batch: MicroBatch, temperature: float | None, entropy: bool
    ) -> Any:
        prefix = micro_batch.prefix
        if prefix is None:
            with compute_in(self.dtype, self.device):
                return network(micro_batch.inputs, temperature, entropy)
        # Autocast shares its casts of the weights within a block, and the two passes must share no graph.
        with compute_in(self.dtype, self.device):
            prefix.compute_once(lambda: network(None, temperature, prefix=prefix))
        with compute_in(self.dtype, self.device):
            return network(micro_batch.inputs, temperature, entropy, prefix)

    def export(self, folder: Path, adapter: bool = False, prove: bool = True, bfloat16: bool = False) -> None:
        return_free_memory()
        network, wrapper = self.model, self._wrapper
        if is_quantized(network.model) and (prove or not adapter):
            network, wrapper = with_original_weights(network, wrapper, self.files)
        export_model(network, wrapper, self.files, folder, adapter, bfloat16)
        if prove:
            gc.collect()  # The merged copy refers to itself, and must be gone before the export is loaded.
            return_free_memory()
            prove_export(network, self.files, folder, adapter)

    def rounding_effect(self, folder: Path) -> tuple[float, float]:
        """Returns how far rounding has moved the logits of this export, and how far training has."""
        network = self.model
        if is_quantized(network.model):
            network, _ = with_original_weights(network, self._wrapper, self.files)
        return rounding_effect(network, self.files, folder)


def _leaves(tree: Tree) -> list[np.ndarray]:
    """Returns the slots of each path that no other path extends."""
    next_starts = [branch.start for branch in tree.branches[1:]] + [-1]
    return [
        branch.slots
        for branch, next_start in zip(tree.branches, next_starts, strict=True)
        if next_start != len(branch.slots)
    ]


def _as_rows(tree: Tree) -> tuple[np.ndarray, list[np.ndarray]]:
    """Lays a tree out as right-padded rows, and returns them with each path's slots in the flattened rows."""
    leaves = _leaves(tree)
    rows = np.zeros((len(leaves), max(map(len, leaves))), np.int64)
    slot_in_rows = np.zeros(len(tree.tokens), np.int64)
    for index, leaf in enumerate(leaves):
        rows[index, : len(leaf)] = tree.tokens[leaf]
        slot_in_rows[leaf] = index * rows.shape[1] + np.arange(len(leaf))
    return rows, [slot_in_rows[slots] for slots in tree.slots]
