"""AITER at commit e404860. Its positional order has changed between versions, so these take keywords alone."""

import functools
from types import SimpleNamespace

import torch

from dsa_compile.formats.weights import Weight

from . import BF16, F32, I32, U8, expect, experts_sum, from_mx, gathered, logits, scaled

FP4, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
FP8_BATCHED = "batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant"
# The head counts for which one bf16 query finds a split-KV kernel in hsa/*/mla/mla_asm.csv.
BF16_HEADS = {"gfx942": (8, 16, 32, 128), "gfx950": (8, 16, 32, 64, 128)}


def _tiles(row, column, columns):
    return row // 16 * 16 * columns + column // 16 * 256 + row % 16 * 16 + column % 16


def _scale_tiles(row, column, columns):
    within = column % 4 * 64 + row % 16 * 4 + column % 8 // 4 * 2 + row % 32 // 16
    return row // 32 * 32 * columns + column // 8 * 256 + within


def dynamic_mxfp4_quant(*, x, scaling_mode="even"):
    codes, scales = Weight.encode(x, "mxfp4")[:2]
    return codes, scales.T.contiguous().T


def gemm_afp4wfp4(*, x, w, x_scales, w_scales, dtype=BF16, y=None):
    n, pairs = expect(w, U8, len(w), x.shape[1]).shape
    return (from_mx(x, x_scales) @ from_mx(w, expect(w_scales, U8, n, pairs // 16)).T).to(dtype)


def batched_gemm_a16wfp4(*, x, w, w_scales, dtype=BF16, y=None, transpose_bm=False):
    (b, m, k), n = x.shape, w.shape[1]
    matrix = from_mx(expect(w, U8, b, n, k // 2), expect(w_scales, U8, b, n, k // 32))
    read = 1 << (k.bit_length() - 1)  # wrong, and silently so, unless K is a power of two
    rounded = Weight.encode(x, "mxfp4").decode(F32)
    assert transpose_bm
    return expect(y, dtype, m, b, n).copy_((rounded[..., :read] @ matrix[..., :read].mT).transpose(0, 1))


def _split_rule(num_kv_splits, bs, total_kv, nhead, max_seqlen_q, dtype):
    splits = num_kv_splits or max(1, min(16, 256 // bs, total_kv // bs // 32))
    return splits, torch.arange(bs + 1, dtype=I32) * splits


@functools.wraps(_split_rule)
def get_meta_param(*args, **given):
    """The library's is an LRU cache, which is the only owner of the tensor."""
    splits, starts = _split_rule(*args, **given)
    starts.evictable = True
    return splits, starts


def modules(target):
    fp8 = torch.float8_e4m3fnuz if target == "gfx942" else torch.float8_e4m3fn

    def gemm_a8w8_blockscale(*, XQ, WQ, x_scale, w_scale, dtype=BF16):
        (m, k), n = XQ.shape, len(WQ)
        x = scaled(expect(XQ, fp8, m, k), expect(x_scale, F32, m, k // 128), 1, 128)
        return (x @ scaled(expect(WQ, fp8, n, k), expect(w_scale, F32, -(-n // 128), k // 128), 128, 128).T).to(dtype)

    def fp8_batched(*, X, WQ, w_scale, group_size=128, dtype=BF16, YQ=None, transpose_bm=False):
        (b, m, k), n = X.shape, WQ.shape[1]
        product = X.float() @ expect(WQ, fp8, b, n, k).float().mT * expect(w_scale, F32)
        assert transpose_bm
        return expect(YQ, dtype, m, b, n).copy_(product.transpose(0, 1))

    def stack(w, scales, quant_type):
        assert w.is_shuffled and w.is_contiguous()
        (count, rows, size), data = w.shape, gathered(w, _tiles)
        if quant_type == "per_128x128":
            return scaled(expect(data, fp8, *w.shape), expect(scales, F32, count, rows // 128, size // 128), 128, 128)
        assert (target, w.dtype, quant_type) == ("gfx950", FP4, "per_1x32") and size // 16 % 8 == 0
        return from_mx(data, gathered(expect(scales, E8M0, count, rows, size // 16), _scale_tiles))

    def fused_moe(*, hidden_states, w1, w2, topk_weight, topk_ids, expert_mask, quant_type, w1_scale, w2_scale):
        (gate, up), down = stack(w1, w1_scale, quant_type).chunk(2, 1), stack(w2, w2_scale, quant_type)
        x, shape = expect(hidden_states, BF16, len(hidden_states), gate.shape[2]), topk_ids.shape
        known = len(w1 if expert_mask is None else expert_mask)
        assert expect(topk_ids, I32, *shape).min() >= 0 and topk_ids.max() < known, "an expert is out of range"
        if expert_mask is not None:
            assert len(w1) < 256, "some kernels tuned for 256 experts or more ignore a mask, and some raise"
            assert expect(expert_mask, I32, known).sum() == len(w1) == expert_mask[: len(w1)].sum()
            assert not expert_mask[topk_ids[:, -1]].any(), "with a mask, the last pick is taken for a masked one"
        return experts_sum(x, topk_ids, expect(topk_weight, F32, *shape), gate, up, down).to(BF16)

    def deepgemm_fp8_paged_mqa_logits(
        *,
        q_fp8,
        kv_cache,
        weights,
        out_logits,
        context_lens,
        kv_indices,
        max_model_len,
        Preshuffle=False,
        KVBlockSize=1,
    ):
        (rows, _, heads, _), pages, size = q_fp8.shape, len(kv_cache), KVBlockSize
        assert Preshuffle == (size > 1) and size % 16 in (0, size == 1) and 256 % size == 0
        values, scales = expect(kv_cache, U8, pages, size, 1, 132).flatten(1).split([128 * size, 4 * size], 1)
        values = values.reshape(pages, size, 128)
        keys = (gathered(values, _tiles) if Preshuffle else values).view(fp8).float() * scales.view(F32)[..., None]
        expect(q_fp8, fp8, rows, 1, heads, 128), expect(kv_indices, I32, rows, kv_indices.shape[1])
        expect(out_logits, F32, rows, max_model_len, contiguous=False).fill_(torch.nan)
        for row, length in enumerate(expect(context_lens, I32, rows).tolist()):
            seen = keys[kv_indices[row]].flatten(0, 1)[:length]
            out_logits[row, :length] = logits(q_fp8[row, 0], seen, expect(weights, F32, rows, heads)[row])

    def mla_decode_fwd(
        *, q, kv_buffer, o, qo_indptr, kv_indptr, kv_indices, kv_last_page_lens, max_seqlen_q, sm_scale,
        num_kv_splits=None, num_kv_splits_indptr=None, q_scale=None, kv_scale=None,
    ):  # fmt: skip
        (rows, heads, _), coded = q.shape, q.dtype == fp8
        assert heads in ((8, 16, 128) if coded else BF16_HEADS[target]) and max_seqlen_q == 1, "no such kernel"
        splits, starts = num_kv_splits, num_kv_splits_indptr
        if splits is None or starts is None:
            splits, starts = get_meta_param(splits, rows, len(kv_indices), heads, max_seqlen_q, q.dtype)
        assert not hasattr(starts, "evictable"), "a captured graph would read the splits after they are freed"
        assert expect(starts, I32, rows + 1).equal(torch.arange(rows + 1, dtype=I32) * splits)
        assert splits == 1 or (target, heads) != ("gfx950", 32), "with several splits, ragged tails are wrong"
        assert expect(qo_indptr, I32, rows + 1).diff().eq(1).all() and expect(kv_last_page_lens, I32, rows).eq(1).all()
        keys = expect(kv_buffer, fp8 if coded else BF16, len(kv_buffer), 1, 1, 576)[:, 0, 0].float()
        queries = expect(q, kv_buffer.dtype, rows, heads, 576).float()
        if coded:
            queries, keys = queries * expect(q_scale, F32, 1), keys * expect(kv_scale, F32, 1)
        expect(o, BF16, rows, heads, 512).fill_(torch.nan)
        for row in expect(kv_indptr, I32, rows + 1).diff().nonzero()[:, 0]:
            picks = expect(kv_indices, I32, len(kv_indices))[kv_indptr[row] : kv_indptr[row + 1]]
            assert picks.min() >= 0
            o[row] = (queries[row] @ keys[picks].T * sm_scale).softmax(-1) @ keys[picks, :512]

    top = SimpleNamespace(
        dtypes=SimpleNamespace(fp8=fp8, fp4x2=FP4, fp8_e8m0=E8M0),
        QuantType=SimpleNamespace(per_128x128="per_128x128", per_1x32="per_1x32"),
        gemm_a8w8_blockscale=gemm_a8w8_blockscale,
    )
    homes = {
        "fused_moe": fused_moe,
        "mla": mla_decode_fwd,
        "ops.triton.attention.pa_mqa_logits": deepgemm_fp8_paged_mqa_logits,
    }
    if target == "gfx950":
        homes["ops.triton.quant"] = dynamic_mxfp4_quant
        homes["ops.triton.gemm.basic.gemm_afp4wfp4"] = gemm_afp4wfp4
        homes["ops.triton.gemm.batched.batched_gemm_a16wfp4"] = batched_gemm_a16wfp4
    found = {f"aiter.{home}": SimpleNamespace(**{function.__name__: function}) for home, function in homes.items()}
    found["aiter.mla"].get_meta_param = get_meta_param
    return found | {
        "aiter": top,
        f"aiter.ops.triton.gemm.batched.{FP8_BATCHED}": SimpleNamespace(**{FP8_BATCHED: fp8_batched}),
    }
