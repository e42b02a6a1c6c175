import pytest
import torch
import torch.nn.functional as F

from dsa_compile import CacheLayout, PagedCache
from dsa_compile.model.layers import rope
from dsa_compile.ops import rows
from tests.helpers import Rewriting, compare

FP8 = torch.float8_e4m3fn
LAYOUTS = [CacheLayout("plain", 576, 16), CacheLayout("fp8_latent", 576, 16, 64), CacheLayout("fp8_keys", 128, 16)]


def latent_row(x, angles):
    return torch.cat([F.rms_norm(x[:, :512], (512,), eps=1e-6), rope(x[:, 512:], angles, True)], -1)


def key_row(x, angles):
    x = F.layer_norm(x, (128,))
    return torch.cat([rope(x[:, :64], angles, False), x[:, 64:]], -1)


@pytest.mark.parametrize("target", ["cpu", "sm90"])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_norm_rope_and_quantization_fuse_into_the_write(device, layout, target):
    def write(cache, slots, x, cos, sin):
        cache.write(slots, (key_row if layout.width == 128 else latent_row)(x, (cos, sin)))

    place = device if target == "sm90" else torch.device("cpu")
    with place:
        caches, angles = [PagedCache.allocate(layout, 3, torch.float32, place) for _ in range(2)], torch.randn(4, 32)
        args = torch.tensor([5, -1, 47, 16]), torch.randn(4, layout.width), angles.cos(), angles.sin()
    rewriting = Rewriting(target=target)
    write(caches[0], *args)
    torch.compile(write, backend=rewriting, fullgraph=True)(caches[1], *args)
    assert rewriting.applied("cache_write") == 1 and rewriting.ops == ["cache_write"]
    assert {
        node.target for node in rewriting.graphs[0].nodes if "mul" in str(node.target) or "norm" in str(node.target)
    } == set()
    want, got = (cache.read(torch.arange(48, device=place), torch.float32) for cache in caches)
    assert (got - want).norm() < 1e-3 * want.norm() and got.any(1).sum() == 3


def test_the_layout_is_guarded():
    write, rewriting = (lambda cache, x: cache.write(torch.arange(2), x)), Rewriting()
    x = torch.randn(2, 128)
    for kind in ("fp8_keys", "fp8_latent"):  # the two tensors look alike
        cache = PagedCache.allocate(CacheLayout(kind, 128, 16), 1, torch.float32, "cpu")
        torch.compile(write, backend=rewriting)(cache, x)
        torch.testing.assert_close(cache.read(torch.arange(2), torch.float32), x, rtol=0.07, atol=0.01)
    assert len(rewriting.graphs) == 2


def by_page(cache, slots, x):
    cache[slots // 4, slots % 4] = x


def flat(cache, slots, x):
    cache.view(-1, 16)[slots] = x


def columns(cache, slots, x):
    cache.view(-1, 16)[slots, :10] = x[:, :10]
    cache.view(-1, 16)[:, 10:][slots] = x[:, 10:] * 2


def copied(cache, slots, x):
    cache.flatten(0, 1).index_copy_(0, slots.abs(), x)


def as_bytes(cache, slots, x):
    raw = cache.view(-1, 16)
    raw[:, :8].view(FP8)[slots] = x[:, :8].to(FP8)
    raw[:, 8:].view(torch.float32)[slots] = x[:, :2]


@pytest.mark.parametrize(("write", "count"), [(by_page, 1), (flat, 1), (columns, 2), (copied, 1), (as_bytes, 2)])
def test_indexed_writes_reach_the_callers_tensor_without_a_copy(write, count, monkeypatch):
    cache = torch.randn(5, 4, 16) if write is not as_bytes else torch.zeros(5, 4, 16, dtype=torch.uint8)
    args, seen, put = (torch.tensor([3, -1, 8]), torch.randn(3, 16)), [], torch.ops.aten.index_put_
    assert compare(write, cache, *args).applied("cache_write") == count
    want = cache.clone()
    write(want, *args)
    compiled = torch.compile(write, backend="dsa")
    compiled(cache.clone(), *args)
    monkeypatch.setattr(
        rows.torch.ops.aten,
        "index_put_",
        lambda view, *rest: seen.append(view.untyped_storage().data_ptr()) or put(view, *rest),
    )
    compiled(cache, *args)
    assert seen == [cache.data_ptr()] * count and cache.equal(want)


def test_a_read_before_the_write_gives_the_old_values():
    def swap(cache, paged, slots, x):
        old, older = cache[slots], paged.read(slots, x.dtype)
        cache[slots] = x
        paged.write(slots, x)
        between = cache[slots]
        cache[slots] = x * 3
        return old + cache[slots], older + paged.read(slots, x.dtype), between + 1

    paged = PagedCache(torch.randn(3, 4, 16), CacheLayout("plain", 16, 4))
    assert (
        compare(swap, torch.randn(12, 16), paged, torch.tensor([3, 8]), torch.randn(2, 16), inductor=True).applied(
            "cache_write"
        )
        == 3
    )


def test_an_accumulating_write_is_declined():
    def add(cache, slots, x):
        cache.index_put_((slots,), x, accumulate=True)

    rewriting = compare(add, torch.randn(6, 4), torch.tensor([1, 1]), torch.randn(2, 4))
    assert rewriting.applied("cache_write") == 0 and "accumulates" in rewriting.reasons("cache_write")


def test_a_source_that_changes_before_the_write_is_not_read_again():
    def write(cache, x):
        row = F.rms_norm(x, (16,))
        x.add_(1)
        cache.write(torch.arange(2), row)

    assert (
        compare(write, PagedCache(torch.zeros(1, 4, 16), CacheLayout("plain", 16, 4)), torch.randn(2, 16)).applied(
            "rms_norm"
        )
        == 1
    )
