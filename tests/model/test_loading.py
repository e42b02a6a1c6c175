"""Reading files into parameters, and casting a loaded model."""

import dataclasses
import os

import pytest
import torch
from safetensors.torch import save_file

from dsa_compile import DsaError, load_model
from dsa_compile.model.checkpoints import loading
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.model.checkpoints.safetensors_file import Files
from dsa_compile.model.checkpoints.tensor_names import entries
from dsa_compile.model.checkpoints.tensor_parts import Stored
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.model.ranks import Ranks
from dsa_compile.model.sharding import shard
from tests import checkpoints


@pytest.mark.parametrize(
    "where", [(range(3), range(50), range(70)), (1, range(10, 20), range(70)), (range(1, 3), 7, range(33, 41))]
)
def test_any_part_of_a_stored_tensor_is_read(tmp_path, where):
    values = torch.randn(3, 50, 70).bfloat16()
    save_file({"ahead": torch.ones(1031), "values": values}, tmp_path / "file")
    stored = dict(Files().tensors(tmp_path / "file"))["values"]
    assert Stored("values", stored, where).read().equal(Stored("values", values, where).read())


@pytest.mark.parametrize("buffer_bytes", [1000, 1 << 20])
@pytest.mark.parametrize(("scheme", "mode"), [("nvfp4", "tensor"), ("mxfp4", "data"), ("fp8_block", "data")])
def test_a_rank_gets_its_share_whatever_the_buffers_hold(
    monkeypatch, folders, tmp_path, device, scheme, mode, buffer_bytes
):
    monkeypatch.setattr(loading, "BUFFER_BYTES", buffer_bytes)
    folder = checkpoints.quantized(folders["deepseek"], tmp_path / "q", scheme)[0]
    source, stored = Source.open(folder), checkpoints.tensors_of(folder)
    model = source.load(shard(source.plan(torch.bfloat16), mode, Ranks(1, 2)), device)
    for entry in entries(model):
        for name, held in entry.tensors():
            want = stored[name].to(held.dtype).float()
            if (cut := entry.cut) and held.ndim:
                want = torch.cat([want, torch.zeros_like(want)], cut.axis)  # past the vocabulary's end
                want = want.narrow(cut.axis, held.shape[cut.axis], held.shape[cut.axis])
            assert held.float().cpu().equal(want), name


def test_a_file_that_changes_during_the_load_is_refused(folders, tmp_path):
    source = Source.open(checkpoints.variant(folders["deepseek"], tmp_path))

    def saved_again(jobs):
        os.utime(tmp_path / "model.safetensors", (0, 0))
        return jobs

    with pytest.raises(DsaError, match="has changed since its header was read"):
        source.load(source.plan(), torch.device("cpu"), saved_again)


CASTS = {
    torch.bfloat16: lambda model: model.to(torch.bfloat16),
    torch.float16: lambda model: model.half(),
    torch.float32: lambda model: model.type(torch.float32),
}


@pytest.mark.parametrize("dtype", CASTS)
@pytest.mark.parametrize("format", ["fp8_block", "nvfp4", "mxfp8"])
def test_a_cast_changes_only_what_has_the_model_s_dtype(format, dtype):
    hy4 = {"model_type": "hy_v4", "hc_mult": 2, "learnable_sink": True, "num_hidden_layers": 2}
    source = Source("test", dataclasses.replace(PRESETS["tiny"], **hy4), None, format)
    model = source.load(source.plan(torch.bfloat16), torch.device("cpu"))
    before = {name: tensor.clone() for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    CASTS[dtype](model)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        want = before[name].to(dtype) if before[name].dtype == torch.bfloat16 else before[name]
        assert tensor.dtype == want.dtype and tensor.float().equal(want.float()), name
    assert all(tensor.is_meta for tensor in model.to("meta", torch.float16).parameters())


def test_a_float32_router_survives_a_cast(folders):
    model = load_model(folders["deepseek"]).bfloat16()
    assert (model.dtype, model.model.layers[1].mlp.gate.weight.dtype) == (torch.bfloat16, torch.float32)
