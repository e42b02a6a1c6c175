"""Serve the same requests in seeded random ways, and collect each token's logits."""

import random

import torch

from dsa_compile import Batch, Runner, allocate_caches
from dsa_compile.formats.fp8 import cdiv


class Server:
    """An engine that places pages at random, and may share a prefix, pad a step, or run drafts that are rejected."""

    def __init__(self, runner, prompts, page_size, seed):
        self.runner, self.prompts, self.page_size, self.random = runner, prompts, page_size, random.Random(seed)
        self.device = runner.caches[0].latent.data.device
        free = self.random.sample(range(pages := len(runner.caches[0].latent.data)), pages)
        self.pages = [[free.pop() for _ in range(cdiv(len(prompt) + 2, page_size))] for prompt in prompts]
        self.done = [0] * len(prompts)
        self.logits = {}  # by request and position

    def reuse_prefix(self, request):
        """Start after the whole pages that an earlier request has filled with the same tokens."""
        own = self.prompts[request]
        for other, prompt in enumerate(self.prompts):
            same = next((i for i, (a, b) in enumerate(zip(own[:-1], prompt[: self.done[other]])) if a != b), None)
            shared = (min(len(own) - 1, self.done[other]) if same is None else same) // self.page_size
            if shared * self.page_size > self.done[request]:
                self.pages[request][:shared], self.done[request] = self.pages[other][:shared], shared * self.page_size

    def step(self, counts, padding=0, drafts=0, spare_columns=0):
        """`counts` has each request's number of tokens. Wrong `drafts` follow them, and are written over later."""
        rows, kept = [], {}
        for row, (request, count) in enumerate(counts.items()):
            first = self.done[request]
            wrong = [self.random.randrange(100) for _ in range(drafts)]
            for position, token in enumerate([*self.prompts[request][first : first + count], *wrong], first):
                page, offset = divmod(position, self.page_size)
                kept |= {(request, position): len(rows)} if position < first + count else {}
                rows.append((token, position, row, self.pages[request][page] * self.page_size + offset))
            self.done[request] += count
        tokens, *where = torch.tensor(rows + [(0, 0, 0, -1)] * padding, device=self.device).T
        width = max(len(self.pages[request]) for request in counts) + spare_columns
        table = [(self.pages[request] + [0] * width)[:width] for request in counts]
        logits = self.runner.step(tokens, Batch(*where, torch.tensor(table, device=self.device))).cpu()
        self.logits |= {key: logits[row] for key, row in kept.items()}

    def left(self):
        return {i: len(prompt) - self.done[i] for i, prompt in enumerate(self.prompts) if self.done[i] < len(prompt)}

    def one_prompt_a_step(self):
        for request, count in self.left().items():
            self.step({request: count})
        return self.logits

    def at_random(self, chunks):
        """Every third step is one token alone. In the others a request takes one of `chunks` tokens."""
        turn = 0
        while left := self.left():
            alone, turn = turn % 3 == 2, turn + 1
            chosen = self.random.sample(sorted(left), 1 if alone else self.random.randint(1, len(left)))
            for request in chosen:
                if self.done[request] == 0:
                    self.reuse_prefix(request)
            counts = {i: min(self.left()[i], 1 if alone else self.random.choice(chunks)) for i in chosen}
            self.step(counts, *(() if alone else (self.random.randrange(3) for _ in range(3))))
        return self.logits


def runner_of(model, pages, page_size, kv_cache="auto", **settings):
    return Runner(model, allocate_caches(model, pages, page_size=page_size, kv_cache=kv_cache), **settings)


def random_prompts(lengths, common, vocabulary):
    """All start with the same `common` tokens."""
    start = torch.randint(vocabulary, (common,)).tolist()
    return [(start + torch.randint(vocabulary, (length,)).tolist())[:length] for length in lengths]


def tokens_that_differ(runner, prompts, page_size, chunks, seeds):
    wanted = Server(runner, prompts, page_size, 0).one_prompt_a_step()
    assert all(logits.isfinite().all() for logits in wanted.values())
    runs = (Server(runner, prompts, page_size, seed).at_random(chunks) for seed in seeds)
    return [key for run in runs for key, logits in run.items() if not logits.equal(wanted[key])]
