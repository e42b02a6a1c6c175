"""Generate for a batch of prompts: chunked prefill, then decode steps that never wait for the host."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends.table import TABLE
from ..backends.targets import target_of
from ..formats.errors import DsaError
from ..model.attention import Batch
from ..model.config import Config
from ..model.ranks import Ranks
from ..model.transformer import CausalLM
from .caches import PAGE_SIZE, allocate_caches
from .runner import Runner, graphed

STEPS_BETWEEN_CHECKS = 8  # on a GPU, how many steps are queued before the host looks for finished requests


@dataclass(frozen=True)
class Generation:
    """Each prompt's new tokens and their log-probabilities. `acceptance_rate` is the share of drafts that held."""

    tokens: list[list[int]]
    logprobs: list[list[float]]
    acceptance_rate: float | None = None


def check_request(config: Config, prompts: Sequence[Sequence[int]], new: int, mtp: int, temperature: float) -> None:
    if not prompts:
        raise DsaError("there is no prompt")
    if new < 1 or mtp < 0 or not temperature >= 0:
        raise DsaError(
            f"max_new_tokens {new} must be positive, and mtp {mtp} and temperature {temperature} not negative"
        )
    if mtp and temperature:
        raise DsaError("multi-token prediction is greedy, so it takes no temperature")
    for number, prompt in enumerate(prompts, 1):
        if len(prompt) == 0:
            raise DsaError(f"prompt {number} is empty")
        if (bad := next((t for t in prompt if not 0 <= t < config.vocab_size), None)) is not None:
            raise DsaError(f"token id {bad} in prompt {number} is out of range: the vocabulary has {config.vocab_size}")
        if len(prompt) + new > config.max_position_embeddings:
            raise DsaError(
                f"prompt {number} has {len(prompt)} tokens, which with {new} new ones is past the model's limit of "
                f"{config.max_position_embeddings} (max_position_embeddings)"
            )


def pages_for(prompts: Sequence[Sequence[int]], new: int, mtp: int, page_size: int) -> list[int]:
    """A finished request keeps verifying and drafting in place, so its drafts need room too."""
    return [-(-(len(prompt) + new + 3 * mtp) // max(1, page_size)) for prompt in prompts]


def own_prompts(prompts: Sequence[Sequence[int]], peers: Ranks) -> list[Sequence[int]]:
    """Deal the prompts out in turn. Every peer gets as many, with a filler of one token where they run out."""
    return [*prompts, *[[0]] * (-len(prompts) % peers.size)][peers.rank :: peers.size]


def _chunk_size(model: CausalLM, backend: str, context: int) -> int:
    if backend == "dsa":
        return 4096 if model.device.type == "cuda" else 1024
    config = model.config  # the plain code gathers keys and expert weights for each token
    keys = context * (config.index_head_dim + 3 * config.index_n_heads) + 3 * config.index_topk * config.kv_lora_rank
    experts = 6 * config.num_experts_per_tok * config.moe_intermediate_size * config.hidden_size
    return max(2, min(1024, (1 << 28) // max(keys, experts)))


class Session:
    """The state of a batch of requests, all of it on the device."""

    def __init__(self, runner: Runner, pages: list[int], new: int, drafts: int, temperature: float) -> None:
        self.runner, self.new, self.depth, self.temperature = runner, new, drafts, temperature
        self.page_size, count = runner.caches[0].latent.layout.page_size, len(pages)
        firsts = itertools.accumulate(pages, initial=0)
        with torch.device(runner.model.device):
            rows = [[first + min(i, n - 1) for i in range(max(pages))] for first, n in zip(firsts, pages)]
            self.table = torch.tensor(rows, dtype=torch.int32)
            self.requests, self.offsets = torch.arange(count), torch.arange(drafts + 1)
            self.pending = torch.zeros(count, drafts + 1, dtype=torch.int64)  # the last token, then the drafts
            self.position = torch.zeros(count, dtype=torch.int64)  # of the last token
            self.produced = torch.zeros(count, dtype=torch.int64)
            self.tokens = torch.zeros(count, new + 2 * drafts + 1, dtype=torch.int64)
            self.logprobs = torch.zeros(count, new + 2 * drafts + 1)
            self.tally = torch.zeros(count, 2, dtype=torch.int64)  # drafts accepted, drafts made

    def batch(self, positions: Tensor, requests: Tensor) -> Batch:
        pages = self.table[requests, positions // self.page_size].long()
        return Batch(positions, requests, pages * self.page_size + positions % self.page_size, self.table)

    def choose(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        logprobs = self.runner.model.logits(hidden).float().log_softmax(-1)
        noise = torch.empty_like(logprobs).exponential_().log() if self.temperature else None
        tokens = (logprobs if noise is None else logprobs / self.temperature - noise).argmax(-1)
        if self.temperature:  # ranks that share a request must go on from one draw
            tokens = self.runner.model.ranks.gather(tokens)[: len(tokens)]
        return tokens, logprobs.gather(1, tokens[:, None])[:, 0]

    def draft(self, hidden: Tensor, topk: Tensor) -> None:
        """Fill in the drafts, from the drafter's state at the position before each request's last token."""
        reuse = topk if self.runner.model.config.index_share_for_mtp_iteration else None
        for i in range(1, self.depth + 1):
            self.pending[:, i] = self.runner.model.logits(hidden).argmax(-1)
            if i < self.depth:
                batch = self.batch(self.position + i - 1, self.requests)
                hidden, _ = self.runner._draft(self.pending[:, i], hidden, reuse, batch)

    def prefill(self, prompts: Sequence[Sequence[int]], chunk: int) -> None:
        device, lengths = self.table.device, [len(prompt) for prompt in prompts]
        tokens = torch.tensor([token for prompt in prompts for token in prompt], device=device)
        positions = torch.cat([torch.arange(n) for n in lengths]).to(device)
        requests = torch.arange(len(prompts)).repeat_interleave(torch.tensor(lengths)).to(device)
        ends, states = list(itertools.accumulate(lengths)), []
        # Peers take the same steps with the same numbers of tokens, so those with less to do run padding.
        padding = 0, int(self.runner.model.peers.gather(tokens.new_tensor([len(tokens)])).max()) - len(tokens)
        slots = F.pad(self.batch(positions, requests).slots, padding, value=-1)
        tokens, positions, requests = (F.pad(t, padding) for t in (tokens, positions, requests))
        for start in range(0, len(tokens), chunk):
            part = slice(start, start + chunk)
            batch = Batch(positions[part].clone(), requests[part].clone(), slots[part].clone(), self.table)
            hidden = self.runner.hidden(tokens[part], batch)
            last = [end - 1 - start for end in ends if start < end <= start + chunk]
            following = tokens.roll(-1)[part]
            if last:
                following[last], self.logprobs[batch.requests[last], 0] = self.choose(hidden[last])
                self.tokens[batch.requests[last], 0] = following[last]
            if self.depth:
                states.append([state[last] for state in self.runner._draft(following, hidden, None, batch)])
        self.pending[:, 0] = self.tokens[:, 0]
        self.position.copy_(torch.tensor(lengths))
        self.produced += 1
        if self.depth:
            self.draft(*map(torch.cat, zip(*states)))

    def decode(self) -> None:
        """Run the last token and its drafts, and keep the model's own choices as far as the drafts agree with them."""
        width = self.depth + 1
        batch = self.batch((self.position[:, None] + self.offsets).flatten(), self.requests.repeat_interleave(width))
        hidden = self.runner.hidden(self.pending.flatten(), batch)
        chosen, logprobs = (t.view(-1, width) for t in self.choose(hidden))
        self.tokens.scatter_(1, self.produced[:, None] + self.offsets, chosen)
        self.logprobs.scatter_(1, self.produced[:, None] + self.offsets, logprobs)
        active = self.produced < self.new
        accepted = (self.pending[:, 1:] == chosen[:, :-1]).cumprod(1).sum(1) * active
        self.position += accepted + active
        self.produced += accepted + active
        self.pending[:, 0] = torch.where(active, chosen[self.requests, accepted], self.pending[:, 0])
        if self.depth:
            self.tally += torch.stack([accepted, active * self.depth], 1)
            states = self.runner._draft(chosen.flatten(), hidden, None, batch)
            self.draft(*(state[self.requests * width + accepted] for state in states))

    def read(self, state: Tensor) -> list[Any]:
        """Some state as lists, with every peer's requests in the order in which they were dealt out."""
        peers = self.runner.model.peers
        return peers.gather(state[None]).transpose(0, 1).flatten(0, 1).tolist()

    def progress(self, count: int, stops: Sequence[int]) -> list[tuple[int, int]]:
        """For the first `count` requests: how many tokens each has, and how many it will keep as far as is known."""
        found = []
        for row, produced in zip(self.read(self.tokens), self.read(self.produced)[:count]):
            length = next((i + 1 for i, token in enumerate(row[: min(produced, self.new)]) if token in stops), self.new)
            found.append((produced, length))
        return found


@torch.no_grad()
def generate(
    model: CausalLM,
    prompts: Sequence[Sequence[int]],
    *,
    max_new_tokens: int = 32,
    ignore_eos: bool = False,
    temperature: float = 0.0,
    mtp: int = 0,
    backend: str = "dsa",
    options: Mapping[str, Any] | None = None,
    kv_cache: str = "auto",
    page_size: int = PAGE_SIZE,
    prefill_chunk: int | None = None,
) -> Generation:
    """Continue each prompt, greedily unless there is a `temperature`. `mtp` is the number of tokens to draft.

    On a parallel model, every rank makes the same call and gets the same result.
    """
    check_request(model.config, prompts, max_new_tokens, mtp, temperature)
    if mtp and model.mtp is None:
        raise DsaError("mtp needs the multi-token prediction layer: load the model with mtp=True")
    if prefill_chunk is not None and prefill_chunk < 1:
        raise DsaError(f"prefill_chunk must be positive, got {prefill_chunk}")
    own = own_prompts(prompts, model.peers)
    pages = pages_for(own, max_new_tokens, mtp, page_size)
    caches = allocate_caches(model, sum(pages), kv_cache=kv_cache, page_size=page_size)
    session = Session(Runner(model, caches, backend=backend, options=options), pages, max_new_tokens, mtp, temperature)
    context = max(pages_for(prompts, max_new_tokens, mtp, page_size)) * page_size
    session.prefill(own, prefill_chunk or _chunk_size(model, backend, context))
    # Reference kernels are far faster when they may read values back to the host, so their steps are not captured.
    capture = bool(TABLE.get(target_of(model.device))) and model.dtype.itemsize == 2
    step = graphed(session.decode) if capture else session.decode
    while True:
        progress = session.progress(len(prompts), () if ignore_eos else model.config.eos_token_ids)
        if (missing := max(length - produced for produced, length in progress)) <= 0:
            break
        for _ in range(min(-(-missing // (mtp + 1)), STEPS_BETWEEN_CHECKS if capture else 1)):
            step()
    tokens, logprobs = (
        [row[:length] for row, (_, length) in zip(session.read(state), progress)]
        for state in (session.tokens, session.logprobs)
    )
    accepted, drafted = map(sum, zip(*session.read(session.tally)[: len(prompts)]))
    return Generation(tokens, logprobs, accepted / drafted if drafted else None)
