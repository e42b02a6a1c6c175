"""One batch of requests on the device: chunked prefill, and a decode step that never waits for the host."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..compiler import progress
from ..compiler.hooks import has_hooks
from ..model.picks import recording
from ..model.protocol import device_of, drafts_blocks, peers_of, ranks_of
from ..ops.batch import PAGED, Batch
from .blocks import lock_of
from .paging import Paging
from .picks import DecodePicks, PrefillPicks
from .runner import Runner
from .sampling import COLDEST, Draw, sample

SCORED_ROWS = 256  # of a prompt's logits at a time


def first_steps(tokens: int, chunk: int, drafts: int, new: int, requests: int, pages: int) -> list[tuple[int, ...]]:
    """The tokens, and the block table's shape, of each step that a batch starts with."""
    sizes = min(tokens, chunk), tokens % chunk, requests * (drafts + 1) * (new > 1)
    return [(size, requests, pages) for size in sizes if size]


class Session:
    """A row for each request. Every tensor is changed in place, so a captured `decode` follows `take`."""

    STATE = ("keys", "pending", "position", "produced", "tokens", "logprobs", "tally")

    def __init__(
        self, runner: Runner, paging: Paging, rows: int, room: int, new: int, temperature: float, draw: Draw
    ) -> None:
        """Each row has `room` for so many tokens, of which `new` are generated. Call `place` before a step."""
        self.runner, self.paging, self.new, self.depth = runner, paging, new, paging.drafts
        self.temperature, self.draw, self.device = temperature, draw, device_of(runner.model)
        self.picks: PrefillPicks | DecodePicks | None = None  # if picks are recorded or followed
        drafts, self.drafts_blocks = paging.drafts, drafts_blocks(runner.model)
        with torch.device(self.device):
            self.tables = {
                name: torch.zeros(rows, paging.columns(name, room), dtype=torch.int32) for name in paging.kinds
            }
            self.requests, self.offsets = torch.arange(rows), torch.arange(drafts + 1)
            self.keys = torch.zeros(rows, dtype=torch.int64)  # of each request's noise
            self.pending = torch.zeros(rows, drafts + 1, dtype=torch.int64)  # the last token, then the drafts
            self.position = torch.zeros(rows, dtype=torch.int64)  # of the last token
            self.produced = torch.zeros(rows, dtype=torch.int64)
            self.tokens = torch.zeros(rows, new + 2 * drafts + 1, dtype=torch.int64)
            self.logprobs = torch.zeros(rows, new + 2 * drafts + 1)
            self.tally = torch.zeros(rows, 2, dtype=torch.int64)  # drafts accepted, drafts made

    def place(self, pages: Sequence[Mapping[str, Sequence[int]]]) -> None:
        """Give each row its pages in each table. They repeat to the table's width, which makes a window's a ring."""
        for name, table in self.tables.items():
            cycles = [itertools.cycle(own[name]) for own in pages]
            table.copy_(torch.tensor([list(itertools.islice(cycle, table.shape[1])) for cycle in cycles]))

    def buffers(self) -> dict[str, Tensor]:
        """All that a request has in its row."""
        return {name: getattr(self, name) for name in self.STATE} | self.tables

    def take(self, rows: Sequence[tuple["Session", int]], scratch: Mapping[str, int]) -> None:
        """Hold these rows, of this session or of others. The rest are finished requests on the `scratch` pages."""
        runs = [(home, [row for _, row in run]) for home, run in itertools.groupby(rows, key=lambda row: row[0])]
        finished = {"produced": self.new, **scratch}
        for name, buffer in self.buffers().items():
            parts = [home.buffers()[name][picks] for home, picks in runs]
            buffer.fill_(finished.get(name, 0))
            if parts:
                buffer[: len(rows)] = torch.cat(parts)

    def batch(self, positions: Tensor, requests: Tensor, real: Tensor | None = None) -> Batch:
        return self.paging.batch(self.tables, positions, requests, real)

    def outputs(
        self, tokens: Tensor, batch: Batch, distances: Tensor | None = None
    ) -> tuple[Tensor, Callable[[Any], Tensor]]:
        """A step of the model: its hidden states, and a function from an index of rows to their logits."""
        if self.picks is None:
            return self.runner._outputs(tokens, batch, distances)
        with lock_of(self.runner.model), self.picks.step(batch):
            return self.runner._outputs(tokens, batch)

    def distribution(self, logits: Tensor) -> Tensor:
        """Log-probabilities. A NaN or +inf among a row's logits makes all of them NaN, which the host finds later."""
        return logits.float().log_softmax(-1)

    def choose(self, logits: Tensor, rows: Tensor | slice, draw: Draw) -> tuple[Tensor, Tensor]:
        logprobs = self.distribution(logits)
        if self.temperature < COLDEST:
            tokens = logprobs.argmax(-1)
        else:
            tokens = sample(logprobs, self.temperature, draw, self.keys[rows], self.produced[rows])
            tokens = ranks_of(self.runner.model).gather(tokens)[: len(tokens)]  # ranks must go on from one draw
        return tokens, logprobs.gather(1, tokens[:, None])[:, 0]

    def draft(self, hidden: Tensor, topk: Tensor) -> None:
        """Fill in the drafts, from the drafter's state at the position before each request's last token."""
        reuse = topk if getattr(self.runner.model.config, "index_share_for_mtp_iteration", False) else None
        for i in range(1, self.depth + 1):
            self.pending[:, i] = self.runner._draft_logits(hidden).argmax(-1)
            if i < self.depth:
                batch = self.batch(self.position + i - 1, self.requests)
                hidden, _ = self.runner._draft(self.pending[:, i], hidden, reuse, batch)

    def draft_block(self) -> None:
        """Fill in the drafts from one step of the drafter, which starts at each request's last token."""
        positions = self.position[:, None] + self.offsets[:-1]
        batch = self.batch(positions.flatten(), self.requests.repeat_interleave(self.depth))
        hidden = self.runner._draft_block(self.pending[:, :-1].flatten(), self.depth, batch)
        logits = self.runner._draft_logits(hidden).unflatten(0, (-1, self.depth))
        for i in range(self.depth):
            self.pending[:, i + 1] = (logits[:, i] + self.runner._draft_bias(self.pending[:, i])).argmax(-1)

    def _precompile(self, tokens: int, chunk: int) -> None:
        """Before a runner's first prefill, get its chunks' kernels and the decode step's built side by side.

        Hooks would take those steps for real ones, and no picks are given for them.
        """
        log = self.picks and self.picks.log
        if self.runner._has_prefilled or has_hooks(self.runner.model) or (log and log.followed):
            return
        self.runner._has_prefilled = True
        with lock_of(self.runner.model), recording(log.recorded.values() if log else ()):
            self.runner._precompile(first_steps(tokens, chunk, self.depth, self.new, *self.tables[PAGED].shape))

    def prefill(self, prompts: Sequence[Sequence[int]], chunk: int, score: bool = False) -> list[list[float]]:
        """With `score`, gives the log-probability of each prompt's tokens after the first."""
        device, lengths = self.device, [len(prompt) for prompt in prompts]
        tokens = torch.tensor([token for prompt in prompts for token in prompt], device=device)
        positions = torch.cat([torch.arange(n) for n in lengths]).to(device)
        requests = torch.arange(len(prompts)).repeat_interleave(torch.tensor(lengths)).to(device)
        ends, states, scores = list(itertools.accumulate(lengths)), [], []
        # Peers take the same steps with the same numbers of tokens, so those with less to do run padding.
        padding = 0, int(peers_of(self.runner.model).gather(tokens.new_tensor([len(tokens)])).max()) - len(tokens)
        real = F.pad(torch.ones_like(tokens, dtype=torch.bool), padding)
        tokens, positions, requests = (F.pad(t, padding) for t in (tokens, positions, requests))
        drafts_by_token = self.depth > 0 and not self.drafts_blocks
        reads_every_state = score or drafts_by_token
        to_the_end = torch.cat([torch.arange(n - 1, -1, -1) for n in lengths])
        self._precompile(len(tokens), chunk)
        for start in range(0, len(tokens), chunk):
            part = slice(start, start + chunk)
            batch = self.batch(positions[part].clone(), requests[part].clone(), real[part])
            with progress.step("running the prompts"):
                hidden, logits_at = self.outputs(tokens[part], batch, None if reads_every_state else to_the_end[part])
            last = [end - 1 - start for end in ends if start < end <= start + chunk]
            following = tokens.roll(-1)[part]
            if last:
                rows = batch.requests[last]
                following[last], self.logprobs[rows, 0] = self.choose(
                    logits_at(last), rows, self.draw._replace(crowd=0)
                )
                self.tokens[rows, 0] = following[last]
            for first in range(0, len(following), SCORED_ROWS) if score else ():
                some = slice(first, first + SCORED_ROWS)
                scores.append(self.distribution(logits_at(some)).gather(1, following[some, None])[:, 0])
            if drafts_by_token:
                states.append([state[last] for state in self.runner._draft(following, hidden, None, batch)])
        self.pending[:, 0] = self.tokens[:, 0]
        self.position.copy_(torch.tensor(lengths))
        self.produced += 1
        if self.depth and self.drafts_blocks:
            self.draft_block()
        elif self.depth:
            self.draft(*map(torch.cat, zip(*states)))
        flat = torch.cat(scores).tolist() if score else []
        return [flat[end - length : end - 1] for end, length in zip(ends, lengths)]

    def decode(self) -> None:
        """Run the last token and its drafts, and keep the model's own choices as far as the drafts agree with them."""
        width = self.depth + 1
        batch = self.batch((self.position[:, None] + self.offsets).flatten(), self.requests.repeat_interleave(width))
        hidden, logits_at = self.outputs(self.pending.flatten(), batch)
        chosen, logprobs = (t.view(-1, width) for t in self.choose(logits_at(slice(None)), slice(None), self.draw))
        self.tokens.scatter_(1, self.produced[:, None] + self.offsets, chosen)
        self.logprobs.scatter_(1, self.produced[:, None] + self.offsets, logprobs)
        active = self.produced < self.new
        accepted = (self.pending[:, 1:] == chosen[:, :-1]).cumprod(1).sum(1) * active
        self.position += accepted + active
        self.produced += accepted + active
        self.pending[:, 0] = torch.where(active, chosen[self.requests, accepted], self.pending[:, 0])
        if self.depth:
            self.tally += torch.stack([accepted, active * self.depth], 1)
        if self.depth and self.drafts_blocks:
            self.draft_block()
        elif self.depth:
            states = self.runner._draft(chosen.flatten(), hidden, None, batch)
            self.draft(*(state[self.requests * width + accepted] for state in states))

    def news(self, seen: Sequence[int]) -> list[tuple[list[int], list[float], list[int]]]:
        """For the first rows: the tokens after those `seen`, their log-probabilities, and the tally of drafts."""
        counts = [min(made, self.new) - old for made, old in zip(self.produced.tolist(), seen)]
        columns = torch.tensor(seen, dtype=torch.int64)[:, None] + torch.arange(max(counts, default=0))
        columns = columns.clamp_max(self.new).to(self.device)
        tokens, logprobs = (state.gather(1, columns).tolist() for state in (self.tokens, self.logprobs))
        return [(t[:n], p[:n], tally) for n, t, p, tally in zip(counts, tokens, logprobs, self.tally.tolist())]
