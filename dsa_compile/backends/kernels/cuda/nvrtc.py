"""Build a CUDA source file and launch its kernel on torch's current stream."""

import ctypes
import functools
import hashlib
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc
from triton.runtime.cache import get_cache_manager

from .launch import HEADERS, SOURCES

CACHE_VERSION = 1


def _checked(result: tuple[Any, ...]) -> Any:
    if int(result[0]):
        raise RuntimeError(f"CUDA call failed: {result[0]!r}")
    return result[1] if len(result) > 1 else None


def build(file: str, architecture: str, **defines: int | str) -> bytes:
    included = len(HEADERS), [path.read_bytes() for path in HEADERS], [path.name.encode() for path in HEADERS]
    program = _checked(nvrtc.nvrtcCreateProgram(SOURCES[file].read_bytes(), file.encode(), *included))
    try:
        flags = [f"--gpu-architecture={architecture}", "--std=c++17", "-lineinfo"]
        flags += [f"-D{name}={value}" for name, value in defines.items()]
        if int(nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])[0]):
            log = b" " * _checked(nvrtc.nvrtcGetProgramLogSize(program))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"{file} does not build:\n{log.decode()}")
        binary = b" " * _checked(nvrtc.nvrtcGetCUBINSize(program))
        _checked(nvrtc.nvrtcGetCUBIN(program, binary))
        return binary
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cached_build(file: str, architecture: str, **defines: int | str) -> bytes:
    """Binaries are kept beside Triton's, so one folder holds every kernel of ours."""
    sources = [path.read_bytes() for path in (SOURCES[file], *HEADERS)]
    key = CACHE_VERSION, nvrtc.nvrtcVersion()[1:], sources, architecture, sorted(defines.items())
    cache, name = get_cache_manager(hashlib.sha256(repr(key).encode()).hexdigest()), f"{file}bin"
    return Path(cache.get_file(name) or cache.put(build(file, architecture, **defines), name)).read_bytes()


def architecture_of(device: torch.device) -> str:
    architecture = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
    return "sm_90a" if architecture == "sm_90" else architecture


@functools.cache
def function(file: str, name: str, device: torch.device, shared_bytes: int = 0, **defines: int | str) -> Any:
    binary = cached_build(file, architecture_of(device), **defines)
    kernel = _checked(driver.cuModuleGetFunction(_checked(driver.cuModuleLoadData(binary)), name.encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(driver.cuFuncSetAttribute(kernel, limit, shared_bytes))
    return kernel, shared_bytes


@functools.lru_cache(4096)
def _config(shared_bytes: int, grid: tuple[int, int], threads: int, cluster: int, stream: int) -> Any:
    """Making one costs several times as much as a launch."""
    early, clustered = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
    early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    clustered.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    clustered.value.clusterDim.x, clustered.value.clusterDim.y, clustered.value.clusterDim.z = cluster, 1, 1
    config = driver.CUlaunchConfig()
    config.sharedMemBytes, config.hStream = shared_bytes, driver.CUstream(stream)
    config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.attrs, config.numAttrs = [early, clustered], 2 if cluster > 1 else 1
    return config


def start(built: Any, grid: tuple[int, int], threads: int, cluster: int, addresses: Any) -> None:
    kernel, shared_bytes = built
    config = _config(shared_bytes, grid, threads, cluster, torch.cuda.current_stream().cuda_stream)
    _checked(driver.cuLaunchKernelEx(config, kernel, ctypes.addressof(addresses), 0))
