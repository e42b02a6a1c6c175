"""Give the recurrences of linear attention to our kernels.

A model of ours calls them as ops. Other code spells out one token's step, or a prompt's chunks, on plain tensors.
"""

import functools

import torch
from torch import Tensor
from torch.fx import Node

from ..graph.aliases import accessors, laid_out_alike, storages
from ..graph.nodes import arguments, index_of, name_of, require, same, value
from ..ops.op import Op
from ..ops.recurrences import IN_MODELS, CarriedStates
from ..ops.state_steps import conv_step, delta_step
from ..patterns.engine.apply import Family, after
from ..patterns.engine.operand import Operand
from ..patterns.engine.pattern import Match, Template
from .chunked_delta_rule import raise_chunks
from .context import PassContext

aten = torch.ops.aten


def _raise(semantic: Op, context: PassContext, node: Node) -> None:
    own = len(semantic.parameters) - 1

    def build(*tensors: Tensor) -> Tensor:
        return semantic(*tensors[:own], CarriedStates(*tensors[own:]))

    new = context.rewriter.rebuild(node, build, *arguments(node).values())
    context.applied(new, semantic.name.replace("_", " "))


def _one_token(v: Tensor, q: Tensor, k: Tensor, kept: Tensor, rate: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    faded = state * kept[:, :, None]
    error = (v - (faded * k[:, :, None]).sum(1)) * rate[:, None]
    new = faded + k[:, :, None] * error[:, None]
    return (new * q[:, :, None]).sum(1), new


ONE_TOKEN = Template(
    _one_token,
    {"v": "h v", "q": "h k", "k": "h k", "kept": "h k", "rate": "h", "state": "h k v"},
    broadcast=("kept",),
)


def _raise_delta_steps(context: PassContext) -> None:
    def rewrite(m: Match) -> tuple[Tensor, ...]:
        require(m["state"].dtype == m.read_as("state") == torch.float32, "the state is not in float32")
        require(m.working_dtype(*ONE_TOKEN.shapes) == torch.float32, "it is computed in float64")
        args = *(m.tensor(name) for name in ONE_TOKEN.shapes), False
        context.require_kernel(delta_step, *args)
        return tuple(delta_step(*args))

    family = Family([ONE_TOKEN.with_rewrite(rewrite)], anchors={"sub"}, roots=after(5), diagnosed=True)
    context.apply(family, "one token's step of the delta rule")


def _write_state_in_place(context: PassContext, step: Node) -> None:
    """state.copy_(new state) -> the step writes it, if nothing else reads the new state."""
    rewriter, state = context.rewriter, arguments(step)["state"]
    new = next((item for item in step.users if index_of(item) == 1), None)
    copies = [reader for reader in accessors(new) if reader.target is aten.copy_.default] if new else []
    if new is None or len(copies) != 1 or accessors(new) != copies:
        return
    (copy,) = copies
    target, source = arguments(copy)["self"], arguments(copy)["src"]
    is_whole = Operand.of(source).is_whole and Operand.of(source).dtype == value(source).dtype == value(state).dtype
    if not (is_whole and same(value(source).shape, value(target).shape) and value(target).is_contiguous()):
        return
    with rewriter.fake_mode:
        is_the_state = storages(target) == storages(state) and same(value(target).numel(), value(state).numel())
        is_the_state = is_the_state and laid_out_alike(value(target).view(value(state).shape), value(state))
    if not is_the_state or any(step < other < copy for other in accessors(target)):
        return
    inputs = list(arguments(step).values())[:5]
    require(not any(storages(x) & storages(state) for x in inputs), "an input of the step lies in its state")
    (recalled,) = rewriter.emit(step, delta_step, *inputs, state, True)
    rewriter.replace(copy, target)
    rewriter.replace(step, [recalled])


def _last_position(convolution: Node) -> Node:
    """The node that is all that is read of a convolution's result, which must be its last position."""
    *lead, length = value(convolution).shape
    if same(length, 1):
        return convolution
    reader, *others = convolution.users
    is_one_position = not others and name_of(reader) == "slice" and same(value(reader).shape, (*lead, 1))
    is_last = is_one_position and same(Operand.of(reader).offset, length - 1)
    require(is_last, "more than the last position of its result is read")
    return reader


def _require_depthwise(convolution: Node) -> None:
    given = arguments(convolution)
    weight, columns = value(given["weight"]), value(given["input"]).shape[1]
    is_plain = all(list(given[name]) == [usual] for name, usual in (("stride", 1), ("padding", 0), ("dilation", 1)))
    require(is_plain and same(weight.shape[:2], (columns, 1)), "it does not convolve each column alone")
    require(value(convolution).dtype == weight.dtype, "it runs in another dtype than its weight has")


def _shifts(copy: Node, window: Node, state: Node) -> bool:
    """Whether the copy is `state.copy_(window[..., 1:])`."""
    given, (batch, columns, length) = arguments(copy), value(window).shape
    newest = Operand.of(given["src"])
    is_shifted = newest.node is window and same(newest.shape, (batch, columns, length - 1)) and same(newest.offset, 1)
    return is_shifted and newest.has_strides(columns * length, length, 1) and given["self"] is state


def _raise_conv_step(context: PassContext, convolution: Node) -> None:
    """window = cat([state, x]); state.copy_(window[..., 1:]); conv1d(window)[..., -1:] -> conv_step(x, state)."""
    rewriter, given = context.rewriter, arguments(convolution)
    inputs, shape = Operand.of(given["input"]), value(given["input"]).shape
    window = inputs.node
    if not (inputs.result_of(aten.cat.default) and len(shape) == 3 and same(value(window).shape, shape)):
        return
    state, *newer = arguments(window)["tensors"]
    copies = [reader for reader in accessors(state) if reader > window and reader.target is aten.copy_.default]
    if len(newer) != 1 or not same(value(newer[0]).shape, (*shape[:2], 1)) or not copies:
        return
    x, copy = newer[0], copies[0]
    _require_depthwise(convolution)
    last = _last_position(convolution)
    require(_shifts(copy, window, state), "its state does not get the newest inputs")
    require(value(x).dtype == value(state).dtype, "its input and its state differ in dtype")
    inputs_in_state = any(storages(node) & storages(state) for node in (x, given["weight"], given["bias"]) if node)
    require(not inputs_in_state, "an input of the step lies in its state")

    end = max(copy, convolution)  # the one op goes here
    meanwhile = [other for other in accessors(state) if window < other < end and other is not copy]
    require(not meanwhile, "its state is used meanwhile")
    require(all(reader > end for reader in accessors(last)), "its result is read before its state is")
    rewriter.aliases.require_unchanged([x, window], window, end)
    rewriter.aliases.require_movable([convolution], end)

    def build(x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor) -> Tensor:
        args = x[..., 0], weight[:, 0], bias, state
        context.require_kernel(conv_step, *args)
        return conv_step(*args)[..., None]

    new = rewriter.emit(end, build, x, given["weight"], given["bias"], state, origin=convolution)
    context.applied(convolution, "one token's step of a short convolution")
    rewriter.replace(last, new)
    rewriter.replace(copy, state)


def recurrences(context: PassContext) -> None:
    """A loop over tokens or chunks -> short_conv or delta_rule. One token's step -> conv_step or delta_step."""
    calls = context.rewriter.calls
    for semantic, called in IN_MODELS.items():
        context.try_each(calls(called), functools.partial(_raise, semantic))
    if context.has_kernel(delta_step):
        raise_chunks(context)
        _raise_delta_steps(context)
        context.try_each(calls(delta_step), _write_state_in_place)
        context.try_each(calls(aten.conv1d.default), _raise_conv_step)
