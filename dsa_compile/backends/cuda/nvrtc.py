"""Build a CUDA source file and launch its kernel on torch's current stream."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc

FOLDER = Path(__file__).parent


def _checked(result: tuple[Any, ...]) -> Any:
    if int(result[0]):
        raise RuntimeError(f"CUDA call failed: {result[0]!r}")
    return result[1] if len(result) > 1 else None


def build(file: str, architecture: str, **defines: int | str) -> bytes:
    headers = sorted(FOLDER.glob("*.cuh"))
    included = len(headers), [path.read_bytes() for path in headers], [path.name.encode() for path in headers]
    program = _checked(nvrtc.nvrtcCreateProgram((FOLDER / file).read_bytes(), file.encode(), *included))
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
    architecture = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
    binary = build(file, "sm_90a" if architecture == "sm_90" else architecture, **defines)
    kernel = _checked(driver.cuModuleGetFunction(_checked(driver.cuModuleLoadData(binary)), name.encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(driver.cuFuncSetAttribute(kernel, limit, shared_bytes))
    return kernel, shared_bytes


def start(built: Any, grid: tuple[int, int], threads: int, cluster: int, addresses: Any) -> None:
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
    _checked(driver.cuLaunchKernelEx(config, kernel, ctypes.addressof(addresses), 0))
