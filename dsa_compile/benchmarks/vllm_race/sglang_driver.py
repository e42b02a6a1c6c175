"""SGLang's scheduler in this process, driven one turn of its own event loop at a time."""

import itertools
import json
import socket
from array import array
from pathlib import Path
from typing import Any

import sglang
import torch
from sglang.srt.arg_groups.cuda_graph_hook import generate_prefill_cuda_graph_batch_sizes
from sglang.srt.entrypoints.engine import _set_envs_and_config
from sglang.srt.managers import scheduler
from sglang.srt.managers.io_struct import AbortReq, BatchTokenIDOutput, TokenizedGenerateReqInput
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, get_exec, publish
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import PortArgs, ServerArgs

from .driver import Driver, Prompt
from .engines import ENGINES
from .setups import ANSWER, GivenCheckpoint, Job, RaceCase, Setup


class SteppedScheduler(scheduler.Scheduler):
    """It takes requests from a list, and its event loop ends after each turn."""

    arrived: list[Any]

    def ingest_requests(self, stop_at_pause: bool = False) -> list[Any]:
        arrived, self.arrived = self.arrived, []
        self.process_input_requests(arrived)
        self.gracefully_exit = True
        return arrived

    def turn(self) -> None:
        self.gracefully_exit = False
        with self.device_module.StreamContext(self.schedule_stream):
            scheduler.dispatch_event_loop(self)


def _graphs(job: Job, step_tokens: int) -> dict[str, list[int]]:
    """Of the graphs that the engine would capture by default, those that the cases replay."""
    if job.graph_requests is None:
        return {}
    usual = generate_prefill_cuda_graph_batch_sizes(step_tokens)
    prompts = [min(case.tokens, usual[-1]) for case in job.cases if case.kind == "prefill"] or usual[:1]
    sizes = {min(size for size in usual if size >= tokens) for tokens in prompts}
    return {"cuda_graph_bs_decode": job.graph_requests, "cuda_graph_bs_prefill": sorted(sizes)}


def _held_tokens(case: RaceCase, max_len: int) -> int:
    """SGLang admits a request only if the cache has room for its whole answer, drafts included."""
    return 2 * max_len if case.kind == "loaded" else case.requests * (case.tokens + 2 * ANSWER)


def settings_for(setup: Setup | GivenCheckpoint, job: Job) -> dict[str, Any]:
    """The arguments of `ServerArgs`. Every other setting is the engine's default."""
    sizes = setup.sizes
    step_tokens = job.step_tokens or sizes.max_num_batched_tokens
    settings: dict[str, Any] = {
        "device": "cuda" if torch.cuda.is_available() else "cpu",
        "load_format": "dummy" if isinstance(setup, GivenCheckpoint) and not setup.has_weights else "auto",
        "skip_tokenizer_init": True,
        "kv_cache_dtype": "fp8_e4m3" if ENGINES[job.engine].cache == "fp8" else "auto",
        "context_length": sizes.max_model_len,
        "max_running_requests": max(case.requests for case in job.cases),
        "chunked_prefill_size": step_tokens,
        "max_total_tokens": max(_held_tokens(case, sizes.max_model_len) for case in job.cases) + 2 * step_tokens,
        "mem_fraction_static": 0.99,  # only bounds the cache, whose size is given
        "watchdog_timeout": 3600,  # the race pauses this process while it times another
        **_graphs(job, step_tokens),
    }
    if job.speculative:
        drafts = setup.family.drafts
        settings |= {"speculative_algorithm": "EAGLE", "speculative_eagle_topk": 1}
        settings |= {"speculative_num_steps": drafts, "speculative_num_draft_tokens": drafts + 1}
    if job.ours:
        return settings | {"model_loader_extra_config": json.dumps({"model_class": job.model_class})}
    # SGLang runs the shared expert among the routed ones for DeepSeek-V3, and for V3.2 only if it is told to.
    settings["enforce_shared_experts_fusion"] = isinstance(setup, Setup) and setup.config.model_type == "deepseek_v32"
    return settings | dict(job.stock_settings)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class SglangDriver(Driver):
    def __init__(self, folder: Path, setup: Setup | GivenCheckpoint, job: Job) -> None:
        """The steps of SGLang's `Engine` and `run_scheduler_process`, with no process for a tokenizer."""
        super().__init__(folder, setup, job)
        load_plugins()
        args = ServerArgs(model_path=str(folder), nccl_port=_free_port(), **settings_for(setup, job))
        scheduler.configure_logger(args)
        args.resolve_once()
        _set_envs_and_config(args)
        args.check_server_args()
        publish(args, role="scheduler", ranks=SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0))
        self.scheduler = SteppedScheduler(args, PortArgs.init_new(args))
        self.model = self.scheduler.tp_worker.model_runner.model
        if type(self.model).__module__.startswith("dsa_compile") != job.ours:
            raise RuntimeError(f"{job.engine} loaded {type(self.model)}: is dsa_compile installed beside SGLang?")

        self.ids, self.unfinished = map(str, itertools.count(1 << 30)), set[str]()
        self.outputs: list[Any] = []
        channels = self.scheduler.ipc_channels
        for sender in (channels.send_to_detokenizer, channels.send_to_tokenizer):
            sender.send_output = lambda output, *_, **__: self.outputs.append(output)
        self.scheduler.arrived = []
        self.scheduler.run_event_loop()  # sets up its streams, and takes one idle turn

    def facts(self) -> dict[str, Any]:
        kernels = get_exec().kernel
        attention = [f"prefill {kernels.dsa_prefill_backend}", f"decode {kernels.dsa_decode_backend}"]
        return {"sglang": sglang.__version__, "backends": [] if self.ours else attention}

    def _queue(self, prompt: Prompt, new: int, *, scored: bool) -> str:
        sampling = SamplingParams(max_new_tokens=new, temperature=0, ignore_eos=True)
        sampling.normalize(None)
        request = TokenizedGenerateReqInput(
            rid=next(self.ids),
            input_text=None,
            input_ids=array("q", prompt),
            input_embeds=None,
            mm_inputs=None,
            token_type_ids=None,
            sampling_params=sampling,
            return_logprob=scored,
            logprob_start_len=0 if scored else -1,  # from 0, the request does not read the radix cache
            top_logprobs_num=0,
            token_ids_logprob=None,
            stream=True,
        )
        self.scheduler.arrived.append(request)
        self.unfinished.add(request.rid)
        return request.rid

    def add(self, prompt: Prompt, new: int) -> str:
        return self._queue(prompt, new, scored=False)

    @property
    def busy(self) -> bool:
        return bool(self.unfinished)

    def _turn(self) -> list[BatchTokenIDOutput]:
        """SGLang keeps one step queued, so the outputs come from the step before."""
        self.outputs.clear()
        self.scheduler.turn()
        for output in self.outputs:
            reasons = output.finished_reasons if isinstance(output, BatchTokenIDOutput) else [output.finished_reason]
            for reason in reasons:
                if self.unfinished and reason and reason["type"] == "abort":
                    raise RuntimeError(f"SGLang aborted a request: {reason['message']}")
        batches = [output for output in self.outputs if isinstance(output, BatchTokenIDOutput)]
        for batch in batches:
            self.unfinished -= {name for name, reason in zip(batch.rids, batch.finished_reasons) if reason}
        return batches

    def step(self) -> dict[str, int]:
        return {
            name: end - start
            for batch in self._turn()
            for name, (start, end) in zip(batch.rids, itertools.pairwise(batch.output_ids_offsets))
            if end > start
        }

    def scores(self, prompt: Prompt, new: int) -> dict[str, list[Any]]:
        self._queue(prompt, new, scored=True)
        found: dict[str, list[Any]] = {"prompt": [], "answer": [], "tokens": []}
        while self.busy:
            for batch in self._turn():
                found["prompt"] += [round(value, 4) for value in batch.input_token_logprobs_val[0][1:]]
                found["answer"] += [round(value, 4) for value in batch.output_token_logprobs_val[0]]
                found["tokens"] += batch.output_ids_flat
        return found

    def abort_all(self) -> None:
        """Also empty the radix cache, so that all steps of the next case's prompts are full ones."""
        self.unfinished.clear()
        self.scheduler.arrived = [AbortReq(abort_all=True)]
        for _ in range(4):  # lets a queued step end, and frees its pages
            self._turn()
        with torch.inference_mode(), self.scheduler.device_module.StreamContext(self.scheduler.schedule_stream):
            self.scheduler.flush_cache(empty_cache=False)
