"""Which requests run. They start in order when their pages are free, and leave the batch when they finish.

The host looks only between bursts of steps. Ranks take the same steps on the same number of rows throughout.
"""

import collections
import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from ..backends.registry import TABLE
from ..backends.targets import target_of
from ..compiler.hooks import has_hooks
from ..formats.errors import DsaError
from ..model.caches import Rows, declared, leaves
from ..model.checkpoints.build import free_memory
from ..model.protocol import Model, device_of, dtype_of, end_tokens, peers_of, ranks_of
from ..model.ranks import Ranks
from .caches import allocate_caches, cache_bytes
from .cuda_graphs import graphed
from .paging import Paging
from .picks import NO_REQUEST, DecodePicks, PickLog, PrefillPicks
from .runner import Runner
from .sampling import Draw, key_of
from .session import Session
from .settings import Settings

STEPS_BETWEEN_CHECKS = 8  # how many captured steps are queued before the host looks for finished requests
FEWEST_CAPTURED = 8  # rows: a smaller step would save less than its capture costs
MEMORY_SHARE = 0.8  # of what is free; the rest is for prefill's activations and for CUDA graphs
BYTES_PER_LOGIT = 48  # while sampling
MOST_PICKED_EXPERTS = 8


@dataclass(eq=False)
class Request:
    number: int  # among all the prompts, from 0
    prompt: Sequence[int]
    key: int = 0
    pages: dict[str, list[int]] = field(default_factory=dict)  # in each table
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


def captures(model: Model) -> bool:
    """Reference kernels are far faster when they may read values back to the host, so their steps are not captured.

    Nor are those of a model with hooks, whose Python a replay would not run.
    """
    return bool(TABLE.get(target_of(device_of(model)))) and dtype_of(model).itemsize == 2 and not has_hooks(model)


def _most(ranks: Ranks, device: torch.device, *values: int) -> Sequence[int]:
    return values if ranks.size == 1 else ranks.gather(torch.tensor([values], device=device)).amax(0).tolist()


def _gathered(model: Model, context: int) -> int:
    """A rough bound on how many values of cached rows or of experts' weights plain code gathers for each token."""
    widest = max((d.width for d in leaves(declared(model)) if isinstance(d, Rows)), default=0)
    stacks = [min(len(p), MOST_PICKED_EXPERTS) * p[0].numel() for p in model.parameters() if p.ndim == 3]
    return max([3 * context * widest, *(3 * size for size in stacks)])


def _default_chunk(device: torch.device, gathered: int) -> int:
    if gathered:
        return max(2, min(1024, (1 << 28) // gathered))
    return 4096 if device.type == "cuda" else 1024


class Scheduler:
    def __init__(
        self, model: Model, prompts: Sequence[Sequence[int]], settings: Settings, watcher: Watcher, log: PickLog | None
    ) -> None:
        self.model, self.settings, self.watcher, self.log = model, settings, watcher, log
        self.captured = captures(model)
        self.burst = STEPS_BETWEEN_CHECKS if self.captured else 1
        self.device, self.peers = device_of(model), peers_of(model)
        seeds = settings.seeds(len(prompts))
        self.requests = [
            Request(number, prompts[number], key_of(seeds[number], prompts[number]) if seeds else row)
            for row, number in enumerate(range(self.peers.rank, len(prompts), self.peers.size))
        ]
        self.longest = max(map(settings.room, prompts))
        gathered = 0 if settings.backend == "dsa" else _gathered(model, self.longest)
        self.chunk = settings.prefill_chunk or _default_chunk(self.device, gathered)
        self.paging = Paging(model, settings.page_size, self.chunk, settings.mtp)
        # Each table's last page takes the writes of the rows that hold no request.
        self.scratch, self.room, all_fit = self._fit(gathered)
        # Drawing for the whole first batch keeps the others' samples as they are when a request leaves.
        crowd = -(-len(prompts) // self.peers.size) if all_fit else 0
        self.draw = Draw(settings.top_k, settings.top_p, seeds is not None, crowd)
        pages = {name: count + 1 for name, count in self.scratch.items()}
        caches = allocate_caches(model, pages, kv_cache=settings.kv_cache, page_size=settings.page_size)
        self.runner = Runner(model, caches, backend=settings.backend, options=settings.options)
        self.waiting = collections.deque(self.requests)
        self.free = {name: collections.deque(range(count)) for name, count in self.scratch.items()}
        self.running: dict[Request, tuple[Session, int]] = {}
        self.first_size = 0
        self.steps: dict[int, tuple[Session, Callable[[], None]]] = {}
        self.failed = 0  # a prompt whose logits are not finite, from 1

    def _pages(self, request: Request) -> dict[str, int]:
        return self.paging.pages(self.settings.room(request.prompt))

    def _fit(self, gathered: int) -> tuple[dict[str, int], int, bool]:
        """How many pages of each table and how many requests there is memory for, and whether that is all of them."""
        model, settings, count = self.model, self.settings, len(self.requests)
        each = [self._pages(request) for request in self.requests]
        pages = {name: sum(own[name] for own in each) for name in self.paging.kinds}
        per_token = 4 * gathered + BYTES_PER_LOGIT * model.config.vocab_size + 8 * self.longest
        if self.log:  # a burst's picks, and a step's on their way
            per_token += 4 * (self.burst + 3) * (self.log.recorded_width + self.log.followed_width)
        needed = cache_bytes(model, pages, target_of(self.device), settings.kv_cache, settings.page_size)
        needed += count * (settings.mtp + 1) * per_token
        free = -_most(ranks_of(model), self.device, -free_memory(self.device))[0]
        sharing = ranks_of(model).size * self.peers.size if self.device.type == "cpu" else 1
        share = MEMORY_SHARE * free / sharing / max(1, needed)
        if share >= 1:
            return pages, count, True
        least = self.paging.pages(self.longest)
        pages = {name: max(least[name], int(total * share)) for name, total in pages.items()}
        return pages, max(1, int(count * share)), False

    def _session(self, size: int) -> Session:
        new, temperature = self.settings.max_new_tokens, self.settings.temperature
        return Session(self.runner, self.paging, size, self.longest, new, temperature, self.draw)

    def _collect(self, session: Session, requests: Sequence[Request]) -> None:
        """Bring the new tokens of a session's first rows to the host, and free the pages of those that have ended."""
        ends = () if self.settings.ignore_eos else end_tokens(self.model.config)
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
                for name, pages in request.pages.items():
                    self.free[name] += pages
                del self.running[request]
        if failed := _most(self.peers, self.device, self.failed)[0]:
            narrow = dtype_of(self.model) == torch.float16
            cause = "float16 overflows at 65504, so try bfloat16" if narrow else "a weight may be NaN, or far too large"
            raise DsaError(f"the logits for prompt {failed} are not finite (NaN or infinite): {cause}")
        self.watcher.update(self.requests)

    def _admit(self) -> None:
        new: list[Request] = []
        while self.waiting and len(self.running) + len(new) < self.room:
            pages = self._pages(self.waiting[0])
            if any(count > len(self.free[name]) for name, count in pages.items()):
                break
            new.append(self.waiting.popleft())
            new[-1].pages = {name: [self.free[name].popleft() for _ in range(count)] for name, count in pages.items()}
        if not (size := _most(self.peers, self.device, len(new))[0]):
            return
        filler = Request(NO_REQUEST, [0], pages={name: [page] for name, page in self.scratch.items()})
        session, rows = self._session(size), new + [filler] * (size - len(new))
        session.picks = PrefillPicks(self.log, [request.number for request in rows]) if self.log else None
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

    def _exchanging_picks(self, session: Session) -> contextlib.AbstractContextManager[None]:
        if not isinstance(session.picks, DecodePicks):
            return contextlib.nullcontext()
        return session.picks.burst([(r.number, len(r.prompt) + len(r.tokens) - 1) for r in self.running])

    def _decode(self, count: int, missing: int) -> None:
        if (size := self._size(count)) not in self.steps:
            session = self._session(size)
            session.picks = DecodePicks(self.log, size, self.burst * (self.settings.mtp + 1)) if self.log else None
            kept = self.steps if self.captured else {}
            self.steps = kept | {size: (session, graphed(session.decode) if self.captured else session.decode)}
        session, step = self.steps[size]
        rows = [(session, row) for row in range(len(self.running))]
        if rows != list(self.running.values()) or len(rows) < size:  # a row left behind must not write to freed pages
            session.take(list(self.running.values()), self.scratch)
            self.running = dict(zip(self.running, rows))
        with self._exchanging_picks(session):
            for _ in range(min(-(-missing // (self.settings.mtp + 1)), self.burst)):
                step()
        self._collect(session, list(self.running))

    def run(self) -> list[Request]:
        """Finish this rank's requests."""
        while True:
            self._admit()
            missing = max((self.settings.max_new_tokens - len(request.tokens) for request in self.running), default=0)
            counts = len(self.running), missing, len(self.waiting)
            running, missing, waiting = _most(self.peers, self.device, *counts)
            if running:
                self._decode(running, missing)
            elif not waiting:
                return self.requests
