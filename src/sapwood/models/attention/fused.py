"""Decides when a pass may use FlexAttention, which must first reproduce the plain path for its shape."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import _StopRecomputationError

from sapwood.models.attention.blocks import Blocks
from sapwood.models.attention.flex import FlexPages, FlexTree
from sapwood.models.attention.kernel import NO_WINDOW, AttentionOptions
from sapwood.models.attention.pages import PAGE_SIZE, Pages, PageTable
from sapwood.models.tree import Tree
from sapwood.utils.pretrained import first_line

FUSED_DEVICES = ("cuda",)
_NARROWEST = 16  # The kernel takes no narrower heads.
_TOLERANCE = 0.03  # Of the result's norm. Rounding to bfloat16 explains under 0.01.
_log = logging.getLogger("sapwood")


class Variant(NamedTuple):
    """What the kernel is compiled and tested for."""

    use: Literal["training", "prompts", "decoding"]
    device: torch.device
    heads: int
    key_heads: int
    width: int
    value_width: int


verdicts: dict[Variant, str | None] = {}  # Why each variant that was tried is not used, or None if it is.


def has_fused_path(tensor: Tensor) -> bool:
    return tensor.device.type in FUSED_DEVICES


def try_fused(
    plan: Callable[[], FlexTree | FlexPages],
    is_decoding: bool,
    states: tuple[Tensor, Tensor, Tensor],
    options: AttentionOptions,
) -> Tensor | None:
    """Returns the attention's output, or None if the plain path must compute it."""
    query, key, value = states
    if not has_fused_path(query) or query.dtype != torch.bfloat16:
        return None
    if options.softcap or options.sinks is not None or query.shape[2] < _NARROWEST:
        return None
    use: Any = "decoding" if is_decoding else "training" if torch.is_grad_enabled() else "prompts"
    variant = Variant(use, query.device, query.shape[1], key.shape[1], key.shape[2], value.shape[2])
    if variant not in verdicts:
        _compare(variant)
    with _ruling_out_on_error(variant):
        return None if verdicts[variant] else plan().attend(query, key, value, options)
    return None


def try_decoding() -> None:
    """Tests decoding for each shape that has been met, so that any notice comes when the model loads."""
    for variant in {known._replace(use="decoding") for known in verdicts} - verdicts.keys():
        _compare(variant)


def _compare(variant: Variant) -> None:
    with _ruling_out_on_error(variant):
        gap = _gap_to_plain(variant)
        _record(variant, None if gap <= _TOLERANCE else f"its results differ by {gap:.2g} of their size")


@contextmanager
def _ruling_out_on_error(variant: Variant) -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, _StopRecomputationError):  # The second is how checkpointing ends a layer.
        raise
    except Exception as error:  # The compiler's errors have no common type.
        _record(variant, f"it raised {type(error).__name__}: {first_line(error):.200}")


def _record(variant: Variant, problem: str | None) -> None:
    verdicts[variant] = problem
    if problem:
        _log.warning(
            f"FlexAttention is not used for {variant.use}, because {problem}. Plain attention takes its "
            "place, which is right but slower."
        )


def _gap_to_plain(variant: Variant) -> float:
    """Returns the largest relative difference in an output or a gradient, with and without a window."""
    device, is_training = variant.device, variant.use == "training"
    fused: FlexTree | FlexPages
    plain: Blocks | Pages
    # The empty hooks keep this apart from the checkpointed layer within which it may run.
    unhooked = torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, lambda saved: saved)
    with torch.inference_mode(not is_training), torch.set_grad_enabled(is_training), unhooked:
        if variant.use == "decoding":  # Three sequences, which share some pages and leave others half used.
            pages, starts = np.array([5, 0, 3, 5, 0, 6, 2]), np.array([0, 64, 128, 0, 64, 100, 0])
            table = PageTable(PAGE_SIZE, pages, starts, np.array([3, 3, 1]), np.array([150, 163, 0]))
            fused, plain, query_count, key_count = (
                FlexPages(table, device),
                Pages(table, device),
                3,
                8 * PAGE_SIZE,
            )
        else:
            paths = [np.concatenate([np.zeros(300), np.full(length, length)]) for length in (3, 70, 200)]
            tree = Tree.grow(paths)
            fused, plain = FlexTree(tree.branches, device), Blocks(tree.branches, device)
            query_count = key_count = len(tree.tokens)
        generator = torch.Generator().manual_seed(0)
        *states, direction = (
            torch.randn(shape, generator=generator).to(device, torch.bfloat16)
            for shape in [
                (query_count, variant.heads, variant.width),
                (key_count, variant.key_heads, variant.width),
                (key_count, variant.key_heads, variant.value_width),
                (query_count, variant.heads, variant.value_width),
            ]
        )

        def results(plan: Any, dtype: torch.dtype, window: int) -> list[Tensor]:
            inputs = [one.detach().to(dtype).requires_grad_(is_training) for one in states]
            output = plan.attend(*inputs, AttentionOptions(window, variant.width**-0.5))
            return [
                output,
                *(torch.autograd.grad(output, inputs, direction.to(dtype)) if is_training else ()),
            ]

        gaps = [
            (ours.detach().float() - theirs.detach()).norm() / theirs.detach().norm()
            for window in (NO_WINDOW, 90)
            for ours, theirs in zip(
                results(fused, torch.bfloat16, window), results(plain, torch.float32, window), strict=True
            )
        ]
        return float(torch.stack(gaps).max())
