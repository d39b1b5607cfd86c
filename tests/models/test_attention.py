"""Each plan of tree attention against softmax attention over each token's ancestors, in float64."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sapwood.engines import cache
from sapwood.engines import scheduler as scheduling
from sapwood.engines.base import Request
from sapwood.engines.decoding import SequenceState
from sapwood.models import attention
from sapwood.models.attention import AttentionOptions, Layout, blocks, kernel, layout, pages, tiles
from sapwood.models.attention.kernel import NO_WINDOW
from sapwood.models.tree import Tree

CPU = torch.device("cpu")
PATHS = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12).map(np.array), min_size=1, max_size=14)
WINDOWS = st.sampled_from([NO_WINDOW, 3])
KINDS = st.sampled_from(["plain", "softcap", "sinks", "narrow values"])


@functools.cache
def _drawn(*shape, seed):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def random(*shape, seed):
    return _drawn(*shape, seed=seed).clone()


def options_of(kind, window):
    sinks = random(4, seed=9).requires_grad_() if kind == "sinks" else None
    return AttentionOptions(window, 0.7, 1.5 if kind == "softcap" else None, sinks)


def by_definition(query, keys, values, options):
    """One query of four heads, with the keys and values of its path, which have two."""
    keys, values = (one[-options.window :].repeat_interleave(2, 1) for one in (keys, values))
    scores = (keys * query).sum(-1) * options.scaling
    if options.softcap:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    weights = scores.exp()
    total = weights.sum(0) + (0 if options.sinks is None else options.sinks.exp())
    return ((weights / total)[..., None] * values).sum(0)


@settings(max_examples=60)
@given(PATHS, st.integers(1, 9), WINDOWS, KINDS, st.booleans())
def test_outputs_and_gradients_on_a_tree(paths, size, window, kind, tiled):
    tree, options = Tree.grow(paths), options_of(kind, window)
    shapes = [(4, 4), (2, 4), (2, 3 if kind == "narrow values" else 4)]
    q, k, v = (random(len(tree.tokens), *shape, seed=n).requires_grad_() for n, shape in enumerate(shapes))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "_TILED_DEVICES", ("cpu",) if tiled else ())
        patch.setattr(tiles, "_TILE_TOKENS", size)
        patch.setattr(kernel, "_LONG_KEYS", size)
        patch.setattr(torch, "get_num_threads", lambda: 3)
        for name, value in (("_SHORT_RUN", size // 2), ("_MASKED_KEYS", 6), ("_PIECE_AREA", 4 * size)):
            patch.setattr(blocks, name, value)
        by_columns = v.mT.contiguous().mT  # The sampler's linear layers may give this layout.
        ours = attention.attend(q, k, by_columns, Layout(tree.branches, CPU), options)
        ancestors = [
            one.slots[: end + 1] for one in tree.branches for end in range(one.start, len(one.slots))
        ]
        theirs = torch.stack([by_definition(q[path[-1]], k[path], v[path], options) for path in ancestors])
        torch.testing.assert_close(ours, theirs)
        leaves = [q, k, v] if options.sinks is None else [q, k, v, options.sinks]
        direction = random(*ours.shape, seed=5)
        torch.testing.assert_close(*(torch.autograd.grad(one, leaves, direction) for one in (ours, theirs)))


@settings(max_examples=50)
@given(PATHS, st.integers(1, 60), st.integers(1, 9), WINDOWS, KINDS, st.integers(0, 2))
def test_the_scheduler_and_the_cache_give_each_token_its_ancestors(
    prompts, capacity, batch, window, kind, gap
):
    """Keys stand for their whole prefix, so a wrong, evicted or unwritten slot changes the output."""
    options, width = options_of(kind, window), 3 if kind == "narrow values" else 4
    draw = np.random.default_rng(0)

    def states(tokens):
        both = random(8, 4, seed=hash(tuple(tokens)) % 2**31)
        return both[:4], both[4:6], both[6:, :width]

    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        for module, name, value in (
            (cache, "PAGE_SIZE", 3),
            (scheduling, "PAGE_SIZE", 3),
            (scheduling, "_PREFILL_TOKENS", 9),
            (layout, "_GATHERED_KEYS", 99 if gap == 2 else 0),
            (pages, "_LARGEST_GAP", gap),
            (pages, "_MOST_SPANS", 2),
            (blocks, "_SHORT_RUN", 3),
        ):
            patch.setattr(module, name, value)
        scheduler = scheduling.Scheduler(cache.PrefixCache(lambda: capacity), batch)
        scheduler.waiting += [
            SequenceState(Request(one, 1 + n % 7, 1.0, n), str) for n, one in enumerate(prompts)
        ]
        finished = []
        while scheduler.waiting or scheduler.running:
            forward_pass = scheduler.schedule()
            prefixes = {
                slot: sequence.tokens[: end + 1]
                for sequence, path in scheduler.running.items()
                for end, slot in enumerate(path.slots().tolist())
            }
            computed = [prefixes[slot] for slot in forward_pass.rows]
            assert forward_pass.tokens == [prefix[-1] for prefix in computed]
            store = scheduler.cache.writer(torch.tensor(list(forward_pass.rows)))
            plan = Layout(forward_pass.branches, CPU, store, forward_pass.page_table())
            assert plan.positions.tolist() == [len(prefix) - 1 for prefix in computed]
            outputs = attention.attend(
                *map(torch.stack, zip(*map(states, computed), strict=True)), plan, options
            )
            for sequence, row in zip(scheduler.running, forward_pass.last_rows, strict=True):
                along = [states(sequence.tokens[: end + 1]) for end in range(len(sequence.tokens))]
                q, k, v = map(torch.stack, zip(*along, strict=True))
                torch.testing.assert_close(outputs[row], by_definition(q[-1], k, v, options))
                sequence.add(int(draw.integers(2)), 0.0, 0)
            finished += scheduler.retire()
    assert len(finished) == len(prompts)


def test_what_is_kept_for_the_backward_pass_grows_in_line_with_the_length():
    def kept(length, window):
        sizes = []
        q, k, v = (random(length, heads, 4, seed=0).requires_grad_() for heads in (4, 2, 2))
        with torch.autograd.graph.saved_tensors_hooks(lambda one: sizes.append(one.numel()), lambda _: None):
            attention.attend(
                q, k, v, Layout(Tree.grow([np.zeros(length)]).branches, CPU), options_of("", window)
            )
        return sum(sizes)

    assert all(kept(2000, window) == 10 * kept(200, window) for window in (NO_WINDOW, 50))
