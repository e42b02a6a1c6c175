"""Run vLLM's official wheel, which is built for CUDA, on a machine without a GPU.

Its CPU worker then runs the same model runner as on a GPU, with that runner's few Triton kernels in the interpreter.
"""

from typing import Any

import torch

ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",  # vLLM then accepts a Triton that has no driver
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
WORKER = f"{__name__}.Worker"  # for vLLM's `worker_cls`


def __getattr__(name: str) -> Any:
    """vLLM's CPU worker patches torch as it is imported, so that waits until vLLM asks for the class."""
    if name != "Worker":
        raise AttributeError(name)
    from vllm.v1.worker.cpu_worker import CPUWorker

    torch.ops._C.init_cpu_memory_env = lambda nodes: None  # binds memory to a NUMA node; only CPU builds have it
    return CPUWorker
