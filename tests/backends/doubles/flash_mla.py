"""FlashMLA from before it dropped the V3.2 cache, on sm100, and its dense kernel for sm90."""

import inspect
from types import SimpleNamespace

import torch

from . import BF16, F32, FP8, I32, U8, expect, scaled


class FlashMLASchedMeta:
    """The first call fills it, and later ones read it."""

    tile_scheduler_metadata = num_splits = None

    def _holds_for(self, sizes):
        if self.num_splits is None:
            self.tile_scheduler_metadata, self.num_splits = sizes.clone(), sizes + 1
        return self.tile_scheduler_metadata.equal(sizes) and self.num_splits.equal(sizes + 1)


def _attend(q, rows, indices, scale):
    assert q.shape[1] in (64, 128) and indices.shape[1] % 128 == 0
    keys = rows.float()[indices].masked_fill(indices[..., None] < 0, 0)  # an unused pick's row is not loaded
    scores = (q.float() @ keys.mT * scale).masked_fill(indices[:, None] < 0, -torch.inf)
    return (scores.softmax(-1).nan_to_num() @ keys[..., :512]).to(BF16)


def flash_mla_sparse_fwd(q, kv, indices, sm_scale, d_v=512, attn_sink=None, topk_length=None):
    rows, picks = expect(kv, BF16, len(kv), 1, 576)[:, 0], expect(indices, I32, len(q), 1, indices.shape[2])[:, 0]
    return _attend(expect(q, BF16, *q.shape[:2], 576), rows, picks, sm_scale), None, None


def _dense(q, k_cache, block_table, lengths, scale):
    expect(k_cache, BF16, len(k_cache), 64, 1, 576), expect(block_table, I32, len(q), block_table.shape[1])
    out = expect(q, BF16, len(q), 1, q.shape[2], 576)[..., :512].clone()
    for i, length in enumerate(expect(lengths, I32, len(q)).tolist()):
        keys = k_cache[block_table[i]].view(-1, 576)[:length].float()
        out[i] = (q[i].float() @ keys.T * scale).softmax(-1) @ keys[:, :512]
    return out


def flash_mla_with_kvcache(
    q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, num_splits=None,
    softmax_scale=None, causal=False, *, is_fp8_kvcache, indices=None,
):  # fmt: skip
    if indices is None:  # a schedule holds for the lengths that it was made from
        assert not is_fp8_kvcache and head_dim_v == 512
        assert tile_scheduler_metadata._holds_for(cache_seqlens)
        return _dense(q, k_cache, block_table, cache_seqlens, softmax_scale), None
    assert is_fp8_kvcache and head_dim_v == 512 and tile_scheduler_metadata._holds_for(torch.tensor(q.shape))
    codes, scales, rope = expect(k_cache, U8, len(k_cache), 64, 1, 656).view(-1, 656).split([512, 16, 128], 1)
    exponents = (scales.view(I32) & 0x7F800000).view(F32)  # the mantissas are dropped in silence
    rows = torch.cat([scaled(codes.view(FP8), exponents, 1, 128), rope.view(BF16)], 1)
    picks = expect(indices, I32, len(q), 1, indices.shape[2])[:, 0]
    return _attend(expect(q, BF16, len(q), 1, q.shape[2], 576)[:, 0], rows, picks, softmax_scale)[:, None], None


def _behind_a_keyword(function):
    def call(*args, use_legacy=False, **more):
        assert use_legacy, "the current kernels have no dense decode and no V3.2 cache"
        return function(*args, **more)

    signature, keyword = inspect.signature(function), inspect.signature(call).parameters["use_legacy"]
    call.__signature__ = signature.replace(parameters=[*signature.parameters.values(), keyword])
    return call


def modules(fork=False):
    """The `fork` is the wheel sgl-flash-mla."""
    calls = {f.__name__: _behind_a_keyword(f) if fork else f for f in (flash_mla_sparse_fwd, flash_mla_with_kvcache)}
    return {"flash_mla": SimpleNamespace(get_mla_metadata=lambda: (FlashMLASchedMeta(), None), **calls)}
