"""FlashInfer's collectives over NVLink: all-reduce with a norm, and the experts' all-to-all.

Ranks need not compile at the same time, but they do call a collective together. So the first call is where they set up
a workspace, check the kernel against the plain collective, and agree on which of the two serves from then on.
"""

import functools
import importlib
import socket
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..formats.fp8 import GROUP, Activations, cdiv, values_of
from ..ops import collectives
from ..ops.exchange import PENDING, Deal
from ..ops.rows import Row
from .check import FP8_TOLERANCE, TOLERANCE, raised, row_error
from .self_check import warn_dropped
from .table import DECODE_TOKENS
from .triton.rows import run_rows

comm: Any = importlib.import_module("flashinfer.comm")
_VERDICTS: dict[Any, Any] = {}  # each call's workspace, or None where the plain collective serves


def _group(name: str) -> dist.ProcessGroup:
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def _from_all(item: Any, group: str) -> list[Any]:
    dist.all_gather_object(items := [None] * _group(group).size(), item, _group(group))
    return items


def _agreed(op: str, group: str, key: Any, make: Callable[[], Any], error: Callable[[Any], float]) -> Any:
    """`make()`, if it works on every rank and its `error`, as a share of what is allowed, stays below 1 there."""

    def fails(step: Callable[[], str | None]) -> bool:
        try:
            own = step()
        except Exception as cause:  # a kernel that does not build or launch here has failed too
            own = raised(cause)
        reasons = [f"on rank {rank} {reason}" for rank, reason in enumerate(_from_all(own, group)) if reason]
        if reasons:
            warn_dropped(op, "flashinfer", reasons[0])
        return bool(reasons)

    if (op, group, key) not in _VERDICTS:
        made: list[Any] = []
        failed = (
            fails(lambda: "its peers are on other machines" * (len(set(_from_all(socket.gethostname(), group))) > 1))
            or fails(lambda: made.append(make()))
            or fails(lambda: None if error(made[0]) < 1 else "it differs from the plain collective")
        )
        _VERDICTS[op, group, key] = None if failed else made[0]
    return _VERDICTS[op, group, key]


def _random(like: Tensor, rows: int, seed: int) -> Tensor:
    generator = torch.Generator(like.device).manual_seed(seed)
    return torch.randn(rows, like.shape[1], generator=generator, device=like.device)


@functools.cache
def _reduce_workspace(group: str, width: int, dtype: torch.dtype) -> Any:
    ranks = _group(group)
    if ranks.size() not in (2, 4, 8):
        raise ValueError(f"it takes 2, 4 or 8 ranks, not {ranks.size()}")
    return comm.create_allreduce_fusion_workspace(
        backend="trtllm",  # the only one that quantizes in groups
        world_size=ranks.size(),
        rank=ranks.rank(),
        max_token_num=DECODE_TOKENS,
        hidden_dim=width,
        dtype=dtype,
        group=ranks,
    )


def _reduce(workspace: Any, row: Row, eps: float) -> list[Tensor | Activations]:
    x, (residual, weight), patterns = row.x.contiguous(), row.others, comm.AllReduceFusionPattern
    (tokens, width), total = x.shape, torch.empty_like(x)
    normed = torch.empty_like(x) if "value" in row.emits else None
    given = {"residual_in": residual.contiguous(), "rms_gamma": weight.contiguous(), "rms_eps": eps, "fp32_acc": True}
    run = functools.partial(comm.allreduce_fusion, x, workspace, residual_out=total, norm_out=normed, **given)
    if "fp8" not in row.emits:
        run(patterns.kARResidualRMSNorm)
        return [normed, total]  # type: ignore[list-item]
    codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    packed = x.new_empty((cdiv(width // GROUP, 4), cdiv(tokens, 4) * 4), dtype=torch.int32)  # four exponents each
    pattern = f"kARResidualRMSNorm{'Out' * (normed is not None)}PerTokenGroupFP8PackedQuant"
    run(getattr(patterns, pattern), quant_out=codes, scale_out=packed.T[:tokens], block_quant_group_size=GROUP)
    exponents = packed.view(torch.float8_e8m0fnu).unflatten(1, (-1, 4)).mT
    scales = exponents.to(torch.float32, memory_format=torch.contiguous_format).flatten(0, 1)[: width // GROUP]
    return [*([] if normed is None else [normed]), Activations(codes, scales, row.dtype), total]


def all_reduce_norm(row: Row, eps: float, group: str) -> list[Tensor | Activations]:
    def error(workspace: Any) -> float:
        errors = []
        for tokens in (1, DECODE_TOKENS):  # the one-shot kernel, and maybe the two-shot one
            x, residual = (_random(row.x, tokens, seed).to(row.dtype) for seed in (1 + _group(group).rank(), 0))
            sample = row._replace(x=x, others=(residual, 1 + residual[0] / 4))
            wanted = collectives.all_reduce_norm(sample, eps, group)
            for got, want in zip(_reduce(workspace, sample, eps), wanted, strict=True):
                allowed = FP8_TOLERANCE if isinstance(want, Activations) else TOLERANCE
                errors.append(row_error(values_of(got), values_of(want)) / allowed)
        return max(errors)

    sizes = row.x.shape[1], row.dtype
    workspace = _agreed("all_reduce_norm", group, (sizes, row.emits), lambda: _reduce_workspace(group, *sizes), error)
    return run_rows(collectives.summed_over(group, row)) if workspace is None else _reduce(workspace, row, eps)


@functools.cache
def _all_to_all(deal: Deal, picks: int, width: int) -> Any:
    mnnvl: Any = importlib.import_module("flashinfer.comm.mnnvl")
    ranks = mnnvl.TorchDistBackend(_group(deal.group))
    ranks.Split = lambda *_: ranks  # this is the group that it wants, and its own split needs every rank of the world
    mapping = comm.Mapping(deal.size, deal.rank, deal.size, tp_size=deal.size, moe_ep_size=deal.size)
    config = mnnvl.MnnvlConfig(comm_backend=ranks)
    return comm.MoeAlltoAll(
        mapping, DECODE_TOKENS, picks, deal.held * deal.size, hidden_size=width, mnnvl_config=config
    )


def _send(link: Any, x: Tensor | Activations, weights: Tensor, experts: Tensor, deal: Deal) -> Any:
    tokens, ids = len(experts), experts.int().contiguous()
    targets = ids.masked_fill(ids < 0, deal.rank * deal.held)  # every pick must name a rank, so padding stays here
    payloads = [*(part.contiguous() for part in collectives.by_row(x)), weights.float().contiguous(), ids]
    arrived = link.dispatch(
        targets, payloads, tokens, invalid_token_expert_id=-1, expert_id_payload_index=len(payloads) - 1
    )
    PENDING[deal.group] = lambda results: link.combine(results.contiguous().view(deal.size, tokens, -1), tokens)
    # These are views of the workspace, and Inductor takes an op's results for buffers that it may reuse.
    *parts, shares, picks = (part.flatten(0, 1) for part in arrived)
    rows = collectives.from_rows([parts[0].clone(), *parts[1:]], x.dtype)
    return rows, shares.to(weights.dtype, copy=True), picks.to(experts.dtype, copy=True)


def dispatch(x: Tensor | Activations, weights: Tensor, experts: Tensor, deal: Deal) -> Any:
    like, picks, in_fp8 = collectives.by_row(x)[0], experts.shape[1], isinstance(x, Activations)

    def error(link: Any) -> float:
        """Each expert multiplies by its number, so that a row which goes astray shows."""
        rows, seed = _random(like, 5, deal.rank).to(x.dtype), deal.size + deal.rank
        sample = Activations.encode(rows) if in_fp8 else rows
        shares, ids = _random(like.new_empty(0, deal.size * deal.held), 5, seed).sigmoid().topk(picks)
        want = values_of(sample) * (shares * (ids + 1)).sum(1, keepdim=True)
        arrived, shares, ids = _send(link, sample, shares, ids, deal)
        gains = torch.where(ids // deal.held == deal.rank, shares * (ids + 1), 0).sum(1, keepdim=True)
        return row_error(PENDING.pop(deal.group)((values_of(arrived) * gains).to(x.dtype)), want) / TOLERANCE

    key = deal, picks, like.shape[1]
    link = _agreed("dispatch", deal.group, (key, in_fp8, x.dtype), lambda: _all_to_all(*key), error)
    return collectives.dispatch(x, weights, experts, deal) if link is None else _send(link, x, weights, experts, deal)
