"""The blocks of the plain model that are timed, with random weights and full caches."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..backends.checks.check import row_error
from ..backends.checks.samples import Samples
from ..backends.targets import fp8_layouts
from ..formats.caches import Pages, locate
from ..model.caches import LayerCache
from ..model.checkpoints import build
from ..model.checkpoints.random_weights import randomize
from ..model.families.deepseek.attention import Attention
from ..model.families.deepseek.config import PRESETS, Config
from ..model.families.deepseek.residual import Sum
from ..model.families.deepseek.transformer import Layer
from ..model.layers import RMSNorm, Rotary
from ..model.ranks import ALONE
from ..ops.batch import Batch
from ..ops.experts import Mlp
from ..ops.samples import fill, gate_and_up
from ..ops.storage import PagedCache
from ..serving.caches import PAGE_SIZE


def rank_of(model: str, tp: int) -> Config:
    """A preset with one rank's share of the heads, and of the hidden values of each MLP and expert."""
    config, cut = PRESETS[model], ("num_attention_heads", "intermediate_size", "moe_intermediate_size")
    return dataclasses.replace(config, **{name: getattr(config, name) // tp for name in cut})


class Case(NamedTuple):
    model: str
    tp: int
    batch: int  # tokens
    context: int
    requests: int

    @property
    def config(self) -> Config:
        return rank_of(self.model, self.tp)


class AttentionBlock(nn.Module):
    """A layer from its residual add and norm through `o_proj`."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.attn_hc = Sum()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config, has_indexer=True)
        self.ranks = ALONE

    forward = Layer.attend


def random_block(make: Callable[[], nn.Module], format: str, device: torch.device, seed: int = 0) -> Any:
    with torch.device("meta"):
        block = make()
    randomize(block, format, torch.bfloat16, device, seed)
    return block


def attention_inputs(case: Case, device: torch.device, fp8: bool) -> tuple[Any, ...]:
    """Arguments of an `AttentionBlock` for the last tokens of full contexts, on shuffled pages."""
    config = case.config
    samples = Samples(config, case.batch, case.context, device, case.requests)
    table, requests, positions = samples.where
    caches = []
    for layout in fp8_layouts("cpu", PAGE_SIZE).at(config, PAGE_SIZE):
        layout = layout if fp8 else layout.unquantized()
        caches.append(PagedCache.allocate(layout, table.numel(), torch.bfloat16, device))
        fill(Pages(caches[-1].data, layout))
    slots = locate(table, requests, positions[:, None], PAGE_SIZE)[:, 0].long()
    hidden, residual = (samples.normal(case.batch, config.hidden_size) for _ in range(2))
    angles = Rotary(config.qk_rope_head_dim, config.rope_theta, config.yarn).to(device)(positions)
    return hidden, residual, None, angles, Batch(positions, requests, slots, table), LayerCache(*caches)


def attention_bytes(case: Case, block: nn.Module, cache: LayerCache) -> int:
    """What must move: the weights, every indexer key, and the selected rows."""
    assert cache.keys is not None
    selected = min(case.batch * case.config.index_topk, case.requests * case.context)
    rows = case.requests * case.context * cache.keys.layout.row_size + selected * cache.latent.layout.row_size
    return build.weight_bytes(block) + rows


def in_float32(block: nn.Module) -> Callable[..., Any]:
    """The plain module, with no rounding but that of its stored weights and caches."""
    wide = {name: p.float() for name, p in block.named_parameters() if p.dtype == torch.bfloat16}
    return lambda *args: torch.func.functional_call(block, wide, args)


def expert_weights(block: Any) -> tuple[Mlp, Mlp]:
    """The routed and the shared experts of a `MoE`."""
    both, shared = block.experts.stored("gate_up_proj"), block.shared_experts
    gate, up = gate_and_up(both._replace(data=both.data.unflatten(1, (2, -1))), up_first=False)
    linears = shared.gate_proj, shared.up_proj, shared.down_proj
    return Mlp(gate, up, block.experts.stored("down_proj")), Mlp(*(linear.stored("weight") for linear in linears))


def sampled_rows(count: int) -> list[int]:
    return sorted({0, count // 3, 2 * count // 3, count - 1})


def attention_errors(block: nn.Module, args: tuple[Any, ...], result: tuple[Tensor, ...]) -> tuple[float, float]:
    """The worst sampled row's error given the same picks, and the least share of the float32 picks that were made."""
    hidden, residual, _, angles, batch, cache = args
    reference, errors, overlaps = in_float32(block), [], []
    for row in sampled_rows(len(hidden)):
        one = slice(row, row + 1)
        where = Batch(batch.positions[one], batch.requests[one], batch.slots[one], batch.block_table)
        inputs, rest = (hidden[one].float(), residual[one].float()), (tuple(t[one] for t in angles), where, cache)
        errors.append(row_error(result[0][one], reference(*inputs, result[2][one], *rest)[0]))
        overlaps.append(float(torch.isin(reference(*inputs, None, *rest)[2], result[2][one]).float().mean()))
    return max(errors), min(overlaps)
