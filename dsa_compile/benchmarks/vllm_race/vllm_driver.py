"""A vLLM engine in this process, driven one step at a time."""

import itertools
from pathlib import Path
from typing import Any

import torch
import vllm
from vllm import LLM, EngineArgs, SamplingParams
from vllm.model_executor.models import registry
from vllm.model_inspection import collect_layer_backends
from vllm.sampling_params import RequestOutputKind

from ...backends import tuning
from ...serving import engine_model, runner
from . import on_cpu, published
from .driver import Driver, Prompt
from .engines import ENGINES
from .setups import GivenCheckpoint, Job, Setup

STOCK_GRAPH_TOKENS = 512  # by default, vLLM's own models run a larger step without a CUDA graph on Hopper


def _graphs(job: Job, step_tokens: int, drafts: int) -> dict[str, list[int]]:
    """Of the graphs that the engine would capture by default, those that the cases replay."""
    if job.graph_requests is None:
        return {}
    prompts = [min(case.tokens, step_tokens) for case in job.cases if case.kind == "prefill"]
    if job.ours:
        from ...serving.vllm.graphs import MOST_TOKENS, capture_sizes

        usual = capture_sizes(min(MOST_TOKENS, step_tokens))
        steps = prompts + [requests * (1 + drafts) for requests in job.graph_requests]
        sizes = {min(size for size in usual if size >= tokens) for tokens in steps if tokens <= usual[-1]}
        return {"prefill_cudagraph_capture_token_sizes": sorted(sizes)}
    sizes = {tokens for tokens in prompts if tokens <= STOCK_GRAPH_TOKENS} or {min(128, step_tokens)}
    return {
        "prefill_cudagraph_capture_token_sizes": sorted(sizes),
        "decode_cudagraph_capture_request_sizes": job.graph_requests,
    }


def _stock_settings(setup: Setup | GivenCheckpoint) -> dict[str, Any]:
    if isinstance(setup, GivenCheckpoint):
        return {}
    settings: dict[str, Any] = {"language_model_only": setup.config.model_type in published.WITH_VISION}
    if setup.family.block_size:
        settings["block_size"] = setup.family.block_size
    if getattr(setup.config, "engram_layer_ids", None):  # the race's tables are small, and ours are on the GPU too
        settings["engram_config"] = {"cpu_offload": False}
    return settings


def settings_for(setup: Setup | GivenCheckpoint, job: Job) -> dict[str, Any]:
    """The arguments of `vllm.LLM`. Every other setting is the engine's default."""
    engine, sizes, family = ENGINES[job.engine], setup.sizes, setup.family
    step_tokens, drafts = job.step_tokens or sizes.max_num_batched_tokens, family.drafts * job.speculative
    most_requests = min(sizes.max_num_seqs, step_tokens)
    if job.speculative:  # a drafter has graphs for every count up to this one
        most_requests = min(most_requests, (1 + drafts) * max(case.requests for case in job.cases))
    settings: dict[str, Any] = {
        "load_format": "dummy" if isinstance(setup, GivenCheckpoint) and not setup.has_weights else "auto",
        "skip_tokenizer_init": True,
        "kv_cache_dtype": engine.cache,
        "max_model_len": sizes.max_model_len,
        "max_num_seqs": most_requests,
        "max_num_batched_tokens": step_tokens,
        "gpu_memory_utilization": 0.001,  # only checked against the free memory, once the cache's size is given
        "kv_cache_memory_bytes": setup.cache_bytes(job),
        "speculative_config": {"method": family.draft_method, "num_speculative_tokens": drafts} if drafts else None,
        "compilation_config": _graphs(job, step_tokens, drafts),
        "kernel_config": {"enable_jit_warmup": False},  # each case builds the kernels that it needs
    }
    if job.ours:
        settings["additional_config"] = {"dsa": {"model_class": job.model_class}}
        settings["model_loader_extra_config"] = {"weights": engine.weights} if engine.weights else {}
        return settings if torch.cuda.is_available() else settings | on_cpu.SETTINGS
    return settings | _stock_settings(setup) | dict(job.stock_settings)


def _choose_kernels_as_a_rank(setup: Setup | GivenCheckpoint) -> None:
    """vLLM's V4.1 has faster dense GEMMs, which take more memory. On Hopper it uses them unless it runs alone."""
    if isinstance(setup, Setup) and setup.config.model_type == "deepseek_v41":
        from vllm.models.deepseek_v41.nvidia import quantization

        quantization.get_tensor_model_parallel_world_size = lambda: setup.tp


def _warm_up_only_for(job: Job, step_tokens: int, drafts: int) -> None:
    """The plugin would build its kernels, and DeepGEMM's, for steps of every size."""
    sizes = [step_tokens, *(min(case.tokens, step_tokens) for case in job.cases)]
    sizes += _graphs(job, step_tokens, drafts)["prefill_cudagraph_capture_token_sizes"]
    every, buckets = tuning.size_classes, {tuning.bucket(size) for size in (1, *sizes)}

    def size_classes(most: int) -> list[int]:
        return [size for size in every(most) if tuning.bucket(size) in buckets]

    tuning.size_classes = engine_model.size_classes = size_classes
    runner.VENDOR_TILE = step_tokens
    if torch.cuda.is_available():
        from ...serving.vllm import pruned_steps

        pruned_steps.PROMPT_ENDS = 0, 1  # no timed step ends several prompts


class VllmDriver(Driver):
    @classmethod
    def prepare(cls, folder: Path, setup: Setup | GivenCheckpoint, job: Job) -> None:
        """Resolving a config imports most of what the engine needs."""
        registry._run_in_subprocess = lambda function: function()  # vLLM would import its model twice
        if not job.ours:
            _choose_kernels_as_a_rank(setup)
        elif job.graph_requests is not None:
            step_tokens = job.step_tokens or setup.sizes.max_num_batched_tokens
            _warm_up_only_for(job, step_tokens, setup.family.drafts * job.speculative)
        if torch.cuda.is_available():
            from vllm.v1.worker.gpu.model_runner import GPUModelRunner

            # It would spend most of a minute on kernels for top-k and top-p, but all sampling is greedy.
            GPUModelRunner._dummy_sampler_run = lambda self, hidden_states: None
            EngineArgs(str(folder), **settings_for(setup, job)).create_engine_config()

    def __init__(self, folder: Path, setup: Setup | GivenCheckpoint, job: Job) -> None:
        super().__init__(folder, setup, job)
        self.ids = map(str, itertools.count(1 << 30))
        self.llm = LLM(str(folder), **settings_for(setup, job))
        self.engine = self.llm.llm_engine
        (self.model,) = self.llm.apply_model(lambda model: model)
        if type(self.model).__module__.startswith("dsa_compile") != job.ours:
            raise RuntimeError(f"{job.engine} loaded {type(self.model)}: is dsa_compile installed beside vLLM?")

    def facts(self) -> dict[str, Any]:
        found = [] if self.ours else collect_layer_backends(self.model)
        backends = (" ".join([each.kind, each.backend, *map("=".join, each.details)]) for each in found)
        return {"vllm": vllm.__version__, "backends": list(backends)}

    @staticmethod
    def _greedy(new: int, **more: Any) -> SamplingParams:
        return SamplingParams(max_tokens=new, temperature=0, ignore_eos=True, detokenize=False, **more)

    def scores(self, prompt: Prompt, new: int) -> dict[str, list[Any]]:
        sampling = self._greedy(new, prompt_logprobs=0, logprobs=0)  # such a request does not read the prefix cache
        (done,) = self.llm.generate([{"prompt_token_ids": prompt}], sampling, use_tqdm=False)
        answer = done.outputs[0]
        return {
            "prompt": [round(found[t].logprob, 4) for t, found in zip(prompt[1:], done.prompt_logprobs[1:])],
            "answer": [round(found[t].logprob, 4) for t, found in zip(answer.token_ids, answer.logprobs)],
            "tokens": list(answer.token_ids),
        }

    def add(self, prompt: Prompt, new: int) -> str:
        name, sampling = next(self.ids), self._greedy(new, output_kind=RequestOutputKind.DELTA)
        self.engine.add_request(name, {"prompt_token_ids": prompt}, sampling)
        return name

    def start_all(self, prompts: list[Prompt], new: int) -> None:
        """One more long prompt keeps every step full, since a step of another size may need kernels of its own."""
        waiting = {self.add(prompt, new) for prompt in prompts}
        length = min(4 * self.step_tokens, self.setup.sizes.max_model_len - 1)
        filler = [self.add(self.prompt(int(next(self.ids)), length), 1)] if len(prompts) > 1 else []
        while waiting:
            waiting -= self.step().keys()
        self.engine.abort_request(filler)

    @property
    def busy(self) -> bool:
        return self.engine.has_unfinished_requests()

    def step(self) -> dict[str, int]:
        """How many tokens each request got. vLLM keeps one step queued, so they come from the step before."""
        return {output.request_id: len(output.outputs[0].token_ids) for output in self.engine.step()}

    def abort_all(self) -> None:
        self.engine.abort_request(list(self.engine.output_processor.request_states), internal=True)
        for _ in range(3):  # lets a queued step end, and frees its pages
            self.engine.step()
