"""Every kernel against its reference: small and awkward sizes anywhere, the real models' sizes on a GPU."""

import dataclasses

import pytest
import torch

from dsa_compile.backends import tuning
from dsa_compile.backends.checks.check import fault
from dsa_compile.backends.checks.samples import Samples
from dsa_compile.backends.kernels import common
from dsa_compile.backends.kernels.experts.routing import group
from dsa_compile.backends.kernels.rows.rows import run_rows
from dsa_compile.backends.registry import TRITON
from dsa_compile.backends.targets import missing
from dsa_compile.backends.tuning import attention_rules
from dsa_compile.formats.caches import CacheLayout, Pages
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.ops.op import SAMPLES
from dsa_compile.ops.rows import Row, cache_write

TINY = PRESETS["tiny"]
# No size here is a power of two, and a head's rows straddle blocks of scales.
ODD = dataclasses.replace(
    TINY,
    hidden_size=576,
    q_lora_rank=192,
    num_attention_heads=3,
    kv_lora_rank=384,
    qk_nope_head_dim=192,
    qk_rope_head_dim=24,
    v_head_dim=96,
    index_n_heads=6,
    index_head_dim=96,
    index_topk=70,
    intermediate_size=200,
    moe_intermediate_size=160,
    n_routed_experts=12,
    num_experts_per_tok=3,
    n_group=3,
    topk_group=2,
    indexer_rope_interleave=True,
)
CASES = sorted(case for case, (op, _) in SAMPLES.items() if op.name in TRITON)
CASES.remove("routed experts")
CASES.remove("expanded attention")  # these steps have no long run; test_dense.py has them
WEIGHTED = ["first GEMM", "query GEMM", "absorb", "values", "output GEMM", "experts"]


def check(samples, case, provider="triton"):
    launch, args = samples.launch(case, provider)
    assert launch.kernel.refuses(*launch.own(args)) is None
    if launch.kernel.selects:
        selecting = "cuda" if samples.device.type == "cuda" else "triton"
        launch = dataclasses.replace(launch, select=samples.launch("top-k", selecting)[0])
    assert fault(launch, args) is None


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("tokens", "requests"), [(1, 1), (5, 3), (67, 3)])
def test_tiny_sizes(device, case, tokens, requests):
    check(Samples(TINY, tokens, 100, device, requests), case)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("tokens", "fp8_cache", "page_size", "dtype"), [(1, False, 1, torch.float16), (7, True, 16, torch.bfloat16)]
)
def test_odd_sizes(device, case, tokens, fp8_cache, page_size, dtype):
    check(
        Samples(ODD, tokens, 150, device, min(2, tokens), fp8_cache=fp8_cache, page_size=page_size, dtype=dtype), case
    )


@pytest.mark.parametrize("case", ["key write", "indexer"])
def test_fp4_keys_at_odd_sizes(device, case):
    check(Samples(ODD, 3, 150, device, 2, page_size=16, fp4_keys=True), case)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["key write", "indexer"])
@pytest.mark.parametrize(("preset", "tokens"), [("deepseek-v3.2", 1), ("glm-5", 16), ("deepseek-v3.2", 1024)])
def test_fp4_keys_at_real_sizes(device, case, preset, tokens):
    check(Samples(PRESETS[preset], tokens, 8192, device, min(tokens, 4), fp4_keys=True), case)


@pytest.mark.parametrize("case", WEIGHTED)
@pytest.mark.parametrize(
    ("format", "tokens"), [("plain", 3), ("mxfp4", 1), ("mxfp4", 6), ("nvfp4", 1), ("nvfp4", 6), ("int4", 6)]
)
def test_other_weight_formats(device, case, format, tokens):
    check(Samples(ODD, tokens, 64, device, format=format), case)


@pytest.mark.parametrize(
    ("case", "format"),
    [
        *((case, "mxfp8") for case in ("absorb", "values", "experts")),
        ("absorb", "fp8_block_1x128"),
        ("output GEMM", "fp8_block_48x256"),
    ],
)
def test_fp8_in_other_blocks(device, case, format):
    check(Samples(ODD, 1, 64, device, format=format), case)


@pytest.mark.parametrize("case", ["absorb", "values"])
@pytest.mark.parametrize(
    ("format", "value_width"), [("fp8_block", 96), ("fp8_block", 256), ("plain", 256), ("nvfp4", 256)]
)
def test_per_head_gemms_on_many_tokens(device, monkeypatch, case, format, value_width):
    forced = {"GROUPS": -(-value_width // 128), "programs": 6}  # a program takes two tiles of tokens, or one
    monkeypatch.setattr(tuning, "tuned", lambda default, *_: default | forced)
    check(Samples(dataclasses.replace(ODD, v_head_dim=value_width), 260, 260, device, format=format), case)


@pytest.mark.parametrize(("case", "format"), [*((case, "fp8_block") for case in CASES), ("experts", "nvfp4")])
def test_without_an_fp8_type(device, monkeypatch, case, format):
    monkeypatch.setattr(common, "abilities", lambda: common.Abilities(fp8=False))
    check(Samples(TINY, 5, 100, device, 2, format=format), case)


def test_software_fp8_is_bit_exact(device, monkeypatch):
    monkeypatch.setattr(common, "abilities", lambda: common.Abilities(fp8=False))
    grid = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    values = torch.cat([grid, -(grid[1:] + grid[:-1]) / 2, torch.randn(3)]).to(device)[None]  # every code and every tie
    caches = [
        Pages(torch.zeros(1, 1, 260, dtype=torch.uint8, device=device), CacheLayout("fp8_keys", 256, 1))
        for _ in range(2)
    ]
    for run, cache in zip((run_rows, cache_write.reference), caches):
        run(Row(values, torch.float32, cache=cache, slots=torch.zeros(1, dtype=torch.int64, device=device)))
    assert caches[0].data.equal(caches[1].data)


SERVED = {
    "triton": CASES,
    "cuda": [
        "indexer",
        "routing",
        "first GEMM",
        "top-k",
        "dense top-k",
        "attention",
        "attention > values",
        "values",
    ],
    "deep_gemm": ["query GEMM", "output GEMM", "indexer", "experts"],
    "flash_mla": ["attention"],
}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("provider", "case"), [(provider, case) for provider, cases in SERVED.items() for case in cases]
)
@pytest.mark.parametrize(("tokens", "requests"), [(1, 1), (16, 16), (64, 8), (300, 3), (600, 3)])
@pytest.mark.parametrize("preset", ["deepseek-v3.2", "glm-5"])
def test_real_sizes(device, preset, tokens, requests, provider, case):
    if reason := missing(provider):
        pytest.skip(reason)
    sizes = dataclasses.replace(PRESETS[preset], n_routed_experts=16) if case == "experts" else PRESETS[preset]
    check(Samples(sizes, tokens, 9000, device, requests), case, provider)


@pytest.mark.gpu
@pytest.mark.parametrize("provider", ["cuda", "flash_mla", "triton"])
@pytest.mark.parametrize(
    ("heads", "fp8_cache", "tokens"), [(16, True, 1), (16, True, 40), (8, False, 3), (128, False, 70), (40, True, 2)]
)
def test_attention_with_other_heads_and_layouts(device, provider, heads, fp8_cache, tokens):
    if reason := missing(provider):
        pytest.skip(reason)
    sizes = dataclasses.replace(PRESETS["deepseek-v3.2"], num_attention_heads=heads)
    samples = Samples(sizes, tokens, 1500, device, min(2, tokens), fp8_cache=fp8_cache)  # fewer rows than the top-k
    check(samples, "attention > values" if provider == "cuda" else "attention", provider)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize(
    ("provider", "case", "tokens"),
    [
        ("cuda", "experts", 1),
        *(("triton", case, tokens) for case in ("experts", "output GEMM", "absorb", "values") for tokens in (5, 600)),
    ],
)
def test_fp4_at_real_sizes(device, format, provider, case, tokens):
    sizes = dataclasses.replace(PRESETS["glm-5"], n_routed_experts=12)
    check(Samples(sizes, tokens, 2048, device, format=format), case, provider)


@pytest.mark.usefixtures("cuda_kernels")
@pytest.mark.parametrize(
    ("case", "heads", "tokens", "fp8_cache", "forced"),
    [
        ("attention > values", 2, 1, True, {"cuda_attention": {"TILES": 1, "splits": 3}}),
        (
            "attention > values",
            2,
            3,
            False,
            {"cuda_attention": {"TILES": 1, "splits": 2}, "cuda_project": {"TOKENS": 2}},
        ),
        (
            "attention > values",
            1,
            5,
            True,
            {"cuda_attention": {"TILES": 1, "splits": 2}, "cuda_project": {"TOKENS": 8, "PARTS": 4}},
        ),
        ("attention", 40, 2, True, {"cuda_attention": {"TILES": 1, "splits": 1}}),
        ("attention", 9, 1, True, {"cuda_attention": {"splits": 1, "ROWS": 16, "STAGES": 4}}),
        ("attention", 9, 1, False, {"cuda_attention": {"splits": 1, "ROWS": 32, "STAGES": 2}}),
        ("attention", 64, 1, False, {"cuda_attention": {"TILES": 4, "splits": 1}}),
        ("attention > values", 1, 35, True, {"cuda_attention": {"TILES": 1}, "cuda_project": {"TOKENS": 32}}),
        ("values", 2, 19, True, {"cuda_project": {"TOKENS": 16}}),
    ],
)
def test_cuda_attention_in_each_tiling(device, monkeypatch, case, heads, tokens, fp8_cache, forced):
    sizes = dataclasses.replace(PRESETS["glm-5"], num_attention_heads=heads, index_topk=150)
    monkeypatch.setattr(tuning, "tuned", lambda default, kernel, *_: default | forced.get(kernel, {}))
    check(Samples(sizes, tokens, 140, device, fp8_cache=fp8_cache), case, "cuda")


@pytest.mark.usefixtures("cuda_kernels")
@pytest.mark.parametrize(
    ("case", "tokens", "inner", "forced"),
    [
        ("experts", 1, 256, {"UP_VALUES": 8, "UP_RING": 2, "DOWN_DEPTH": 4}),
        ("routed experts", 3, 128, {"AT_ONCE": 0, "UP_DEPTH": 1, "DOWN_TILES": 4}),
        ("experts", 9, 128, {}),
    ],
)
def test_cuda_fp8_experts(device, monkeypatch, case, tokens, inner, forced):
    monkeypatch.setattr(tuning, "tuned", lambda default, *_: default | forced)
    sizes = dataclasses.replace(TINY, hidden_size=1152, moe_intermediate_size=inner)
    check(Samples(sizes, tokens, 64, device), case, "cuda")


@pytest.mark.parametrize("format", ["fp8_block", "plain"])
@pytest.mark.parametrize(("tokens", "inner"), [(1, 640), (5, 640), (150, 640), (150, 256)])
def test_wide_and_narrow_experts_in_tiles_of_each_height(device, format, tokens, inner):
    sizes = dataclasses.replace(TINY, moe_intermediate_size=inner)
    check(Samples(sizes, tokens, 64, device, format=format), "experts")


@pytest.mark.parametrize(("tokens", "k", "tile"), [(2, 3, 16), (50, 3, 16), (1100, 8, 128)])
def test_picks_are_grouped_by_expert_in_their_own_order(device, tokens, k, tile):
    experts, weights = torch.randint(11, (tokens, k), device=device), torch.rand(tokens, k, device=device)
    weights[1::5, 0] = 0
    groups, picks, tiles = group(experts, weights, 12, tile), [], []
    for expert in range(12):
        picks += ((experts == expert) & (weights != 0)).flatten().nonzero()[:, 0].tolist()
        assert groups.ends[expert] == len(picks)
        picks += [-1] * (-len(picks) % tile)
        tiles += [expert] * (len(picks) // tile - len(tiles))
    assert groups.picks.tolist() == picks + [-1] * (len(groups.picks) - len(picks))
    assert groups.experts.tolist() == tiles + [-1] * (len(groups.experts) - len(tiles))
    live = weights.flatten().nonzero()[:, 0]
    assert groups.picks[groups.rows[live]].equal(live.int())


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 3, 8, 16, 100, 256, 700, 4100])
@pytest.mark.parametrize("preset", ["deepseek-v3.2", "glm-5"])
def test_one_rank_of_eight_at_real_sizes(device, preset, tokens):
    heads = PRESETS[preset].num_attention_heads // 8
    sizes = dataclasses.replace(
        PRESETS[preset], num_attention_heads=heads, moe_intermediate_size=256, n_routed_experts=32
    )
    samples = Samples(sizes, tokens, 4500, device, min(tokens, 3))
    for case in ("experts", "attention > values", "top-k"):
        check(samples, case, "cuda")


@pytest.mark.usefixtures("cuda_kernels")
@pytest.mark.parametrize(
    ("heads", "fp8_cache", "picks", "splits"), [(64, True, 300, 1), (70, True, 200, 3), (40, False, 260, 1)]
)
def test_wide_cuda_attention_reuses_its_buffers(device, monkeypatch, heads, fp8_cache, picks, splits):
    sizes = dataclasses.replace(PRESETS["glm-5"], num_attention_heads=heads, index_topk=picks)
    monkeypatch.setattr(attention_rules, "cuda_attention", lambda *_: {"TILES": 4, "splits": splits})
    check(Samples(sizes, 2, picks - 10, device, fp8_cache=fp8_cache), "attention", "cuda")


@pytest.mark.usefixtures("cuda_kernels")
@pytest.mark.parametrize(
    ("rank", "heads", "fp8_cache"),
    [(384, 2, True), (256, 2, True), (128, 1, False), (384, 40, True), (128, 40, True), (256, 40, False)],
)
def test_cuda_attention_at_other_latent_ranks(device, monkeypatch, rank, heads, fp8_cache):
    sizes = dataclasses.replace(PRESETS["glm-5"], num_attention_heads=heads, kv_lora_rank=rank, index_topk=200)
    monkeypatch.setattr(tuning, "tuned", lambda default, *_: default | {"splits": 2, "TOKENS": 2})
    check(Samples(sizes, 3, 190, device, fp8_cache=fp8_cache), "attention" + " > values" * (heads < 40), "cuda")
