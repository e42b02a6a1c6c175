"""Seeded random weights, for presets, benchmarks and trying a model before it is trained."""

import zlib
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ...formats.weights import PLAIN, Weight
from ..layers.matrices import LookupTable, Matrices
from ..parameters import shape_of
from . import build
from .entries import Place, WeightEntry, store
from .loading import Progress
from .tensor_names import WeightNames

NARROWEST_QUANTIZED = 128  # rows or columns of a plain module's matrix: one block of FP8 scales


def _fill_entry(entry: WeightEntry, seed: int, is_embedding: bool) -> None:
    """Values that keep activations near unit size. They depend on the seed, the name and the kind of device alone."""
    target = entry.weight
    if target.format == PLAIN and not target.data.is_floating_point():
        target.data.zero_()
        return
    generator = torch.Generator(target.data.device).manual_seed(zlib.crc32(entry.name.encode(), seed))
    values = torch.randn(entry.shape, generator=generator, device=target.data.device)
    if values.ndim <= 1:
        values = values * 0.1 + entry.name.endswith("weight")
    elif not is_embedding:
        values *= values[0].numel() ** -0.5
    for (_, tensor), value in zip(entry.tensors(), Weight.encode(values, target.format)):
        assert isinstance(value, Tensor)
        store(tensor, entry.cut.take(value, tensor.shape) if entry.cut and tensor.ndim else value)


def fill(root: nn.Module, seed: int = 0, progress: Progress = iter, only: build.Selection = build.everything) -> None:
    """Buffers keep the values that `__init__` gave them."""
    places = [place for place in WeightNames(root).places if not place.is_buffer and only(place.path)]
    embeddings = nn.Embedding, LookupTable
    work = [(entry, isinstance(place.module, embeddings)) for place in places for entry in place.entries()]
    for entry, is_embedding in progress(work):
        _fill_entry(entry, seed, is_embedding)


def never_quantized(root: nn.Module) -> set[str]:
    """The matrices that published checkpoints keep in 16 bits whatever their config says, by checkpoint name.

    A module may name them in `unquantized`. In plain modules the head, routers and narrow matrices count too.
    """
    names = WeightNames(root)
    listed = {getattr(module, name, None) for module in root.modules() for name in getattr(module, "unquantized", ())}
    rows = {place.expert_count for place in names.places if place.projections}
    rows.add(getattr(getattr(root, "config", None), "vocab_size", 0))

    def is_kept(place: Place) -> bool:
        if place.module in listed or isinstance(place.module, Matrices):
            return place.module in listed
        *_, own_rows, columns = 0, 0, *shape_of(place.module, place.attribute)
        return min(own_rows, columns) < NARROWEST_QUANTIZED or (not place.projections and own_rows in rows)

    return {name for place in names.places if is_kept(place) for name in place.entry_names()}


def preset_formats(root: nn.Module, format: str) -> Callable[[str], str]:
    """The format of each matrix in a published checkpoint of this format. FP4 releases leave attention in bf16.

    A model whose releases differ says how in a method `preset_format(name, format)`.
    """
    kept, own_rule = never_quantized(root), getattr(root, "preset_format", None)

    def format_of(name: str) -> str:
        if name in kept or format == "bf16":
            return PLAIN
        if own_rule:
            return own_rule(name, format)
        return PLAIN if format.endswith("fp4") and "self_attn" in name else format

    return format_of


def randomize(root: nn.Module, format: str, dtype: torch.dtype, device: torch.device, seed: int = 0) -> None:
    """Turn any part of a model, built on the meta device, into one with seeded random weights."""
    build.choose_storage(root, dtype, preset_formats(root, format))
    build.allocate(root, device)
    if device.type != "meta":
        fill(root, seed)
