"""`dsa-compile doctor`: what this machine has, and which kernel serves each op on it."""

import dataclasses
import importlib.metadata
from typing import Any

import torch

from ..backends import targets
from ..backends.check import fault
from ..backends.choose import Chooser, load
from ..backends.contracts import KERNELS
from ..backends.samples import Samples
from ..model.config import Config
from ..ops.indexer import topk

TOKENS = (1, 16, 256)  # one count from each range


def _samples(config: Config, tokens: int, device: torch.device) -> Samples:
    few = min(config.n_routed_experts, 2 * max(config.n_group, config.num_experts_per_tok))
    return Samples(
        dataclasses.replace(config, n_routed_experts=few), tokens, 4 * config.index_topk, device, min(tokens, 16)
    )


def examine(config: Config, verify: bool) -> dict[str, Any]:
    device = targets.default_device()
    chooser = Chooser.of(targets.target_of(device))
    libraries = {name: importlib.metadata.version(name) for name in ("torch", "transformers")}
    libraries |= {name: targets.missing(name) or str(targets.version(name)) for name in targets.MODULES}
    serving: dict[str, dict[int, str]] = {}
    checks = []
    for tokens in TOKENS:
        for name, make in (
            _samples(config, tokens, device if verify and device.type == "cuda" else torch.device("meta"))
            .cases()
            .items()
        ):
            op, args = make()
            serving.setdefault(op.name, {}).setdefault(tokens, chooser.choose(op, args).provider)
            providers = {entry.partition("@")[0] for entry in chooser.chain(op.name)} if verify else set()
            for kernel in (k for k in KERNELS if k.op == op.name and k.provider in providers):
                if not targets.missing(kernel.provider) and not kernel.refuses(*args):
                    inner = chooser.choose(topk, args).kernel if kernel.selects else None
                    found = fault(op, kernel, args, load(inner) if inner else topk.reference)
                    checks.append(
                        {"case": name, "op": op.name, "provider": kernel.provider, "tokens": tokens, "fault": found}
                    )
    return {
        "target": chooser.target,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
        "libraries": libraries,
        "kernels": serving,
    } | ({"checks": checks} if verify else {})
