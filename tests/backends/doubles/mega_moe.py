"""Mega MoE as vLLM's DeepGEMM has it. Between ranks it takes a gloo group."""

import math

import torch
import torch.distributed as dist

from . import BF16, F32, FP8, I32, U8, expect, from_mx, from_nvfp4, in_nvfp4, scaled

MMA_TYPES = {"sm90": ("fp8xfp8", "fp8xfp4"), "sm100": ("fp8xfp4", "fp4xfp4", "bf16xbf16")}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


class SymmBuffer:
    def __init__(
        self, group, num_experts, num_max_tokens_per_rank, num_topk, hidden, intermediate_hidden,
        num_shared_experts=0, mma_type="fp8xfp4",
    ):  # fmt: skip
        held, rest = divmod(num_experts, group.size())
        assert num_shared_experts == rest == 0 and held <= 512 and num_experts <= 2048 and num_topk <= 32
        assert hidden % 256 == intermediate_hidden % (256 if mma_type == "fp4xfp4" else 128) == 0
        assert intermediate_hidden <= 4096 and (hidden <= 4096 or hidden % 512 == 0)
        group.barrier()
        tokens, packed = -(-num_max_tokens_per_rank // 1920) * 1920, mma_type == "fp4xfp4"
        self.group, self.mma_type, self._sizes = group, mma_type, (held, hidden, intermediate_hidden)
        self.x = torch.zeros(tokens, hidden // 2, dtype=U8) if packed else torch.zeros(tokens, hidden, dtype=FP8)
        self.x_sf = torch.zeros(tokens, hidden // (64 if packed else 128), dtype=I32)
        if mma_type == "bf16xbf16":
            self.x, self.x_sf = torch.zeros(tokens, hidden, dtype=BF16), None
        self.topk_idx, self.topk_weights = (torch.zeros(tokens, num_topk, dtype=t) for t in (torch.int64, F32))


def _weights(pair, decode, group, count, rows, columns):
    """Among each 128 rows of scales, row 4 j + i belongs to the weight's row 32 i + j."""
    words = expect(pair[1], I32, count, rows, columns // group // 4, contiguous=False)
    assert words.stride() == (words[0].numel(), 1, rows)
    row = torch.arange(rows)
    words = words[:, row // 128 * 128 + row % 32 * 4 + row % 128 // 32].contiguous()
    return decode(expect(pair[0], torch.int8, count, rows, columns // 2), words.view(U8))


def _through_tables(data, scales):
    """MXFP4 as Hopper's kernel unpacks it: a column's bits and its table are looked up, and one base scales the row."""
    column, words, scales = torch.arange(2 * data.shape[-1]), data.view(I32), scales.view(I32)
    block, group, half, quarter, i = column // 128, column // 32 % 4, column // 16 % 2, column // 4 % 4, column % 4
    words = words[..., block * 16 + quarter * 4 + group]
    values = E2M1[words >> (16 * half + 4 * i) & 7] * (1 - 2 * (words >> (8 * i + 7 - 4 * half) & 1))
    shifts, bases = scales[..., block] >> (16 + 4 * group) & 15, scales & 255
    assert shifts.max() <= 11 and bases.eq(bases[..., :1]).all()
    return values * 2.0 ** (shifts - 5 + bases[..., :1] - 127)


def _blocks(pair, count, rows, columns, gated):
    """Blocks of gate and of up take turns, each for 128 rows that alternate with the other's in eights."""
    scales = expect(pair[1], F32, count, rows // 128, columns // 128, contiguous=False)
    padded = -(-rows // 512) * 4
    assert scales.stride() == (padded * (columns // 128), 1, padded)
    row = torch.arange(rows)
    block = row // 256 * 2 + row // 8 % 2 if gated else row // 128
    return scaled(expect(pair[0], FP8, count, rows, columns), scales[:, block], 1, 128)


def _from_all(item, group):
    items = [item] * group.size()
    if group.size() > 1:
        dist.all_gather_object(items, item, group)
    return items


def _experts(y, x, first, second, buffer, limit, alpha=1.0, beta=0.0, rounded=lambda hidden, e: hidden):
    """`first` has eight rows of gate, then eight of up, and so on."""
    group, held, limit = buffer.group, len(second), math.inf if limit is None else limit
    assert len(y) <= len(buffer.x) and limit >= 0
    terms = []
    for rows, ids, weights in _from_all((x, buffer.topk_idx[: len(y)], buffer.topk_weights[: len(y)]), group):
        assert ids.min() >= -1 and ids.max() < held * group.size()
        terms.append(torch.zeros(len(rows), y.shape[1]))
        for e in range(held):
            tokens, picks = (ids == group.rank() * held + e).nonzero(as_tuple=True)
            gate, up = (half.flatten(1) for half in (rows[tokens] @ first[e].T).unflatten(1, (-1, 2, 8)).unbind(2))
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
            hidden = rounded(gate * torch.sigmoid(alpha * gate) * (up + beta), e)
            terms[-1].index_add_(0, tokens, hidden @ second[e].T * weights[tokens, picks, None])
    expect(y, BF16, len(y), buffer._sizes[1]).copy_(sum(theirs[group.rank()] for theirs in _from_all(terms, group)))


def _in_fp8_groups(hidden, expert):
    steps = (hidden.unflatten(1, (-1, 128)).abs().amax(2).clamp_min(1e-4) / 448).repeat_interleave(128, 1)
    return (hidden / steps).to(FP8).float() * steps


def fp4_fp4_mega_moe(y, l1_weights, l2_weights, sym_buffer, *, activation_clamp=None, l1_alphas, l2_alphas, a2_scales):
    (count, width, inner), tokens = sym_buffer._sizes, len(y)
    assert sym_buffer.mma_type == "fp4xfp4"
    alphas = expect(l1_alphas, F32, count, 2).repeat_interleave(8, 1).repeat(1, inner // 8)
    first = _weights(l1_weights, from_nvfp4, 16, count, 2 * inner, width) * alphas[..., None]
    second = _weights(l2_weights, from_nvfp4, 16, count, width, inner) * expect(l2_alphas, F32, count)[:, None, None]
    x, steps = from_nvfp4(sym_buffer.x[:tokens], sym_buffer.x_sf[:tokens]), expect(a2_scales, F32, count)

    def rounded(hidden, e):
        return in_nvfp4(hidden / steps[e]) * steps[e]

    _experts(y, x, first, second, sym_buffer, activation_clamp, rounded=rounded)


def bf16_mega_moe(
    y, l1_weights, l2_weights, sym_buffer, *, activation_clamp=None, activation_alpha=1.0, activation_beta=0.0
):
    (count, width, inner), x = sym_buffer._sizes, sym_buffer.x[: len(y)].float()
    assert sym_buffer.mma_type == "bf16xbf16"
    first = expect(l1_weights, BF16, count, 2 * inner, width).float()
    second = expect(l2_weights, BF16, count, width, inner).float()
    form = activation_clamp, activation_alpha, activation_beta
    _experts(y, x, first, second, sym_buffer, *form, rounded=lambda hidden, e: hidden.bfloat16().float())


def names(target):
    def get_symm_buffer_for_mega_moe(
        group, num_experts, num_max_tokens_per_rank, num_topk, hidden, intermediate_hidden, *, mma_type="fp8xfp4"
    ):
        assert mma_type in MMA_TYPES[target]
        sizes = num_experts, num_max_tokens_per_rank, num_topk, hidden, intermediate_hidden
        return SymmBuffer(group, *sizes, mma_type=mma_type)

    def fp8_fp4_mega_moe(
        y, l1_weights, l2_weights, sym_buffer, *, activation_clamp=None, activation_alpha=1.0, activation_beta=0.0
    ):
        (count, width, inner), hopper = sym_buffer._sizes, target == "sm90"
        codes, scales = sym_buffer.x[: len(y)], sym_buffer.x_sf[: len(y)]
        if sym_buffer.mma_type == "fp8xfp8":
            first = _blocks(l1_weights, count, 2 * inner, width, gated=True)
            second = _blocks(l2_weights, count, width, inner, gated=False)
        else:
            assert sym_buffer.mma_type == "fp8xfp4"
            first = _weights(l1_weights, _through_tables if hopper else from_mx, 32, count, 2 * inner, width)
            second = _weights(l2_weights, _through_tables if hopper else from_mx, 32, count, width, inner)
        form = activation_clamp, activation_alpha, activation_beta
        if hopper:
            _experts(y, scaled(codes, scales.view(F32), 1, 128), first, second, sym_buffer, *form, _in_fp8_groups)
        else:
            _experts(y, scaled(codes, 2.0 ** (scales.view(U8) - 127.0), 1, 32), first, second, sym_buffer, *form)

    items = SymmBuffer, get_symm_buffer_for_mega_moe, fp8_fp4_mega_moe, fp4_fp4_mega_moe, bf16_mega_moe
    return {item.__name__: item for item in items}
