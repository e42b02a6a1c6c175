"""Which requests run. They start in order when their pages are free, and leave the batch when they finish.

The host looks only between bursts of steps. Ranks take the same steps on the same number of rows throughout.
"""

import collections
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from ..backends.registry import TABLE
from ..backends.targets import target_of
from ..compiler.hooks import has_hooks
from ..formats.errors import DsaError
from ..model.checkpoints.build import free_memory
from ..model.families.deepseek.transformer import CausalLM
from ..model.ranks import Ranks
from .caches import allocate_caches, cache_bytes
from .runner import Runner, graphed
from .sampling import Draw, key_of
from .session import Session
from .settings import Settings

STEPS_BETWEEN_CHECKS = 8  # how many captured steps are queued before the host looks for finished requests
FEWEST_CAPTURED = 8  # rows: a smaller step would save less than its capture costs
MEMORY_SHARE = 0.8  # of what is free; the rest is for prefill's activations and for CUDA graphs
BYTES_PER_LOGIT = 48  # while sampling


@dataclass(eq=False)
class Request:
    number: int  # among all the prompts, from 0
    prompt: Sequence[int]
    key: int = 0
    pages: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    prompt_logprobs: list[float] = field(default_factory=list)
    tally: Sequence[int] = (0, 0)
    done: bool = False


class Watcher:
    """What a caller adds to the loop. On a parallel model, ranks that share a request must stop it alike."""

    def stop(self, tokens: Sequence[int], seen: int) -> int | None:
        """How many of a request's tokens to keep, if it should end. The first `seen` did not end it."""
        return None

    def update(self, requests: Sequence[Request]) -> None:
        """This rank's requests, each time the host has looked."""


def captures(model: CausalLM) -> bool:
    """Reference kernels are far faster when they may read values back to the host, so their steps are not captured.

    Nor are those of a model with hooks, whose Python a replay would not run.
    """
    return bool(TABLE.get(target_of(model.device))) and model.dtype.itemsize == 2 and not has_hooks(model)


def _most(ranks: Ranks, device: torch.device, *values: int) -> Sequence[int]:
    return values if ranks.size == 1 else ranks.gather(torch.tensor([values], device=device)).amax(0).tolist()


def _gathered(model: CausalLM, context: int) -> int:
    """How many values of keys or of expert weights the plain code gathers for each token."""
    config = model.config
    keys = context * (config.index_head_dim + 3 * config.index_n_heads) + 3 * config.index_topk * config.kv_lora_rank
    keys = keys if config.is_sparse else 3 * context * (config.kv_lora_rank + config.num_attention_heads)
    return max(keys, 6 * config.num_experts_per_tok * config.moe_intermediate_size * config.hidden_size)


class Scheduler:
    def __init__(self, model: CausalLM, prompts: Sequence[Sequence[int]], settings: Settings, watcher: Watcher) -> None:
        self.model, self.settings, self.watcher = model, settings, watcher
        peers, seeds = model.peers, settings.seeds(len(prompts))
        self.requests = [
            Request(number, prompts[number], key_of(seeds[number], prompts[number]) if seeds else row)
            for row, number in enumerate(range(peers.rank, len(prompts), peers.size))
        ]
        self.width = max(map(settings.pages, prompts))
        gathered = 0 if settings.backend == "dsa" else _gathered(model, self.width * settings.page_size)
        longest = (
            max(2, min(1024, (1 << 28) // gathered)) if gathered else 4096 if model.device.type == "cuda" else 1024
        )
        self.chunk = settings.prefill_chunk or longest
        self.scratch, self.room, all_fit = self._fit(gathered)
        # Drawing for the whole first batch keeps the others' samples as they are when a request leaves.
        crowd = -(-len(prompts) // peers.size) if all_fit else 0
        self.draw = Draw(settings.top_k, settings.top_p, seeds is not None, crowd)
        caches = allocate_caches(model, self.scratch + 1, kv_cache=settings.kv_cache, page_size=settings.page_size)
        self.runner = Runner(model, caches, backend=settings.backend, options=settings.options)
        self.waiting, self.free = collections.deque(self.requests), collections.deque(range(self.scratch))
        self.running: dict[Request, tuple[Session, int]] = {}
        self.captured, self.first_size = captures(model), 0
        self.steps: dict[int, tuple[Session, Callable[[], None]]] = {}
        self.failed = 0  # a prompt whose logits are not finite, from 1

    def _fit(self, gathered: int) -> tuple[int, int, bool]:
        """How many pages and requests there is memory for, and whether that is all of them."""
        model, settings, count = self.model, self.settings, len(self.requests)
        pages = sum(settings.pages(request.prompt) for request in self.requests)
        per_token = 4 * gathered + BYTES_PER_LOGIT * model.config.vocab_size + 8 * self.width * settings.page_size
        needed = cache_bytes(model, pages, target_of(model.device), settings.kv_cache, settings.page_size)
        needed += count * (settings.mtp + 1) * per_token
        free = -_most(model.ranks, model.device, -free_memory(model.device))[0]
        sharing = model.ranks.size * model.peers.size if model.device.type == "cpu" else 1
        share = MEMORY_SHARE * free / sharing / max(1, needed)
        if share >= 1:
            return pages, count, True
        return max(self.width, int(pages * share)), max(1, int(count * share)), False

    def _session(self, size: int) -> Session:
        settings = self.settings
        pages = [self.width] + [1] * (size - 1)
        return Session(self.runner, pages, settings.max_new_tokens, settings.mtp, settings.temperature, self.draw)

    def _collect(self, session: Session, requests: Sequence[Request]) -> None:
        """Bring the new tokens of a session's first rows to the host, and free the pages of those that have ended."""
        ends = () if self.settings.ignore_eos else self.model.config.eos_token_ids
        for request, (tokens, logprobs, tally) in zip(requests, session.news([len(r.tokens) for r in requests])):
            seen, request.tally = len(request.tokens), tally
            request.tokens += tokens
            request.logprobs += logprobs
            limits = [seen + i + 1 for i, token in enumerate(tokens) if token in ends]
            length = min(
                [self.settings.max_new_tokens, *limits, *filter(None, [self.watcher.stop(request.tokens, seen)])]
            )
            del request.tokens[length:], request.logprobs[length:]
            if not math.isfinite(sum(request.logprobs[seen:]) + (0 if seen else sum(request.prompt_logprobs))):
                self.failed = self.failed or request.number + 1
            if len(request.tokens) == length:
                request.done = True
                self.free += request.pages
                del self.running[request]
        if failed := _most(self.model.peers, self.model.device, self.failed)[0]:
            narrow = self.model.dtype == torch.float16
            cause = "float16 overflows at 65504, so try bfloat16" if narrow else "a weight may be NaN, or far too large"
            raise DsaError(f"the logits for prompt {failed} are not finite (NaN or infinite): {cause}")
        self.watcher.update(self.requests)

    def _admit(self) -> None:
        new: list[Request] = []
        while self.waiting and len(self.running) + len(new) < self.room:
            if (pages := self.settings.pages(self.waiting[0].prompt)) > len(self.free):
                break
            new.append(self.waiting.popleft())
            new[-1].pages = [self.free.popleft() for _ in range(pages)]
        if not (size := _most(self.model.peers, self.model.device, len(new))[0]):
            return
        session, rows = self._session(size), new + [Request(-1, [0], pages=[self.scratch])] * (size - len(new))
        session.place([request.pages for request in rows])
        session.keys.copy_(torch.tensor([request.key for request in rows]))
        scores = session.prefill([request.prompt for request in rows], self.chunk, self.settings.prompt_logprobs)
        for row, request in enumerate(new):
            request.prompt_logprobs, self.running[request] = scores[row], (session, row)
        self.first_size = self.first_size or size
        self._collect(session, new)

    def _size(self, count: int) -> int:
        """Rows for `count` requests. Each captured size costs a capture, and a single row is compiled apart."""
        if self.captured:
            rounded = max(FEWEST_CAPTURED, 1 << (count - 1).bit_length())
            return min(rounded, self.first_size) if count <= self.first_size else rounded
        return count if self.settings.backend == "eager" else max(count, min(2, self.first_size))

    def _decode(self, count: int, missing: int) -> None:
        if (size := self._size(count)) not in self.steps:
            session = self._session(size)
            kept = self.steps if self.captured else {}
            self.steps = kept | {size: (session, graphed(session.decode) if self.captured else session.decode)}
        session, step = self.steps[size]
        rows = [(session, row) for row in range(len(self.running))]
        if rows != list(self.running.values()) or len(rows) < size:  # a row left behind must not write to freed pages
            session.take(list(self.running.values()), self.scratch)
            self.running = dict(zip(self.running, rows))
        for _ in range(min(-(-missing // (self.settings.mtp + 1)), STEPS_BETWEEN_CHECKS if self.captured else 1)):
            step()
        self._collect(session, list(self.running))

    def run(self) -> list[Request]:
        """Finish this rank's requests."""
        while True:
            self._admit()
            missing = max((self.settings.max_new_tokens - len(request.tokens) for request in self.running), default=0)
            counts = len(self.running), missing, len(self.waiting)
            running, missing, waiting = _most(self.model.peers, self.model.device, *counts)
            if running:
                self._decode(running, missing)
            elif not waiting:
                return self.requests
