"""Stands in for `kernels.cuda.nvrtc`: builds the same kernel sources with g++ against an emulation of their PTX."""

import ctypes
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

from dsa_compile.backends.kernels.cuda.launch import HEADERS, SOURCES

STATIC_SHARED = 48 * 1024


@functools.cache
def function(file, name, device, shared_bytes=0, **defines):
    with tempfile.TemporaryDirectory() as folder:
        for source in (
            SOURCES[file],
            *HEADERS,
            *Path(__file__).parent.glob("*.cuh"),  # these replace the headers of the same names
        ):
            shutil.copy(source, folder)
        call = f"return run({name}, a, {{x, y}}, t, c, s);"
        entry = f'#include "{file}"\nextern "C" bool start(void** a, int x, int y, int t, int c, int s) {{ {call} }}'
        flags = [
            "-std=c++20",
            "-O1",
            "-w",
            "-fno-strict-aliasing",
            "-shared",
            "-fPIC",
            *(f"-D{k}={v}" for k, v in defines.items()),
        ]
        subprocess.run(
            ["g++", *flags, "-x", "c++", "-", "-o", "kernel.so"], input=entry, text=True, cwd=folder, check=True
        )
        start = ctypes.CDLL(f"{folder}/kernel.so").start
    start.restype = ctypes.c_bool
    return start, shared_bytes or STATIC_SHARED


def start(built, grid, threads, cluster, addresses):
    assert built[0](addresses, *grid, threads, cluster, built[1]), (
        "it wrote past its shared memory, or left a barrier open"
    )
