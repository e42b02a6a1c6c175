"""What each kernel accepts. Nothing here imports a kernel, so any machine can reason about any target."""

from . import amd, nvidia, own
from .kernel import Kernel

KERNELS: tuple[Kernel, ...] = (*own.KERNELS, *nvidia.KERNELS, *amd.KERNELS)
