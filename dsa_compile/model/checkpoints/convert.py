"""From a weight as it is given to this rank's share of it, in the format and the order in which the model holds it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...formats.arrangements import DATA, SCALE, TENSOR_SCALE, rearranged, traits_of
from ...formats.errors import DsaError
from ...formats.fp4 import e8m0_to_float
from ...formats.fp8 import FP8
from ...formats.weights import PLAIN, Weight, describe
from ..layers.matrices import tensor_names
from .entries import WeightEntry, store
from .quantization import SMALL_BLOCKS
from .safetensors_file import FileTensor
from .tensor_parts import Fields, Stored, joined

FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
E8M0 = (torch.uint8, torch.float8_e8m0fnu)
PACKED = (torch.uint8, torch.int8)
INTEGERS = (torch.int64, torch.int32, torch.int16, *PACKED, torch.bool)
REGROUPED = ("mxfp8", "fp8_block")  # a checkpoint in the first may be held in the second, which has faster kernels


def holds_integers(entry: WeightEntry) -> bool:
    """As a table of indices does. They are no codes of a quantized matrix."""
    return entry.weight.format == PLAIN and not entry.weight.data.is_floating_point()


def _expected(entry: WeightEntry, format: str, in_words: bool) -> list[tuple[Sequence[torch.dtype], list[list[int]]]]:
    """For each field, the dtypes and the shapes that it may come in. Exporters pack INT4 `in_words` of 32 bits."""
    if format == PLAIN:
        return [(INTEGERS if holds_integers(entry) else FLOATS, [list(entry.shape)])]
    spec, (rows, columns), single = describe(format), entry.shape, [[], [1], [1, 1]]
    data, scale = [list(spec.data_shape(rows, columns))], [list(spec.scale_shape(rows, columns))]
    if format == "mxfp8":
        return [([FP8], data), (E8M0, scale)]
    if spec.data_dtype == FP8:  # one scale for the tensor, or for each row, is repeated for each block
        return [([FP8], data), (FLOATS + E8M0, scale + single + [[rows], [rows, 1]] * (spec.block_rows == 1))]
    if spec.has_tensor_scale:
        return [(PACKED, data), ([FP8], scale), (FLOATS, single)]
    if format == "int4":
        words = [[rows, columns // 8]]
        return [([torch.int32], words) if in_words else (PACKED, data), ([spec.scale_dtype], scale)]
    return [(PACKED, data), (E8M0, scale)]


def _misfit(entry: WeightEntry, given: Fields, format: str) -> str | None:
    if format != PLAIN and len(entry.shape) != 2:
        return f"{given[DATA].name} has dtype {given[DATA].dtype}, but only matrices can be quantized"
    expected = _expected(entry, format, in_words=given[DATA].dtype == torch.int32)
    for field, (dtypes, shapes) in enumerate(expected):
        if (part := given.get(field)) is None:
            return f"{entry.name} is {format}, but it is missing {tensor_names(entry.name, format)[field]}"
        if part.dtype not in dtypes:
            return f"{part.name} has dtype {part.dtype}, expected {' or '.join(map(str, dtypes))}"
        if part.shape not in shapes:
            where = "" if part.name.startswith(entry.name) else f" for {entry.name}"
            return f"{part.name} has shape {part.shape}{where}, but the config implies {shapes[0]}"
        if part.halved and entry.shape[0] % (block := describe(format).block_rows):
            return (
                f"{part.name} is ambiguous: gate has {entry.shape[0]} rows, so a block of {block} may or may not "
                "reach into up. Save each expert's projections apart"
            )
    if spare := [part.name for field, part in given.items() if field >= len(expected)]:
        return f"nothing consumes {spare[0]}: {entry.name} is {format}, and may or may not be scaled by it already"
    return None


def format_of(entry: WeightEntry, given: Fields, formats: Sequence[str]) -> str:
    """The first of the quantized `formats` that the tensors fit. A float matrix is plain whatever a config says."""
    data = given[DATA]
    if data.dtype in FLOATS or holds_integers(entry):
        formats = [PLAIN]
    elif data.dtype not in (FP8, *PACKED, torch.int32):
        raise DsaError(f"{data.name} has dtype {data.dtype}, which belongs to no known quantization")
    elif not (alike := [f for f in formats if (describe(f).data_dtype == FP8) == (data.dtype == FP8)]):
        said = f"declares {formats[0]}" if formats else "leaves it unquantized"
        raise DsaError(f"{data.name} is stored as {data.dtype}, but the checkpoint's quantization config {said}")
    else:
        formats = alike
    for format in formats:
        if not _misfit(entry, given, format):
            return format
    raise DsaError(_misfit(entry, given, formats[0]))


def _share(entry: WeightEntry, whole: Stored, shape: Sequence[int]) -> Stored:
    """What a parameter of this shape holds."""
    if entry.cut is None:
        return whole
    return joined([whole.part(entry.cut.axis, run) for run in entry.cut.runs(shape, whole.shape)])


def _as_bytes(words: Stored) -> Stored:
    """Values that are packed in little-endian words of four bytes."""
    source, (*rows, columns) = words.source, words.where
    assert isinstance(columns, range)
    if isinstance(source, Tensor):
        source = source.contiguous().view(torch.uint8)
    else:
        assert isinstance(source, FileTensor)
        source = source._replace(dtype=torch.uint8, shape=[*source.shape[:-1], 4 * source.shape[-1]])
    return Stored(words.name, source, (*rows, range(4 * columns.start, 4 * columns.stop)))


def stored_share(entry: WeightEntry, given: Fields, format: str, whole: bool = False) -> list[Stored]:
    """The rank's share of each field, or the `whole` of it. Scales have the format's shape, and multiply."""
    if format == PLAIN:
        return [given[DATA] if whole else _share(entry, given[DATA], entry.own_shape)]
    spec, data, scale = describe(format), given[DATA], given[SCALE]
    if data.dtype == torch.int32:
        data = _as_bytes(data)
    if scale.shape != list(grid := spec.scale_shape(*entry.shape)):
        scale = Stored.of(scale.name, scale.read().reshape(-1, 1).expand(grid))
    if entry.cut and not whole:
        size = entry.own_shape
        data, scale = _share(entry, data, spec.data_shape(*size)), _share(entry, scale, spec.scale_shape(*size))
    if (tensor_scale := given.get(TENSOR_SCALE)) is None:
        return [data, scale]
    if "_global_" in tensor_scale.name:
        tensor_scale = Stored.of(tensor_scale.name, 1 / tensor_scale.read().float())
    return [data, scale, tensor_scale]


def checked_scales(scales: Tensor, dtype: torch.dtype, owners: Sequence[tuple[str, int]]) -> Tensor:
    """Stored scales in the `dtype` that holds them. `owners` name the tensors that they come from, with their sizes."""
    scales = scales.view(torch.uint8) if scales.dtype in E8M0 else scales
    values = e8m0_to_float(scales) if scales.dtype == torch.uint8 else scales.float()
    if not (finite := values.isfinite()).all():
        names, sizes = zip(*owners)
        name = next(name for name, own in zip(names, finite.flatten().split(sizes)) if not own.all())
        raise DsaError(f"{name} holds a NaN or infinite scale")
    return values if dtype == torch.float32 else scales


def _read_codes(
    entry: WeightEntry, given: Fields, format: str, whole: bool = False, buffer: Tensor | None = None
) -> Weight:
    spec, (data, *parts) = describe(format), stored_share(entry, given, format, whole)
    codes, scales = data.read(buffer).view(spec.data_dtype), []
    for part, dtype in zip(parts, (spec.scale_dtype, torch.float32)):
        stored = part.read()
        scales.append(checked_scales(stored, dtype, [(part.name, stored.numel())]).to(codes.device))
    return Weight(codes, scales[0], scales[1].reshape(()) if scales[1:] else None, format)


def values_of(entry: WeightEntry, given: Fields, format: str) -> Stored:
    """The whole weight as floats."""
    if format == PLAIN:
        return given[DATA]
    return Stored.of(given[DATA].name, _read_codes(entry, given, format, whole=True).decode(torch.float32))


def _scales_cut_with_it(entry: WeightEntry, format: str) -> bool:
    if entry.cut is None:
        return True
    spec, share = describe(format), entry.own_shape[entry.cut.axis] // entry.cut.parts
    return share % (spec.block_rows, spec.block_columns)[entry.cut.axis] == 0


def read_share(entry: WeightEntry, given: Fields, format: str, buffer: Tensor | None = None) -> Weight:
    """The share as it is stored, or as floats if it has to be converted and the stored scales may not cut with it."""
    is_regrouped = format in (REGROUPED[0], SMALL_BLOCKS) and entry.weight.base == REGROUPED[1]
    if (format == entry.weight.base != PLAIN or is_regrouped) and _scales_cut_with_it(entry, format):
        return _read_codes(entry, given, format, buffer=buffer)
    return Weight(_share(entry, values_of(entry, given, format), entry.own_shape).read(buffer))


def as_held(entry: WeightEntry, share: Weight, pow2: bool = False, peak: Tensor | None = None) -> Weight:
    """A share in the model's format and a checkpoint's order. `pow2` and `peak` steer the scales if it is quantized."""
    held = entry.weight
    if share.format == held.base:
        return share
    values = share.data.to(held.data.device)
    if share.scale is not None:  # regrouped under scales that are powers of two, a code changes only if it underflows
        values, pow2 = Weight(values, share.scale.to(values.device), None, share.format).decode(torch.float32), True
    if not values.isfinite().all():
        raise DsaError(f"{entry.name} holds a NaN or an infinity")
    if len(values) < held.rows:
        values = F.pad(values, (0, 0, 0, held.rows - len(values)))
    return Weight.encode(values, held.base + "+pow2" * pow2, peak)


def write(entry: WeightEntry, weight: Weight) -> None:
    """In place. Tiles may span gate and up, so an arranged matrix takes the checkpoint's order while it is written."""
    holder = entry.stack or entry.weight

    def arrange(undo: bool) -> None:
        for field, tensor in enumerate(holder[:3] if traits_of(holder.format) else ()):
            if isinstance(tensor, Tensor):
                tensor.copy_(rearranged(holder.format, field, tensor, undo))

    arrange(undo=True)
    try:
        for (_, target), value in zip(entry.tensors(), weight):
            assert isinstance(value, Tensor)
            store(target, value)
    finally:
        arrange(undo=False)
