"""Every writer of a cache against every reader of its layout, token by token."""

import pytest
import torch

import dsa_compile
from dsa_compile import CacheLayout, DsaError, PagedCache
from dsa_compile.backends.checks.check import row_error
from dsa_compile.backends.choose import Chooser
from dsa_compile.formats.caches import Pages
from dsa_compile.ops.attention import Selected, sparse_mla
from dsa_compile.ops.indexer import Context, Queries, indexer
from dsa_compile.ops.rows import Row, cache_write
from tests.backends.test_hard_inputs import kernel_for

SLOTS = 128


def layouts(width, *kinds):
    found = [
        CacheLayout(kind, width, page_size, 64 * (kind in ("fp8_latent", "fp8_scaled")), fnuz)
        for kind in kinds
        for page_size in (1, 16, 64)
        for fnuz in (False, True)[: 2 if kind in ("fp8_plain", "fp8_keys", "fp8_keys_shuffled") else 1]
    ]
    return [layout for layout in found if not (layout.shuffled and layout.page_size == 1)]


LATENTS = layouts(576, "plain", "fp8_plain", "fp8_latent")
KEYS = layouts(128, "plain", "fp8_keys", "fp8_keys_shuffled", "fp8_keys_mx", "fp4_keys")


def rounding(layout):
    return 0.17 if layout.kind == "fp4_keys" else 0.04


def written(layout, writer, device):
    """A cache whose slot s holds row s, written in a random order."""
    cache = Pages(PagedCache.allocate(layout, SLOTS // layout.page_size, torch.bfloat16, device).data, layout)
    rows = (torch.randn(SLOTS, layout.width) * torch.logspace(-1, 1, SLOTS)[:, None]).to(device, torch.bfloat16)
    order = torch.randperm(SLOTS, device=device)
    kernel_for(cache_write, writer)(Row(rows[order], torch.bfloat16, cache=cache, slots=order))
    return cache, rows


def readers(op, args):
    providers = ("triton", "cuda", "deep_gemm", "flash_mla") if args[0][0].is_cuda else ("triton",)
    kernels = Chooser.of("sm90").installed(op.name)
    return [kernel_for(op, k.provider) for k in kernels if k.provider in providers and not k.refuses(*args)]


@pytest.mark.parametrize("layout", LATENTS + KEYS + layouts(512, "fp8_scaled"), ids=str)
def test_writers_give_the_layouts_bytes_and_skip_padding(device, layout):
    data = torch.randint(255, (SLOTS // layout.page_size, layout.page_size, layout.row_size), device=device)
    data = data.to(torch.bfloat16 if layout.kind == "plain" else torch.uint8)
    values = torch.randn(6, layout.width) * torch.tensor([[1e-9], [1], [torch.nan], [1e4], [1e30], [1]])
    values, slots = values.to(device, torch.bfloat16), torch.tensor([0, 127, -1, 17, 64, -1], device=device)
    want = data.clone()
    for slot, row in zip(slots, values):
        for field, content in zip(layout.fields(want), layout.encode(row)):
            if slot >= 0:
                field[layout.place(field, slot)] = content.view(field[layout.place(field, slot)].shape)
    for writer in ("reference", "triton"):
        cache = Pages(data.clone(), layout)
        for where in (slots, torch.full_like(slots, -1)):
            kernel_for(cache_write, writer)(Row(values, torch.bfloat16, cache=cache, slots=where))
        assert cache.data.equal(want)
    assert cache.read(slots, torch.float32).isfinite().all()
    most = (224 if layout.fnuz else 448) if layout.kind == "fp8_plain" else torch.inf  # with no scale, it saturates
    assert row_error(cache.read(slots[[1, 3, 4]], torch.float32), values[[1, 3, 4]].clamp(-most, most)) < rounding(
        layout
    )


def test_scaled_rows_lie_in_a_page_as_deepseek_has_them():
    cache = PagedCache.allocate(CacheLayout("fp8_scaled", 512, 64, 64), 2, torch.bfloat16, "cpu")
    groups = 448 * 2.0 ** torch.arange(-3, 4).repeat_interleave(64)  # each is the largest code, at another exponent
    cache.write(torch.tensor([64 + 5]), torch.cat([groups, torch.ones(64)])[None].bfloat16())
    page = cache.data[1].flatten().tolist()
    assert len(page) == 64 * 584 and page[5 * 576 : 6 * 576] == [0x7E] * 448 + [0x80, 0x3F] * 64
    assert page[64 * 576 + 5 * 8 :][:8] == [124, 125, 126, 127, 128, 129, 130, 0]


@pytest.mark.parametrize("layout", LATENTS, ids=str)
def test_attention_reads_each_token_as_written(device, layout):
    cache, rows = written(layout, "triton", device)
    assert row_error(cache.read(torch.arange(SLOTS, device=device), torch.float32), rows) < 0.04
    tokens = torch.arange(0, SLOTS, 1 if rows.is_cuda else 21, device=device)  # the interpreter is slow
    slots = torch.full((len(tokens), 128), -1, dtype=torch.int32, device=device)
    slots[:, 5] = tokens
    args = rows[tokens, None].expand(-1, 16, -1).contiguous(), Selected(cache, slots, 512), 0.01
    for read in readers(sparse_mla, args):
        assert row_error(read(*args)[:, 3], rows[tokens, :512]) < 0.04


@pytest.mark.parametrize("layout", KEYS, ids=str)
def test_the_indexer_scores_each_token_as_written(device, layout):
    cache, rows = written(layout, "triton", device)
    assert row_error(cache.read(torch.arange(SLOTS, device=device), torch.float32), rows) < rounding(layout)
    rows = cache.read(torch.arange(SLOTS, device=device), torch.float32) if layout.kind == "fp4_keys" else rows
    table = torch.randperm(SLOTS // layout.page_size, device=device).int()[None]
    keys = rows.unflatten(0, (-1, layout.page_size))[table[0]].flatten(0, 1).float()
    q, weights = torch.randn(1, 32, 128, device=device).bfloat16(), torch.rand(1, 32, device=device)
    want = weights @ (q[0].float() @ keys.T).relu()
    where = Context(table, table[:, 0].long() * 0, torch.tensor([SLOTS - 1], device=device))
    args = Queries(q, weights, 1.0), cache, where, 16
    for read in readers(indexer, args):
        scores, _ = read(*args, select=lambda scores, *_: (scores[:, :SLOTS], None))
        assert ((scores - want).abs() / want).max() < 0.08


def test_a_shuffled_page_holds_tiles_of_16_tokens_by_16_columns():
    cache, key = PagedCache.allocate(CacheLayout("fp8_keys_shuffled", 128, 64), 1, torch.bfloat16, "cpu"), (35, 77)
    cache.write(torch.tensor([key[0]]), torch.nn.functional.one_hot(torch.tensor([key[1]]), 128))
    assert cache.data.flatten()[: 128 * 64].nonzero().tolist() == [[2048 * 2 + 256 * 4 + 16 * 3 + 13]]


def test_fnuz_and_mx_pages_are_what_their_own_types_say():
    keys = torch.randn(1, 128) * torch.logspace(-9, 1, 128)
    codes, scale = CacheLayout("fp8_keys", 128, 1, fnuz=True).encode(keys)
    assert row_error(codes.view(torch.float8_e4m3fnuz).float() * scale.view(torch.float32), keys) < 0.05
    codes, scale = CacheLayout("fp8_keys_mx", 128, 1).encode(keys)
    scales = scale.view(torch.float8_e8m0fnu).float().repeat_interleave(32)
    assert row_error(codes.view(torch.float8_e4m3fn).float() * scales, keys) < 0.05


def test_an_fp4_page_holds_packed_keys_and_then_exponents():
    cache, key = PagedCache.allocate(CacheLayout("fp4_keys", 128, 64), 1, torch.bfloat16, "cpu"), torch.zeros(1, 128)
    key[0, 76:78] = torch.tensor([-4.0, 48.0])
    cache.write(torch.tensor([35]), key)
    page = cache.data.flatten()
    assert len(page) == 64 * 68 and page[: 64 * 64].nonzero().tolist() == [[64 * 35 + 38]]
    assert (page[64 * 35 + 38], page[64 * 64 + 4 * 35 + 2]) == (0x79, 127 + 3)


@pytest.mark.parametrize("kv_cache", ["auto+fp4_keys", "fp8+fp4_keys"])
def test_fp4_keys_are_chosen_apart_from_the_latent(kv_cache):
    model = dsa_compile.load_model("tiny", device="meta")
    latent, keys = dsa_compile.allocate_caches(model, 2, kv_cache=kv_cache, target="gfx942")[0]
    assert (bool(latent.layout.coded), keys.layout.kind) == (kv_cache.startswith("fp8"), "fp4_keys")


def test_a_writer_and_a_reader_that_disagree_fail_at_compile_time():
    plain = PagedCache.allocate(CacheLayout("fp8_keys", 128, 16), 2, torch.bfloat16, "cpu")
    shuffled = PagedCache(plain.data, plain.layout._replace(kind="fp8_keys_shuffled"))

    def write_then_read(slots, keys):
        plain.write(slots, keys)
        return shuffled.read(slots, keys.dtype)

    with pytest.raises(DsaError, match="used both as fp8_keys:128:16:0 and as fp8_keys_shuffled"):
        dsa_compile.explain(write_then_read, torch.arange(3), torch.randn(3, 128))
