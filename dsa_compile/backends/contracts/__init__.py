"""What each kernel accepts. Nothing here imports a kernel, so any machine can reason about any target."""

from ..table import GPUS, Chains
from . import amd, collectives, dense, nvidia, own, streams
from .kernel import Kernel

KERNELS: tuple[Kernel, ...] = (
    *own.KERNELS,
    *dense.KERNELS,
    *streams.KERNELS,
    *nvidia.KERNELS,
    *amd.KERNELS,
    *collectives.KERNELS,
)
TRITON: Chains = {kernel.op: ("triton",) for kernel in KERNELS if kernel.provider == "triton"}
TABLE: dict[str, Chains] = {"cpu": {}} | {name: TRITON | target.chains for name, target in GPUS.items()}
