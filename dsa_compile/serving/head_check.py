"""Make sure that a rank's code takes its columns apart as the whole model does.

A rank holds a run of whole heads. If `tp_plan` cuts a projection but leaves the head count, `view(heads, -1)` still
works, and gives every head a part of its width. So does `chunk(2)` of a packed projection that was cut as a plain one.
A norm across all heads would see only the rank's. All show when one step runs on shapes alone, on the whole
model and on the rank's.
"""

import collections
import inspect
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple

from torch import Size, Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ..formats.errors import DsaError
from ..model.parameters import ROWS, cuts_of, is_stack, projections_of
from ..model.sharding.plan import joined_path, read_plan, word_around

RESHAPES = {"view", "reshape", "unflatten", "view_as", "reshape_as"}
SLICES = {"chunk", "split", "split_with_sizes", "tensor_split", "narrow", "__getitem__"}
AVERAGES = {"mean", "var", "std", "var_mean", "std_mean", "norm", "linalg_norm", "linalg_vector_norm"}
ROW_NORMS = {"rms_norm", "layer_norm"}


class Site(NamedTuple):
    """One call of a torch function, in the innermost method of a module that is running."""

    module: str
    code: CodeType
    line: int
    function: str

    def __str__(self) -> str:
        return f"the {self.function} in {self.module or 'the model'} ({self.code.co_filename}:{self.line})"


class Call(NamedTuple):
    site: Site
    inputs: list[Size]
    results: list[Size]
    is_strided: bool  # as in x[::2], which takes alike from every rank's run


def _shapes(values: Any) -> list[Size]:
    return [leaf.shape for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class ShapeLog(TorchFunctionMode):
    """Notes the shapes in every torch call of a model's code."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.paths = {id(module): path for path, module in model.named_modules()}
        self.calls: list[Call] = []

    def _site(self, function: str) -> Site | None:
        frame = inspect.currentframe()
        while frame and id(frame.f_locals.get("self")) not in self.paths:
            frame = frame.f_back
        if frame is None:
            return None
        return Site(self.paths[id(frame.f_locals["self"])], frame.f_code, frame.f_lineno, function)

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if (results := _shapes(result)) and (site := self._site(getattr(function, "__name__", ""))):
            is_strided = any(isinstance(leaf, slice) and leaf.step not in (None, 1) for leaf in tree_leaves(args))
            self.calls.append(Call(site, _shapes((args, kwargs)), results, is_strided))
        return result


def _pairs(whole: list[Call], share: list[Call]) -> Iterator[tuple[Call, Call]]:
    """The calls that both models make, in their order. A rank also makes some for its collectives."""
    by_site = collections.defaultdict(list)
    for call in share:
        by_site[call.site].append(call)
    counts = collections.Counter(call.site for call in whole)
    alike = {site: iter(calls) for site, calls in by_site.items() if len(calls) == counts[site]}
    return ((call, next(alike[call.site])) for call in whole if call.site in alike)


def _cut_axes(whole: Size, share: Size) -> list[int]:
    return [axis for axis, size in enumerate(whole) if size != share[axis]] if len(whole) == len(share) else []


def _packed_runs(share: nn.Module) -> Iterator[int]:
    """The whole sizes of one or more of the projections in a packed weight."""
    for module in share.modules():
        for name, cut in cuts_of(module).items():
            if cut.parts > 1:
                yield from (cut.whole[cut.axis] // cut.parts * count for count in range(1, cut.parts))
            elif cut.axis == ROWS and is_stack(module, name) and len(projections_of(name)) > 1:
                yield cut.whole[ROWS]


def _pieces(whole: Call, share: Call) -> Iterator[int]:
    """If a call takes a cut axis apart: the whole size of each piece that the ranks then share out by itself."""
    if whole.site.function not in RESHAPES | SLICES or whole.is_strided:
        return
    source, axes = whole.inputs[0], _cut_axes(whole.inputs[0], share.inputs[0])
    if len(axes) != 1:
        return
    size, inner = source[axes[0]], math.prod(source[axes[0] + 1 :])
    for result, own in zip(whole.results, share.results):
        for axis in _cut_axes(result, own)[:1]:
            piece = math.prod(result[axis:]) // inner if whole.site.function in RESHAPES else result[axis]
            if piece < size:
                yield piece


def check_heads_stay_whole(whole: ShapeLog, share: ShapeLog, model: nn.Module) -> None:
    """A piece must be something that was cut by itself before: a packed projection, or a tensor that was joined on."""
    cut_by_itself = set(_packed_runs(model))
    for call, own in _pairs(whole.calls, share.calls):
        if any(piece not in cut_by_itself for piece in _pieces(call, own)):
            raise DsaError(
                f"tp_plan does not fit {call.site}. The whole model makes {list(call.results[0])} of "
                f"{list(call.inputs[0])}, and a rank {list(own.results[0])} of {list(own.inputs[0])}, which is not its "
                "share of that. Name the head count 'colwise', or a matrix of several projections 'packed_colwise'"
            )
        for shape, own_shape in zip(call.inputs + call.results, own.inputs + own.results):
            for axis in _cut_axes(shape, own_shape):
                cut_by_itself.update(itertools.accumulate(shape[axis:], operator.mul))


def _averages_a_share(whole: Call, share: Call) -> bool:
    function = whole.site.function
    if function not in AVERAGES | ROW_NORMS or not (axes := _cut_axes(whole.inputs[0], share.inputs[0])):
        return False
    return len(whole.inputs[0]) - 1 in axes if function in ROW_NORMS else whole.results == share.results


def check_averages_are_whole(whole: ShapeLog, share: ShapeLog, model: nn.Module) -> None:
    """A `manual` module may finish such an average with a sum of its own."""
    plan = read_plan(model)
    for call, own in _pairs(whole.calls, share.calls):
        if _averages_a_share(call, own) and not word_around(plan, joined_path(call.site.module, "forward"), "manual"):
            raise DsaError(
                f"tp_plan leaves {call.site} only a rank's share, {list(own.inputs[0])} of {list(call.inputs[0])}, "
                "to average over. Name its module 'manual', and add up the ranks' terms with self.ranks.sum"
            )
