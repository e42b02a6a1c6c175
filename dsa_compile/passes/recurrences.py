"""Give the recurrences of linear attention to our kernels.

A model of ours calls them as ops. Other code spells out one token's step on plain tensors.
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
        args = *(m.tensor(name) for name in ONE_TOKEN.shapes), False
        context.require_kernel(delta_step, *args)
        return tuple(delta_step(*args))

    family = Family([ONE_TOKEN.with_rewrite(rewrite)], anchors={"sub"}, roots=after(5), diagnosed=True)
    context.apply(family, "one token's step of the delta rule")


def _write_state_in_place(context: PassContext, step: Node) -> None:
    """state.copy_(new state) -> the step writes it. Whatever else reads the new state then reads it there."""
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


def _last_position(convolution: Node) -> Node | None:
    """The node that is all that is read of a convolution's result, if that is its last position."""
    if same(value(convolution).shape[2], 1):
        return convolution
    reader = next(iter(convolution.users)) if len(convolution.users) == 1 else None
    if reader is None or name_of(reader) != "slice" or not same(value(reader).shape[:2], value(convolution).shape[:2]):
        return None
    return (
        reader
        if same((value(reader).shape[2], Operand.of(reader).offset + 1), (1, value(convolution).shape[2]))
        else None
    )


def _raise_conv_step(context: PassContext, convolution: Node) -> None:
    """window = cat([state, x]); state.copy_(window[..., 1:]); conv1d(window)[..., -1:] -> conv_step(x, state)."""
    rewriter, given = context.rewriter, arguments(convolution)
    inputs, shape = Operand.of(given["input"]), value(given["input"]).shape
    window = inputs.node
    if not (name_of(window) == "cat" and inputs.is_whole and len(shape) == 3 and same(value(window).shape, shape)):
        return
    state, *newer = arguments(window)["tensors"]
    copies = [reader for reader in accessors(state) if reader > window and reader.target is aten.copy_.default]
    if len(newer) != 1 or not same(value(newer[0]).shape, (*shape[:2], 1)) or not copies:
        return
    x, copy, last = newer[0], copies[0], _last_position(convolution)
    is_plain = all(list(given[name]) == [usual] for name, usual in (("stride", 1), ("padding", 0), ("dilation", 1)))
    require(
        is_plain and same(value(given["weight"]).shape[:2], (shape[1], 1)), "it does not convolve each column alone"
    )
    require(last, "more than the last position of its result is read")
    shifted, held = Operand.of(arguments(copy)["src"]), shape[2] - 1
    is_shifted = shifted.node is window and same(shifted.shape, (*shape[:2], held)) and same(shifted.offset, 1)
    is_shifted = is_shifted and shifted.has_strides(shape[1] * shape[2], shape[2], 1)
    require(is_shifted and arguments(copy)["self"] is state, "its state does not get the newest inputs")
    require(value(x).dtype == value(state).dtype, "its input and its state differ in dtype")
    require(value(convolution).dtype == value(given["weight"]).dtype, "it runs in another dtype than its weight has")
    end = max(copy, convolution)
    require(
        not any(window < other < end for other in accessors(state) if other is not copy), "its state is used meanwhile"
    )
    require(
        last is not None and all(reader > end for reader in accessors(last)), "its result is read before its state is"
    )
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
    """A loop over the tokens -> short_conv or delta_rule. One token's step, written out -> conv_step or delta_step."""
    calls = context.rewriter.calls
    for semantic, called in IN_MODELS.items():
        context.try_each(calls(called), functools.partial(_raise, semantic))
    if context.has_kernel(delta_step):
        _raise_delta_steps(context)
        context.try_each(calls(delta_step), _write_state_in_place)
        context.try_each(calls(aten.conv1d.default), _raise_conv_step)
