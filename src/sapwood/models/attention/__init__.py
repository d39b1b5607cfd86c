"""Tree attention, in which each token of a flattened prefix tree attends only to its ancestors.

`layout` registers it with transformers, so it works in any model's attention layers, and chooses a plan for
each forward pass: `blocks` for prompts and for the update, `pages` for decoding, and `tiles` for the short
passes in which a single call is quicker. On a GPU, `flex` takes the place of all three if `fused` finds
that it gives the same results.
"""

from sapwood.models.attention.kernel import AttentionOptions
from sapwood.models.attention.layout import NAME, Layout, Store, attend, tree_attention, window_of
from sapwood.models.attention.pages import PAGE_SIZE, PageTable

__all__ = [
    "NAME",
    "PAGE_SIZE",
    "AttentionOptions",
    "Layout",
    "PageTable",
    "Store",
    "attend",
    "tree_attention",
    "window_of",
]
