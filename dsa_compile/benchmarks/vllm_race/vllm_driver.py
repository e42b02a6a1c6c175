"""A vLLM engine in this process, driven one step at a time."""

import itertools
from pathlib import Path
from typing import Any

import torch
import vllm
from vllm import LLM, SamplingParams
from vllm.sampling_params import RequestOutputKind

from . import on_cpu
from .driver import Driver, Prompt
from .engines import ENGINES
from .setups import DRAFTS, GivenCheckpoint, Job, Setup

GIVEN_CACHE_BYTES = 8 << 30  # for a checkpoint of any architecture


def _cache_bytes(setup: Setup | GivenCheckpoint, job: Job, cache: str) -> int:
    """Room for the largest decode case with its answers, and for one request of `max_model_len`, as vLLM demands."""
    if isinstance(setup, GivenCheckpoint):
        return GIVEN_CACHE_BYTES if torch.cuda.is_available() else 64 << 20
    config, sizes = setup.config, setup.sizes
    held = (case.requests * (case.tokens + 256) for case in job.cases if case.kind in ("decode", "speculative"))
    tokens = max(sizes.max_model_len * (1.1 if job.speculative else 2), *held, 0)
    latent = config.kv_lora_rank * (33 / 32 if cache == "fp8" else 2) + 2 * config.qk_rope_head_dim
    keys = config.index_head_dim + 4 if torch.cuda.is_available() else 2 * config.index_head_dim
    return int(tokens * (setup.layers + job.speculative) * (latent + keys))


class VllmDriver(Driver):
    def __init__(self, folder: Path, setup: Setup | GivenCheckpoint, job: Job) -> None:
        """Every setting that is not named here, those of CUDA graphs included, is the engine's default."""
        super().__init__(folder, setup, job)
        self.ids = map(str, itertools.count(1 << 30))
        sizes, step_tokens = setup.sizes, self.step_tokens
        cache, weights = ENGINES[job.engine].cache, ENGINES[job.engine].weights
        is_dummy = isinstance(setup, GivenCheckpoint) and not setup.has_weights
        self.llm = LLM(
            str(folder),
            additional_config={"dsa": {"model_class": job.model_class}} if job.ours else {},
            load_format="dummy" if is_dummy else "auto",
            skip_tokenizer_init=True,
            kv_cache_dtype=cache,
            max_model_len=sizes.max_model_len,
            max_num_seqs=min(sizes.max_num_seqs, step_tokens),
            max_num_batched_tokens=step_tokens,
            gpu_memory_utilization=0.02,  # only checked against the free memory, once the cache's size is given
            kv_cache_memory_bytes=_cache_bytes(setup, job, cache),
            speculative_config={"method": "mtp", "num_speculative_tokens": DRAFTS} if job.speculative else None,
            model_loader_extra_config={"weights": weights} if weights else {},
            **{} if torch.cuda.is_available() else on_cpu.SETTINGS,
        )
        self.engine = self.llm.llm_engine
        (self.model,) = self.llm.apply_model(lambda model: model)
        if type(self.model).__module__.startswith("dsa_compile") != job.ours:
            raise RuntimeError(f"{job.engine} loaded {type(self.model)}: is dsa_compile installed beside vLLM?")

    def facts(self) -> dict[str, Any]:
        return {"vllm": vllm.__version__}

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
