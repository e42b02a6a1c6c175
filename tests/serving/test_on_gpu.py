"""The whole path on a GPU: real widths, long prompts and CUDA graphs."""

import contextlib
import dataclasses

import pytest
import torch
from torch import nn

import dsa_compile
from dsa_compile.backends.checks.check import row_error
from dsa_compile.backends.targets import missing
from dsa_compile.benchmarks.blocks import AttentionBlock, Case, attention_inputs, random_block
from dsa_compile.model.checkpoints.build import weight_bytes
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.serving.explain import explain_layers
from tests import checkpoints
from tests.helpers import Rewriting

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("preset", "kv_cache", "mtp"), [("deepseek-v3.2", "fp8", 0), ("glm-5.2", "auto", 2)])
def test_generates_at_real_width_with_no_op_on_the_reference(device, preset, kv_cache, mtp):
    source = Source(preset, dataclasses.replace(PRESETS[preset], n_routed_experts=32, vocab_size=8192), None)
    plan = source.plan(layers=4, mtp=mtp > 0)
    providers = {
        kernel["provider"]
        for tokens in (1, 3, 4096)
        for kernel in explain_layers(plan, {"target": "sm90"}, tokens, kv_cache).to_dict()["kernels"]
    }
    assert providers == {name for name in ("triton", "cuda", "deep_gemm", "flash_mla") if not missing(name)}

    model, prompt = source.load(plan, device), torch.randint(8192, (8300,)).tolist()
    settings = {"kv_cache": kv_cache, "options": {"deterministic": True}}
    result = dsa_compile.generate(model, [prompt], max_new_tokens=12, mtp=mtp, **settings)
    assert result == dsa_compile.generate(model, [prompt], max_new_tokens=12, mtp=mtp, **settings)
    # Prefill kernels on the generated text must agree with what the decode kernels in the CUDA graph made of it.
    tokens = torch.tensor(prompt + result.tokens[0][:-1], device=device)
    positions, pages = torch.arange(len(tokens), device=device), 130
    runner = dsa_compile.Runner(
        model, dsa_compile.allocate_caches(model, pages, kv_cache=kv_cache), options=settings["options"]
    )
    batch = dsa_compile.Batch(positions, positions * 0, positions, torch.arange(pages, device=device)[None])
    logprobs = runner.step(tokens, batch, positions[-12:]).float().log_softmax(-1)
    chosen = logprobs[range(12), result.tokens[0]]
    assert (chosen - torch.tensor(result.logprobs[0], device=device)).abs().median() < 0.25
    assert (logprobs.amax(-1) - chosen).median() < 0.25


def test_a_tiny_model_follows_eager(device):
    model = dsa_compile.load_model("tiny", device=device, layers=2)
    prompts = [list(range(1, 11)), list(range(20, 25))]
    got, want = (dsa_compile.generate(model, prompts, max_new_tokens=3, backend=b) for b in ("dsa", "eager"))
    assert abs(got.logprobs[0][0] - want.logprobs[0][0]) < 0.3 and abs(got.logprobs[1][0] - want.logprobs[1][0]) < 0.3


def test_reduce_overhead_replays_the_attention_block_and_writes_its_caches(device):
    case = Case("glm-5", 4, 3, 4096, 3)
    block = random_block(lambda: AttentionBlock(case.config), "fp8_block", device)
    args, counters = attention_inputs(case, device, fp8=True), torch._dynamo.utils.counters
    counters.clear()
    graphed, plain = (torch.compile(block, backend="dsa", mode=mode) for mode in ("reduce-overhead", None))
    for _ in range(4):
        args[0].normal_()
        before = args[-1].latent.data.clone()
        got = graphed(*args)[0].clone()
        assert not args[-1].latent.data.equal(before)
        assert got.equal(plain(*args)[0])
    assert not counters["inductor"]["cudagraph_skips"]
    assert torch._inductor.cudagraph_trees.get_manager(0).path_state.name == "EXECUTION"


class Three(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(256, n) for n in (256, 128, 128))

    def forward(self, x):
        return self.q(x).tanh().sum(1, keepdim=True) + self.k(x) * self.v(x)


@pytest.mark.parametrize("quantize", [None, "fp8_block"])
def test_weight_updates_are_followed_under_reduce_overhead(device, quantize):
    model, x = Three().to(device, torch.bfloat16), torch.randn(8, 256, device=device).bfloat16()
    compiled = torch.compile(model, backend="dsa", options={"cuda_graphs": True, "quantize": quantize})
    updates = [
        lambda: None,
        lambda: model.load_state_dict(Three().state_dict()),
        lambda: model.k.weight.data.mul_(-30),
        lambda: setattr(model.v.weight, "data", torch.randn_like(model.v.weight)),
        lambda: setattr(model.k, "weight", nn.Parameter(torch.randn_like(model.k.weight))),
    ]
    for update in updates:
        update()
        for _ in range(3):
            got, want = compiled(x).float(), model(x).float()
            assert (got - want).norm() / want.norm() < (0.15 if quantize else 0.02)


@pytest.mark.parametrize(
    ("quantize", "manual"), [(None, False), ("mxfp4", False), ("fp8_block", False), ("mxfp4", True)]
)
def test_a_callers_own_graph_follows_updates_in_place(device, quantize, manual):
    model, x = Three().to(device, torch.bfloat16), torch.randn(8, 256, device=device).bfloat16()
    compiled = torch.compile(model, backend="dsa", options={"quantize": quantize})
    before, graph = compiled(x), torch.cuda.CUDAGraph()
    with dsa_compile.manual_refresh() if manual else contextlib.nullcontext(), torch.cuda.graph(graph):
        out = compiled(x)
    model.k.weight.data.mul_(-40)
    if manual:
        dsa_compile.refresh(model)
    graph.replay()
    assert out.equal(compiled(x)) and row_error(out, before) > 0.5


def test_packing_eight_layers_peaks_at_one_extra_group(device):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up = (nn.Linear(2048, 2048, device=device) for _ in range(2))

        def forward(self, x):
            return self.gate(x).sigmoid() * self.up(x)

    model, x = nn.Sequential(*(Gated() for _ in range(8))), torch.randn(4, 2048, device=device)
    want, group = model(x), weight_bytes(model[0])
    torch.cuda.reset_peak_memory_stats()
    before, rewriting = torch.cuda.memory_allocated(), Rewriting()
    assert row_error(torch.compile(model, backend=rewriting)(x), want) < 1e-4 and rewriting.applied("concat_gemms") == 8
    assert torch.cuda.memory_allocated() - before <= 0.02 * 8 * group
    assert torch.cuda.max_memory_allocated() - before <= 1.05 * group


@pytest.mark.parametrize("scheme", checkpoints.SCHEMES)
def test_loading_peaks_below_one_extra_layer(device, folders, tmp_path, scheme):
    packed = checkpoints.quantized(folders["deepseek"], tmp_path / "q", scheme)[0]
    torch.cuda.reset_peak_memory_stats()
    model = dsa_compile.load_model(packed, device=device)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= weight_bytes(model.model.layers[-1])
