"""The masks, tables and shapes that a GPU's fused attention gets, and the guard around it."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sapwood
from sapwood.engines.cache import PrefixCache
from sapwood.engines.scheduler import ForwardPass
from sapwood.models.attention import PAGE_SIZE, AttentionOptions, PageTable, flex, fused
from sapwood.models.attention.kernel import NO_WINDOW
from sapwood.models.tree import Tree
from support import flex as stand_in
from support import runs

CPU = torch.device("cpu")
WINDOWS = st.sampled_from([1, 50, 200, NO_WINDOW])
# Each path is a few runs of one token, so that paths share prefixes of all lengths.
RUNS = st.lists(st.tuples(st.integers(0, 1), st.integers(1, 300)), min_size=1, max_size=3)
PATHS = st.lists(RUNS.map(lambda runs: np.repeat(*zip(*runs, strict=True))), min_size=1, max_size=5)


@settings(max_examples=40)
@given(PATHS, WINDOWS)
def test_a_trees_tables_and_mask_show_each_token_its_ancestors(paths, window):
    tree = Tree.grow(paths)
    mask = flex.FlexTree(tree.branches, CPU).mask(window)
    expected = np.zeros(mask.seq_lengths, bool)
    for slots in tree.slots:
        for position, slot in enumerate(slots):
            expected[slot, slots[max(0, position - window + 1) : position + 1]] = True
    assert np.array_equal(stand_in.dense_mask(mask)[0, 0], expected)


def test_the_tables_leave_out_the_blocks_of_other_branches_and_need_no_mask_in_the_prompt():
    tree = Tree.grow([np.repeat([0, branch], [512, 256]) for branch in (1, 2, 3)])
    mask = flex.FlexTree(tree.branches, CPU).mask(NO_WINDOW)
    assert mask.kv_num_blocks.flatten().tolist() == [1] * 10
    assert mask.full_kv_num_blocks.flatten().tolist() == [0, 1, 2, 3, 4, 5, 4, 5, 4, 5]


@settings(max_examples=40)
@given(PATHS, WINDOWS)
def test_a_page_table_shows_each_sequence_its_own_keys_in_the_pool(paths, window):
    cache, forward_pass = PrefixCache(lambda: 10**6), ForwardPass()
    for tokens in (path.tolist() for path in paths):
        forward_pass.decoding.append(cached := cache.new_path())
        cache.add(cached, tokens[cache.follow(cached, tokens) :])
    pool_pages = cache.page_count + 1
    mask = flex.FlexPages(forward_pass.page_table(), CPU).mask(window, pool_pages)
    expected = np.zeros((len(paths), pool_pages * PAGE_SIZE), bool)
    for row, cached in enumerate(forward_pass.decoding):
        expected[row, cached.slots()[-window:]] = True
    assert np.array_equal(stand_in.dense_mask(mask)[:, 0, 0], expected)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("use", ["prompts", "decoding"])
def test_torchs_own_unfused_flex_attention_takes_these_shapes_and_agrees(use, monkeypatch):
    def unfused(query, key, value, **options):
        key, value = (one.expand(len(query), -1, -1, -1) for one in (key, value))
        return flex._flex(query, key, value, **options)

    monkeypatch.setattr(flex, "kernel", unfused)
    assert fused._gap_to_plain(fused.Variant(use, CPU, 4, 2, 16, 16)) < 0.01


def train(settings_for, **changes):
    data = {"train": ["a" * 150, "b" * 70], "eval": None, "eval_fraction": 0}
    return runs.lines(
        sapwood.train(**settings_for(precision="bfloat16", steps=1, data=data, **changes)).path
    )[0]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_run_on_the_fused_path_has_the_plain_paths_gradient(
    settings_for, models, monkeypatch, tmp_path, checkpointing
):
    changes = {"model": models("qwen3"), "update": {"activation_checkpointing": checkpointing}}
    plain, shapes = train(settings_for, out=tmp_path / "plain", **changes), set()

    def watched(query, *others, **options):
        shapes.add((options["paged"], query.requires_grad))
        return stand_in.kernel(query, *others, **options)

    verdicts = stand_in.use(monkeypatch, watched)
    line = train(settings_for, **changes)
    assert list(verdicts.values()) == [None] * 3 and len(shapes) == 3
    assert line["logprob_gap"] < 0.02 and line["grad_norm"] == pytest.approx(plain["grad_norm"], rel=0.2)


def wrong_values(query, key, value, **options):
    return stand_in.kernel(query, key, value.roll(1, 2), **options)


def wrong_gradient(query, key, value, **options):
    return stand_in.kernel(query, key.detach() + (key - key.detach()) / 2, value, **options)


def raises(*_, **__):
    raise RuntimeError("no compiler")


def raises_later(query, key, value, **options):
    """The shapes of the test at load pass."""
    is_new = options["paged"] and len(query) != 3
    return (raises if is_new else stand_in.kernel)(query, key, value, **options)


@pytest.mark.parametrize(
    ("kernel", "uses", "cause"),
    [
        (wrong_values, {"prompts", "training", "decoding"}, "its results differ"),
        (wrong_gradient, {"training"}, "its results differ"),
        (raises, {"prompts", "training", "decoding"}, "it raised RuntimeError: no compiler"),
        (raises_later, {"decoding"}, "it raised RuntimeError: no compiler"),
    ],
)
def test_a_kernel_that_differs_or_raises_gives_way(settings_for, monkeypatch, caplog, kernel, uses, cause):
    verdicts = stand_in.use(monkeypatch, kernel)
    assert train(settings_for)["logprob_gap"] < 0.02
    assert {variant.use for variant, problem in verdicts.items() if problem} == uses
    assert all(caplog.text.count(f"not used for {use}, because {cause}") == 1 for use in uses)


def test_the_compiler_traces_each_use_once_for_all_sizes_and_keeps_the_tile_size_constant(monkeypatch):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return lambda *inputs: [
            next(one for one in inputs if isinstance(one, torch.Tensor) and one.dim() == 4)
        ]

    monkeypatch.setattr(flex, "_compiled", lambda: compiled)
    compiled = torch.compile(flex._flex, dynamic=True, fullgraph=True, backend=backend)
    for rows, pages, window in [(3, 8, NO_WINDOW), (5, 11, 90), (7, 23, NO_WINDOW)]:
        first, pools = np.arange(rows), torch.zeros(2, pages * PAGE_SIZE, 2, 16).unbind()
        table = PageTable(PAGE_SIZE, first, 0 * first, 1 + 0 * first, first)
        flex.FlexPages(table, CPU).attend(torch.zeros(rows, 4, 16), *pools, AttentionOptions(window, 0.25))
        tree = Tree.grow([np.zeros(pages * 50), np.ones(rows)])
        states = [torch.zeros(len(tree.tokens), heads, 16) for heads in (4, 2, 2)]
        flex.FlexTree(tree.branches, CPU).attend(*states, AttentionOptions(window, 0.25))
    assert len(graphs) == 2 and f"'BLOCK_N': {PAGE_SIZE}," in graphs[0].code
