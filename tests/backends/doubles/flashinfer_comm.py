"""FlashInfer's collectives, on a gloo group."""

from types import SimpleNamespace

import torch
import torch.distributed as dist

from . import BF16, FP8, I32, U8, expect

PATTERNS = SimpleNamespace(
    kARResidualRMSNorm=1,
    kARResidualRMSNormPerTokenGroupFP8PackedQuant=8,
    kARResidualRMSNormOutPerTokenGroupFP8PackedQuant=9,
)


def _from_all(item, group):
    dist.all_gather_object(items := [None] * group.size(), item, group)
    return items


def create_allreduce_fusion_workspace(backend, world_size, rank, max_token_num, hidden_dim, dtype, *, group):
    assert backend == "trtllm" and (world_size, rank) == (group.size(), group.rank())
    return SimpleNamespace(group=group, room=max_token_num * hidden_dim, dtype=dtype)


def allreduce_fusion(
    input, workspace, pattern, *, residual_out, norm_out=None, quant_out=None, scale_out=None, residual_in, rms_gamma,
    rms_eps, fp32_acc=False, block_quant_group_size=None,
):  # fmt: skip
    (tokens, width), dtype = input.shape, workspace.dtype
    assert expect(input, dtype, tokens, width).numel() <= workspace.room and (norm_out is None) == (pattern == 8)
    total = torch.stack(_from_all(input, workspace.group)).float().sum(0).to(dtype)
    total = expect(residual_out, dtype, tokens, width).copy_(total + expect(residual_in, dtype, tokens, width)).float()
    normed = (total * (total.square().mean(1, keepdim=True) + rms_eps).rsqrt() * expect(rms_gamma, dtype, width)).to(
        dtype
    )
    if norm_out is not None:
        expect(norm_out, dtype, tokens, width).copy_(normed)
    if pattern != 1:
        groups = normed.float().unflatten(1, (-1, block_quant_group_size))
        exponents = (groups.abs().amax(2) / 448).clamp_min(1e-10).log2().ceil()
        expect(quant_out, FP8, tokens, width).copy_((groups / 2 ** exponents[..., None]).flatten(1))
        expect(scale_out, I32, tokens, -(-groups.shape[1] // 4), contiguous=False)
        assert scale_out.stride() == (1, -(-tokens // 4) * 4)
        scale_out.copy_(torch.nn.functional.pad(exponents + 127, (0, -groups.shape[1] % 4)).to(U8).view(I32))


class TorchDistBackend:
    def __init__(self, group):
        self._group = group


def Mapping(world_size, rank, gpus_per_node, *, tp_size, moe_ep_size):
    assert world_size == tp_size == moe_ep_size
    return SimpleNamespace(moe_ep_size=moe_ep_size, moe_ep_rank=rank, tp_rank=rank)


class MoeAlltoAll:
    """Rows arrive packed, in no set order, and the rest of the workspace holds whatever it held."""

    def __init__(self, mapping, max_num_tokens, top_k, num_experts, *, hidden_size, mnnvl_config):
        self.group, self.most = mnnvl_config.comm_backend.Split(0, mapping.tp_rank)._group, max_num_tokens
        self.size, self.rank, self.top_k, self.count = mapping.moe_ep_size, mapping.moe_ep_rank, top_k, num_experts
        self.width, self.sources = hidden_size, None

    def dispatch(
        self, token_selected_experts, input_payloads, tokens, invalid_token_expert_id, expert_id_payload_index
    ):
        ids = expect(token_selected_experts, I32, len(token_selected_experts), self.top_k)
        assert self.sources is None and 0 < tokens <= self.most and ids.min() >= 0 and ids.max() < self.count
        assert all(expect(p, p.dtype, len(ids), p.shape[1]) is p for p in input_payloads) and len(input_payloads) <= 6
        assert sum(p[0].nbytes for p in input_payloads) <= 2 * self.width + 8 * self.top_k
        raw, self.sources = [p.view(U8) for p in input_payloads], []
        out = [torch.full((self.size, tokens, p.shape[1]), 255, dtype=U8) for p in raw]
        for source, (theirs, payloads) in enumerate(_from_all((ids, raw), self.group)):
            self.sources.append((theirs // (self.count // self.size) == self.rank).any(1).nonzero()[:, 0].flip(0))
            for buffer, payload in zip(out, payloads):
                buffer[source, : len(self.sources[-1])] = payload[self.sources[-1]]
        out = [buffer.view(p.dtype) for buffer, p in zip(out, input_payloads)]
        for picks, rows in zip(expect(out[expert_id_payload_index], I32, self.size, tokens, self.top_k), self.sources):
            picks[len(rows) :] = invalid_token_expert_id
        return out

    def combine(self, payload, tokens):
        total = torch.zeros(tokens, self.width)
        sent = self.sources, expect(payload, BF16, self.size, tokens, self.width)
        for sources, results in _from_all(sent, self.group):
            total[sources[self.rank]] += results[self.rank, : len(sources[self.rank])]
        self.sources = None
        return total.to(payload.dtype)


def modules():
    names = create_allreduce_fusion_workspace, allreduce_fusion, Mapping, MoeAlltoAll
    return {
        "flashinfer.comm": SimpleNamespace(AllReduceFusionPattern=PATTERNS, **{f.__name__: f for f in names}),
        "flashinfer.comm.mnnvl": SimpleNamespace(MnnvlConfig=SimpleNamespace, TorchDistBackend=TorchDistBackend),
    }
