"""Every kernel builds for each target at the real models' sizes, within its shared memory. That proves nothing more."""

import dataclasses
import functools
import os
import subprocess
import sys

import pytest
import torch

from dsa_compile.backends.checks.check import contracted
from dsa_compile.backends.checks.samples import Samples
from dsa_compile.backends.cross_compile import compiling_for
from dsa_compile.backends.kernels.attention.runs import find_runs
from dsa_compile.backends.kernels.staging.indexer_inputs import fp4_queries, gathered_keys, key_ranges
from dsa_compile.backends.kernels.staging.quantize import quantize_nvfp4
from dsa_compile.backends.launches import load
from dsa_compile.backends.registry import TRITON
from dsa_compile.backends.symbols import labelled
from dsa_compile.backends.table import GPUS
from dsa_compile.backends.targets import missing
from dsa_compile.backends.tuning import size_classes
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.ops.op import SAMPLES

META = torch.device("meta")
ON_TRITON = {case for case, (op, _) in SAMPLES.items() if op.name in TRITON}


def in_a_compiling_process(call):
    """This one has Triton's interpreter switched on."""
    code = f"from tests.backends.test_builds import *; {call}"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"TRITON_INTERPRET": "0"}, check=True)


def built_for(samples, case, target="sm90", provider="triton"):
    launch, args = samples.launch(case, provider)
    inner = launch.kernel.selects
    run = functools.partial(load(launch.kernel), select=inner.shapes) if inner else launch.bind()
    with compiling_for(target) as built:
        run(*contracted(launch.kernel, args))
    return built


def build_triton_kernels(target, preset, tokens, format):
    sizes = dataclasses.replace(PRESETS[preset], n_routed_experts=16)
    samples = Samples(sizes, tokens, 32768, META, format=format, target=target)
    expands = tokens > 256 and format == "fp8_block" and target in ("sm90", "sm120")  # it has seven kernels to build
    chunks = tokens <= 256 or target == "gfx942"  # they are slow to build, and it has the least shared memory
    for case in ON_TRITON - {"routed experts", *["expanded attention"] * (not expands), *["delta rule"] * (not chunks)}:
        assert (
            max(binary.metadata.shared for binary in built_for(samples, case, target)) <= GPUS[target].shared_kb * 1024
        ), case


@pytest.mark.parametrize(
    "case",
    [
        *((target, "deepseek-v3.2", 1, "fp8_block") for target in GPUS),
        *((target, "glm-5", 4096, "fp8_block") for target in GPUS),
        ("sm90", "glm-5", 4096, "plain"),
        ("sm90", "glm-5", 64, "nvfp4"),
        ("sm90", "hy4", 64, "mxfp8"),
        ("sm80", "glm-5", 64, "nvfp4"),
    ],
    ids=str,
)
def test_triton_kernels_build(case):
    in_a_compiling_process(f"build_triton_kernels(*{case})")


def build_one_kernel_for_two_ops():
    launch, args = Samples(PRESETS["tiny"], 1, 64, META).launch("add + norm", "triton")
    with compiling_for("sm90") as built:
        launch.bind()(*args)
        labelled("another", load(launch.kernel))(*args)
    assert [binary.name for binary in built] == ["dsa_fused_norm_rows", "dsa_another_rows"]


def test_a_binary_is_named_for_its_launch():
    in_a_compiling_process("build_one_kernel_for_two_ops()")


def build_fp4_keys():
    for target, tokens in (("sm90", 4096), ("sm100", 1)):
        samples = Samples(PRESETS["deepseek-v3.2"], tokens, 32768, META, target=target, fp4_keys=True)
        with compiling_for(target) as built:
            fp4_queries(samples.case("indexer")[1][0])
            x = samples.normal(tokens, 7168)
            quantize_nvfp4(x, x.new_empty((), dtype=torch.float32), x[:, :1792].contiguous(), x[:, :224].contiguous())
        for binary in (*built, *built_for(samples, "key write", target), *built_for(samples, "indexer", target)):
            assert binary.metadata.shared <= GPUS[target].shared_kb * 1024


def test_kernels_for_fp4_keys_build():
    in_a_compiling_process("build_fp4_keys()")


def build_key_gather():
    _, cache, context, k = Samples(PRESETS["deepseek-v3.2"], 4096, 32768, META).case("indexer")[1]
    with compiling_for("sm90") as built:
        runs = find_runs(context, 64, 128, 32768)
        key_ranges(context.positions, runs, 32768, k)
        gathered_keys(cache, context.block_table, runs, 32768)
    assert len(built) == 3


def test_the_kernels_that_gather_keys_for_deep_gemm_build():
    in_a_compiling_process("build_key_gather()")


def build_biased_experts():
    from dsa_compile.backends.kernels.experts.triton_experts import moe
    from tests.backends.test_formulas import biased_experts

    with compiling_for("sm90") as built:
        moe(*biased_experts("interleaved", 1, 576, 576, "cpu"))
    assert max(binary.metadata.shared for binary in built) <= GPUS["sm90"].shared_kb * 1024


def test_experts_with_biases_build():
    in_a_compiling_process("build_biased_experts()")


def build_cuda_kernels():
    for case, tokens, heads, options in [
        *(("top-k", 1, 16, {"target": target}) for target in ("sm90", "sm120")),
        ("dense top-k", 1, 16, {}),
        *((case, 4, 16, {}) for case in ("first GEMM", "indexer", "routing")),
        ("attention > values", 1, 16, {}),
        ("attention", 4096, 128, {}),
        ("dense attention > values", 1, 16, {}),
        ("attention", 32, 16, {"fp8_cache": False}),
        *(("attention > values", 2, heads, {"rank": 384}) for heads in (16, 64)),
        ("window and picks", 1, 8, {}),
        ("stream gates", 1, 16, {}),
        *(("delta layer", tokens, 16, {}) for tokens in (1, 128)),
        ("expanded sparse attention", 4096, 16, {}),
        ("experts", 1, 16, {}),
        ("experts", 4096, 16, {}),
        ("experts", 1, 16, {"format": "nvfp4"}),
        ("experts", 512, 16, {"format": "mxfp4"}),
        ("experts", 8, 16, {"format": "int4"}),
    ]:
        sizes = dataclasses.replace(PRESETS["deepseek-v3.2"], num_attention_heads=heads, moe_intermediate_size=256)
        sizes = dataclasses.replace(sizes, kv_lora_rank=options.pop("rank", 512))
        samples = Samples(sizes, tokens, 32768, META, **options)
        binaries = [built for built in built_for(samples, case, samples.target, "cuda") if isinstance(built, bytes)]
        assert binaries and all(binary.startswith(b"\x7fELF") for binary in binaries), case


def test_cuda_kernels_build():
    if reason := missing("cuda"):
        pytest.skip(reason)
    in_a_compiling_process("build_cuda_kernels()")


def count_triton_variants():
    def variants(steps):
        samples = (Samples(PRESETS["tiny"], tokens, 64 * pages, META, requests) for tokens, pages, requests in steps)
        cases = "add + norm", "query GEMM", "key write", "indexer", "absorb", "routing"
        return {binary.hash for each in samples for case in cases for binary in built_for(each, case)}

    # Triton specializes on whether 16 divides the cache's size, which is fixed in an engine.
    warmed = variants((tokens, pages, 1) for tokens in size_classes(24) for pages in (16, 17))
    assert variants((step % 24 + 1, 2 + step, step % 24 + 1) for step in range(100)) <= warmed


def test_a_step_of_each_size_class_builds_every_kernel():
    in_a_compiling_process("count_triton_variants()")
