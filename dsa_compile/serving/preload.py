"""Compile while the weights load, on a stand-in that has one layer of each kind."""

import copy
import gc
import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from ..compiler.options import Options
from ..model import build
from ..model.transformer import CausalLM
from . import runner
from .arrange import wanted_formats
from .caches import allocate_caches
from .session import first_steps
from .settings import Settings

Watch = Callable[[Iterable[Any]], Iterable[Any]]
CHUNK = 4096  # tokens of a prefill step on a GPU
HEADROOM = 2 << 30  # bytes, for the stand-in's activations and for what the loader converts


def _stand_in(plan: CausalLM, settings: Settings) -> CausalLM:
    """On the meta device, in the formats that `arrange_weights` will give the model."""
    model = copy.deepcopy(plan)
    model.lm_head = model.mtp = None
    layers, first = model.model.layers, {}  # type: ignore[var-annotated]
    for i, layer in enumerate(layers):
        layers[i] = first.setdefault(runner.kind_of(layer), layer)
    for module, formats in wanted_formats(model, Options.parse(settings.options)).items():
        module.formats = formats
    return model


def _rehearse(model: CausalLM, prompts: Sequence[Sequence[int]], settings: Settings) -> None:
    shares = [prompts[rank :: model.peers.size] for rank in range(model.peers.size)]
    tokens, table = max(sum(map(len, share)) for share in shares), (len(shares[0]), max(map(settings.pages, prompts)))
    steps = first_steps(tokens, settings.prefill_chunk or CHUNK, settings.mtp, settings.max_new_tokens, *table)
    for parameter in model.parameters():
        parameter.detach().zero_()
    caches = allocate_caches(model, 2, kv_cache=settings.kv_cache, page_size=settings.page_size)
    options = {name: value for name, value in (settings.options or {}).items() if name != "require"}
    runner.Runner(model, caches, options=options)._rehearse(steps)


def load_and_compile(
    plan: CausalLM,
    load: Callable[[Watch], CausalLM],
    device: torch.device,
    prompts: Sequence[Sequence[int]],
    settings: Settings,
) -> CausalLM:
    """`load` fills `plan`, and passes its work through the function that it is given. All ranks call this together."""
    if not runner.builds_kernels(device, settings.backend) or Options.parse(settings.options).dump_dir:
        return load(iter)
    stand_in = _stand_in(plan, settings)
    needed = build.weight_bytes(plan) + build.weight_bytes(stand_in) + HEADROOM
    fits = torch.tensor([needed <= build.free_memory(device)], dtype=torch.int32, device=device)
    if not plan.peers.gather(plan.ranks.gather(fits)).all():
        return load(iter)
    build.allocate(stand_in, device)
    failed = threading.Event()

    def fill() -> CausalLM:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            return load(lambda work: itertools.takewhile(lambda _: not failed.is_set(), work))

    with ThreadPoolExecutor(1) as pool:
        try:
            loading = pool.submit(fill)
            _rehearse(stand_in, prompts, settings)
            model = loading.result()
        except BaseException:  # Ctrl-C too must not wait for the rest of the checkpoint
            failed.set()
            raise
    del stand_in
    gc.collect()
    torch.cuda.empty_cache()
    return model
