"""Plain grouped-query attention over a paged cache becomes `paged_attention`."""

import pytest
import torch
import torch.nn.functional as F

from dsa_compile import Batch, CacheLayout, PagedCache
from tests.helpers import compare

GROUPS, HEADS, WIDTH, PAGE = 2, 6, 8, 4


def all_visible(cache, batch):
    return cache.visible(batch)


def every_other(cache, batch):
    return cache.visible(batch, (batch.positions[:, None] + torch.arange(-4, 1, 2)).clamp_min(-1))


# Each gives keys and values [tokens, rows, groups, width], and the slots.


def side_by_side(caches, batch, visible):
    slots = visible(caches[0], batch)
    return *caches[0].read(slots, torch.float32).unflatten(2, (-1, 2, WIDTH)).unbind(3), slots


def keys_then_values(caches, batch, visible):
    slots = visible(caches[0], batch)
    return *(x.unflatten(2, (-1, WIDTH)) for x in caches[0].read(slots, torch.float32).chunk(2, -1)), slots


def two_caches(caches, batch, visible):
    rows = (cache.read(visible(cache, batch), torch.float32) for cache in caches[1:])
    return *(x.unflatten(2, (GROUPS, -1)) for x in rows), visible(caches[1], batch)


def hidden(scores, slots):
    return scores.masked_fill(slots[:, None, None] < 0, -torch.inf)


def einsum(q, k, v, slots, shares=lambda scores, slots: hidden(scores, slots).softmax(-1)):
    scores = torch.einsum("tghd,tkgd->tghk", q.unflatten(1, (k.shape[2], -1)), k) * 0.3
    return torch.einsum("tghk,tkgd->tghd", shares(scores, slots), v).flatten(1)


def with_shares(shares):
    return lambda *args: einsum(*args, shares)


def matmul(q, k, v, slots):
    scores = q.view(len(q), GROUPS, -1, WIDTH) @ k.permute(0, 2, 3, 1) / 3
    return hidden(scores, slots).softmax(-1) @ v.transpose(1, 2)


def sdpa(q, k, v, slots):
    mask = slots[:, None, None] >= 0
    return F.scaled_dot_product_attention(q[:, :, None], k.transpose(1, 2), v.transpose(1, 2), mask, enable_gqa=True)


def repeated(q, k, v, slots):
    k, v = (x.repeat_interleave(HEADS // GROUPS, 2) for x in (k, v))
    scores = torch.einsum("thd,tkhd->thk", q, k).masked_fill(slots[:, None] < 0, -1e9)
    return torch.einsum("thk,tkhd->thd", scores.softmax(-1), v)


def with_sinks(scores, slots):
    sinks = torch.arange(HEADS).float().view(GROUPS, -1, 1).expand(len(scores), -1, -1, 1)
    return torch.cat([hidden(scores, slots), sinks], -1).softmax(-1)[..., :-1]


def rope(x, angles):
    (a, b), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


def with_rope(q, k, v, slots):
    return einsum(rope(q, torch.arange(len(q))[:, None, None] * torch.arange(WIDTH // 2) / 3), k, v, slots)


def rewritten(
    attend=einsum, read=side_by_side, visible=all_visible, window=0, tokens=6, heads=HEADS, groups=GROUPS, **options
):
    """One token sees nothing."""
    widths = 2 * groups * WIDTH, groups * WIDTH, 2 * groups * WIDTH
    caches = [
        PagedCache(torch.randn(6, PAGE, width), CacheLayout("plain", width, PAGE), window=window) for width in widths
    ]
    positions, requests = torch.tensor([9, 0, 1, 2, -1, 5][:tokens]), torch.tensor([0, 1, 1, 1, 0, 0][:tokens])
    batch = Batch(positions, requests, positions.clone(), torch.randperm(6).view(2, 3).int())
    q = torch.randn(tokens, heads, WIDTH)
    return compare(lambda q, caches, batch: attend(q, *read(caches, batch, visible)), q, caches, batch, **options)


SPELLINGS = {
    "einsum": {},
    "one token": {"tokens": 1},
    "a key head for each head": {"heads": GROUPS},
    "one key head": {"groups": 1},
    "keys, then values": {"read": keys_then_values},
    "two caches": {"read": two_caches},
    "matmul": {"attend": matmul},
    "SDPA": {"attend": sdpa, "read": two_caches},
    "repeat_interleave": {"attend": repeated},
    "an added mask": {
        "attend": with_shares(lambda s, slots: (s + torch.where(slots < 0, -torch.inf, 0.0)[:, None, None]).softmax(-1))
    },
    "zeroed shares": {
        "attend": with_shares(lambda s, slots: hidden(s, slots).softmax(-1).masked_fill(slots[:, None, None] < 0, 0))
    },
    "a soft cap": {"attend": with_shares(lambda s, slots: hidden((s / 2).tanh() * 2, slots).softmax(-1))},
    "sinks": {"attend": with_shares(with_sinks)},
    "a window": {"window": 3, "read": two_caches},
    "RoPE": {"attend": with_rope},
}


def calls(rewriting, name):
    return any(name in str(node.target) for node in rewriting.graphs[0].nodes)


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_match_and_list_no_slots(name):
    rewriting = rewritten(**SPELLINGS[name])
    assert rewriting.applied("grouped_attention") == 1 and rewriting.ops == ["paged_attention"]
    assert not any(calls(rewriting, op) for op in ("locate", "read_rows", "aten.cat"))
    assert not rewriting.reasons("sparse_mla") and not rewriting.reasons("grouped_attention")


def test_other_slots_stay_a_list():
    rewriting = rewritten(visible=every_other)
    assert rewriting.ops == ["paged_attention"] and calls(rewriting, "locate") and not calls(rewriting, "read_rows")


def values_of_the_window(caches, batch, visible):
    k, _, slots = side_by_side(caches, batch, every_other)
    return k, side_by_side(caches, batch, visible)[1], slots


def heads_in_turn(caches, batch, visible):
    slots = visible(caches[0], batch)
    return *caches[0].read(slots, torch.float32).unflatten(2, (2, WIDTH, -1)).transpose(3, 4).unbind(2), slots


def written_after_the_read(caches, batch, visible):
    rows = side_by_side(caches, batch, visible)
    caches[0].data.mul_(2)
    return rows


LOOK_ALIKES = {
    "another mask": (
        {"attend": with_shares(lambda s, slots: s.masked_fill(slots[:, None, None] < 4, -1e9).softmax(-1))},
        "not `slots < 0`",
    ),
    "a fill that hides nothing": (
        {"attend": with_shares(lambda s, slots: s.masked_fill(slots[:, None, None] < 0, -2.0).softmax(-1))},
        "does not hide",
    ),
    "a softmax over heads": ({"attend": with_shares(lambda s, slots: hidden(s, slots).softmax(2))}, "softmax"),
    "values of other rows": ({"read": values_of_the_window, "window": 3}, "the same slots"),
    "heads that take turns in a row": ({"read": heads_in_turn}, "a run of columns"),
    "a write after the read": ({"read": written_after_the_read}, "writ"),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_are_declined(name):
    how, reason = LOOK_ALIKES[name]
    rewriting = rewritten(**how)
    assert "paged_attention" not in rewriting.ops and reason in rewriting.reasons("grouped_attention")


ROWS = {
    "keys alone": lambda k, v, angles: rope(k, angles),
    "key and value": lambda k, v, angles: torch.cat([rope(k, angles), v], -1),
    "value and key": lambda k, v, angles: torch.cat([v, rope(k, angles)], -1),
    "a normed key": lambda k, v, angles: torch.cat([rope(F.rms_norm(k, k.shape[-1:]), angles), v], -1),
}


@pytest.mark.parametrize(("name", "kind"), [*((name, "plain") for name in ROWS), ("key and value", "fp8_plain")])
def test_each_head_is_rotated_on_its_way_into_the_cache(device, name, kind):
    def write(x, angles, slots, cache):
        k, v = (part.unflatten(1, (3, -1)) for part in x.chunk(2, -1))
        cache.write(slots, ROWS[name](k, v, angles).flatten(1))

    layout = CacheLayout(kind, 3 * 32 * (1 if name == "keys alone" else 2), PAGE)
    x, angles = torch.randn(3, 6 * 32, device=device).bfloat16(), torch.randn(3, 1, 16, device=device)
    args = x, angles, torch.tensor([5, -1, 2], device=device), PagedCache.allocate(layout, 2, x.dtype, device)
    rewriting = compare(write, *args, tolerance=0.02, target="sm90")
    assert "cache_write" in rewriting.ops and not calls(rewriting, "aten.cat")


def test_keys_and_values_reach_their_two_caches_in_one_launch(device):
    def write(x, angles, slots, key_cache, value_cache):
        k, v = x.chunk(2, -1)
        key_cache.write(slots, rope(k.unflatten(1, (3, -1)), angles).flatten(1))
        value_cache.write(slots, v)

    x, angles = torch.randn(3, 6 * 32, device=device).bfloat16(), torch.randn(3, 1, 16, device=device)
    caches = (PagedCache.allocate(CacheLayout("plain", 3 * 32, PAGE), 2, x.dtype, device) for _ in range(2))
    rewriting = compare(
        write, x, angles, torch.tensor([5, -1, 2], device=device), *caches, tolerance=0.02, target="sm90"
    )
    assert rewriting.applied("overlap") == 1
