"""A vLLM worker whose model is on the meta device. It loads weights, and answers each step with made-up tokens."""

import contextlib
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.model_executor.model_loader import base_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase
from vllm.v1.worker.workspace import init_workspace_manager

NEED_A_CARD = ("torch.cuda.Stream", "torch.cuda.Event", "torch.Event", "torch.Stream", "torch.cuda.current_stream")
NEED_A_CARD += ("torch.accelerator.empty_cache", "torch.accelerator.synchronize", "torch.cuda.graph_pool_handle")
NEED_A_CARD += ("vllm.v1.worker.gpu.model_runner.DeviceMemoryProfiler", "triton.runtime.jit.JITFunction.run")
NEED_A_CARD += (
    "vllm.v1.worker.gpu.model_runner.format_gib",
    "vllm.models.deepseek_v41.nvidia.model.prepare_ampere_mhc",
)


class CudaIsMeta(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        def moved(value):
            return "meta" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

        kwargs = {key: moved(value) for key, value in (kwargs or {}).items() if key != "pin_memory"}
        if isinstance(kwargs.get("device"), int):
            kwargs["device"] = "meta"
        return function(*map(moved, args), **kwargs)


class Worker(WorkerBase):
    @contextlib.contextmanager
    def as_on_a_card(self):
        with contextlib.ExitStack() as stack:
            for name in NEED_A_CARD:
                stack.enter_context(mock.patch(name))
            stack.enter_context(mock.patch("torch.accelerator.max_memory_allocated", lambda: 0))
            card = stack.enter_context(mock.patch("humming.device._get_device_info_extension"))()._DeviceInfo(0)
            card.configure_mock(sm_major=9, sm_minor=0, sm_version=90, sm_count=132, is_ppu=False)
            stack.enter_context(mock.patch.object(base_loader, "process_weights_after_loading"))
            stack.enter_context(mock.patch("vllm.v1.worker.gpu.buffer_utils.is_uva_available", lambda: False))
            with set_current_vllm_config(self.vllm_config), CudaIsMeta():
                yield

    def init_device(self):
        self.device = torch.device("cuda:0")
        with set_current_vllm_config(self.vllm_config):
            init_distributed_environment(1, 0, self.distributed_init_method, 0, "gloo")
            ensure_model_parallel_initialized(1, 1)
        with self.as_on_a_card():
            init_workspace_manager(self.device)
            self.model_runner = GPUModelRunner(self.vllm_config, self.device)

    def load_model(self, **_):
        self.unloaded = []  # the parameters for which the checkpoint had nothing

        def load_weights(loader, model, config):
            loaded = model.load_weights(loader.get_all_weights(config, model))
            self.unloaded += sorted(dict(model.named_parameters()).keys() - loaded)

        self.vllm_config.load_config.device = "meta"
        with self.as_on_a_card(), mock.patch.object(DefaultModelLoader, "load_weights", load_weights):
            self.model_runner.load_model()

    def get_model(self):
        return self.model_runner.get_model()

    def get_kv_cache_layer_configs(self):
        with self.as_on_a_card():
            return self.model_runner.get_kv_cache_layer_configs()

    def determine_available_memory(self):
        return self.cache_config.kv_cache_memory_bytes

    def initialize_from_config(self, kv_cache_config):
        with self.as_on_a_card():
            self.model_runner.initialize_kv_cache(kv_cache_config)

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def get_supported_tasks(self):
        return ("generate",)

    def execute_model(self, step):
        """Every draft is accepted."""
        self.step = step
        return None if step.total_num_scheduled_tokens else self.sample_tokens(None)

    def sample_tokens(self, _):
        step, cached = self.step, self.step.scheduled_cached_reqs
        lengths = self.__dict__.setdefault("lengths", {})
        lengths |= {new.req_id: len(new.prefill_token_ids) for new in step.scheduled_new_reqs}
        done = {new.req_id: new.num_computed_tokens for new in step.scheduled_new_reqs}
        done |= dict(zip(cached.req_ids, cached.num_computed_tokens))
        sampled = [
            [2] * (1 + len(step.scheduled_spec_decode_tokens.get(name, ()))) * (done[name] + count >= lengths[name])
            for name, count in step.num_scheduled_tokens.items()
        ]
        return ModelRunnerOutput(list(step.num_scheduled_tokens), sampled_token_ids=sampled)
