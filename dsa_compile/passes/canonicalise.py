"""Remove what says nothing, and respell what patterns know in another form.

Inductor removes the same no-ops and in-place ops by itself. A respelling is different: it stays only if a rewrite takes
it in, and otherwise the passes run again without it.
"""

import contextlib
from typing import Any

import torch
from torch.fx import Node

from ..formats.errors import DsaError
from ..graph.aliases import accessors, is_view, laid_out_alike, storages, written_by
from ..graph.nodes import Declined, arguments, call_of, input_of, is_aten, module_path, name_of, same, value, values
from ..graph.rewriter import has_effect, restrided
from ..ops.storage import read_rows, write_rows
from ..patterns.attention.top_k import order_is_unread
from ..patterns.engine.apply import only_moves
from ..patterns.engine.axes import CASTS, VIEWS
from ..patterns.engine.operand import Operand
from ..patterns.respellings import RESPELLINGS, Respelling
from .context import PassContext

aten = torch.ops.aten


def _drop_identity(context: PassContext, node: Node) -> bool:
    """x.to(x.dtype), x[:], x.contiguous() on a contiguous x, and their like."""
    source = input_of(node)
    if not is_aten(node) or not isinstance(source, Node) or name_of(node) == "detach" or not is_view(node):
        return False
    if not laid_out_alike(value(node), value(source)) or has_effect(node):
        return False
    # The caller can tell a view from its base, and may change either's shape.
    node.replace_all_uses_with(source, lambda user: user.op != "output" or name_of(node) not in VIEWS | {"alias"})
    if not node.users:
        context.rewriter.graph.erase_node(node)
    return True


def _drop_idle_dropout(context: PassContext, node: Node) -> bool:
    """It counts as random even so, which would keep its input alive after a rewrite."""
    given = arguments(node) if node.target is aten.dropout.default else None
    if not given or (given["train"] and given["p"] != 0):
        return False
    context.rewriter.rebuild(node, lambda x: restrided(x, value(node)), given["input"])
    return True


def _is_temporary(target: Node, write: Node) -> bool:
    """Whether an op of this graph made `target`'s memory, and nothing sees `write` except through its result."""
    memory, names, pending = storages(target), {target}, [target]
    while pending:
        node = pending.pop()
        call = call_of(node)
        if call.op != "call_function" or written_by(call) or not is_aten(call):
            return False
        near = {n for n in (*node.users, *node.all_input_nodes) if n is not write and storages(n) & memory} - names
        names |= near
        pending += near
    return all(user in names or user <= write for node in names for user in node.users)


def _out_of_place(context: PassContext, node: Node) -> bool:
    """x.op_(...) -> x.op(...), when `x` is a temporary that nothing else looks at afterwards."""
    name, target = name_of(node), input_of(node)
    if not name.endswith("_") or written_by(node) != [target] or torch.Tag.nondeterministic_seeded in node.target.tags:
        return False
    pure = getattr(getattr(aten, name[:-1], None), node.target._overloadname, None)
    assert isinstance(target, Node)
    if pure is None or not _is_temporary(target, node):
        return False
    mine, theirs = ([(a.name, a.type) for a in op._schema.arguments] for op in (node.target, pure))
    if mine != theirs:  # `polygamma` has its arguments in another order
        return False
    with context.rewriter.fake_mode:
        result = pure(*values(node.args), **values(node.kwargs))
    memory, later = value(node).untyped_storage(), context.rewriter.aliases.writers(node)
    if not laid_out_alike(result, value(node)) or not same(result.untyped_storage().nbytes(), memory.nbytes()):
        return False
    context.rewriter.retarget(node, pure)
    node.meta["val"] = result
    context.rewriter.follow(node, memory, later)
    return True


def _is_unread_write(context: PassContext, node: Node) -> bool:
    """x.clamp_(...) on a temporary that nothing looks at afterwards."""
    if name_of(node) not in ("clamp_", "masked_fill_", "fill_", "zero_") or node.users:
        return False
    target = node.all_input_nodes[0]
    is_constant = any(storages(target) & storages(n) for n in context.rewriter.graph.find_nodes(op="get_attr"))
    return not is_constant and not context.rewriter.aliases.inputs_behind(target) and max(accessors(target)) is node


def _equal_values(context: PassContext, a: Any, b: Any, depth: int = 6) -> bool:
    """Whether two arguments are the same, or are computed alike from tensors that the graph never writes."""
    if isinstance(a, tuple | list) and isinstance(b, tuple | list):
        return len(a) == len(b) and all(_equal_values(context, x, y, depth) for x, y in zip(a, b))
    if not (isinstance(a, Node) and isinstance(b, Node)):
        return type(a) is type(b) and a == b
    if context.rewriter.aliases.writers(a) or context.rewriter.aliases.writers(b):
        return False
    if a is b:
        return True
    is_pure = is_aten(a) and not has_effect(a) and (only_moves(a) or torch.Tag.pointwise in a.target.tags)
    if not (depth and is_pure and a.target is b.target):
        return False
    return _equal_values(context, list(arguments(a).values()), list(arguments(b).values()), depth - 1)


def _is_rotation_table(node: Node) -> bool:
    """A sine or cosine, or a cast of one."""
    source = Operand.of(node.all_input_nodes[0]).node if name_of(node) in CASTS else node
    return is_aten(node) and name_of(source) in ("cos", "sin")


def _share_rotation_tables(context: PassContext) -> None:
    """RoPE may compute its cosine or sine twice, and its pattern takes one of each."""
    earlier: list[Node] = []
    for node in list(filter(_is_rotation_table, context.rewriter.graph.nodes)):
        nearby = (other for other in earlier[-4:] if module_path(other) == module_path(node))
        twin = next((other for other in nearby if _equal_values(context, other, node)), None)
        if twin and all(name_of(reader) in ("mul", *CASTS) for reader in accessors(node)):
            context.rewriter.replace(node, twin)
        else:
            earlier.append(node)


def _check_layouts(context: PassContext) -> None:
    """A reader that disagrees with the writer raises nothing when it runs, and its results look plausible."""
    seen: dict[object, str] = {}
    for node in context.rewriter.calls(read_rows, write_rows):
        given = arguments(node)
        for storage in storages(given["data"]):
            place = storage, str(value(given["data"]).storage_offset())
            if seen.setdefault(place, given["layout"]) != given["layout"]:
                raise DsaError(f"one cache tensor is used both as {seen[place]} and as {given['layout']}")


def _simplify(context: PassContext, node: Node, under_autocast: bool) -> None:
    if name_of(node) == "_assert_tensor_metadata":
        context.rewriter.graph.erase_node(node)
        return
    if _drop_identity(context, node) or _drop_idle_dropout(context, node):
        return
    # Under autocast, an op and its in-place form may differ in dtype.
    in_place = is_aten(node) and written_by(node) and storages(node)
    if in_place and not under_autocast and _out_of_place(context, node):
        context.applied(node, f"{name_of(node)}_ out of place")
    elif _is_unread_write(context, node):
        context.rewriter.graph.erase_node(node)


def _respell(context: PassContext, respelling: Respelling) -> None:
    for node in context.rewriter.calls(*respelling.targets):
        if node._erased or node.name in context.unused_forms:
            continue
        with contextlib.suppress(Declined):  # no near miss: most products and copies are no site of any pattern
            if new := respelling.respell(context.rewriter, node):
                context.forms[node.name] = new
                context.applied(node, respelling.text)


def canonicalise(context: PassContext) -> None:
    rewriter = context.rewriter
    _check_layouts(context)
    for node in rewriter.calls(aten.copy_.default):
        if not node.users and same(value(node).numel(), 0):
            rewriter.erase(node)
    under_autocast = bool(rewriter.calls(torch.amp._enter_autocast))
    for node in list(rewriter.graph.nodes):
        if node.op == "call_function" and not node._erased:
            _simplify(context, node, under_autocast)
    _share_rotation_tables(context)
    for respelling in RESPELLINGS:
        _respell(context, respelling)
    context.unordered = set(filter(order_is_unread, rewriter.calls(aten.topk.default)))
