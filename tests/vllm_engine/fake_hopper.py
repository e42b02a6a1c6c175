"""Build vLLM's own CUDA models without a GPU, on the meta device, and load a checkpoint into them.

It takes over the process. Run it as `python -m tests.vllm_engine.fake_hopper FOLDER MODEL:LAYERS...`.
"""

import ctypes
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

CARD = SimpleNamespace(name="NVIDIA H200", major=9, minor=0, total_memory=141 << 30, multi_processor_count=132)


def load_an_empty_driver():
    """vLLM's kernels link against the driver's library, and nothing here calls it."""
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/libcuda.so.1"
        subprocess.run(["cc", "-shared", "-xc", os.devnull, "-Wl,-soname,libcuda.so.1", "-o", library], check=True)
        ctypes.CDLL(library)
    sys.setdlopenflags(os.RTLD_LAZY)


def pretend():
    """Before anything asks vLLM for its platform."""
    load_an_empty_driver()
    import vllm.platforms

    vllm.platforms._current_platform = None
    vllm.platforms.resolve_current_platform_cls_qualname = lambda: "vllm.platforms.cuda.NonNvmlCudaPlatform"
    torch.cuda.get_device_capability = lambda *_: (CARD.major, CARD.minor)
    torch.cuda.get_device_properties = lambda *_: CARD
    torch.cuda.get_device_name = lambda *_: CARD.name
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: 0


def load_stock_model(folder, model, layers):
    """Start the race's engine on vLLM's own model, with its drafter if there is one. Two experts stand for all."""
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    from dsa_compile.benchmarks.vllm_race import checkpoint, published, setups, vllm_driver
    from dsa_compile.model.checkpoints.tensor_names import entries

    setup = setups.Setup(model, layers, setups.FAMILIES[model].tp)
    cases = setups.select(setup.sizes.cases, ["speculative-1x8192" if setup.family.drafts else "decode-1x1024"])
    worker = {"worker_cls": "tests.vllm_engine.fake_hopper_worker.Worker"}
    (job,) = setups.jobs_for(setup.family.engines[:1], cases, stock_settings=worker)
    checkpoint.write_config(folder, setup.config, setup.format)
    tensors = {}
    for entry in entries(checkpoint.plan(setup.config, setup.format)):
        if not re.search(r"experts\.([2-9]|\d\d+)\.", entry.name):
            tensors |= published.tensors(setup.config.model_type, entry.name, entry.weight)
    with mock.patch.object(DefaultModelLoader, "get_all_weights", lambda *_: iter(tensors.items())):
        vllm_driver.VllmDriver.prepare(folder, setup, job)
        driver = vllm_driver.VllmDriver(folder, setup, job)
    (unloaded,) = driver.llm.collective_rpc(lambda worker: worker.unloaded)
    return driver.facts() | {"unloaded": unloaded}


if __name__ == "__main__":
    pretend()
    out, *models = sys.argv[1:]
    for model, layers in (each.split(":") for each in models):
        found = load_stock_model(Path(out, model), model, int(layers))
        Path(out, model, "found.json").write_text(json.dumps(found))
