"""Each kind of layer of any family, at one rank's widths, beside the time that its bytes take."""

import copy
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..backends.targets import default_device
from ..formats.caches import Pages
from ..formats.errors import DsaError
from ..formats.fp8 import cdiv
from ..model.caches import Compressed, RequestState, Rows, Windowed, declared, leaves
from ..model.checkpoints.build import weight_bytes
from ..model.checkpoints.load_model import Source
from ..model.layers import Experts
from ..ops.samples import fill
from ..ops.storage import PagedCache
from ..serving.blocks import find_layers, kind_of, shadowed
from ..serving.caches import PAGE_SIZE, allocate_caches, layout_of
from ..serving.paging import Paging
from ..serving.runner import Runner
from .blocks import Case
from .suites import Row, measured_row

# The sizes in a config that tensor parallelism divides.
CUT = ("num_attention_heads", "linear_num_heads", "o_groups", "intermediate_size", "moe_intermediate_size")
COLD_BYTES, MOST_COPIES = 150 << 20, 6  # copies of a layer take turns, until L2 holds nothing from the last turn


def rank_source(preset: str, tp: int, weights: str | None = None) -> Source:
    """A preset whose sizes are one rank's share. It has no collectives."""
    source = Source.open(preset, weights)
    sizes = {name: getattr(source.config, name) for name in CUT if hasattr(source.config, name)}
    if uneven := [f"{name} {size}" for name, size in sizes.items() if size % tp]:
        raise DsaError(f"--tp {tp} must divide {uneven[0]}")
    config = dataclasses.replace(source.config, **{name: size // tp for name, size in sizes.items()})
    return dataclasses.replace(source, config=config)


def _step(model: nn.Module, case: Case, device: torch.device) -> tuple[Runner, Tensor, Any]:
    """The last tokens of full contexts, with random FP8 caches on shuffled pages."""
    each = case.batch // case.requests
    paging = Paging(model, PAGE_SIZE, each, drafts=0)
    counts, tables = paging.pages(case.context), {}
    for name, count in counts.items():
        columns = torch.arange(paging.columns(name, max(case.context, paging.least_context))) % count
        tables[name] = torch.randperm(case.requests * count).view(-1, count)[:, columns].to(device, torch.int32)
    pages = {name: max(2, case.requests * count) for name, count in counts.items()}
    caches = allocate_caches(model, pages, kv_cache="fp8")
    for cache in leaves(caches):
        fill(Pages(cache.data, cache.layout))
    index = torch.arange(case.batch, device=device)
    requests = index // each
    positions = case.context - each + index % each - requests % 128 * (each == 1)  # only some tokens end a group
    tokens = torch.randint(model.config.vocab_size, (case.batch,), device=device)  # type: ignore[union-attr, arg-type]
    return Runner(model, caches), tokens, paging.batch(tables, positions.clamp_min(0), requests, None)


def _cache_bytes(layer: nn.Module, case: Case) -> float:
    """What a step must read and write. An indexer's `min_rows` is its top-k."""
    declarations, each = leaves(declared(layer)), case.batch // case.requests
    picks = max((d.min_rows for d in declarations if isinstance(d, Rows)), default=0) * each
    total = 0.0
    for declaration in declarations:
        if isinstance(declaration, RequestState):
            total += 2 * declaration.width * (declaration.dtype or torch.bfloat16).itemsize
            continue
        rows = case.context / (declaration.ratio if isinstance(declaration, Compressed) else 1)
        if isinstance(declaration, Windowed):
            rows = each if declaration.holds == "exact" else min(rows, declaration.window + each)
        elif picks and declaration.holds != "index_keys":
            rows = min(rows, picks)
        layout = layout_of(declaration, "sm90", torch.bfloat16, "fp8", PAGE_SIZE)
        total += rows * layout.row_size * (1 if layout.coded else 2)
    return total * case.requests


def _weight_bytes(layer: nn.Module, case: Case, picks: int) -> float:
    """With as many experts as even routing is expected to reach."""
    stacks = [module for module in layer.modules() if isinstance(module, Experts)]
    missed = (weight_bytes(stack) * (1 - picks / stack.expert_count) ** case.batch for stack in stacks)
    return sum(parameter.nbytes for parameter in layer.parameters()) - sum(missed)


def _with_own_caches(arguments: Any) -> Any:
    def copied(leaf: Any) -> Any:
        return leaf.on(leaf.data.clone()) if isinstance(leaf, PagedCache) else leaf

    return torch.utils._pytree.tree_map(copied, arguments)


def layer_calls(model: nn.Module, case: Case) -> Iterator[tuple[int, list[Any], float]]:
    """For the first layer of each kind: its number, compiled calls of copies of it, and the bytes that one moves."""
    runner, tokens, batch = _step(model, case, default_device())
    given: list[tuple[nn.Module, tuple[Any, ...]]] = []

    def note(layer: nn.Module, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given.append((layer, args))
        return method(*args, **kwargs)

    with runner._compiling(), shadowed(model, find_layers(model), note):
        runner._hidden_states(runner._prepared(batch), tokens)

    def run(layer: nn.Module, args: tuple[Any, ...]) -> Any:
        with runner._blocks.installed_in(nn.Sequential(nn.ModuleList([layer]))):
            return layer(*args)

    kinds = [kind_of(layer) for layer, _ in given]
    for number in sorted(map(kinds.index, set(kinds))):
        layer, args = given[number]
        activations = sum(leaf.nbytes for leaf in tree_leaves(args) if isinstance(leaf, Tensor))
        picks = getattr(model.config, "num_experts_per_tok", 0)
        size = _weight_bytes(layer, case, picks) + _cache_bytes(layer, case) + 2 * activations
        others = range(min(MOST_COPIES, cdiv(COLD_BYTES, int(size))) - 1)
        copies = [(layer, args), *((copy.deepcopy(layer), _with_own_caches(args)) for _ in others)]
        yield number, [functools.partial(run, *pair) for pair in copies], size


def each_layer(cases: Sequence[Case], weights: str | None, layers: int) -> Iterator[Row]:
    @functools.lru_cache(1)
    def model_of(preset: str, tp: int) -> nn.Module:
        source = rank_source(preset, tp, weights)
        return source.load(source.plan(layers=layers), default_device())

    for case in cases:
        for number, calls, size in layer_calls(model_of(case.model, case.tp), case):
            yield measured_row(case, calls * 2, int(size), None) | {"block": f"layer {number}"}
