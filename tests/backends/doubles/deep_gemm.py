"""DeepGEMM as vLLM bundles it ("vllm") and as the wheel sgl-deep-gemm ("sgl"). Its GEMMs are Blackwell's."""

from types import SimpleNamespace

import torch

from . import BF16, F32, FP8, I32, U8, expect, from_mx, logits, mega_moe, scaled

SMS, I8 = 148, torch.int8


def _exponents(scales):
    assert not (scales.contiguous().view(I32) & 0x807FFFFF).any(), "a scale is no power of two"
    return scales


def _vectors(q, *lead):
    """The dtype and shape of vectors of 128 values in the queries' format."""
    return (I8, *lead, 64) if q.dtype == I8 else (FP8, *lead, 128)


def _words(scales, rows, columns):
    """Four exponents to a word, with the rows innermost and padded to 16 bytes."""
    stride = expect(scales, I32, rows, columns // 128, contiguous=False).stride()
    assert stride[0] == 1 and (stride[1] == -(-rows // 4) * 4 or columns == 128)
    return scales


def _epilogues():
    """Each class gives a function that stores the float32 product."""

    def to_fp8(sfd):
        def store(d, product):
            groups = product.to(BF16).float().unflatten(1, (-1, 32))
            exponents = (groups.abs().amax(-1).clamp_min(1e-4) / 448).log2().ceil()
            expect(d, FP8, *product.shape).copy_((groups / exponents.exp2()[..., None]).flatten(1))
            _words(sfd, *product.shape).copy_((exponents + 127).to(U8).view(I32))

        return store

    def stochastically(d, product):
        bits = product.view(I32) + torch.randint(1 << 16, product.shape, dtype=I32)
        expect(d, BF16, *product.shape).copy_((bits & -(1 << 16)).view(F32))

    def times(alpha):
        return lambda d, product: expect(d, BF16, *product.shape).copy_(product * alpha)

    return SimpleNamespace(
        Identity=lambda: times(1),
        Alpha=times,
        BF16StochasticRounding=lambda: stochastically,
        FP8CastWithClamp=to_fp8,
    )


def _mega_gate(
    x, weight, num_topk, use_shared_as_routed, num_shared_experts, routed_scaling_factor, ep_rank,
    scoring_func="sqrtsoftplus", mask=None, bias=None,
):  # fmt: skip
    count, width = expect(weight, BF16, *weight.shape).shape
    assert scoring_func == "sqrtsoftplus" and not use_shared_as_routed and mask is None
    assert width % 256 == count % 4 == 0 and count <= 512 and 0 < num_topk <= min(count, 32)
    scores = torch.nn.functional.softplus(expect(x, BF16, len(x), width).float() @ weight.float().T).sqrt()
    experts = (scores if bias is None else scores + expect(bias, F32, count)).topk(num_topk).indices
    weights = scores.gather(1, experts)
    return experts, weights / (weights.sum(1, keepdim=True) + 1e-20) * routed_scaling_factor


def _operands(target, a, b, recipe_a, recipe_b, *lead):
    (m, k), n = a[0].shape, b[0].shape[-2]
    if a[1].dtype == I32:
        assert (target, recipe_a) == ("sm100", (1, 32))
        x = scaled(expect(a[0], FP8, m, k), 2.0 ** (_words(a[1], m, k).flatten().view(U8).view(m, -1) - 127.0), 1, 32)
    else:
        assert recipe_a in (None, (1, 128))
        x = scaled(expect(a[0], FP8, m, k), _exponents(expect(a[1], F32, m, k // 128, contiguous=False)), 1, 128)
    if b[0].dtype == FP8:
        assert recipe_b == (recipe_a and (128, 128))
        scales = _exponents(expect(b[1], F32, *lead, -(-n // 128), k // 128))
        return x, scaled(expect(b[0], FP8, *lead, n, k), scales, 128, 128)
    assert recipe_a and (target, recipe_b) == ("sm100", (1, 32))
    assert expect(b[1], I32, *lead, n, k // 128, contiguous=False).stride()[-2:] == (1, n)
    return x, from_mx(expect(b[0], torch.int8, *lead, n, k // 2), b[1].flatten().view(U8).view(*lead, n, -1))


def modules(target, build):
    mx = target == "sm100"

    def fp8_fp4_gemm_nt(a, b, d, c=None, recipe=None, recipe_a=None, recipe_b=None, *, compiled_dims, epilogue=None):
        x, w = _operands(target, a, b, recipe_a, recipe_b)
        assert epilogue is None or mx
        (epilogue or _epilogues().Identity())(d, x @ w.T)

    def m_grouped_fp8_fp4_gemm_nt_contiguous(
        a, b, d, grouped_layout, recipe=None, recipe_a=None, recipe_b=None, compiled_dims="nk",
        disable_ue8m0_cast=False, use_psum_layout=False, *, expected_m_for_psum_layout=None,
    ):  # fmt: skip
        x, w = _operands(target, a, b, recipe_a, recipe_b, len(b[0]))
        assert use_psum_layout and expected_m_for_psum_layout > 0
        expect(d, BF16, len(x), w.shape[1]).fill_(torch.nan)
        start = 0
        for e, end in enumerate(expect(grouped_layout, I32, len(w)).tolist()):
            d[start:end], start = x[start:end] @ w[e].T, -(-end // 128) * 128

    def scores(q, weights, logits_dtype, keys_of, width):
        heads, has_scales = q[0].shape[-2], mx or q[0].dtype == I8
        assert (
            expect(q[0], *_vectors(q[0], *q[0].shape[:-1])).shape[-2] in (32, 64) and (q[1] is not None) == has_scales
        )
        narrow = mx and build == "sgl"
        values = from_scales(q[0], expect(q[1], I32, *q[0].shape[:-1])) if has_scales else q[0]
        expect(weights, BF16 if narrow else F32, len(values), heads)
        out = torch.full((len(values), width + 64), torch.nan, dtype=BF16 if narrow else logits_dtype)[:, :width]
        for row, keys in enumerate(map(keys_of, range(len(values)))):
            out[row, : len(keys)] = logits(values[row].view(heads, 128), keys, weights[row])
        return out

    def from_scales(values, scales):
        if values.dtype == I8:
            return from_mx(values, scales[..., None].view(U8))
        if not mx:
            return values.float() * scales.view(F32)[..., None]
        return values.float() * (2.0 ** (scales[..., None].view(U8).float() - 127)).repeat_interleave(32, -1)

    def dense(q, kv, weights, starts, ends, max_seqlen_k, logits_dtype=F32):
        scales = expect(kv[1], I32 if mx or q[0].dtype == I8 else F32, len(kv[0]))
        keys = from_scales(expect(kv[0], *_vectors(q[0], len(kv[0]))), scales)
        assert 0 < (expect(ends, I32, len(q[0])) - expect(starts, I32, len(q[0]))).max() <= max_seqlen_k
        return scores(q, weights, logits_dtype, lambda row: keys[starts[row] : ends[row]], max_seqlen_k)

    def metadata(context_lens, block_kv, num_sms, indices=None):
        assert block_kv in (32, 64) and num_sms == SMS and (indices is not None) == mx
        return expect(context_lens, I32, len(context_lens), 1).clone()

    def paged(q, cache, weights, lengths, table, schedule, max_context_len, indices, logits_dtype=F32):
        (pages, size, *_), rows = cache.shape, len(lengths)
        assert schedule.equal(lengths) and q[0].shape[:2] == (rows, 1) and (indices is not None) == mx
        assert indices is None or table[expect(indices, I32, rows).long()].equal(table)
        dtype, width = _vectors(q[0])
        values, scales = expect(cache, U8, pages, size, 1, width + 4).flatten(1).split([width * size, 4 * size], 1)
        keys = from_scales(values.view(dtype).view(pages, size, width), scales.contiguous().view(I32))
        expect(table, I32, rows, table.shape[1])
        return scores(q, weights, logits_dtype, lambda i: keys[table[i]].flatten(0, 1)[: lengths[i]], max_context_len)

    def sgl_dense(q, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, max_seqlen_k):
        return dense(q, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, max_seqlen_k)

    def vllm_dense(q, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, max_seqlen_k, logits_dtype=F32):
        return dense(q, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, max_seqlen_k, logits_dtype)

    def either_paged(q, kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len, *, indices=None):
        return paged(q, kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len, indices)

    library = SimpleNamespace(
        fp8_fp4_gemm_nt=fp8_fp4_gemm_nt,
        m_grouped_fp8_fp4_gemm_nt_contiguous=m_grouped_fp8_fp4_gemm_nt_contiguous,
        fp8_fp4_mqa_logits=sgl_dense if build == "sgl" else vllm_dense,
        fp8_fp4_paged_mqa_logits=either_paged,
        get_paged_mqa_logits_metadata=metadata,
        get_num_sms=lambda: SMS,
        get_mk_alignment_for_contiguous_layout=lambda: 128,
        set_block_size_multiple_of=lambda value, /: None,
        epilogue=_epilogues(),
        bf16_mega_gate=_mega_gate,
    )
    if build == "vllm" and target in ("sm90", "sm100"):
        vars(library).update(mega_moe.names(target))
    return {"deep_gemm": library}
