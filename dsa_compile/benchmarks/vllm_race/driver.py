"""A vLLM engine in this process, driven one step at a time."""

import itertools
from pathlib import Path
from typing import Any

import torch
from vllm import LLM, SamplingParams
from vllm.sampling_params import RequestOutputKind

from . import on_cpu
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


class Driver:
    def __init__(self, folder: Path, setup: Setup | GivenCheckpoint, job: Job) -> None:
        """Every setting that is not named here, those of CUDA graphs included, is the engine's default."""
        self.setup, self.ours, self.ids = setup, job.ours, map(str, itertools.count(1 << 30))
        sizes, cache = setup.sizes, job.engine.split("-")[1]
        self.step_tokens = step_tokens = job.step_tokens or sizes.max_num_batched_tokens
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
            model_loader_extra_config={"weights": "mxfp8"} if job.engine.endswith("mxfp8") else {},
            **{} if torch.cuda.is_available() else on_cpu.SETTINGS,
        )
        self.engine = self.llm.llm_engine
        (self.model,) = self.llm.apply_model(lambda model: model)
        if type(self.model).__module__.startswith("dsa_compile") != job.ours:
            raise RuntimeError(f"{job.engine} loaded {type(self.model)}: is dsa_compile installed beside vLLM?")

    def prompt(self, seed: int, length: int) -> dict[str, Any]:
        """With the same seed, a shorter prompt is the beginning of a longer one."""
        generator, count = torch.Generator().manual_seed(seed), self.setup.vocab_size
        return {"prompt_token_ids": torch.randint(2, count, (length,), generator=generator).tolist()}

    @staticmethod
    def _greedy(new: int, **more: Any) -> SamplingParams:
        return SamplingParams(max_tokens=new, temperature=0, ignore_eos=True, detokenize=False, **more)

    def generate(self, prompts: list[dict[str, Any]], new: int, **more: Any) -> list[Any]:
        return self.llm.generate(prompts, self._greedy(new, **more), use_tqdm=False)

    def add(self, prompt: dict[str, Any], new: int) -> str:
        name = next(self.ids)
        self.engine.add_request(name, prompt, self._greedy(new, output_kind=RequestOutputKind.DELTA))
        return name

    @property
    def busy(self) -> bool:
        return self.engine.has_unfinished_requests()

    def step(self) -> dict[str, int]:
        """How many tokens each request got. vLLM keeps one step queued, so they come from the step before."""
        return {output.request_id: len(output.outputs[0].token_ids) for output in self.engine.step()}

    def abort_all(self) -> None:
        """Also after a case has failed, so that the next one finds the engine idle."""
        self.engine.abort_request(list(self.engine.output_processor.request_states), internal=True)
        for _ in range(3):  # lets a queued step end, and frees its pages
            self.engine.step()
