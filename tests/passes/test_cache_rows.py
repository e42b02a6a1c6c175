"""Attention over several caches, softmax pooling and routing by a table, alone and in the layers that use them."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

import dsa_compile
from dsa_compile import Batch, PageTable
from dsa_compile.backends.checks.check import row_error
from dsa_compile.formats.caches import CacheLayout, Pages
from dsa_compile.graph.nodes import arguments, op_at
from dsa_compile.model.caches import leaves
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.model.families.deepseek_v4.config import HEAVY, SPARSE, TINY
from dsa_compile.ops.cache_rows import joint_attention
from dsa_compile.ops.samples import fill
from dsa_compile.ops.storage import PagedCache
from dsa_compile.serving.paging import Paging
from tests.helpers import Rewriting, compare

WIDTH, WINDOW, RATIO = 16, 6, 4


def step(positions=(0, 2, 13, 30)):
    """Queries, a windowed and a compressed cache, and a batch. The first tokens have no compressed row."""
    positions, pages = torch.tensor(positions), torch.randperm(16).int().view(2, 8)
    layout = CacheLayout("plain", WIDTH, 4)
    window = PagedCache(torch.randn(16, 4, WIDTH), layout, table="window", window=WINDOW)
    compressed = PagedCache(torch.randn(16, 4, WIDTH), layout, table="compressed", ratio=RATIO)
    tables = {"window": PageTable(positions, pages), "compressed": PageTable(positions, pages.flip(1))}
    batch = Batch(positions, torch.arange(len(positions)) % 2, positions, pages, tables)
    return torch.randn(len(positions), 3, WIDTH), window, compressed, batch


def with_sink(scores, unused):
    sinks = torch.linspace(-1, 1, 3)[:, None].expand(len(scores), -1, 1)
    return torch.cat([scores.masked_fill(unused, -torch.inf), sinks], -1).softmax(-1)[..., :-1]


def zeroed(scores, unused):
    return torch.where(unused, -torch.inf, scores).softmax(-1).masked_fill(unused, 0)


def attention(caches, shares, mask_from=lambda slots: slots):
    def attend(q, window, compressed, batch):
        seen = caches(window, compressed, batch)
        rows = torch.cat([cache.read(slots, q.dtype) for cache, slots in seen], 1)
        unused = torch.cat(mask_from([slots for _, slots in seen]), 1)[:, None] < 0
        return shares(q @ rows.mT * 0.3, unused) @ rows

    return attend


def some_picks(batch):
    return batch.positions[:, None] // RATIO - torch.arange(1, 1 + WINDOW)


SOURCES = {
    "one window": lambda window, compressed, batch: [(window, window.visible(batch))],
    "window and context": lambda window, compressed, batch: [(c, c.visible(batch)) for c in (window, compressed)],
    "picks and window": lambda window, compressed, batch: [
        (compressed, compressed.visible(batch, some_picks(batch))),
        (window, window.visible(batch)),
    ],
}


def sources_in(rewriting):
    (call,) = (node for node in rewriting.graphs[0].nodes if op_at(node) is joint_attention)
    return ["slots" if rows.context is None else rows.window or "context" for rows in arguments(call)["sources"]]


@pytest.mark.parametrize(
    ("sources", "shares", "found"),
    [
        ("one window", with_sink, [WINDOW]),
        ("window and context", zeroed, [WINDOW, "context"]),
        ("picks and window", with_sink, ["slots", WINDOW]),
    ],
)
def test_attention_over_windows_and_other_rows_is_one_op(sources, shares, found):
    rewriting = compare(attention(SOURCES[sources], shares), *step())
    assert rewriting.applied("joint_attention") == 1 and sources_in(rewriting) == found


def test_sinks_are_found_beside_a_context_of_any_length():
    *_, batch = inputs = step()
    torch._dynamo.mark_dynamic(batch.tables["compressed"].block_table, 1)
    attend, rewriting = attention(SOURCES["window and context"], with_sink), Rewriting()
    torch.testing.assert_close(torch.compile(attend, backend=rewriting)(*inputs), attend(*inputs))
    assert sources_in(rewriting) == [WINDOW, "context"]


def test_a_window_that_ends_before_the_token_stays_slots():
    def earlier(window, compressed, batch):
        positions = (batch.positions[:, None] + torch.arange(-WINDOW, 0)).clamp_min(-1)
        return [(window, window.visible(batch, positions)), (compressed, compressed.visible(batch))]

    assert sources_in(compare(attention(earlier, with_sink), *step())) == ["slots", "context"]


def test_a_mask_from_the_other_cache_s_slots_is_declined():
    rewriting = compare(attention(SOURCES["picks and window"], with_sink, lambda slots: slots[::-1]), *step())
    assert not rewriting.applied("joint_attention")
    assert "the mask is not made from the slots that are read" in rewriting.reasons("joint_attention")


def pooling(halves, biased=True):
    def pool(bias, window, compressed, batch):
        slots = window.visible(batch)
        values, gates = halves(window.read(slots, torch.float32))
        return (
            torch.where(slots[..., None] < 0, -torch.inf, bias + gates if biased else gates).softmax(1) * values
        ).sum(1)

    return pool


def in_turns(rows):
    return (torch.cat([rows[:, :2, at : at + 4], rows[:, 2:, at + 4 : at + 8]], 1) for at in (0, 8))


@pytest.mark.parametrize(
    ("halves", "width", "reason"),
    [
        (lambda rows: rows.chunk(2, -1)[::-1], 8, None),
        (in_turns, 4, None),
        (lambda rows: (rows[..., 0::2], rows[..., 1::2]), 8, "not runs of columns"),
    ],
    ids=["halves", "other columns for older rows", "every other column"],
)
def test_softmax_pooling(halves, width, reason):
    rewriting = compare(pooling(halves), torch.randn(WINDOW, width), *step()[1:])
    assert rewriting.applied("softmax_pool") == (reason is None)
    assert (reason or "") in rewriting.reasons("softmax_pool")


@pytest.mark.parametrize("is_returned_too", [False, True])
def test_pooling_with_no_bias_runs_inside_its_write(device, is_returned_too):
    def store(window, compressed, batch):
        rows = pooling(lambda rows: rows.chunk(2, -1), biased=False)(None, window, compressed, batch)
        compressed.write(slots, rows.bfloat16())
        return rows if is_returned_too else None

    with torch.device(device):
        (_, window, _, batch), slots = step(), torch.tensor([5, -1, 2, 9])
    mine, theirs = (PagedCache.allocate(CacheLayout("plain", 8, 4), 3, torch.bfloat16, device) for _ in range(2))
    rewriting = Rewriting(target="sm90")
    torch.compile(store, backend=rewriting, fullgraph=True)(window, mine, batch)
    store(window, theirs, batch)
    assert rewriting.applied("softmax_pool") == 1 and rewriting.applied("pool_stored_rows") == (not is_returned_too)
    assert ("used elsewhere" in rewriting.reasons("pool_stored_rows")) == is_returned_too
    torch.testing.assert_close(mine.data, theirs.data, atol=0.01, rtol=0.01)


@pytest.mark.parametrize(
    ("scoring", "lookup", "fires"),
    [
        (lambda logits: F.softplus(logits).sqrt(), lambda table, ids: table[ids], 1),
        (lambda logits: logits.softmax(-1), lambda table, ids: F.embedding(ids, table), 1),
        (torch.sigmoid, lambda table, ids: table[ids] // 2, 0),
    ],
    ids=["indexed", "embedding", "experts that are computed from the table"],
)
def test_routing_by_a_table(scoring, lookup, fires):
    def route(logits, table, ids):
        scores, experts = scoring(logits), lookup(table, ids)
        weights = scores.gather(1, experts)
        return weights / weights.sum(-1, keepdim=True) * 1.5, experts

    rewriting = compare(route, torch.randn(5, 8), torch.randint(8, (20, 3)), torch.randint(20, (5,)))
    assert rewriting.ops.count("route_by_table") == fires


def one_layer(config, kind, **sizes):
    return Source("v4", dataclasses.replace(config, num_hidden_layers=1, layer_types=(kind,), **sizes), None, "mxfp4")


@pytest.mark.parametrize(
    ("kind", "positions", "sizes"),
    [(SPARSE, [39], {"o_groups": 1, "num_hash_layers": 0}), (HEAVY, [2, 47, 48], {"head_dim": 256})],
)
def test_a_layer_on_the_kernels_follows_the_plain_one(device, kind, positions, sizes):
    """Every row and every expert is picked, so that rounding cannot change a choice."""
    source = one_layer(TINY, kind, index_topk=16, n_routed_experts=2, moe_intermediate_size=128, **sizes)
    model, positions = source.load(source.plan(), device), torch.tensor(positions, device=device)
    paging, requests = Paging(model, 16, 64, 0), torch.arange(len(positions), device=device)
    tables = dict.fromkeys(paging.kinds, torch.randperm(12, device=device).int().view(3, 4))
    batch, (layer,) = paging.batch(tables, positions, requests, None), model.layers
    mine, theirs = (
        dsa_compile.allocate_caches(model, 12, page_size=16, target="sm90", kv_cache="fp8")[0] for _ in range(2)
    )
    for own, other in zip(leaves(mine), leaves(theirs)):
        fill(Pages(own.data, own.layout))
        other.data.copy_(own.data)
    result, streams, places = model.begin(model.embed(positions), positions)
    streams = streams._make(torch.rand_like(tensor) for tensor in streams)
    args = torch.randn_like(result), streams, positions, places[layer.ratio], batch

    rewriting = Rewriting(target="sm90")
    got, got_streams = torch.compile(layer, backend=rewriting, fullgraph=True)(*args, mine)
    want, want_streams = layer(*args, theirs)
    left = {entry["op"] for entry in rewriting.report.to_dict()["left_to_inductor"]}
    assert left <= {"cat"}  # of scales that are too small to be packed
    assert row_error(got, want) < 0.12 and row_error(got_streams.values, want_streams.values) < 0.04
    torch.testing.assert_close(got_streams.mixing, want_streams.mixing, atol=0.02, rtol=0)
    for own, other in zip(leaves(mine), leaves(theirs)):
        slots = torch.arange(12 * 16, device=device)
        assert row_error(own.read(slots, torch.float32), other.read(slots, torch.float32)) < 0.08
    assert rewriting.applied("pool_stored_rows") == 1 + (kind == SPARSE) and rewriting.ops.count("pooled_write") == 1
    assert rewriting.applied("overlap_pooling") == 1 + (kind == SPARSE)


def edited_copy(slots):
    copy = slots.clone()
    copy[:, -1] = -1
    return copy


def snapshot(slots):
    """The rows are read by the slots as they were, and the mask is made from them as they are."""
    copy = slots.clone()
    slots[:, -1] = -1
    return copy


@pytest.mark.parametrize("read_by", [edited_copy, snapshot])
def test_slots_and_a_copy_of_them_differ_after_a_write(read_by):
    def attend(q, window, compressed, batch):
        slots = window.visible(batch)
        rows = window.read(read_by(slots), q.dtype)
        return zeroed(q @ rows.mT, slots[:, None] < 0) @ rows

    assert compare(attend, *step()).applied("joint_attention") == 0


def test_offsets_that_are_edited_make_no_window():
    def attend(q, window, compressed, batch):
        offsets = torch.arange(1 - WINDOW, 1)
        offsets[0] = 0
        slots = window.visible(batch, (batch.positions[:, None] + offsets).clamp_min(-1))
        return attention(lambda *_: [(window, slots)], zeroed)(q, window, compressed, batch)

    assert compare(attend, *step()).applied("joint_attention") == 0


def test_a_mask_that_is_edited_is_no_longer_the_slots_sign():
    def attend(q, window, compressed, batch):
        slots = compressed.visible(batch, some_picks(batch))
        rows, unused = compressed.read(slots, q.dtype), slots < 0
        unused[:, 0] = True
        return zeroed(q @ rows.mT, unused[:, None]) @ rows

    assert compare(attend, *step()).applied("sparse_mla") == 0


def test_rows_that_are_rounded_as_they_are_read_are_not_pooled_unrounded():
    def pool(window, batch):
        slots = window.visible(batch)
        values, gates = window.read(slots, torch.bfloat16).float().chunk(2, -1)
        return (values * gates.masked_fill(slots[..., None] < 0, -torch.inf).softmax(1)).sum(1)

    _, window, _, batch = step()
    assert "rounded to torch.bfloat16" in compare(pool, window, batch).reasons("softmax_pool")
