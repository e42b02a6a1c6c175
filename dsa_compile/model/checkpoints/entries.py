"""A model's weights as a checkpoint lists them: one entry for each tensor, and for each matrix of each expert."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from ...formats.arrangements import traits_of
from ...formats.weights import Weight
from ..layers.feed_forward import ExpertShare
from ..layers.matrices import tensor_names
from ..parameters import Cut, cuts_of, shape_of, weight_of


class WeightEntry(NamedTuple):
    """One checkpoint tensor with its scales, as views of the parameters that hold it."""

    name: str
    weight: Weight
    cut: Cut | None = None
    stack: Weight | None = None  # an expert's gate and up, if they are arranged together

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        names = tensor_names(self.name, self.weight.format)
        return ((name, tensor) for name, tensor in zip(names, self.weight[:3]) if isinstance(tensor, Tensor))

    @property
    def own_shape(self) -> tuple[int, ...]:
        """Of the values that this rank holds."""
        weight = self.weight
        return (weight.rows, weight.columns) if weight.data.ndim == 2 else tuple(weight.data.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the values, before any cut."""
        return self.cut.whole if self.cut else self.own_shape


def store(target: Tensor, value: Tensor) -> None:
    """A rank's share may run past the tensor's end, as the vocabulary's does. Those rows are zeros."""
    if target.ndim and value.numel() < target.numel():
        target.zero_()
        target = target[: len(value)]
    target.copy_(value.reshape(target.shape))


class StoredProjection(NamedTuple):
    """What a checkpoint calls one matrix of each expert."""

    before_number: str
    after_number: str
    shared: str | None  # the shared expert's, if the stack ends with that

    def name(self, expert: int) -> str:
        return f"{self.before_number}{expert}{self.after_number}"


def _unstacked(stack: Weight) -> list[Weight]:
    """Each expert's matrix."""
    fields = [
        [None] * len(stack.data) if t is None else t.unbind() for t in (stack.data, stack.scale, stack.tensor_scale)
    ]
    return [Weight(data, scale, tensor_scale, stack.format) for data, scale, tensor_scale in zip(*fields)]


class Place(NamedTuple):
    """Where a model holds one weight, or one stack of experts."""

    module: nn.Module
    attribute: str
    path: str  # as in `state_dict`
    name: str  # as in a checkpoint
    projections: tuple[StoredProjection, ...] = ()  # of a stack

    @property
    def is_buffer(self) -> bool:
        return self.attribute in self.module._buffers

    @property
    def expert_count(self) -> int:
        """On all ranks together."""
        if isinstance(self.module, ExpertShare):
            return self.module.expert_count
        return shape_of(self.module, self.attribute)[0]

    def _names(self, projection: StoredProjection) -> list[str]:
        held = self.module.held if isinstance(self.module, ExpertShare) else range(self.expert_count)
        return [*map(projection.name, held), *filter(None, [projection.shared])]

    def entry_names(self) -> list[str]:
        return [name for projection in self.projections for name in self._names(projection)] or [self.name]

    def entries(self) -> Iterator[WeightEntry]:
        whole, cut = weight_of(self.module, self.attribute), cuts_of(self.module).get(self.attribute)
        parts = len(self.projections)
        if not parts:
            yield WeightEntry(self.name, whole, cut)
            return
        are_arranged_together = parts > 1 and traits_of(whole.format)
        together = _unstacked(whole) if are_arranged_together else [None] * len(whole.data)
        for part, projection in enumerate(self.projections):
            own = whole
            if parts > 1:
                scale, tensor_scale = (None if t is None else t[:, part] for t in (whole.scale, whole.tensor_scale))
                own = Weight(whole.data.chunk(parts, 1)[part], scale, tensor_scale, whole.format)
            for name, weight, both in zip(self._names(projection), _unstacked(own), together):
                yield WeightEntry(name, weight, cut, both)
