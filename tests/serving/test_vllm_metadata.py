"""Steps as vLLM gives them: fixed buffers with stale padding, and caches cut from one allocation."""

import dataclasses

import pytest
import torch

import dsa_compile
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.model.checkpoints.tensor_names import entries
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.serving.engine_model import EngineModel, by_name
from dsa_compile.serving.vllm import metadata_kernel
from dsa_compile.serving.vllm.metadata import Block, Metadata, page_table, per_token, translate
from tests.helpers import Rewriting, in_runner

TOKENS, REQUESTS, PAGE, PAGES, MAX_LEN, TOPK = 32, 4, 64, 6, 256, 64
TABLES = {"a": [4, 1], "b": [2], "c": [5]}  # page 0 is vLLM's null block, and page 3 is free
# How many tokens each request brings: prefill in chunks, mixed steps, a page's edge, and requests that change rows.
STEPS = [{"a": 32}, {"b": 3, "a": 27}, {"b": 1, "c": 20, "a": 7}, {"c": 1, "a": 1, "b": 1}, {"a": 1}]


def translated(tokens, positions, metadata):
    return translate(tokens, positions, {"paged": metadata}, {"paged": Block(PAGE)})


class Engine:
    def __init__(self, model, kv_cache):
        self.plain, self.device = EngineModel(model, kv_cache, PAGE, MAX_LEN), model.device
        likes = {name: cache.data for name, cache in self.plain.caches.items()}
        sizes = [PAGES * like[0].nbytes for like in likes.values()]
        self.pool = torch.zeros(sum(sizes), dtype=torch.int8, device=self.device)
        for (name, like), part in zip(likes.items(), self.pool.split(sizes)):
            self.plain.bind(name, part.view(like.dtype).view(PAGES, 1, PAGE, -1))
        with torch.device(self.device):
            self.tokens, self.positions = torch.zeros(TOKENS, dtype=torch.int32), torch.zeros(TOKENS, dtype=torch.int64)
            starts = torch.arange(REQUESTS + 1, dtype=torch.int32) * (TOKENS // REQUESTS)
            table = torch.zeros(REQUESTS, MAX_LEN // PAGE, dtype=torch.int32)
            self.metadata = Metadata(starts, starts.diff(), table, torch.full((TOKENS,), -1), MAX_LEN)
        self.seen = dict.fromkeys(TABLES, 0)

    @torch.inference_mode()
    def forward(self, profile=False):
        tokens, batch = translated(self.tokens, self.positions, self.metadata)
        return self.plain.hidden(tokens, None if profile else batch)

    def schedule(self, step):
        """Fill the buffers, and return the same step with no padding."""
        rows = [(row, name, self.seen[name] + i) for row, name in enumerate(step) for i in range(step[name])]
        self.seen |= {name: position + 1 for _, name, position in rows}
        columns = zip(*[(p, row, TABLES[name][p // PAGE] * PAGE + p % PAGE) for row, name, p in rows])
        positions, requests, slots = (torch.tensor(column, device=self.device) for column in columns)
        table = torch.tensor([[*TABLES[name], 3, 3, 3][:4] for name in step], device=self.device)
        tokens, counts = torch.randint(512, (len(rows),)).to(self.device), [0, *step.values(), *[0] * REQUESTS]
        self.tokens.fill_(-1)[: len(rows)] = tokens
        self.positions.fill_(10**6)[: len(rows)] = positions
        self.metadata.slot_mapping.fill_(-1)[: len(rows)] = slots
        self.metadata.block_table.fill_(-1)[: len(step)] = table
        self.metadata.seq_lens.zero_()[: len(step)] = torch.tensor([self.seen[name] for name in step])
        self.metadata.query_start_loc.copy_(torch.tensor(counts[: REQUESTS + 1]).cumsum(0))
        return tokens, dsa_compile.Batch(positions, requests, slots, table)


def row_errors(got, want):
    return (got.float() - want.float()).norm(dim=-1) / want.float().norm(dim=-1).clamp_min(1e-6)


def check_steps(device, kv_cache, capture):
    source = Source("tiny", dataclasses.replace(PRESETS["tiny"], index_topk=TOPK), None)
    model = source.load(source.plan(layers=1), device)
    reference = dsa_compile.Runner(model, dsa_compile.allocate_caches(model, PAGES, kv_cache=kv_cache), backend="eager")
    engine = Engine(model, kv_cache)
    assert engine.forward(profile=True).isfinite().all()
    replay = capture(engine.forward)
    assert not engine.pool.any(), "padding wrote to a cache"
    for step in STEPS:
        tokens, batch = engine.schedule(step)
        got = replay()
        assert got.isfinite().all(), step
        errors = row_errors(got[: len(tokens)], reference.hidden(tokens, batch))
        # Past TOPK, FP8 rounding may change a pick. With another request's keys, rows are off by about 0.5.
        assert (errors < torch.where(batch.positions < TOPK, 0.12, 0.3)).all(), (step, errors)
    slots = torch.arange(PAGES * PAGE, device=device)
    for got, want in zip(engine.plain.runner.caches[0], reference.caches[0]):
        assert row_errors(got.read(slots, torch.float32), want.read(slots, torch.float32)).max() < 0.15
    assert engine.pool.any(), "the steps wrote to a copy of the caches"


@pytest.mark.parametrize("kv_cache", ["auto", "fp8"])
def test_padded_steps_give_the_references_results(kv_cache):
    with in_runner(rewriting := Rewriting()):
        check_steps(torch.device("cpu"), kv_cache, lambda forward: (forward(), forward)[1])
    assert len(rewriting.graphs) == 2  # vLLM's caches run what was compiled on the stand-ins
    assert [rewriting.applied(name) for name in ("cache_write", "indexer", "sparse_mla")] == [2, 1, 1]


@pytest.mark.gpu
def test_padded_steps_replayed_in_a_cuda_graph_give_the_references_results(device):
    def capture(forward):
        forward()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = forward()
        return lambda: graph.replay() or out

    check_steps(device, "fp8", capture)


@pytest.mark.parametrize(
    ("counts", "padded"),
    [([1], 1), ([5], 8), ([1] * 7 + [0], 8), ([1] * 256, 256), ([4, 1, 130, 2, 0, 0], 144), ([3, 0, 2], 5), ([0], 3)],
)
def test_each_token_finds_its_request_and_stale_values_are_replaced(device, counts, padded):
    counts, real = torch.tensor(counts), sum(counts)
    starts, lengths = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int(), (counts + 100).int()
    tokens, positions = torch.randint(-1, 9, (padded,), dtype=torch.int32), torch.randint(300, (padded,))
    slots = torch.randint(-1, 9, (padded,))
    want = torch.tensor([[0, 0, 0, -1]] * padded)
    for i, request in enumerate(torch.arange(len(counts)).repeat_interleave(counts).tolist()):
        if slots[i] >= 0:
            want[i] = torch.tensor([max(tokens[i], 0), min(positions[i], lengths[request] - 1), request, slots[i]])
    assert (want[real:, 3] == -1).all()
    metadata = Metadata(starts.to(device), lengths.to(device), None, slots.to(device), 0)
    for function in (per_token, metadata_kernel.per_token):
        got = function(tokens.to(device), positions.to(device), metadata)
        assert torch.stack(list(got), 1).cpu().equal(want) and {t.dtype for t in got} == {torch.int64}


@pytest.mark.parametrize(("rows", "longest", "shape"), [(4, 4096, (2, 64)), (1, 4096, (1, 64)), (4, 130, (1, 3))])
def test_only_a_table_that_is_mostly_unused_is_copied(rows, longest, shape):
    table, one = torch.arange(rows * 64, dtype=torch.int32).view(rows, 64), torch.ones(1, dtype=torch.int64)
    got = translated(one, one, Metadata(torch.arange(2), one, table[:1], one, longest))[1].block_table
    assert got.equal(table[: shape[0], : shape[1]]) and got.shape == shape
    assert (got.data_ptr() == table.data_ptr()) == (longest == 4096)


def bound(model, stage=None):
    plain = EngineModel(model, "auto", PAGE, MAX_LEN, stage=stage)
    for name, cache in by_name(model, dsa_compile.allocate_caches(model, PAGES)).items():
        plain.bind(name, cache.data)
    return plain


def one_request(length):
    positions, table = torch.arange(length), torch.full((1, 4), 3)
    return torch.randint(512, (length,)), dsa_compile.Batch(positions, positions * 0, positions + 3 * PAGE, table)


@pytest.mark.parametrize("tied", [False, True])
def test_pipeline_stages_hold_each_weight_once_and_give_the_whole_models_results(monkeypatch, tied):
    """The second stage has no indexer and passes the first one's picks on. The fourth begins with its own."""
    monkeypatch.setattr("dsa_compile.serving.runner.compiled", lambda function, *_: function)
    sizes = {"num_hidden_layers": 5, "indexer_types": ("full", "shared", "shared", "full", "shared")}
    source = Source("tiny", dataclasses.replace(PRESETS["tiny"], **sizes, tie_word_embeddings=tied), None, "bf16")
    cpu, spans = torch.device("cpu"), (range(1), range(1, 2), range(2, 3), range(3, 5))
    whole, stages = source.load(source.plan(torch.float32, mtp=True), cpu), []
    for span in spans:
        stage = (model := source.plan(torch.float32, mtp=True)).cut_to_stage(span)
        stages.append(bound(source.load(model, cpu), stage))
        stages[-1].warm_up(2)
    counts = [
        sum(p.numel() for name, p in m.named_parameters() if name != "model.norm.weight")
        for m in (whole, *(plain.model for plain in stages))
    ]
    assert sum(counts[1:]) == counts[0] + whole.model.embed_tokens.weight.numel()  # the last stage embeds for drafts

    tokens, batch = one_request(40)
    update = {name: tensor * 1.5 for entry in entries(whole) for name, tensor in entry.tensors()}
    for weights in ({}, update):
        dsa_compile.update_weights(whole, weights)
        passed, keys = {}, []
        for i, plain in enumerate(stages):
            dsa_compile.update_weights(plain.model, {name: t for name, t in weights.items() if plain.stage.holds(name)})
            assert i == 0 or passed.keys() == plain.stage.blank(1).keys()
            keys.append("topk" in passed)
            passed = plain.run_stage(tokens, batch, passed)
        assert keys == [False, True, True, False]
        want = whole.logits(bound(whole).hidden(tokens, batch))
        torch.testing.assert_close(stages[-1].model.logits(passed), want)


@pytest.mark.parametrize(
    "family", [{"model_type": "deepseek_v3", "index_topk": 0}, {"model_type": "hy_v4", "hc_mult": 3}]
)
def test_pipeline_stages_of_other_families(monkeypatch, family):
    monkeypatch.setattr("dsa_compile.serving.runner.compiled", lambda function, *_: function)
    source, cpu = Source("tiny", dataclasses.replace(PRESETS["tiny"], **family), None, "bf16"), torch.device("cpu")
    (tokens, batch), passed = one_request(9), {}
    for span in (range(1), range(1, 3)):
        stage = (model := source.plan(torch.float32)).cut_to_stage(span)
        blank = {name: t.shape for name, t in source.load(model, cpu).model.blank(9).items()}
        assert span.start == 0 or {name: t.shape for name, t in passed.items()} == blank
        passed = bound(model, stage).run_stage(tokens, batch, passed)
    whole = bound(source.load(source.plan(torch.float32), cpu))
    torch.testing.assert_close(passed, whole.hidden(tokens, batch))


def test_a_tap_is_the_residual_stream_that_a_stage_beginning_there_would_receive(monkeypatch):
    monkeypatch.setattr("dsa_compile.serving.runner.compiled", lambda function, *_: function)
    source, cpu, (tokens, batch) = Source("tiny", PRESETS["tiny"], None, "bf16"), torch.device("cpu"), one_request(9)
    whole = bound(source.load(source.plan(torch.float32), cpu))
    hidden, (first, third, last) = whole.hidden_and_taps(tokens, batch, (0, 2, 3))
    stage = (model := source.plan(torch.float32)).cut_to_stage(range(2))
    handover = bound(source.load(model, cpu), stage).run_stage(tokens, batch, {})
    assert first.equal(whole.embedding(tokens)) and third.equal(handover["hidden_states"])
    assert hidden.equal(whole.hidden(tokens, batch)) and hidden.equal(whole.model.model.norm(last))


@pytest.mark.parametrize(
    "block", [Block(16), Block(64, 4), Block(128, 2, 4), Block(2048, 1, 128), Block(32, 3, holds_states=True)], ids=str
)
@pytest.mark.parametrize(("counts", "padded", "longest"), [([1], 1, 8192), ([4, 70, 0, 3, 0], 80, 8192), ([9], 9, 40)])
def test_the_kernels_give_each_kind_the_same_table(device, block, counts, padded, longest):
    torch.manual_seed(0)
    counts = torch.tensor(counts)
    starts, lengths = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int(), counts + torch.arange(len(counts)) * 29
    lengths = (lengths + 31 * (len(counts) == 1)).int()
    table = torch.randperm(8 * 8192 // block.tokens, dtype=torch.int32).view(8, -1)
    owners = torch.arange(len(counts)).repeat_interleave(counts)
    real = lengths[owners] - starts[owners + 1] + torch.arange(len(owners))
    positions, slots = torch.full((padded,), 10**6), torch.full((padded,), 127)  # padding's slot may be stale
    positions[: len(real)] = real
    slots[: len(real)] = table[owners, real // block.tokens] * block.tokens + real % block.tokens
    starts, lengths, table, slots, positions = (t.to(device) for t in (starts, lengths, table, slots, positions))
    metadata = Metadata(starts, lengths, table[: len(counts)], slots, longest)
    _, *of_tokens = per_token(positions, positions, metadata)
    want, got = (function(metadata, block, *of_tokens) for function in (page_table, metadata_kernel.page_table))
    rows, columns = want.block_table.shape
    assert got.slots.equal(want.slots) and (want.slots[len(real) :] == -1).all()
    assert got.block_table[:rows, :columns].equal(want.block_table.int()) and min(got.block_table.shape) >= 2
