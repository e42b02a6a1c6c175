"""The dense MLP and the mixture of experts."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..picks import ExpertPicks
from ..ranks import ALONE
from .matrices import FixedDtypes, Linear, Matrices, frozen


class MLP(nn.Module):
    """SwiGLU. A positive `limit` clamps its two inputs."""

    tp_plan: ClassVar = {"": "mlp"}

    def __init__(self, width: int, inner: int, limit: float = 0) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = Linear(width, inner), Linear(width, inner), Linear(inner, width)
        self.limit = limit

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_proj(x), self.up_proj(x)
        if self.limit > 0:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return self.down_proj(F.silu(gate) * up)


class Router(FixedDtypes):
    """Sigmoid scores, a bias that balances the load, and groups. `config` has the keys of DeepSeek-V3's."""

    float32_if_stored_so = ("weight",)

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.k, self.groups, self.kept_groups = config.num_experts_per_tok, config.n_group, config.topk_group
        self.normalize, self.scale = config.norm_topk_prob, config.routed_scaling_factor
        self.weight = frozen(config.n_routed_experts, config.hidden_size)
        self.e_score_correction_bias = frozen(config.n_routed_experts, dtype=torch.float32)
        self.picks = ExpertPicks(self.k, config.n_routed_experts)

    def has_model_dtype(self, name: str) -> bool:
        """Rounding a float32 router changes which experts win."""
        return name == "weight" and self.weight.dtype != torch.float32

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Weights and experts, [tokens, k]. The bias steers the choice and never the weights."""
        scores = F.linear(x.float(), self.weight.float()).sigmoid()
        choice = scores + self.e_score_correction_bias
        if self.kept_groups < self.groups:
            grouped = choice.unflatten(1, (self.groups, -1))
            ranks = grouped.topk(2).values.sum(-1)
            kept = torch.zeros_like(ranks, dtype=torch.bool).scatter(1, ranks.topk(self.kept_groups).indices, True)
            choice = grouped.masked_fill(~kept[..., None], -torch.inf).flatten(1)
        experts = self.picks(choice.topk(self.k).indices)
        weights = scores.gather(1, experts)
        if self.normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return weights * self.scale, experts


class ExpertShare(nn.Module):
    """A module whose stacks may hold only this rank's run of the experts."""

    expert_count: int  # on all ranks together
    held: range
    holds_shared = False  # the shared expert, as the stacks' last, which runs where a token's first pick does

    def own_picks(self, weights: Tensor, experts: Tensor) -> tuple[Tensor, Tensor]:
        """The picks as places in the stacks. Another rank's expert gets weight 0, and kernels skip such picks."""
        if len(self.held) == self.expert_count:
            return weights, experts
        local = experts - self.held.start
        experts = local.clamp(0, len(self.held) - 1)
        here = experts == local
        weights = weights.masked_fill(~here, 0)
        if self.holds_shared:
            weights = torch.cat([weights, here[:, :1].to(weights.dtype)], 1)
            experts = F.pad(experts, (0, 1), value=len(self.held))
        return weights, experts


class Experts(Matrices, ExpertShare):
    """`count` stacked SwiGLU experts. A positive `limit` clamps the activation's two inputs."""

    tp_plan: ClassVar = {"": "experts"}

    def __init__(self, count: int, width: int, inner: int, limit: float = 0) -> None:
        super().__init__()
        self.declare("gate_up_proj", (count, 2 * inner, width), parts=2)
        self.declare("down_proj", (count, width, inner))
        self.expert_count, self.held, self.limit = count, range(count), limit

    def forward(self, x: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
        weights, experts = self.own_picks(weights, experts)
        gate, up = torch.einsum("td,tkid->tki", x, self.matrix("gate_up_proj", x.dtype, experts)).chunk(2, -1)
        if self.limit > 0:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        results = torch.einsum("tki,tkdi->tkd", F.silu(gate) * up, self.matrix("down_proj", x.dtype, experts))
        return (results * weights[..., None]).sum(1).to(x.dtype)


class MoE(nn.Module):
    """Routed experts and a shared one. `gate` may be any module that gives weights and experts, as `Router` does."""

    tp_plan: ClassVar = {"": "all_reduce", "gate": "whole"}

    def __init__(self, config: Any, gate: nn.Module | None = None, shared_limit: float = 0) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.moe_intermediate_size
        self.gate = Router(config) if gate is None else gate
        self.experts = Experts(config.n_routed_experts, width, inner, getattr(config, "swiglu_limit", 0))
        shared_inner = inner * config.n_shared_experts
        self.shared_experts = MLP(width, shared_inner, shared_limit) if shared_inner else None
        self.peers = ALONE  # the ranks that bring other tokens and hold other experts

    def forward(self, x: Tensor, slots: Tensor | None = None, *for_gate: Tensor) -> Tensor:
        """A token with slot -1 is padding, and is sent to no peer."""
        weights, experts = self.gate(x, *for_gate)
        if self.peers.size == 1:
            routed = self.experts(x, weights, experts)
        else:
            experts = experts if slots is None else experts.masked_fill(slots[:, None] < 0, -1)
            rows, weights, experts = self.peers.dispatch(x, weights, experts, len(self.experts.held))
            routed = self.peers.combine(self.experts(rows, weights, experts), experts, len(self.experts.held))
        return routed if self.shared_experts is None else routed + self.shared_experts(x)
