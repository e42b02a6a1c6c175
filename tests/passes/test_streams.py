"""A hyper-connection's gates and update become one op, and the code between Hy4's GEMMs stays on our kernels."""

import dataclasses
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from dsa_compile.backends.checks.check import row_error
from dsa_compile.benchmarks.blocks import in_float32, random_block
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.model.families.deepseek.residual import HyperConnection, Streams
from dsa_compile.model.families.deepseek.transformer import Layer
from dsa_compile.model.layers import Linear, RMSNorm
from dsa_compile.model.layers.hyper_connections import MixedStreams, SinkhornConnection
from dsa_compile.serving.explain import explain_layers
from tests.helpers import Rewriting

SMALL = dataclasses.replace(
    PRESETS["tiny"], model_type="hy_v4", hc_mult=3, hc_eps=0.1, gated_mla=True, learnable_sink=True, swiglu_limit=0.5
)


def rewritten(function, *args):
    rewriting = Rewriting(target="sm90")
    return torch.compile(function, backend=rewriting, fullgraph=True)(*args), rewriting


def left(rewriting):
    return [entry["op"] for entry in rewriting.report.to_dict()["left_to_inductor"]]


def state(tokens, device):
    hidden, values = (torch.randn(tokens, *n, 256, device=device).bfloat16() for n in ((), (3,)))
    return hidden, Streams(values, torch.rand(tokens, 2, 3, device=device))


@pytest.mark.parametrize(("tokens", "writes"), [(1, True), (3, True), (2, False)])
def test_a_hyper_connection_is_one_op(device, tokens, writes):
    block, args = random_block(lambda: HyperConnection(SMALL, writes), "bf16", device), state(tokens, device)
    (got, streams), rewriting = rewritten(block, *args)
    want, wanted = block(*args)
    assert rewriting.applied("stream_gates") == 1 and rewriting.ops == ["stream_gates"]
    assert row_error(got, want) < 0.01 and row_error(streams.values, wanted.values) < 0.01
    torch.testing.assert_close(streams.gates, wanted.gates, rtol=0, atol=2e-3)


def read_under(gates_of):
    def read(connection, result, streams):
        values = streams.joined_by(result)
        products = connection.project(values)
        gates, mixing = connection.gates(products), connection.mixing(products)
        return connection.read(values, gates_of(gates, streams.gates)), MixedStreams(values, gates, mixing)

    return read


READS = {
    "its own gates": (SinkhornConnection.forward, 1, ""),
    "the last block's gates": (read_under(lambda new, old: old), 3, ""),
    "gates that another kernel changes": (read_under(lambda new, old: new.flip(2)), 3, "made after the gates"),
}


@pytest.mark.parametrize("spelling", READS)
def test_sinkhorn_and_the_normed_input_run_with_the_gates(device, cuda_kernels, monkeypatch, spelling):
    monkeypatch.setattr("tests.helpers.only_triton", lambda: mock.patch("dsa_compile.backends.choose.missing", {}.get))
    read, tokens, reason = READS[spelling]
    connection = random_block(lambda: SinkhornConnection(3, 128, 0.01, 1e-6, 3), "bf16", device)
    norm = random_block(lambda: RMSNorm(128, 1e-6), "bf16", device)
    with torch.device(device):
        result, values = torch.randn(tokens, 128).bfloat16(), torch.randn(tokens, 3, 128).bfloat16()
        streams = MixedStreams(values, torch.rand(tokens, 2, 3), torch.rand(tokens, 3, 3))

    def block(result, streams):
        x, streams = read(connection, result, streams)
        return norm(x), *streams

    got, rewriting = rewritten(block, result, streams)
    assert rewriting.applied("gate_readers") == (1 if reason else 2) and reason in rewriting.reasons("gate_readers")
    assert reason or (rewriting.ops == ["stream_gates"] and not left(rewriting))
    assert all(row_error(own, wanted) < 0.01 for own, wanted in zip(got, block(result, streams), strict=True))


UPDATES = {
    "matmul": (1, lambda mixing, old: mixing.bfloat16().mT @ old),
    "einsum": (1, lambda mixing, old: torch.einsum("bton,btow->btnw", mixing, old.float())),
    "a mean of products": (1, lambda mixing, old: (mixing[..., None] * old[:, :, None]).mean(3)),
    "a sum along the rows": (0, lambda mixing, old: old @ old.new_full((64, 64), 0.02)),
}


@pytest.mark.parametrize("spelling", UPDATES)
def test_a_sum_over_the_old_streams_runs_with_the_gates(device, spelling):
    count, mixed = UPDATES[spelling]

    def block(result, old, mixing, weight, scale, bias):
        new = (mixed(mixing, old) + result[:, :, None]).bfloat16()
        flat = new.flatten(2).float()
        return new, (F.linear(flat, weight) * inverse_rms(flat) * scale + bias).sigmoid()

    with torch.device(device):
        rows = torch.randn(2, 2, 64).bfloat16(), torch.randn(2, 2, 3, 64).bfloat16()
        args = *rows, torch.rand(2, 2, 3, 3), torch.randn(3, 192) / 14, torch.randn(()), torch.randn(3)
    got, rewriting = rewritten(block, *args)
    assert all(row_error(own, wanted) < 0.02 for own, wanted in zip(got, block(*args), strict=True))
    assert rewriting.applied("fuse_into_kernels") == 1 and (left(rewriting) == []) == bool(count)


def inverse_rms(x):
    return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)


MIXES = {
    "norm first": (1, lambda x, weight, other: (x * inverse_rms(x)) @ weight.T),
    "matmul": (1, lambda x, weight, other: inverse_rms(x) * (x @ weight.T)),
    "another tensor's norm": (0, lambda x, weight, other: F.linear(x, weight) * inverse_rms(other)),
    "a norm of the product": (0, lambda x, weight, other: F.linear(x, weight) * inverse_rms(F.linear(x, weight))),
}


@pytest.mark.parametrize("spelling", MIXES)
def test_other_spellings_match_and_look_alikes_do_not(device, spelling):
    count, mixes = MIXES[spelling]

    def gates(x, other, weight, scale, bias):
        return torch.sigmoid(bias + scale[:, None] * mixes(x.float(), weight, other.float()).view(-1, 2, 3))

    with torch.device(device):
        args = *torch.randn(2, 5, 96).bfloat16(), torch.randn(6, 96) / 10, torch.randn(2), torch.randn(2, 3)
    got, rewriting = rewritten(gates, *args)
    assert rewriting.applied("stream_gates") == count
    torch.testing.assert_close(got, gates(*args), rtol=0, atol=1e-3)


def test_a_projection_that_serves_more_than_the_gates_is_not_repeated(device):
    def gates(x, weight, scale, bias):
        some, others = F.linear(x.float() * inverse_rms(x.float()), weight).split([3, 5], -1)
        return torch.sigmoid(some * scale + bias), others.softmax(-1)

    with torch.device(device):
        args = torch.randn(5, 96).bfloat16(), torch.randn(8, 96), torch.randn(()), torch.randn(3)
    _, rewriting = rewritten(gates, *args)
    assert rewriting.applied("stream_gates") == 0 and "would run twice" in rewriting.reasons("stream_gates")


@pytest.mark.parametrize(("second_scale", "kinds"), [(1, 2), (2, 1)], ids=["in order", "a scale out of turn"])
def test_gates_that_are_made_one_kind_at_a_time(device, second_scale, kinds):
    def gates(x, weight, scale, bias):
        read, write, rest = (F.linear(x.float(), weight) * inverse_rms(x.float())).split([3, 3, 6], -1)
        return (bias[:3] + scale[0] * read).sigmoid(), (write * scale[second_scale] + bias[3:6]).sigmoid(), rest.exp()

    with torch.device(device):
        args = torch.randn(5, 96).bfloat16(), torch.randn(12, 96) / 10, torch.randn(3), torch.randn(12)
    got, rewriting = rewritten(gates, *args)
    assert rewriting.applied("stream_gates") == 1 and left(rewriting).count("sigmoid") == 2 - kinds
    torch.testing.assert_close(got, gates(*args), rtol=1e-3, atol=1e-3)


def test_hy4_s_experts_on_mxfp8(device):
    layer, args = random_block(lambda: Layer(SMALL, False, True), "mxfp8", device), state(2, device)
    layer.forward = layer.feed_forward
    layer.mlp.gate.e_score_correction_bias[:2] = 9  # no rounding changes the routing
    (got, _), rewriting = rewritten(layer, *args)
    assert rewriting.applied("fuse_pointwise") == 2 and left(rewriting) == []
    wide = args[0].float(), args[1]._replace(values=args[1].values.float())
    assert row_error(got, in_float32(layer)(*wide)[0]) < 0.03


GATES = {
    "sigmoid": ((1, 1), lambda x, quantized, plain: quantized(x) * plain(x).sigmoid()),
    "as a quotient": ((1, 1), lambda x, quantized, plain: quantized(x) / (1 + torch.exp(-(x @ plain.weight.T)))),
    "another input": ((0, 0), lambda x, quantized, plain: quantized(x) * plain(x.flip(1)).sigmoid()),
}


@pytest.mark.parametrize("spelling", GATES)
def test_an_unquantized_gate_beside_a_quantized_gemm(device, spelling):
    (counts, gated), x = GATES[spelling], torch.randn(2, 256, device=device).bfloat16()
    linears = [random_block(lambda: Linear(256, 160), format, device, len(format)) for format in ("mxfp8", "bf16")]
    got, rewriting = rewritten(gated, x, *linears)
    assert (rewriting.applied("plain_gemms"), rewriting.applied("fuse_pointwise")) == counts
    assert row_error(got, gated(x, *linears)) < 0.02


@pytest.mark.parametrize("weights", [None, "fp8_block"])
def test_nothing_of_hy4_is_left_at_real_widths(weights):
    report = explain_layers(Source.open("hy4", weights).plan(layers=3), {"target": "sm90"})
    assert report.to_dict()["left_to_inductor"] == []
    assert "reference" not in {kernel["provider"] for kernel in report.to_dict()["kernels"]}
