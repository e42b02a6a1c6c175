"""FlashInfer's collectives over NVLink: all-reduce with a norm, and the experts' all-to-all.

Each is set up and checked at its first call, as `agreement.py` describes. If that fails, the plain collective serves.
"""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from ....formats.fp8 import FP8, GROUP, Activations, cdiv, rows_of, values_of
from ....ops import collectives
from ....ops.collectives import AllReduce
from ....ops.exchange import PENDING, Deal
from ....ops.rows import Row
from ... import targets
from ...checks.check import FP8_TOLERANCE, TOLERANCE, row_error
from ...checks.self_check import warn_dropped
from ...kernels.rows.rows import run_rows
from ...kernels.staging.around_vendors import widen_scales
from ...table import DECODE_TOKENS
from ..group_setup import Failed, SetupStep, process_group, require_close, seeded_rows, shared_workspace, together

comm: Any = importlib.import_module("flashinfer.comm")
mnnvl: Any = importlib.import_module("flashinfer.comm.mnnvl")
jit: Any = importlib.import_module("flashinfer.jit.comm")
# As vLLM chooses: the first needs the multicast of an NVSwitch, and is faster where there is one.
BACKENDS = ("mnnvl", "trtllm")
_REDUCERS: dict[Any, Any] = {}  # the workspace for each form of call, or None where the plain all-reduce serves


def _most_tokens(group: str, width: int, dtype: torch.dtype) -> int:
    most_bytes = targets.current().fused_sum_bytes.get(process_group(group).size(), 0)
    return min(DECODE_TOKENS, most_bytes // (width * dtype.itemsize))


@functools.cache
def _reduce_workspace(backend: str, group: str, width: int, dtype: torch.dtype) -> Any:
    """A failure is returned, so that it is cached too: it may have taken minutes."""

    def build() -> None:
        if backend == "trtllm":
            jit.gen_trtllm_comm_module().build_and_load()
        elif mnnvl.is_multicast_supported(targets.default_device().index):
            jit.gen_trtllm_mnnvl_comm_module().build_and_load()
        else:
            raise Failed("its GPU has no multicast")

    def make(step: SetupStep) -> Any:
        return comm.create_allreduce_fusion_workspace(
            backend=backend,
            world_size=step.Get_size(),
            rank=step.Get_rank(),
            max_token_num=_most_tokens(group, width, dtype),
            hidden_dim=width,
            dtype=dtype,
            gpus_per_node=step.Get_size(),
            comm_backend=step,
            group=step.ranks,
        )

    try:
        return shared_workspace(group, make, build)
    except Failed as failure:
        return failure


def _reduce(workspace: Any, row: Row, eps: float) -> list[Tensor | Activations]:
    x, (residual, weight), patterns = row.x.contiguous(), row.others, comm.AllReduceFusionPattern
    (tokens, width), total = x.shape, torch.empty_like(x)
    normed = torch.empty_like(x) if "value" in row.emits else None
    run = functools.partial(
        comm.allreduce_fusion,
        x,
        workspace,
        launch_with_pdl=True,
        residual_in=residual.contiguous(),
        residual_out=total,
        norm_out=normed,
        rms_gamma=weight.contiguous(),
        rms_eps=eps,
        use_oneshot=True if workspace.backend == "trtllm" else None,  # the other's workspace fits only its own choice
        fp32_acc=True,
    )
    if "fp8" not in row.emits:
        run(patterns.kARResidualRMSNorm)
        return [normed, total]  # type: ignore[list-item]
    codes = x.new_empty(x.shape, dtype=FP8)
    packed = x.new_empty((cdiv(width // GROUP, 4), cdiv(tokens, 4) * 4), dtype=torch.int32)  # four exponents each
    if normed is None:
        pattern = patterns.kARResidualRMSNormPerTokenGroupFP8PackedQuant
    else:
        pattern = patterns.kARResidualRMSNormOutPerTokenGroupFP8PackedQuant
    run(pattern, quant_out=codes, scale_out=packed.T[:tokens], block_quant_group_size=GROUP)
    in_fp8 = Activations(codes, widen_scales(packed, width // GROUP), row.dtype)
    return [in_fp8, total] if normed is None else [normed, in_fp8, total]


def _check_reduce(workspace: Any, row: Row, eps: float, group: str, tokens: int) -> None:
    ranks, width = process_group(group), row.x.shape[1]

    def sample(_: SetupStep) -> tuple[Row, list[Any]]:
        seeds = range(ranks.size() + 1)
        *terms, residual = (seeded_rows(tokens, width, seed, row.x.device).to(row.dtype) for seed in seeds)
        own = row._replace(x=terms[ranks.rank()], others=(residual, 1 + residual[0] / 4))
        return own, own._replace(x=torch.stack(terms).sum(0)).run()

    own, wanted = together(group, sample)  # apart, because the kernel would wait for ever for a rank that failed here

    def compare(_: SetupStep) -> None:
        for got, want in zip(_reduce(workspace, own, eps), wanted, strict=True):
            allowed = FP8_TOLERANCE if isinstance(want, Activations) else TOLERANCE
            require_close(row_error(values_of(got), values_of(want)), allowed)

    together(group, compare)


def _checked_reducer(row: Row, eps: float, group: str, most_tokens: int) -> Any:
    reasons = []
    for backend in BACKENDS:
        try:
            workspace = _reduce_workspace(backend, group, row.x.shape[1], row.dtype)
            if isinstance(workspace, Failed):
                raise workspace
            for tokens in (1, most_tokens):  # the one-shot kernel, and maybe the two-shot one
                _check_reduce(workspace, row, eps, group, tokens)
            return workspace
        except Failed as reason:
            reasons.append(f"{reason} ({backend})")
    warn_dropped("all_reduce_norm", "flashinfer", ", and ".join(reasons))
    return None


def all_reduce_norm(row: Row, eps: float, all_reduce: AllReduce) -> list[Tensor | Activations]:
    """The size decides at run time, so that it costs no variant of the graph."""
    (tokens, width), group = row.x.shape, all_reduce.group
    most_tokens, key = _most_tokens(group, width, row.dtype), (group, width, row.dtype, row.emits)
    if key not in _REDUCERS:  # whatever the size, since the first small step may be inside a CUDA graph
        _REDUCERS[key] = _checked_reducer(row, eps, group, most_tokens) if most_tokens else None
    if _REDUCERS[key] is None or not 0 < tokens <= most_tokens:
        return run_rows(row._replace(x=all_reduce.sum(row.x)))
    return _reduce(_REDUCERS[key], row, eps)


def _all_to_all(deal: Deal, picks: int, width: int, dtype: torch.dtype, in_fp8: bool) -> Any:
    def make(step: SetupStep) -> Any:
        moe_ep: Any = importlib.import_module("flashinfer.moe_ep")
        formats: Any = importlib.import_module("flashinfer.fused_moe").QuantFormat
        sizes = moe_ep.MoEEpCommParams(
            num_experts=deal.held * deal.size,
            top_k=picks,
            max_tokens_per_rank=DECODE_TOKENS,
            hidden_size=width,
            dtype=dtype,
            dispatch_format=formats.DeepSeekFp8 if in_fp8 else None,
        )
        place = moe_ep.BootstrapConfig(world_size=deal.size, rank=deal.rank, process_group=step.ranks)
        return moe_ep.NVLinkOneSidedAlltoAll(place, sizes, moe_ep.NVLinkOneSidedConfig(comm_backend=step))

    return shared_workspace(deal.group, make, lambda: jit.gen_nvlink_one_sided_alltoall_module().build_and_load())


def _send(link: Any, x: Tensor | Activations, weights: Tensor, experts: Tensor, deal: Deal) -> Any:
    rows, *scales = (part.contiguous() for part in collectives.by_row(x))
    arrived = link.dispatch(
        rows,
        experts.int().contiguous(),
        weights.float().contiguous(),
        hidden_states_scale=scales[0] if scales else None,
        runtime_max_tokens_per_rank=len(experts),
    )
    PENDING[deal.group] = lambda results: link.combine(results.contiguous())
    # These are views of the workspace, and Inductor takes an op's results for buffers that it may reuse.
    parts = [arrived.hidden_states.clone(), *([arrived.hidden_states_scale] if scales else [])]
    shares, picks = arrived.topk_weights.to(weights.dtype, copy=True), arrived.topk_ids.to(experts.dtype, copy=True)
    return collectives.from_rows(parts, x.dtype), shares, picks


@functools.cache
def _checked_link(deal: Deal, picks: int, width: int, dtype: torch.dtype, in_fp8: bool, device: torch.device) -> Any:
    def sample(_: SetupStep) -> tuple[Any, Tensor, Tensor]:
        rows = seeded_rows(5, width, deal.rank, device).to(dtype)
        shares, ids = seeded_rows(5, deal.size * deal.held, deal.size + deal.rank, device).sigmoid().topk(picks)
        ids[1] = -1  # padding
        return Activations.encode(rows) if in_fp8 else rows, shares, ids

    def compare(_: SetupStep) -> None:
        """Each expert multiplies by its number, so that a row which goes astray shows."""
        arrived, shares, ids = _send(link, x, weights, experts, deal)
        gains = torch.where(ids // deal.held == deal.rank, shares * (ids + 1), 0).sum(1, keepdim=True)
        got = PENDING.pop(deal.group)((values_of(arrived) * gains).to(dtype))
        require_close(row_error(got, values_of(x) * (weights * (experts + 1)).sum(1, keepdim=True)), TOLERANCE)

    try:
        link = _all_to_all(deal, picks, width, dtype, in_fp8)
        x, weights, experts = together(deal.group, sample)
        together(deal.group, compare)
    except Failed as reason:
        PENDING.pop(deal.group, None)
        warn_dropped("dispatch", "flashinfer", str(reason))
        return None
    return link


def dispatch(x: Tensor | Activations, weights: Tensor, experts: Tensor, deal: Deal) -> Any:
    sizes = experts.shape[1], rows_of(x).shape[1]
    link = _checked_link(deal, *sizes, x.dtype, isinstance(x, Activations), experts.device)
    if link is None or not len(experts):
        return collectives.dispatch(x, weights, experts, deal)
    return _send(link, x, weights, experts, deal)
