"""Build a CUDA source file and launch its kernel on torch's current stream."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc


def _checked(result: tuple[Any, ...]) -> Any:
    if int(result[0]):
        raise RuntimeError(f"CUDA call failed: {result[0]!r}")
    return result[1] if len(result) > 1 else None


def build(file: str, architecture: str, defines: tuple[str, ...]) -> bytes:
    source = Path(__file__).with_name(file).read_bytes()
    program = _checked(nvrtc.nvrtcCreateProgram(source, file.encode(), 0, [], []))
    try:
        flags = [f"--gpu-architecture={architecture}", "--std=c++17", *(f"-D{define}" for define in defines)]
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
def function(file: str, name: str, device: torch.device, *defines: str) -> Any:
    binary = build(file, "sm_{}{}".format(*torch.cuda.get_device_capability(device)), defines)
    return _checked(driver.cuModuleGetFunction(_checked(driver.cuModuleLoadData(binary)), name.encode()))


def launch(kernel: Any, blocks: int, threads: int, cluster: int, *args: Any) -> None:
    """`args` are tensors and ctypes numbers. The kernel may start early, so it must run `griddepcontrol.wait`."""
    early, clustered = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
    early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    clustered.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    clustered.value.clusterDim.x, clustered.value.clusterDim.y, clustered.value.clusterDim.z = cluster, 1, 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.hStream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
    config.attrs, config.numAttrs = [early, clustered], 2 if cluster > 1 else 1
    values = [ctypes.c_void_p(arg.data_ptr()) if isinstance(arg, torch.Tensor) else arg for arg in args]
    addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    _checked(driver.cuLaunchKernelEx(config, kernel, ctypes.addressof(addresses), 0))
