"""FlashInfer's collectives, on the default gloo group."""

import enum
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
import torch.distributed as dist

from . import F32, FP8, I32, U8, expect


class AllReduceFusionPattern:
    kARResidualRMSNorm = 1
    kARResidualRMSNormPerTokenGroupFP8PackedQuant = 8
    kARResidualRMSNormOutPerTokenGroupFP8PackedQuant = 9


def _from_all(item):
    dist.all_gather_object(items := [None] * dist.get_world_size(), item)
    return items


def _share_memory(comm_backend):
    """The library's set-up talks to the peers several times."""
    assert comm_backend.allgather(comm_backend.Get_rank()) == tuple(range(comm_backend.Get_size()))
    assert comm_backend.bcast(comm_backend.Get_rank(), root=0) == 0
    comm_backend.barrier()


class AllReduceFusionWorkspace:
    def __init__(self, world_size, rank):
        assert (world_size, rank) == (dist.get_world_size(), dist.get_rank())

    @property
    def backend(self):
        return self._backend


def create_allreduce_fusion_workspace(
    backend, world_size, rank, max_token_num, hidden_dim, dtype, *, gpus_per_node=None, comm_backend=None, group=None
):
    assert backend in ("trtllm", "mnnvl") and world_size in (2, 4, 8)
    _share_memory(comm_backend)  # without one, the mnnvl backend would take MPI
    workspace = AllReduceFusionWorkspace(world_size, rank)
    workspace._backend, workspace._room, workspace._dtype = backend, max_token_num * hidden_dim, dtype
    return workspace


def allreduce_fusion(
    input, workspace, pattern, *, launch_with_pdl=False, residual_out, norm_out=None, quant_out=None, scale_out=None,
    residual_in, rms_gamma, rms_eps, use_oneshot=None, fp32_acc=False, block_quant_group_size=None,
):  # fmt: skip
    (tokens, width), dtype = input.shape, workspace._dtype
    assert 0 < expect(input, dtype, tokens, width).numel() <= workspace._room and (norm_out is None) == (pattern == 8)
    assert workspace.backend == "trtllm" or not use_oneshot, "the workspace may be too small for one shot"
    total = torch.stack(_from_all(input)).float().sum(0).to(dtype)
    total = expect(residual_out, dtype, tokens, width).copy_(total + expect(residual_in, dtype, tokens, width)).float()
    normed = total * (total.square().mean(1, keepdim=True) + rms_eps).rsqrt() * expect(rms_gamma, dtype, width)
    normed = normed.to(dtype)
    if norm_out is not None:
        expect(norm_out, dtype, tokens, width).copy_(normed)
    if pattern != 1:
        groups = normed.float().unflatten(1, (-1, block_quant_group_size))
        exponents = (groups.abs().amax(2) / 448).clamp_min(1e-10).log2().ceil()
        expect(quant_out, FP8, tokens, width).copy_((groups / 2 ** exponents[..., None]).flatten(1))
        expect(scale_out, I32, tokens, -(-groups.shape[1] // 4), contiguous=False)
        assert scale_out.stride() == (1, -(-tokens // 4) * 4)
        scale_out.copy_(torch.nn.functional.pad(exponents + 127, (0, -groups.shape[1] % 4)).to(U8).view(I32))


class QuantFormat(enum.Enum):
    DeepSeekFp8 = enum.auto()


@dataclass
class BootstrapConfig:
    world_size: int
    rank: int
    process_group: object = field(default=None, kw_only=True)


@dataclass
class MoEEpCommParams:
    num_experts: int
    top_k: int
    max_tokens_per_rank: int
    hidden_size: int
    dtype: object = None
    dispatch_format: object = None


@dataclass(kw_only=True)
class NVLinkOneSidedConfig:
    comm_backend: object = None


@dataclass
class MoEEpDispatchResult:
    hidden_states: object
    topk_ids: object
    topk_weights: object
    tokens_per_rank: int
    hidden_states_scale: object = None


class NVLinkOneSidedAlltoAll:
    """Rows arrive packed, in no set order. Picks of other ranks become -1, and unused rows hold whatever they held."""

    def __init__(self, bootstrap, params, config=None):
        _share_memory(config.comm_backend.Split(0, bootstrap.rank))
        assert params.top_k in (1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 18, 22) and params.top_k <= params.num_experts
        self.params, self.ep_size, self.ep_rank, self._sources = params, bootstrap.world_size, bootstrap.rank, None

    def _is_here(self, ids):
        return ids // (self.params.num_experts // self.ep_size) == self.ep_rank

    def dispatch(
        self, hidden_states, topk_ids, topk_weights=None, *, hidden_states_scale=None, runtime_max_tokens_per_rank=None
    ):
        params, (tokens, width) = self.params, hidden_states.shape
        room = params.max_tokens_per_rank if runtime_max_tokens_per_rank is None else runtime_max_tokens_per_rank
        assert self._sources is None and tokens <= room <= params.max_tokens_per_rank and room > 0
        in_fp8 = params.dispatch_format is QuantFormat.DeepSeekFp8
        payloads = [
            expect(hidden_states, FP8 if in_fp8 else params.dtype, tokens, params.hidden_size),
            expect(topk_ids, I32, tokens, params.top_k),
            expect(topk_weights, F32, tokens, params.top_k),
            *([expect(hidden_states_scale, F32, tokens, width // 128)] if in_fp8 else []),
        ]
        raw, self._sources, self._tokens = [payload.view(U8) for payload in payloads], [], tokens
        out = [torch.full((self.ep_size, room, payload.shape[1]), 255, dtype=U8) for payload in raw]
        for source, theirs in enumerate(_from_all(raw)):
            self._sources.append(wanted := self._is_here(theirs[1].view(I32)).any(1).nonzero()[:, 0].flip(0))
            for buffer, payload in zip(out, theirs):
                buffer[source, : len(wanted)] = payload[wanted]
        rows, ids, weights, *scales = (buffer.flatten(0, 1).view(like.dtype) for buffer, like in zip(out, payloads))
        return MoEEpDispatchResult(rows, ids.masked_fill(~self._is_here(ids), -1), weights, room, *scales)

    def combine(self, expert_output):
        width = self.params.hidden_size
        results = expect(expert_output, self.params.dtype, len(expert_output), width).view(self.ep_size, -1, width)
        total = torch.zeros(self._tokens, width)
        for sources, theirs in _from_all((self._sources, results)):
            total[sources[self.ep_rank]] += theirs[self.ep_rank, : len(sources[self.ep_rank])]
        self._sources = None
        return total.to(results.dtype)


class JitSpec:
    def build_and_load(self):
        return None


def _module(*items):
    return SimpleNamespace(**{item.__name__: item for item in items})


def modules():
    reduce = AllReduceFusionPattern, AllReduceFusionWorkspace, create_allreduce_fusion_workspace, allreduce_fusion
    records = BootstrapConfig, MoEEpCommParams, MoEEpDispatchResult, NVLinkOneSidedConfig
    return {
        "flashinfer.comm": _module(*reduce),
        "flashinfer.comm.mnnvl": SimpleNamespace(is_multicast_supported=lambda device_idx: True),
        "flashinfer.fused_moe": _module(QuantFormat),
        "flashinfer.jit.core": _module(JitSpec),
        "flashinfer.jit.comm": SimpleNamespace(
            gen_trtllm_comm_module=lambda: JitSpec(),
            gen_trtllm_mnnvl_comm_module=lambda: JitSpec(),
            gen_nvlink_one_sided_alltoall_module=lambda: JitSpec(),
        ),
        "flashinfer.moe_ep": _module(*records, NVLinkOneSidedAlltoAll),
    }
