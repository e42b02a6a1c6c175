"""Cut a planned model down to one rank's share.

| mode | attention, dense MLPs, shared expert, vocabulary | routed experts | tokens |
|---|---|---|---|
| `tensor` | cut | each one is cut | the same on every rank |
| `expert` | cut | dealt out whole | the same on every rank |
| `data` | whole | dealt out whole | each rank has its own |

`tensor` and `data` may follow each other, with two groups that cross. Where a cut would split a block of scales,
`tensor` deals the experts out too.
"""

import math

import torch

from ..formats.errors import DsaError
from ..formats.fp8 import cdiv
from ..formats.weights import PLAIN, describe
from .families.deepseek.attention import Attention
from .families.deepseek.transformer import CausalLM, Layer
from .layers import MLP, Experts, Matrices, MoE, frozen
from .layers.matrices import COLUMNS, ROWS, Cut
from .ranks import Ranks

MODES = ("tensor", "expert", "data")
ALIGNED_ROWS = 8  # a GEMM with any other number of 16-bit results a token falls off cuBLAS's fast path


def _share(count: int, what: str, ranks: Ranks) -> int:
    if count % ranks.size:
        raise DsaError(f"{count} {what} do not divide among {ranks.size} ranks")
    return count // ranks.size


def _block(module: Matrices, name: str, axis: int) -> int:
    """How many rows or columns share a scale."""
    if module.formats[name] == PLAIN:
        return 1
    spec = describe(module.formats[name])
    return spec.block_rows if axis == ROWS else spec.block_columns


def _resize(module: Matrices, name: str, axis: int, size: int, parts: int = 1) -> None:
    shape = list(module.shapes[name])
    shape[axis] = size
    module.declare(name, tuple(shape), module.formats[name], parts, getattr(module, name).dtype)


def _cut(module: Matrices, where: str, axis: int, ranks: Ranks, name: str = "weight", parts: int = 1) -> None:
    *_, rows, columns = module.shapes[name]
    whole, unit = (rows // parts, columns), "rows" if axis == ROWS else "columns"
    share, block = _share(whole[axis], f"{unit} of {where}", ranks), _block(module, name, axis)
    if share % block:
        raise DsaError(
            f"{ranks.size} ranks would each hold {share} {unit} of {where}, "
            f"but in {module.formats[name]} {block} {unit} share a scale"
        )
    _resize(module, name, axis, share * (parts if axis == ROWS else 1), parts)
    module.cuts[name] = Cut(axis, ranks.rank, whole)


def _cut_vocabulary(module: Matrices, ranks: Ranks) -> None:
    """Shares are rounded up, so the last ranks may hold rows past the end."""
    (rows, columns), block = module.shapes["weight"], _block(module, "weight", ROWS)
    step = block if block > 1 else ALIGNED_ROWS
    _resize(module, "weight", ROWS, cdiv(rows, step * ranks.size) * step)
    module.cuts["weight"] = Cut(ROWS, ranks.rank, (rows, columns))


def _cut_attention(attention: Attention, ranks: Ranks) -> None:
    """The latents and the indexer stay whole: every head reads the same cache rows."""
    attention.heads = _share(attention.heads, "attention heads", ranks)
    queries = "q_b_proj" if attention.has_q_latent else "q_proj"
    for name, axis in ((queries, ROWS), ("kv_b_proj", ROWS), ("o_proj", COLUMNS)):
        _cut(getattr(attention, name), name, axis, ranks)
    if attention.linear_gate is not None:
        _cut(attention.linear_gate, "linear_gate", ROWS, ranks)
    if attention.sinks is not None:
        attention.cuts["sinks"] = Cut(COLUMNS, ranks.rank, tuple(attention.sinks.shape))
        attention.sinks = frozen(attention.heads, dtype=attention.sinks.dtype)
    if ranks.rank:
        attention.o_proj.bias = None  # the sum over ranks must hold it once


def _cut_mlp(mlp: MLP, where: str, ranks: Ranks) -> None:
    """If a share would split a block of scales, the MLP is cut fewer ways, and several ranks hold each piece."""
    axes = {"gate_proj": ROWS, "up_proj": ROWS, "down_proj": COLUMNS}
    block = math.lcm(*(_block(getattr(mlp, name), "weight", axis) for name, axis in axes.items()))
    blocks, rest = divmod(mlp.gate_proj.shapes["weight"][ROWS], block)
    ways = 1 if rest else math.gcd(blocks, ranks.size)
    mlp.copies = ranks.size // ways
    for name, axis in axes.items() if ways > 1 else ():
        _cut(getattr(mlp, name), f"{where}.{name}", axis, Ranks(ranks.rank % ways, ways))


def _can_cut(experts: Experts, ranks: Ranks) -> bool:
    block = math.lcm(_block(experts, "gate_up_proj", ROWS), _block(experts, "down_proj", COLUMNS))
    return experts.shapes["down_proj"][COLUMNS] % (block * ranks.size) == 0


def _cut_experts(experts: Experts, ranks: Ranks) -> None:
    _cut(experts, "each expert's gate_proj", ROWS, ranks, "gate_up_proj", parts=2)
    _cut(experts, "each expert's down_proj", COLUMNS, ranks, "down_proj")


def _is_one_more_expert(shared: MLP | None, experts: Experts) -> bool:
    """Whether a shared expert is stored and computed just as each routed one is."""
    stacks = {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj", "down_proj": "down_proj"}
    pairs = [(getattr(shared, name), stack) for name, stack in stacks.items()] if shared else []
    alike = not experts.limit and all(linear.formats["weight"] == experts.formats[stack] for linear, stack in pairs)
    if shared is None or shared.copies > 1 or shared.limit:
        return False
    return alike and shared.down_proj.shapes["weight"] == experts.shapes["down_proj"][1:]


def _deal_experts(experts: Experts, ranks: Ranks) -> None:
    if len(experts.held) < experts.count:
        raise DsaError(
            "the tensor-parallel ranks would split the experts' blocks of scales: with data parallelism, use fewer"
        )
    count = _share(len(experts.held), "routed experts", ranks)
    experts.held = range(ranks.rank * count, (ranks.rank + 1) * count)
    _resize(experts, "gate_up_proj", 0, count + experts.holds_shared, parts=2)
    _resize(experts, "down_proj", 0, count + experts.holds_shared)


def _shard_layer(layer: Layer, mode: str, ranks: Ranks) -> None:
    if mode != "data":
        layer.ranks = ranks
        _cut_attention(layer.self_attn, ranks)
        for where, module in layer.named_modules():
            if isinstance(module, MLP):
                _cut_mlp(module, where, ranks)
    if isinstance(layer.mlp, MoE):
        if mode == "data":
            layer.mlp.peers = ranks
            if _is_one_more_expert(layer.mlp.shared_experts, layer.mlp.experts):
                layer.mlp.shared_experts, layer.mlp.experts.holds_shared = None, True
        cuts = mode == "tensor" and _can_cut(layer.mlp.experts, ranks)
        (_cut_experts if cuts else _deal_experts)(layer.mlp.experts, ranks)


def shard(model: CausalLM, mode: str, ranks: Ranks) -> CausalLM:
    """Change a model on the meta device in place. What does not divide is refused here, before any weight is read."""
    if mode not in MODES:
        raise DsaError(f"unknown parallel mode {mode!r}; known: {', '.join(MODES)}")
    if ranks.size == 1:
        return model
    with torch.device("meta"):
        for layer in filter(None, (*model.model.layers, model.mtp)):
            assert isinstance(layer, Layer)
            _shard_layer(layer, mode, ranks)
        if mode == "data":
            model.peers = ranks
        else:
            model.ranks = model.model.ranks = model.model.embed_tokens.ranks = ranks
            for module in filter(None, (model.model.embed_tokens, model.lm_head)):
                _cut_vocabulary(module, ranks)
    return model
