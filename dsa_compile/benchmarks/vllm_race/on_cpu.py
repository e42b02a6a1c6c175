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
WORKER = f"{__name__}.Worker"
SETTINGS: dict[str, Any] = {"worker_cls": WORKER, "kernel_config": {"enable_jit_warmup": False}}  # of `vllm.LLM`


def __getattr__(name: str) -> Any:
    """vLLM's CPU worker patches torch as it is imported, so that waits until vLLM asks for the class."""
    if name != "Worker":
        raise AttributeError(name)
    from vllm.v1.sample.ops import topk_topp_sampler as sampler
    from vllm.v1.worker.cpu_worker import CPUWorker

    # Only CPU builds have the ops that bind memory to a NUMA node, and that sample.
    torch.ops._C.init_cpu_memory_env = lambda nodes: None  # type: ignore[attr-defined]
    sampler.apply_top_k_top_p_cpu = sampler.apply_top_k_top_p_pytorch
    return CPUWorker
