"""Weight codecs against torchao, and cache layouts against their byte-level description."""

import pytest
import torch

from dsa_compile import CacheLayout, DsaError, PagedCache
from dsa_compile.formats import fp4
from dsa_compile.formats.fp8 import FP8, Activations, saturate
from dsa_compile.formats.weights import Weight


def spread_values():
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0]).repeat(16)
    return torch.cat([torch.randn(62, 128) * torch.logspace(-3, 3, 62)[:, None], ties[None], -ties[None]])


def test_mxfp4_is_torchaos():
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    values = spread_values()
    ours = Weight.encode(values, "mxfp4")
    scale, data = mx.to_mx(values, torch.float4_e2m1fn_x2, 32, mx.ScaleCalculationMode.EVEN)
    assert ours.data.equal(data.view(torch.uint8)) and ours.scale.equal(scale.view(torch.uint8).view(64, 4))
    assert ours.decode(torch.float32).equal(mx.to_dtype(data, scale, torch.float4_e2m1fn_x2, 32, torch.float32))


def test_mxfp8_is_torchaos():
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    values, fp8 = spread_values(), torch.float8_e4m3fn
    ours, (scale, data) = Weight.encode(values, "mxfp8"), mx.to_mx(values, fp8, 32, mx.ScaleCalculationMode.RCEIL)
    assert ours.data.view(torch.uint8).equal(data.view(torch.uint8))
    assert ours.scale.equal(scale.view(torch.uint8).view(64, 4))
    assert ours.decode(torch.float32).equal(mx.to_dtype(data, scale, fp8, 32, torch.float32))


def test_nvfp4_is_torchaos():
    nv = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    values = torch.randn(64, 128) * torch.logspace(-1, 1, 64)[:, None]
    ours = Weight.encode(values, "nvfp4")
    theirs = nv.NVFP4Tensor.to_nvfp4(values, per_tensor_scale=ours.tensor_scale)
    assert ours.data.equal(theirs.qdata.view(torch.uint8))
    assert ours.scale.view(torch.uint8).equal(theirs.scale.view(torch.uint8).view(64, 8))
    assert ours.decode(torch.float32).equal(theirs.dequantize(torch.float32))


def test_int4_is_that_of_compressed_tensors():
    helpers = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")
    integers, scales = torch.randint(-8, 8, (5, 64), dtype=torch.int8), torch.randn(5, 2).bfloat16()
    ours = Weight(helpers.pack_to_int32(integers, 4).view(torch.uint8), scales, None, "int4")
    assert ours.decode(torch.float32).equal(integers * scales.float().repeat_interleave(32, 1))


def test_int4_counts_from_minus_eight_and_rounds_to_the_nearest_step():
    word = torch.tensor([[0x70F8A910] * 4], dtype=torch.int32)
    decoded = Weight(word.view(torch.uint8), torch.tensor([[0.5]]).bfloat16(), None, "int4").decode(torch.float32)
    assert decoded[0, :8].tolist() == [-4, -3.5, 0.5, 1, 0, 3.5, -4, -0.5]
    values = spread_values()
    ours = Weight.encode(values, "int4")
    assert ((ours.decode(torch.float32) - values).abs() <= 0.53 * ours.scale.repeat_interleave(32, 1)).all()


def test_fp8_blocks_decode_as_torchaos_do():
    primitives = pytest.importorskip("torchao.quantization.quant_primitives")
    ours = Weight.encode(torch.randn(256, 384) * torch.logspace(-2, 2, 384), "fp8_block")
    assert ours.decode(torch.float32).equal(primitives._dequantize_affine_float8(ours.data, ours.scale, torch.float32))


def test_an_edge_block_has_its_own_scale():
    scale = torch.tensor([[1.0], [2.0], [3.0], [4.0], [5.0]])
    rows = Weight(torch.ones(576, 64).to(FP8), scale, None, "fp8_block").decode(torch.float32)[:, 0]
    assert rows.tolist() == [1] * 128 + [2] * 128 + [3] * 128 + [4] * 128 + [5] * 64


def test_the_even_element_is_the_low_nibble():
    assert fp4.unpack(torch.tensor([0x21, 0xF7], dtype=torch.uint8)).tolist() == [0.5, 1, 6, -6]


def test_values_past_fp8_saturate():
    assert saturate(torch.tensor([500.0, -1e9])).float().tolist() == [448, -448]
    assert Activations.encode(torch.zeros(1, 128)).decode().eq(0).all()


def test_the_656_byte_row():
    cache, row = (
        PagedCache.allocate(CacheLayout("fp8_latent", 576, 64, 64), 2, torch.bfloat16, "cpu"),
        torch.ones(1, 576),
    )
    row[0, 128:256], row[0, 512:] = 1000, -2
    cache.write(torch.tensor([70]), row)
    raw = cache.data[1, 6]
    assert len(raw) == 656 and cache.data.count_nonzero() == raw.count_nonzero()
    assert raw[512:528].view(torch.float32).tolist() == [2**-8, 4, 2**-8, 2**-8]
    assert raw[:512].view(FP8).float().unique().tolist() == [256] and raw[528:].view(torch.bfloat16).eq(-2).all()


def test_an_indexer_page_holds_keys_then_scales():
    cache = PagedCache.allocate(CacheLayout("fp8_keys", 128, 64), 2, torch.bfloat16, "cpu")
    cache.write(torch.tensor([67]), torch.full((1, 128), 3.0))
    page = cache.data[1].flatten()
    assert page[128 * 3 : 128 * 4].view(FP8).float().eq(384).all()
    assert page[128 * 64 :].view(torch.float32)[3] == 2**-7 and page.count_nonzero() == 129


def test_a_tensor_that_is_not_in_the_layout_is_refused():
    with pytest.raises(DsaError, match=r"\[pages, 64, 132\]"):
        PagedCache(torch.zeros(2, 64, 128, dtype=torch.uint8), CacheLayout("fp8_keys", 128, 64))
    with pytest.raises(DsaError, match="cannot be held in"):
        PagedCache(torch.zeros(2, 64, 132), CacheLayout("fp8_keys", 128, 64))
