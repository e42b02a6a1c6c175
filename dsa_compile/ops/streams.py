"""The gates of a hyper-connection, which depend on all of a token's residual streams."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats.fp8 import GROUP, Activations
from .formula import Formula, Steps
from .matrices import sinkhorn_formula
from .op import op
from .rows import Row
from .samples import Maker


class Gating(NamedTuple):
    """`weight` is [kinds, gates, streams * width], `scale` [kinds] and `bias` [kinds, gates]. `eps` is the norm's.

    The weight may have further kinds, which make no gates.
    """

    weight: Tensor
    scale: Tensor
    bias: Tensor
    eps: float

    @property
    def has_further_kinds(self) -> bool:
        return self.weight.shape[0] > self.bias.shape[0]


class Mixing(NamedTuple):
    """A formula on small matrices. Its inputs are `rows` kinds of the products from `first` on, and then `others`."""

    first: int
    rows: int
    others: tuple[Tensor, ...]
    formula: Formula


class Reading(NamedTuple):
    """A formula on rows, such as the normed sum of the streams under their gates. `emits` is as in a `Row`.

    Its inputs are these of the new `streams`, then these of a token's `gates`, counted through all kinds, and then
    `others`.
    """

    streams: tuple[int, ...]
    gates: tuple[int, ...]
    others: tuple[Tensor, ...]
    formula: Formula
    emits: tuple[str, ...]


class GateReaders(NamedTuple):
    """The code that runs with the gates."""

    mixing: Mixing | None = None
    reading: Reading | None = None


class StreamResults(NamedTuple):
    """The op gives those that are not None, in this order."""

    gates: Any  # float32 [tokens, kinds, gates]
    products: Any = None  # float32 [tokens, all kinds, gates], if the weight has further kinds
    streams: Any = None  # if their row `emits`
    matrices: Any = None  # of the mixing
    value: Any = None  # this and the next are the reading's
    fp8: Any = None

    @staticmethod
    def empty(row: Row, gating: Gating, readers: GateReaders) -> "StreamResults":
        x, (tokens, _, width), (kinds, each, _) = row.x, row.x.shape, gating.weight.shape
        mixing, emits = readers.mixing, readers.reading.emits if readers.reading else ()

        def small(rows: int) -> Tensor:
            return x.new_empty((tokens, rows, each), dtype=torch.float32)

        return StreamResults(
            small(gating.bias.shape[0]),
            small(kinds) if gating.has_further_kinds else None,
            x.new_empty(x.shape, dtype=row.dtype) if row.emits else None,
            small(mixing.rows) if mixing else None,
            x.new_empty((tokens, width), dtype=row.dtype) if "value" in emits else None,
            Activations.empty(x, tokens, width, row.dtype) if "fp8" in emits else None,
        )

    @staticmethod
    def names(row: Row, gating: Gating, readers: GateReaders) -> list[str]:
        """Of the results that these arguments give."""
        emits = readers.reading.emits if readers.reading else ()
        given = True, gating.has_further_kinds, row.emits, readers.mixing, "value" in emits, "fp8" in emits
        return [name for name, is_given in zip(StreamResults._fields, given) if is_given]

    def listed(self) -> list[Any]:
        return [result for result in self if result is not None]


@op(shapes=lambda row, gating, readers: StreamResults.empty(row, gating, readers).listed())
def stream_gates(row: Row, gating: Gating, readers: GateReaders) -> list[Any]:
    """Float32 sigmoid(linear(norm(streams)) * scale + bias), where the norm is over all streams and has no weight.

    The streams [tokens, streams, width] are the value of `row`, which is pointwise. See `StreamResults` for the rest.
    """
    (streams,), (weight, scale, bias, eps) = row._replace(emits=("value",)).run(), gating
    assert isinstance(streams, Tensor)
    flat = streams.flatten(1).float()
    products = F.linear(flat, weight.flatten(0, 1).float()) * torch.rsqrt(flat.square().mean(-1, keepdim=True) + eps)
    products = products.unflatten(1, weight.shape[:2])
    gates = (products[:, : len(bias)] * scale[:, None] + bias).sigmoid()
    results: dict[str, Any] = {"gates": gates, "products": products, "streams": streams}
    if mixing := readers.mixing:
        logits = products.narrow(1, mixing.first, mixing.rows)
        results["matrices"] = mixing.formula.apply(logits, *mixing.others)[0].expand_as(logits).contiguous()
    if reading := readers.reading:
        own_gates = [gates.flatten(1)[:, i, None] for i in reading.gates]
        own_streams = [streams[:, i] for i in reading.streams]
        first, *others = own_streams + own_gates + list(reading.others)
        read = Row(first.expand_as(streams[:, 0]), row.dtype, tuple(others), reading.formula, emits=reading.emits)
        results |= dict(zip(reading.emits, read.run()))
    return [results[name] for name in StreamResults.names(row, gating, readers)]


@stream_gates.sample("stream gates")
def _sample(make: Maker, kinds: int = 2) -> tuple[Any, ...]:
    tokens, width, steps = make.tokens, make.sizes.hidden_size, Steps()
    total = steps("add", "x0", steps("mul", "x1", "x2"))
    others = make.normal(tokens, 2, 4, dtype=torch.float32)[:, 1, :, None], make.normal(tokens, 1, width)
    row = Row(make.normal(tokens, 4, width), make.dtype, others, Formula(tuple(steps), (total,)), emits=("value",))
    weight, scale, bias = (make.normal(*shape, dtype=torch.float32) for shape in ((kinds, 4, 4 * width), (2,), (2, 4)))
    return row, Gating(weight * (4 * width) ** -0.5, scale, bias, 1e-5), GateReaders()


stream_gates.sample("stream gates and mixing")(lambda make: _sample(make, kinds=6))


def hyper_connection(make: Maker, iterations: int = 20) -> tuple[Any, ...]:
    """Arguments for a whole hyper-connection: four streams are mixed and added to, then read and normed."""
    tokens, width = make.tokens, make.sizes.hidden_size
    old, shares = make.normal(tokens, 4, width), make.normal(tokens, 5, 4, dtype=torch.float32)
    rows = make.normal(tokens, 1, width), *(old[:, i, None] for i in range(4))

    def weighted_sum(steps: Steps, count: int) -> str:
        total = steps("mul", "x0", f"x{count}")
        for i in range(1, count):
            total = steps("add", total, steps("mul", f"x{i}", f"x{count + i}"))
        return total

    update, read = Steps(), Steps()
    mixed, normed = weighted_sum(update, 5), read.norm(weighted_sum(read, 4), width, 1e-6, False, "x8", None)
    others = *rows[1:], *(shares[:, i, :, None] for i in range(5))
    row = Row(rows[0].expand_as(old), make.dtype, others, Formula(tuple(update), (mixed,)), emits=("value",))
    emits = ("value", "fp8") if width % GROUP == 0 else ("value",)
    reading = Reading((0, 1, 2, 3), (0, 1, 2, 3), (make.normal(width),), Formula(tuple(read), (normed,)), emits)
    mixing = Mixing(2, 4, (make.normal(4, 4, dtype=torch.float32),), sinkhorn_formula(iterations))
    return row, _sample(make, kinds=6)[1], GateReaders(mixing, reading)
