"""The parts of a DSA layer as different people write them, with no use of our model or ops."""

import math

import torch
import torch.nn.functional as F

INF = math.inf


def rms(x, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


NORMS = {
    "llama": lambda x, w: w * rms(x.float()).to(x.dtype),
    "builtin": lambda x, w: F.rms_norm(x, x.shape[-1:], w, 1e-6),
    "sqrt": lambda x, w: x / torch.sqrt((x * x).mean(dim=x.ndim - 1, keepdim=True) + 1e-6) * w,
    "sum": lambda x, w: x * w * (1e-6 + x.square().sum(-1)[..., None] / x.shape[-1]) ** -0.5,
    "squared length": lambda x, w: x * (x.norm(dim=-1, keepdim=True) ** 2 / x.shape[-1] + 1e-6).rsqrt() * w,
    "length": lambda x, w: w * x / (torch.linalg.norm(x, dim=-1)[..., None] * x.shape[-1] ** -0.5),
    "einsum": lambda x, w: (
        w * x * (torch.einsum("...d,...d->...", x, x).unsqueeze(-1) / x.shape[-1] + 1e-6).sqrt().reciprocal()
    ),
}


def halves(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def rotate_half(x, cos, sin):
    n = x.shape[-1] // 2
    return x * torch.cat([cos, cos], -1) + torch.cat([-x[..., n:], x[..., :n]], -1) * torch.cat([sin, sin], -1)


def pairs(x, cos, sin):
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([a * cos - sin * b, b * cos + a * sin], -1).reshape(x.shape)


def pairs_to_halves(x, cos, sin):
    return torch.cat([x[..., ::2] * cos - x[..., 1::2] * sin, x[..., 1::2] * cos + x[..., ::2] * sin], -1)


def by_complex(x, cos, sin):
    return torch.view_as_real(torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2)) * torch.complex(cos, sin)).flatten(
        -2
    )


def assigned_pairs(x, cos, sin):
    out = torch.empty_like(x)
    out[..., 0::2] = x[..., 0::2] * cos - x[..., 1::2] * sin
    out[..., 1::2] = x[..., 1::2] * cos + x[..., 0::2] * sin
    return out


def assigned_in_place(x, cos, sin):
    x, n = x + 0, x.shape[-1] // 2
    a, b = x[..., :n].clone(), x[..., n:].clone()
    x[..., :n] = a * cos - b * sin
    x[..., n:] = b * cos + a * sin
    return x


ROPES = {
    f.__name__: f for f in (halves, rotate_half, pairs, pairs_to_halves, by_complex, assigned_pairs, assigned_in_place)
}

# q [..., t, h, d] and keys [..., s, d] -> [..., t, h, s]
DOTS = {
    "einsum": lambda q, k: torch.einsum("...thd,...sd->...ths", q, k),
    "matmul": lambda q, k: q @ k.transpose(-1, -2).unsqueeze(-3),
    "flat": lambda q, k: (q.flatten(-3, -2) @ k.mT).unflatten(-2, q.shape[-3:-1]),
    "heads first": lambda q, k: (q.transpose(-2, -3) @ k.mT.unsqueeze(-3)).transpose(-2, -3),
    "multiply": lambda q, k: (q[..., None, :] * k[..., None, None, :, :]).sum(-1),
}
RELUS = {
    "relu": F.relu,
    "clamp": lambda s: s.clamp(min=0),
    "scaled": lambda s: torch.relu(s / 8),
    "where": lambda s: torch.where(s > 0, s, 0.0),
    "masked": lambda s: s.masked_fill(s < 0, 0),
    "by its sign": lambda s: s * (s >= 0),
    "in place": lambda s: (s * 0.5).relu_(),
    "maximum": lambda s: torch.maximum(s, torch.zeros_like(s)) * 3,
}
# scores [..., t, h, s] and weights [..., t, h] -> [..., t, s]
HEAD_SUMS = {
    "einsum": lambda s, w: torch.einsum("...ths,...th->...ts", s, w),
    "multiply": lambda s, w: (w.unsqueeze(-1) * 0.25 * s).sum(-2),
    "matmul": lambda s, w: (w[..., None, :] @ s).squeeze(-2),
}
MASKS = {
    "masked_fill": lambda s, keep: s.masked_fill(~keep, -INF),
    "where": lambda s, keep: torch.where(keep, s, -INF),
    "finite": lambda s, keep: s.masked_fill(keep.logical_not(), -1e30),
    "additive": lambda s, keep: s + torch.where(keep, 0.0, -INF),
}


def _batch(table):
    return torch.arange(len(table))[:, None, None]


def _flat(picks, table):
    return picks if table.ndim == 2 else picks + _batch(table) * table.shape[1]


def from_pages(table, picks):
    rows, pages = _flat(picks, table), table.reshape(-1, 4, table.shape[-1]).flip(0)
    block_table = torch.arange(len(pages)).flip(0)
    return pages[block_table[rows // 4], rows % 4]


# table [..., s, c] and picks [..., t, k] -> [..., t, k, c]
GATHERS = {
    "index": lambda table, picks: table[picks] if table.ndim == 2 else table[_batch(table), picks],
    "gather": lambda table, picks: (
        table.unsqueeze(-3)
        .expand(*picks.shape[:-1], -1, -1)
        .gather(-2, picks[..., None].expand(*picks.shape, table.shape[-1]))
    ),
    "take": lambda table, picks: table.take_along_dim(picks.flatten(-2)[..., None], -2).unflatten(-2, picks.shape[-2:]),
    "index_select": lambda table, picks: (
        table.flatten(0, -2).index_select(0, _flat(picks, table).flatten()).view(*picks.shape, -1)
    ),
    "paged": from_pages,
    "embedding": lambda table, picks: F.embedding(_flat(picks, table), table.flatten(0, -2)),
}


def by_einsum(q, rows, keep, mask, width, axis=-1):
    scores = mask(torch.einsum("...hc,...kc->...hk", q, rows) * 0.2, keep[..., None, :])
    return torch.einsum("...hk,...kc->...hc", scores.softmax(axis), rows[..., :width])


def by_matmul(q, rows, keep, mask, width):
    return (
        F.softmax(mask((q / 5) @ rows.mT, keep.unsqueeze(-2)), dim=-1, dtype=torch.float32) @ rows.split(width, -1)[0]
    )


def in_two_parts(q, rows, keep, mask, width):
    latent, rotary = rows[..., :width], rows[..., width:]
    scores = (q[..., :width] @ latent.mT + q[..., width:] @ rotary.mT) / 5
    return mask(scores, keep[..., None, :]).softmax(-1) @ latent


def by_sdpa(q, rows, keep, mask, width):
    return F.scaled_dot_product_attention(q, rows, rows[..., :width], keep[..., None, :], scale=0.2)


def unmasked(q, rows, keep, mask, width):
    return ((q[..., None, :] * rows[..., None, :, :]).sum(-1).softmax(-1)[..., None] * rows[..., None, :, :width]).sum(
        -2
    )


def softmax_by_hand(q, rows, keep, mask, width, axis=-1):
    scores = mask(q @ rows.mT * 0.2, keep[..., None, :])
    weights = (scores - scores.max(-1, keepdim=True).values).exp()
    return weights / weights.sum(axis, keepdim=True) @ rows[..., :width]


SCALE = torch.tensor(0.2)


def scale_in_a_tensor(q, rows, keep, mask, width):
    latent, rotary = rows[..., :width], rows[..., width:]
    scores = (q[..., :width] @ latent.mT + q[..., width:] @ rotary.mT).float() * SCALE
    return mask(scores, keep[..., None, :]).softmax(-1) @ latent


ATTENTIONS = {
    f.__name__: f for f in (by_einsum, by_matmul, in_two_parts, by_sdpa, unmasked, softmax_by_hand, scale_in_a_tensor)
}
PARTS = {"norm": NORMS, "rope": ROPES, "dots": DOTS, "relu": RELUS, "head_sum": HEAD_SUMS, "mask": MASKS}
PARTS |= {"gather": GATHERS, "attention": ATTENTIONS}


def layer(norm, rope, dots, relu, head_sum, mask, gather, attention):
    def run(x, weight, index_q, head_weights, keys, q, table, cos, sin, positions):
        index_q = rope(index_q, cos[:, None], sin[:, None])
        visible = torch.arange(keys.shape[-2]) <= positions[:, None]
        picks = mask(head_sum(relu(dots(index_q, keys)), head_weights), visible).topk(6).indices
        return norm(x, weight), attention(q, gather(table, picks), picks <= positions[:, None], mask, 16)

    return run


def inputs(lead, tokens=5):
    shapes = [(tokens, 32), (tokens, 12, 8), (tokens, 12), (20, 8), (tokens, 3, 24), (20, 24)]
    x, index_q, head_weights, keys, q, table = (torch.randn(*lead, *shape) for shape in shapes)
    angles = torch.randn(tokens, 4)
    return (
        x,
        torch.randn(32),
        index_q,
        head_weights,
        keys,
        q,
        table,
        angles.cos(),
        angles.sin(),
        torch.arange(20 - tokens, 20),
    )
