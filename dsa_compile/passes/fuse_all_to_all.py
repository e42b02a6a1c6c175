"""Give the experts' all-to-all to the kernel that runs the experts, where it can send tokens by itself."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..formats.fp8 import Activations
from ..graph.nodes import arguments, call_of, index_of, is_aten, leaves, name_of, require, same, value
from ..graph.rewriter import has_effect
from ..ops import exchange
from ..ops.collectives import dispatch, expert_parallel_moe
from ..ops.experts import Mlp, moe
from .collectives import deal_of
from .context import PassContext

ROWS, WEIGHTS, EXPERTS = range(3)  # the results of `dispatch`
NOT_HELD_PICKS = "between the all-to-all and the experts, the picks are not just narrowed to this rank's"


def _call(node: Any, *names: str) -> dict[str, Any]:
    require(isinstance(node, Node) and is_aten(node) and name_of(node) in names, NOT_HELD_PICKS)
    return arguments(node)


def _is_item(node: Any, source: Node, *path: int) -> bool:
    """Whether `node` is `source[path[0]][path[1]]...`."""
    for index in reversed(path):
        if not (isinstance(node, Node) and index_of(node) == index):
            return False
        node = call_of(node)
    return node is source


def _require_local(local: Node, send: Any) -> None:
    """The experts that arrived, less this rank's first."""
    shift, deal = _call(local, "sub"), arguments(send)["deal"]
    by_first = (shift["other"], shift["alpha"]) == (deal.rank * deal.held, 1)
    require(by_first and _is_item(shift["self"], send, EXPERTS), NOT_HELD_PICKS)


def _require_clamped(clamped: Node, send: Any) -> None:
    bounds, deal = _call(clamped, "clamp", "clip"), arguments(send)["deal"]
    require((bounds["min"], bounds["max"]) == (0, deal.held - 1), NOT_HELD_PICKS)
    _require_local(bounds["self"], send)


def _is_true_where_held(mask: Node, send: Node) -> bool:
    """The mask must say whether the clamp changes a pick, in one sense or the other."""
    call = _call(mask, "eq", "ne", "bitwise_not", "logical_not")
    if "other" not in call:
        return not _is_true_where_held(call["self"], send)
    sides = call["self"], call["other"]
    local, clamped = sides if name_of(sides[0]) == "sub" else sides[::-1]
    _require_local(local, send)
    _require_clamped(clamped, send)
    return name_of(mask) == "eq"


def _require_masked(weights: Node, send: Node) -> None:
    """The weights that arrived, with 0 for other ranks' experts."""
    call = _call(weights, "masked_fill", "where")
    if "mask" in call:
        masks_others = not _is_true_where_held(call["mask"], send) and call["value"] == 0
    else:
        masks_others = _is_true_where_held(call["condition"], send) and call["other"] == 0
    require(masks_others and _is_item(call["self"], send, WEIGHTS), NOT_HELD_PICKS)


def _without_extra_pick(experts: Node, weights: Node, send: Node, held: int) -> tuple[Node, Node]:
    """Each stack may end in one more expert, which runs with weight 1 where a token's first pick does."""
    padded, joined = _call(experts, "pad", "constant_pad_nd"), _call(weights, "cat")
    require(list(padded["pad"]) == [0, 1] and padded["value"] == held, NOT_HELD_PICKS)
    require(len(joined["tensors"]) == 2 and joined["dim"] in (1, -1), NOT_HELD_PICKS)
    routed_weights, extra_weight = joined["tensors"]
    column = _call(_call(extra_weight, "to", "_to_copy")["self"], "slice")
    require(column["dim"] in (1, -1) and not column["start"] and column["end"] == 1, NOT_HELD_PICKS)
    require(_is_true_where_held(column["self"], send), NOT_HELD_PICKS)
    return padded["self"], routed_weights


def _with_extra_pick(experts: Tensor, weights: Tensor, held: int) -> tuple[Tensor, Tensor]:
    """Picks among stacks that each hold one more expert."""
    ranks = experts // held
    extra = ranks[:, :1] * (held + 1) + held  # -1 stays -1
    renumbered = torch.cat([experts + ranks.clamp_min(0), extra], 1)
    return renumbered, torch.cat([weights, torch.ones_like(weights[:, :1])], 1)


def _work_between(context: PassContext, send: Node, combine: Node) -> set[Node]:
    """`send`, and all that is computed from its results other than through `combine`."""
    between = {send}
    for node in context.rewriter.graph.nodes:
        if node is not combine and between.intersection(node.all_input_nodes):
            between.add(node)
    return between


def _fuse(context: PassContext, combine: Node) -> None:
    rewriter, deal = context.rewriter, deal_of(combine)
    node, arrived = arguments(combine)["results"], arguments(combine)["experts"]
    send = call_of(arrived)
    if not (node.target is moe and send.target is dispatch and arguments(send)["deal"] == deal):
        return
    providers = [kernel.provider for kernel in context.chooser.installed(expert_parallel_moe.name)]
    if context.launch(node).provider not in providers or dispatch.name in context.chooser.forced:
        return

    given, sent = arguments(node), arguments(send)
    x, experts, weights, routed = (given[name] for name in ("x", "experts", "weights", "routed"))
    rows = [(x.codes, ROWS, 0), (x.scales, ROWS, 1)] if isinstance(x, Activations) else [(x, ROWS)]
    require(all(_is_item(part, send, *path) for part, *path in rows), "the experts read other rows than those sent")
    require(given["shared"] is None and given["biases"] is None, "the experts have a shared one, or biases")
    require(_is_item(arrived, send, EXPERTS), "the sums go back by other picks than those that arrived")
    count = value(routed.down.data).shape[0]
    if has_extra := same(count, deal.held + 1):
        experts, weights = _without_extra_pick(experts, weights, send, deal.held)
    require(has_extra or same(count, deal.held), NOT_HELD_PICKS)
    _require_clamped(experts, send)
    _require_masked(weights, send)

    between = _work_between(context, send, combine)
    escapes = any(each > combine or has_effect(each) for each in between) or between & {*leaves(routed, Node)}
    require(not escapes, "what arrives is used by more than the experts")
    rewriter.aliases.require_movable([send, node], combine)

    def build(x: Any, weights: Tensor, experts: Tensor, routed: Mlp) -> Tensor:
        picks = _with_extra_pick(experts, weights, deal.held) if has_extra else (experts, weights)
        args = x, *picks, routed, deal._replace(held=count), given["activation"]
        context.require_kernel(expert_parallel_moe, *args)
        return expert_parallel_moe(*args)

    fused = rewriter.emit(combine, build, sent["x"], sent["weights"], sent["experts"], routed, origin=node)
    context.applied(combine, "the experts' kernel sends the tokens and returns their sums")
    rewriter.replace(combine, fused)
    for each in sorted(between, reverse=True):
        rewriter.erase(each)


def fuse_all_to_all(context: PassContext) -> None:
    """combine(moe(dispatch(x))) -> expert_parallel_moe(x)."""
    context.try_each(context.rewriter.calls(exchange.combine), _fuse)
