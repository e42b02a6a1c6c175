"""The words `mlp` and `experts`, which share out several matrices together."""

import inspect
import math
from collections.abc import Collection

from torch import nn

from ...formats.errors import DsaError
from ..layers.feed_forward import MLP, Experts, ExpertShare, MoE
from ..parameters import (
    COLUMNS,
    ROWS,
    add_mixin,
    format_of,
    is_linear,
    is_stack,
    projections_of,
    shape_of,
    weight_names,
)
from ..ranks import Ranks
from .collectives import DealtExperts, HeldBySeveral, SentToPeers, SummedOverRanks
from .cuts import cut_linear, cut_weight, resize, scale_block, share_of

DOWN_NAMES = ("w2", "fc2", "wo", "c_proj")  # besides all that have "down" in them
MIXINS = (DealtExperts, SentToPeers, SummedOverRanks)


def linears_of(module: nn.Module) -> dict[str, nn.Module]:
    return {name: child for name, child in module.named_children() if is_linear(child)}


def stacks_of(module: nn.Module) -> list[str]:
    return [name for name in weight_names(module) if is_stack(module, name)]


def _axes(names: Collection[str], where: str) -> dict[str, int]:
    """The last projection is cut by columns, and those before the activation by rows."""
    down = [name for name in names if "down" in name or name in DOWN_NAMES]
    if len(down) != 1 or len(names) < 2:
        raise DsaError(
            f"cannot tell which of the matrices of {where} ({', '.join(names) or 'it has none'}) is the down "
            "projection: name it down_proj or w2, or give each 'colwise' or 'rowwise' in tp_plan"
        )
    return {name: COLUMNS if name in down else ROWS for name in names}


def cut_mlp(mlp: nn.Module, ranks: Ranks, where: str) -> None:
    """If a share would split a block of scales, the MLP is cut fewer ways, and several ranks hold each piece."""
    linears = linears_of(mlp)
    axes = _axes(linears, where)
    widths = {shape_of(linears[name], "weight")[axis] for name, axis in axes.items()}
    if len(widths) > 1:
        raise DsaError(f"the matrices of {where} differ in their inner width: give each its own word in tp_plan")
    block = math.lcm(*(scale_block(linears[name], "weight", axis) for name, axis in axes.items()))
    blocks, rest = divmod(widths.pop(), block)
    ways = 1 if rest else math.gcd(blocks, ranks.size)
    if ways > 1:
        for name, axis in axes.items():
            cut_linear(linears[name], axis, Ranks(ranks.rank % ways, ways), f"{where}.{name}")
    if ways < ranks.size:
        add_mixin(mlp, HeldBySeveral, tp_copies=ranks.size // ways)


def _inner_width(experts: nn.Module, axes: dict[str, int], where: str) -> int:
    """It also makes sure that no stack is transposed, since a cut of the wrong axis might still run."""
    down = next(name for name, axis in axes.items() if axis == COLUMNS)
    count, width, inner = shape_of(experts, down)
    for name in (name for name in axes if name != down):
        if (shape := shape_of(experts, name)) != (wanted := (count, len(projections_of(name)) * inner, width)):
            raise DsaError(
                f"{where}.{name} has shape {list(shape)}, where {down} implies {list(wanted)}: "
                "give each stack 'colwise', 'packed_colwise' or 'rowwise' in tp_plan"
            )
    return inner


def _argument_names(experts: nn.Module) -> tuple[str, ...]:
    """Of the module's own `forward`, past the mixins around it."""
    forward = next(
        vars(kind)["forward"] for kind in type(experts).__mro__ if "forward" in vars(kind) and kind not in MIXINS
    )
    return tuple(inspect.signature(forward).parameters)[1:]


def _why_not_dealt(experts: nn.Module) -> str | None:
    stacks = stacks_of(experts)
    if not stacks:
        return "it has no stack of matrices"
    if len(_argument_names(experts)) != 3:
        return "its forward must take (x, picks, weights), with the router outside it"
    others = [name for name in weight_names(experts) if name not in stacks]
    others += [name for name, child in experts.named_children() if list(child.parameters())]
    return f"it must hold only stacks, but has {others[0]}" if others else None


def deal_experts(experts: nn.Module, ranks: Ranks, where: str) -> None:
    """Each rank holds a run of whole experts."""
    if reason := _why_not_dealt(experts):
        raise DsaError(f"the experts of {where} cannot be dealt out among ranks: {reason}")
    stacks = stacks_of(experts)
    vars(experts)["tp_argument_names"] = _argument_names(experts)
    if not isinstance(experts, ExpertShare):
        count = shape_of(experts, stacks[0])[0]
        add_mixin(experts, DealtExperts, expert_count=count, held=range(count))
    assert isinstance(experts, ExpertShare)
    if len(experts.held) < experts.expert_count:
        raise DsaError(
            "the tensor-parallel ranks would split the experts' blocks of scales: with data parallelism, use fewer"
        )
    share = share_of(experts.expert_count, "routed experts", ranks)
    experts.held = range(ranks.rank * share, (ranks.rank + 1) * share)
    for name in stacks:
        resize(experts, name, 0, share + experts.holds_shared)


def cut_experts(experts: nn.Module, ranks: Ranks, where: str) -> None:
    """Each expert is cut. If that would split a block of scales, they are dealt out whole where that can be done."""
    axes = _axes(stacks_of(experts), where)
    block = math.lcm(*(scale_block(experts, name, axis) for name, axis in axes.items()))
    if _inner_width(experts, axes, where) % (block * ranks.size) and not _why_not_dealt(experts):
        deal_experts(experts, ranks, where)
        return
    for name, axis in axes.items():
        cut_weight(experts, name, axis, ranks, f"each expert of {where}.{name}")


def _is_one_more_expert(shared: nn.Module | None, experts: nn.Module) -> bool:
    """Whether a shared expert is stored and computed just as each routed one is."""
    if type(shared) is not MLP or type(experts) is not Experts or shared.limit or experts.limit:
        return False
    stacks = {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj", "down_proj": "down_proj"}
    alike = all(format_of(getattr(shared, name), "weight") == experts.formats[stack] for name, stack in stacks.items())
    return alike and shape_of(shared.down_proj, "weight") == experts.shapes["down_proj"][1:]


def send_tokens(experts: nn.Module, parent: nn.Module, peers: Ranks, where: str) -> None:
    """An `MoE` sends them itself, since it knows which are padding, and may put its shared expert into the stacks."""
    if isinstance(parent, MoE):
        parent.peers = peers
        if _is_one_more_expert(parent.shared_experts, experts):
            parent.shared_experts, parent.experts.holds_shared = None, True
    deal_experts(experts, peers, where)
    if not isinstance(parent, MoE):
        add_mixin(experts, SentToPeers, tp_peers=peers)
