"""`dsa-compile doctor`: what this machine has, and which kernel serves each op on it."""

import dataclasses
import importlib.metadata
from collections.abc import Iterator
from typing import Any

import torch

from ..backends import targets
from ..backends.checks.check import fault, raised
from ..backends.checks.samples import Samples
from ..backends.choose import Chooser
from ..backends.launches import Launch
from ..backends.registry import TRITON
from ..compiler.cache import store
from ..formats.errors import DsaError
from ..ops.indexer import scores_for
from ..ops.op import Op

TOKENS = (1, 16, 256)  # one count from each range
LATENT_ATTENTION_SIZES = (
    "kv_lora_rank",
    "q_lora_rank",
    "index_topk",
    "n_group",
    "n_routed_experts",
    "first_k_dense_replace",
)


def _verdicts(chooser: Chooser, samples: Samples, case: str, op: Op) -> Iterator[dict[str, Any]]:
    for kernel in chooser.installed(op.name):
        args = dataclasses.replace(samples, format=kernel.wants(samples.format)).cases()[case]()[1]
        if not kernel.refuses(*args):
            select = chooser.choose(kernel.selects, scores_for(*args)) if kernel.selects else None
            try:
                found = fault(Launch(op, kernel, select=select), args)
            except Exception as error:  # a kernel that does not build or launch has failed too
                found = raised(error)
            yield {"case": case, "op": op.name, "provider": kernel.provider, "tokens": samples.tokens, "fault": found}


def _serving(chooser: Chooser, samples: Samples, case: str, op: Op) -> str:
    """The provider, on weights arranged for it."""
    for kernel in chooser.installed(op.name):
        args = dataclasses.replace(samples, format=kernel.wants(samples.format)).cases()[case]()[1]
        if chooser.choose(op, args).kernel == kernel:
            return kernel.provider
    return "reference"


def examine(config: Any, format: str, verify: bool) -> dict[str, Any]:
    if not dataclasses.is_dataclass(type(config)) or not all(hasattr(config, size) for size in LATENT_ATTENTION_SIZES):
        raise DsaError(
            "doctor takes its sizes from a model like deepseek-v3.2: for any other, explain lists the kernels"
        )
    device = targets.default_device()
    chooser = Chooser.of(targets.target_of(device))
    libraries = {name: importlib.metadata.version(name) for name in ("torch", "transformers")}
    libraries |= {name: targets.missing(name) or str(targets.version(name)) for name in targets.MODULES}
    few = min(config.n_routed_experts, 2 * max(config.n_group, config.num_experts_per_tok))
    q_rank = config.q_lora_rank or config.hidden_size  # what the queries are made from
    sizes = dataclasses.replace(config, n_routed_experts=few, index_topk=config.index_topk or 2048, q_lora_rank=q_rank)
    serving: dict[str, dict[int, str]] = {}
    checks: list[dict[str, Any]] = []
    for tokens in TOKENS:
        real = Samples(sizes, tokens, 4 * sizes.index_topk, device, min(tokens, 16), format, target=chooser.target)
        fake = dataclasses.replace(real, device=torch.device("meta"))
        for case, make in fake.cases().items():
            op = make()[0]
            if op.name not in (*TRITON, *chooser.chains):  # a fusion that only another target's kernels have
                continue
            if serving.setdefault(op.name, {}).get(tokens, "reference") == "reference" or case == "routed experts":
                serving[op.name][tokens] = _serving(chooser, fake, case, op)
            checks += _verdicts(chooser, real, case, op) if verify else ()
    # A fusion that no kernel takes at these sizes is not made, so it never runs on the reference.
    serving = {op: by_size for op, by_size in serving.items() if op in TRITON or set(by_size.values()) != {"reference"}}
    return {
        "target": chooser.target,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
        "libraries": libraries,
        "kernels": serving,
        "cache": {"path": str(store.root()), "bytes": store.size()},
    } | ({"checks": checks} if verify else {})
