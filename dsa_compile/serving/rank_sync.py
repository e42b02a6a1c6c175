"""Keep ranks in step: in the number of tokens that they run, and in the kernels that they run them on."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends.checks import self_check
from ..backends.checks.proven import is_proven
from ..backends.choose import Chooser
from ..backends.launches import Launch
from ..backends.registry import KERNELS
from ..backends.targets import target_of
from ..compiler.extensions import Target
from ..compiler.options import Options
from ..formats.errors import DsaError
from ..model.protocol import Model, device_of, peers_of, ranks_of
from ..model.ranks import Ranks
from ..ops.batch import Batch
from ..ops.experts import moe
from ..ops.formula import own_formulas
from .arrange import experts_call, holds_experts

# With these passes, what travels to the experts depends on their kernel, and so on how each rank has arranged them.
FOLLOW_THE_EXPERTS = ("gather_fp8", "fuse_all_to_all")
SHAPE_THE_WIRE = {"moe", "indexer", "rms_norm", "all_to_all", "deal_indexer", "fuse_all_reduce", *FOLLOW_THE_EXPERTS}


def _from_all(model: Model, item: Any) -> list[Any]:
    items = [item]
    for group in (ranks_of(model), peers_of(model)):
        texts = Ranks(*group).gather_text(json.dumps(items), device_of(model))
        items = [item for text in texts for item in json.loads(text)]
    return items


def _failures(model: Model, chooser: Chooser) -> dict[str, str]:
    """The providers whose kernel for this model's experts fails its self-check here."""
    kinds = {str(module.formats): module for module in model.modules() if holds_experts(module)}
    found = {}
    for module in kinds.values():
        args = experts_call(module, module.formats, model)
        for kernel in chooser.installed(moe.name):
            launch = Launch(moe, kernel)
            trusted = kernel not in KERNELS or is_proven(launch, args, chooser.base)
            would_serve = (kernel.inlines or not own_formulas(args)) and not kernel.refuses(*args)
            if would_serve and not trusted and (reason := self_check.failure(launch, args, device_of(model))):
                found[kernel.provider] = reason
    return found


def _peers_arrange_alike(model: Model) -> bool:
    """An arrangement may ask something of the scales, and each peer holds other experts."""
    formats = str([module.formats for module in model.modules() if holds_experts(module)])
    return len(set(Ranks(*peers_of(model)).gather_text(formats, device_of(model)))) == 1


def agreed(model: Model, backend: str, options: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """The options, on a target without the kernels that some rank lacks, or whose experts are wrong on some rank.

    Kernels decide what travels, and NCCL does not notice ranks that disagree. This cannot wait for the compiler, which
    a rank with a warm cache never runs.
    """
    if ranks_of(model).size * peers_of(model).size == 1:
        return options
    settings, here = Options.parse(options), target_of(device_of(model))
    chooser = settings.chooser(here, here)
    has = [[op, k.provider] for op in chooser.chains for k in chooser.installed(op)] if backend == "dsa" else []
    asked = [backend, chooser.base, sorted(SHAPE_THE_WIRE & {*settings.disable}), sorted(settings.kernels.items())]
    asked += ["batch_invariant"] * settings.batch_invariant
    everyone = _from_all(model, [str(asked), has, _failures(model, chooser) if has else {}])
    for rank, (other, _, failures) in enumerate(everyone):
        if other != everyone[0][0]:
            what = "backend, target, disabled passes and kernels"
            raise DsaError(f"ranks need the same {what}, but rank 0 has {everyone[0][0]} and rank {rank} has {other}")
        for provider, reason in failures.items():
            self_check.warn_dropped(moe.name, provider, f"on rank {rank} {reason}")
    if backend == "dsa" and not _peers_arrange_alike(model):
        options = {**(options or {}), "disable": sorted({*settings.disable, *FOLLOW_THE_EXPERTS})}
    lost = {(op, provider) for op, provider in has if any([op, provider] not in theirs for _, theirs, _ in everyone)}
    lost |= {(moe.name, provider) for *_, failures in everyone for provider in failures}
    if not lost:
        return options
    table = {op: [e for e in chain if (op, e.partition("@")[0]) not in lost] for op, chain in chooser.chains.items()}
    target = Target(f"{chooser.target} as all ranks have it", chooser.base, table)
    return {**(options or {}), "target": target.name, "extensions": [*settings.extensions, target]}


def padded(peers: Ranks, step: Callable[..., Any], batch: Batch, *rows: Tensor | None) -> Any:
    """`step(batch, *rows)` on as many tokens as the busiest peer has, cut back to this rank's.

    A rank waits for its peers in every layer anyway. Its padding is sent to no expert.
    """
    count, device = len(batch.slots), batch.slots.device
    if peers.size == 1 or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        return step(batch, *rows)
    missing = max(1, *peers.gather(torch.tensor([count], device=device)).tolist()) - count
    if not missing:
        return step(batch, *rows)

    def pad(x: Any, value: int = 0) -> Any:
        return x if x is None else F.pad(x, (0, 0) * (x.ndim - 1) + (0, missing), value=value)

    batch = batch.map_tokens(pad)
    return torch.utils._pytree.tree_map(lambda x: x[:count], step(batch, *map(pad, rows)))
