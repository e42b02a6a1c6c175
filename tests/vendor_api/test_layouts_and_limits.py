"""Weights that we arrange, and limits that we repeat, agree with the libraries' own."""

import pytest
import torch

from dsa_compile.backends.table import GPUS, MIB
from dsa_compile.backends.vendors.deep_gemm.contracts import MEGA_MOE
from dsa_compile.backends.vendors.flashinfer.contracts import PICKS
from dsa_compile.formats.arrangements import DATA, SCALE, base_of, rearranged, unstacked
from dsa_compile.ops.samples import random_weight

from . import source


def vendors_transform():
    package = "vllm.third_party.deep_gemm"
    modules = [f"{package}.mega_moe.{name}" for name in ("utils", "inference", "sm90")]
    constants = {"_SM90_FP4_MAX_EXP_SPAN": modules[2], "_SUPPORTED_ACTIVATIONS": modules[1]}
    names = {name: source.constant(module, name) for name, module in constants.items()}
    modules = [f"{package}.utils.math", *modules, f"{package}.mega_moe.ext"]
    return source.functions(modules, torch=torch, **names)["transform_weights_for_mega_moe"]


def as_the_vendor_takes_it(data, scale):
    if scale is None:
        return data
    if scale.dtype == torch.float32:
        return data, scale
    return data.view(torch.int8), scale.view(torch.int32).mT.contiguous().mT


def in_memory(tensor):
    return tensor.permute(tensor.dim_order()).flatten().view(torch.uint8)


@pytest.mark.parametrize(("target", "format"), [(target, format) for target in MEGA_MOE for format in MEGA_MOE[target]])
def test_experts_are_arranged_byte_for_byte_as_mega_moe_arranges_them(target, format):
    source.require("vllm")
    shapes, cpu = ((2, 2, 256, 512), (2, 512, 256)), torch.device("cpu")
    both, down = (random_weight(shape, base_of(format), torch.bfloat16, cpu) for shape in shapes)
    both = both._replace(data=both.data.flatten(1, 2))
    first = as_the_vendor_takes_it(both.data, None if both.scale is None else both.scale.flatten(1, 2))
    results = vendors_transform()(first, as_the_vendor_takes_it(*down[:2]), arch_major=int(target[2:]) // 10)
    for weight, wanted, theirs in zip((both, down), (format, unstacked(format)), results, strict=True):
        for field, expected in zip((DATA, SCALE), theirs if isinstance(theirs, tuple) else [theirs]):
            ours = rearranged(wanted, field, weight[field]).contiguous()
            assert in_memory(ours).equal(in_memory(expected))
            assert in_memory(rearranged(wanted, field, ours, undo=True).contiguous()).equal(in_memory(weight[field]))


@pytest.mark.parametrize("target", ["sm90", "sm100"])
def test_the_all_reduce_is_fused_up_to_vllms_sizes(target):
    source.require("vllm")
    theirs = source.constant("vllm.config.compilation", "FI_ALLREDUCE_FUSION_MAX_SIZE_MB")[int(target[2:])]
    assert GPUS[target].fused_sum_bytes == {ranks: theirs[ranks] * MIB for ranks in (2, 4, 8)}


def test_the_all_to_all_is_offered_for_the_picks_that_it_is_built_for():
    source.require("flashinfer")
    module = source.lookup("flashinfer.moe_ep", "NVLinkOneSidedAlltoAll").module
    assert source.constant(module, "_SUPPORTED_TOP_K") == PICKS
