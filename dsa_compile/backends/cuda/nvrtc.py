"""Build a CUDA source file and launch its kernel on torch's current stream."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc
from torch import Tensor

FOLDER = Path(__file__).parent


def _checked(result: tuple[Any, ...]) -> Any:
    if int(result[0]):
        raise RuntimeError(f"CUDA call failed: {result[0]!r}")
    return result[1] if len(result) > 1 else None


def build(file: str, architecture: str, **defines: int | str) -> bytes:
    header = [(FOLDER / "common.cuh").read_bytes()], [b"common.cuh"]
    program = _checked(nvrtc.nvrtcCreateProgram((FOLDER / file).read_bytes(), file.encode(), 1, *header))
    try:
        flags = [f"--gpu-architecture={architecture}", "--std=c++17", *(f"-D{k}={v}" for k, v in defines.items())]
        if int(nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])[0]):
            log = b" " * _checked(nvrtc.nvrtcGetProgramLogSize(program))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"{file} does not build:\n{log.decode()}")
        binary = b" " * _checked(nvrtc.nvrtcGetCUBINSize(program))
        _checked(nvrtc.nvrtcGetCUBIN(program, binary))
        return binary
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def function(file: str, name: str, device: torch.device, shared_bytes: int = 0, **defines: int | str) -> Any:
    binary = build(file, "sm_{}{}".format(*torch.cuda.get_device_capability(device)), **defines)
    kernel = _checked(driver.cuModuleGetFunction(_checked(driver.cuModuleLoadData(binary)), name.encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(driver.cuFuncSetAttribute(kernel, limit, shared_bytes))
    return kernel, shared_bytes


def aligned(x: Tensor) -> Tensor:
    """Contiguous and on a 16-byte boundary, as the kernels' wide loads need."""
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)


def launch(built: Any, grid: tuple[int, int], threads: int, *args: Any, cluster: int = 1) -> None:
    """`args` are tensors, None, ints (32-bit) and ctypes values. The kernel must call `wait_for_inputs`."""
    early, clustered = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
    early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    clustered.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    clustered.value.clusterDim.x, clustered.value.clusterDim.y, clustered.value.clusterDim.z = cluster, 1, 1
    config = driver.CUlaunchConfig()
    kernel, config.sharedMemBytes = built
    config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.hStream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
    config.attrs, config.numAttrs = [early, clustered], 2 if cluster > 1 else 1

    def converted(arg: Any) -> Any:
        if arg is None or isinstance(arg, Tensor):
            return ctypes.c_void_p(None if arg is None else arg.data_ptr())
        return ctypes.c_int(arg) if isinstance(arg, int) else arg

    values = list(map(converted, args))
    addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    _checked(driver.cuLaunchKernelEx(config, kernel, ctypes.addressof(addresses), 0))
