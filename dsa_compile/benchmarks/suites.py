"""The benchmarks. Each checks our result against the plain model in float32 before it times anything."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from ..backends.checks.check import row_error
from ..backends.checks.samples import Samples
from ..backends.choose import Chooser
from ..backends.launches import load
from ..backends.registry import KERNELS
from ..backends.targets import default_device, missing, target_of
from ..compiler.guards import mark_dynamic
from ..model.checkpoints import build
from ..model.families.deepseek.config import Config
from ..model.layers import MoE, Router
from ..serving.compiled import compiled, mark_arguments
from . import blocks, timing
from .blocks import AttentionBlock, Case

Row = dict[str, Any]
Setting = tuple[Callable[..., Any], list[tuple[Any, ...]]]  # a function, and arguments for it in several buffers
BASELINES = ("no_vendor", "vendor_chain", "inductor", "eager")
TOLERANCE, LEAST_OVERLAP = 0.12, 0.85  # FP8 activations alone cost about half of this
OUT_OF_MEMORY = "out of memory"


class WrongResult(RuntimeError):
    pass


def _own_kernels(*ops: str) -> dict[str, Any]:
    """Options that choose as the table does when no vendor library is installed."""
    return {"kernels": {op: "cuda" if op == "sparse_mla" and not missing("cuda") else "triton" for op in ops}}


def _indexer_scratch(case: Case, device: torch.device) -> int:
    """The indexer's peak memory beyond its arguments and results."""
    op, args = Samples(case.config, case.batch, case.context, device, case.requests).cases()["indexer"]()
    run = Chooser.of(target_of(device)).choose(op, args).bind()
    torch.cuda.reset_peak_memory_stats()
    results = run(*args)
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() if results else 0


def _calls(function: Callable[..., Any], inputs: Sequence[tuple[Any, ...]], turns: int) -> Sequence[timing.Call]:
    return [functools.partial(function, *args) for args in inputs] * turns


def _replays(case: Case) -> int:
    return timing.SUSTAINED if case.batch > case.requests else timing.REPLAYS


def measured_row(
    case: Case, calls: Sequence[timing.Call], size: int, error: float | None, tolerance: float = TOLERANCE
) -> Row:
    if error is not None and not error <= tolerance:
        raise WrongResult(f"{case}: a row differs from the reference by {error:.3f}")
    row = {name: getattr(case, name) for name in ("model", "tp", "batch", "context")}
    measured = {"us": timing.microseconds(calls, _replays(case)), "kernels": timing.launch_count(calls)}
    errors = {} if error is None else {"dsa": error}
    return (
        row
        | measured
        | {"floor_us": size / timing.bandwidth(), "baselines": {}, "not_run": {}, "errors": errors, "calls": calls}
    )


def _stock(row: Row, wanted: Collection[str], needs: int, make: Callable[[], Setting]) -> None:
    """Time the plain code eagerly and under stock Inductor, which compiles for these very sizes."""
    names = [name for name in ("inductor", "eager") if name in wanted]
    make = functools.cache(make)
    for name in names:
        torch.cuda.empty_cache()
        try:
            if needs > torch.cuda.mem_get_info()[0]:
                raise torch.OutOfMemoryError
            forward, inputs = make()
            torch._dynamo.reset()
            function = forward if name == "eager" else torch.compile(forward, dynamic=False, fullgraph=True)
            row["baselines"][name] = timing.microseconds(_calls(function, inputs, 2), replays=7)
        except torch.OutOfMemoryError:
            row["not_run"][name] = OUT_OF_MEMORY
    torch._dynamo.reset()


def attention_setting(case: Case) -> Setting:
    device, make = default_device(), functools.partial(AttentionBlock, case.config)
    seeds = range(1 if case.batch > case.requests else 4)
    layers = [blocks.random_block(make, "fp8_block", device, seed) for seed in seeds]
    inputs = [(layer, *blocks.attention_inputs(case, device, fp8=True)) for layer in layers]
    for _, hidden, residual, _, angles, batch, _ in inputs:
        mark_arguments(hidden, residual, *angles, batch)
    return compiled(AttentionBlock.forward, "dsa"), inputs


def attention(cases: Sequence[Case], wanted: Collection[str]) -> Iterator[Row]:
    device, turns = default_device(), 2
    for case in cases:
        ours, inputs = attention_setting(case)
        prefill, first = case.batch > case.requests, inputs[0]
        result = ours(*first)
        error, overlap = blocks.attention_errors(first[0], first[1:], result)
        if overlap < LEAST_OVERLAP:
            raise WrongResult(f"{case}: only {overlap:.0%} of a row's top-k is that of the float32 reference")
        row = measured_row(case, _calls(ours, inputs, turns), blocks.attention_bytes(case, first[0], first[-1]), error)
        row["topk_overlap"] = overlap
        if prefill:
            row["indexer_scratch_bytes"] = _indexer_scratch(case, device)
        absent = missing("deep_gemm") or missing("flash_mla")
        if "no_vendor" in wanted and prefill:  # decoding calls no vendor
            calls = _calls(
                compiled(AttentionBlock.forward, "dsa", _own_kernels("quantized_linear", "indexer", "sparse_mla")),
                inputs,
                turns,
            )
            row["baselines"]["no_vendor"] = timing.microseconds(calls, _replays(case))
        if "vendor_chain" in wanted and absent:
            row["not_run"]["vendor_chain"] = absent
        elif "vendor_chain" in wanted:
            _vendor_attention(row, case, inputs, turns)

        def plain(case: Case = case) -> Setting:
            layer = blocks.random_block(functools.partial(AttentionBlock, case.config), "bf16", device)
            return AttentionBlock.forward, [(layer, *blocks.attention_inputs(case, device, fp8=False))]

        _stock(
            row,
            wanted,
            case.batch * case.context * (4 * case.config.index_head_dim + 12 * case.config.index_n_heads),
            plain,
        )
        yield row


def _vendor_attention(row: Row, case: Case, inputs: Sequence[tuple[Any, ...]], turns: int) -> None:
    from . import vendor_chain

    calls = [functools.partial(vendor_chain.attention(layer), *args) for layer, *args in inputs] * turns
    layer, *args = inputs[0]
    row["errors"]["vendor_chain"] = blocks.attention_errors(layer, tuple(args), calls[0]())[0]
    row["baselines"]["vendor_chain"] = timing.microseconds(calls, _replays(case))
    if case.batch > case.requests and not missing("cuda"):  # neither library has a top-k, and torch's would flatter us
        select = load(next(kernel for kernel in KERNELS if (kernel.op, kernel.provider) == ("topk", "cuda")))
        profile = timing.launches(
            [functools.partial(vendor_chain.attention(layer, select), *args)] * turns, _replays(case)
        )
        large = [launch for launch in profile if any(s in launch.name for s in ("deep_gemm", "sparse", "select_top_k"))]
        row["baselines"]["vendor_kernels_alone"] = sum(launch.us for launch in large)


@functools.lru_cache(1)
def _moe_block(config: Config, format: str) -> Any:
    return blocks.random_block(functools.partial(MoE, config), format, default_device())


def moe_setting(case: Case, format: str) -> Setting:
    """Each input routes elsewhere, which keeps L2 cold."""
    shape = case.batch, case.config.hidden_size
    rows = [torch.randn(shape, device=default_device()).bfloat16() for _ in range(8 if case.batch <= 16 else 2)]
    for x in rows:
        mark_dynamic(x, 0)
    return compiled(MoE.forward, "dsa"), [(_moe_block(case.config, format), x) for x in rows]


def _vllm_experts(row: Row, inputs: Sequence[tuple[Any, ...]]) -> None:
    """Our router, then each of vLLM's kernels for 4-bit experts. They are given their picks ready made."""
    block, x = inputs[0]
    try:
        from . import vllm_experts
    except ImportError as error:
        row["not_run"] |= dict.fromkeys(("marlin", "humming"), f"needs vLLM 0.36: {error}")
        return
    routed, shared = blocks.expert_weights(block)
    route, reference = compiled(Router.forward, "dsa"), blocks.in_float32(block)
    routes = (route(block.gate, x) for _, x in inputs)
    picks = [vllm_experts.with_shared_pick(weights, experts, block.experts.expert_count) for weights, experts in routes]

    def call(experts: vllm_experts.Experts, turn: int) -> torch.Tensor:
        route(block.gate, inputs[turn][1])
        return experts(inputs[turn][1], *picks[turn])

    for name, prepare in vllm_experts.PEERS.items():
        try:
            experts = prepare(routed, shared, block.gate.k, [len(x)])
        except RuntimeError as error:  # vLLM ships Marlin as PTX, which an older driver cannot load
            row["not_run"][name] = str(error).partition("\n")[0]
            continue
        calls = [functools.partial(call, experts, turn) for turn in range(len(inputs))]
        row["errors"][name] = _moe_error(calls[0](), x, reference)
        row["baselines"][name] = timing.microseconds(calls)


def _moe_error(result: torch.Tensor, x: torch.Tensor, reference: Callable[..., Any]) -> float:
    return max(row_error(result[i, None], reference(x[i, None].float())) for i in blocks.sampled_rows(len(x)))


def moe(cases: Sequence[Case], wanted: Collection[str], format: str) -> Iterator[Row]:
    for case in cases:
        config, (ours, inputs) = case.config, moe_setting(case, format)
        block, x = inputs[0]
        error = _moe_error(ours(block, x), x, blocks.in_float32(block))
        touched = sum(len(block.gate(x)[1].unique()) for _, x in inputs) / len(inputs)
        stacked = build.weight_bytes(block.experts)
        size = build.weight_bytes(block) - stacked + stacked * touched / config.n_routed_experts
        row = measured_row(case, _calls(ours, inputs, 1), int(size), error)
        row["weights"] = format
        if "no_vendor" in wanted and format == "fp8_block":  # no vendor's kernel serves the others
            row["baselines"]["no_vendor"] = timing.microseconds(
                _calls(compiled(MoE.forward, "dsa", _own_kernels("moe")), inputs, 1)
            )
        if "vendor_chain" in wanted and format.endswith("fp4"):
            _vllm_experts(row, inputs)
        elif "vendor_chain" in wanted:
            if reason := missing("deep_gemm") or (format != "fp8_block" and f"DeepGEMM takes no {format} here"):
                row["not_run"]["vendor_kernels_alone"] = reason
            else:
                from .vendor_chain import grouped_gemms

                row["baselines"]["vendor_kernels_alone"] = timing.microseconds([grouped_gemms(block, x)] * 2)
        gathered = case.batch * config.num_experts_per_tok * 3 * config.moe_intermediate_size * config.hidden_size
        _stock(row, wanted, 8 * gathered, lambda inputs=inputs: (MoE.forward, inputs[:2]))  # type: ignore[misc]
        yield row
