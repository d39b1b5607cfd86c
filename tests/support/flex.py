"""Stands in for FlexAttention's GPU kernel: it visits only the blocks in the tables, as that one does."""

import torch
from torch.nn.functional import scaled_dot_product_attention

from sapwood.models.attention import flex, fused


def _blocks(counts, indices, columns):
    """Returns [batch, 1, rows of blocks, columns of blocks], with True for each block that is listed."""
    is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    numbers = torch.arange(columns, device=indices.device)
    return ((indices[..., None] == numbers) & is_listed[..., None]).any(-2)


def dense_mask(mask):
    """Returns [batch, 1, queries, keys]. The mask function is applied only in blocks that are not full."""
    (query_count, key_count), (height, width) = mask.seq_lengths, mask.BLOCK_SIZE
    device = mask.kv_indices.device
    rows, queries, keys = (
        torch.arange(count, device=device) for count in (len(mask.kv_indices), query_count, key_count)
    )

    def by_token(counts, indices):
        return _blocks(counts, indices, key_count // width)[:, :, queries // height][..., keys // width]

    is_seen = mask.mask_mod(rows[:, None, None, None], None, queries[:, None], keys)
    is_seen = by_token(mask.kv_num_blocks, mask.kv_indices) & is_seen
    if mask.full_kv_indices is None:
        return is_seen
    return is_seen | by_token(mask.full_kv_num_blocks, mask.full_kv_indices)


def kernel(query, key, value, mask, scale, paged):
    key, value = (one.expand(len(query), -1, -1, -1) for one in (key, value))
    mask = dense_mask(mask)
    return scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)


def use(monkeypatch, stand_in=kernel):
    """Makes the CPU take the GPU's fused path. Returns the verdicts on it, which begin empty."""
    monkeypatch.setattr(flex, "kernel", stand_in)
    monkeypatch.setattr(fused, "FUSED_DEVICES", ("cpu",))
    monkeypatch.setattr(fused, "_NARROWEST", 1)
    monkeypatch.setattr(fused, "verdicts", {})
    return fused.verdicts
