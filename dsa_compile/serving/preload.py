"""Compile while the weights load, on a stand-in that has one layer of each kind."""

import copy
import gc
import itertools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import nn

from ..compiler.options import Options
from ..model.checkpoints import build
from ..model.protocol import Model, has_drafter, peers_of, ranks_of
from . import runner
from .arrange import wanted_formats
from .blocks import find_layers, kind_of
from .caches import allocate_caches
from .session import first_steps
from .settings import Settings

Watch = Callable[[Iterable[Any]], Iterable[Any]]
Precompile = Callable[[Model, Mapping[str, Any]], None]  # takes the stand-in and the options
CHUNK = 4096  # tokens of a prefill step on a GPU
HEADROOM = 2 << 30  # bytes, for the stand-in's activations and for what the loader converts


def _stand_in(plan: Model, options: Options) -> Model:
    """On the meta device, in the formats that `arrange_weights` will give the model."""
    model = copy.deepcopy(plan)
    if has_drafter(model):
        model.mtp = None
    layers, first = {layer for layer, _ in find_layers(model)}, dict[Any, nn.Module]()
    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            if layer in layers:
                setattr(parent, name, first.setdefault(kind_of(layer), layer))
    for module, formats in wanted_formats(model, options).items():
        module.formats = formats
    return model


def _fill_with_zeros(model: Model, device: torch.device) -> None:
    build.allocate(model, device)
    for parameter in model.parameters():
        parameter.detach().zero_()


def for_prompts(prompts: Sequence[Sequence[int]], settings: Settings) -> Precompile:
    """The steps that `generate` starts with."""

    def precompile(model: Model, options: Mapping[str, Any]) -> None:
        shares = [prompts[rank :: peers_of(model).size] for rank in range(peers_of(model).size)]
        tokens, pages = max(sum(map(len, share)) for share in shares), max(map(settings.pages, prompts))
        chunk = settings.prefill_chunk or CHUNK
        steps = first_steps(tokens, chunk, settings.mtp, settings.max_new_tokens, len(shares[0]), pages)
        caches = allocate_caches(model, 2, kv_cache=settings.kv_cache, page_size=settings.page_size)
        runner.Runner(model, caches, options=options)._precompile(steps)

    return precompile


def load_and_compile(
    plan: Model,
    load: Callable[[Watch], Model],
    device: torch.device,
    precompile: Precompile,
    options: Mapping[str, Any] | None = None,
    backend: str = "dsa",
) -> Model:
    """`load` fills `plan`, and passes its work through the function that it is given. All ranks call this together."""
    parsed = Options.parse(options)
    if not runner.builds_kernels(device, backend) or parsed.dump_dir:
        return load(iter)
    stand_in = _stand_in(plan, parsed)
    needed = build.weight_bytes(plan) + build.weight_bytes(stand_in) + HEADROOM
    fits = torch.tensor([needed <= build.free_memory(device)], dtype=torch.int32, device=device)
    if not peers_of(plan).gather(ranks_of(plan).gather(fits)).all():
        return load(iter)
    _fill_with_zeros(stand_in, device)
    failed = threading.Event()

    def fill() -> Model:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            return load(lambda work: itertools.takewhile(lambda _: not failed.is_set(), work))

    with ThreadPoolExecutor(1) as pool:
        try:
            loading = pool.submit(fill)
            precompile(stand_in, {name: value for name, value in (options or {}).items() if name != "require"})
            model = loading.result()
        except BaseException:  # Ctrl-C too must not wait for the rest of the checkpoint
            failed.set()
            raise
    del stand_in
    gc.collect()
    torch.cuda.empty_cache()
    return model
