"""A user's own model in nanoGPT's style, made of plain PyTorch, with names that no checkpoint of ours has."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import nn

import dsa_compile

SIZES = {"vocab_size": 51, "n_layer": 2, "n_embd": 128, "n_head": 4, "n_inner": 256, "n_expert": 4, "block_size": 256}


class SelfAttention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.n_head, inner = config.n_head, config.n_inner
        self.c_attn, self.c_proj = nn.Linear(config.n_embd, 3 * inner), nn.Linear(inner, config.n_embd)
        self.heat = nn.Parameter(torch.ones(config.n_head))
        self.register_buffer("slope", 2.0 ** -torch.arange(config.n_head), persistent=False)
        self.cache = dsa_compile.Paged(2 * inner)

    def forward(self, x, batch, cache):
        q, k, v = self.c_attn(x).chunk(3, -1)
        cache.append(batch, torch.cat([k, v], -1))
        slots = cache.visible(batch)
        k, v = cache.read(slots, x.dtype).unflatten(-1, (2, self.n_head, -1)).unbind(2)
        scores = torch.einsum("thd,tshd->ths", q.unflatten(1, (self.n_head, -1)), k) * self.heat[:, None]
        scores = scores + self.slope[:, None] * torch.arange(slots.shape[1], device=x.device)
        shares = scores.masked_fill(slots[:, None] < 0, -torch.inf).softmax(-1).to(x.dtype)
        return self.c_proj(torch.einsum("ths,tshd->thd", shares, v).flatten(1))


class Specialists(nn.Module):
    def __init__(self, config):
        super().__init__()
        count, width, inner = config.n_expert, config.n_embd, config.n_inner
        self.w1 = nn.Parameter(torch.randn(count, inner, width) / width**0.5)
        self.w3 = nn.Parameter(torch.randn(count, inner, width) / width**0.5)
        self.w2 = nn.Parameter(torch.randn(count, width, inner) / inner**0.5)

    def forward(self, x, picks, weights):
        gate, up = (torch.einsum("td,tkid->tki", x, stack[picks]) for stack in (self.w1, self.w3))
        return (torch.einsum("tki,tkdi->tkd", F.silu(gate) * up, self.w2[picks]) * weights[..., None]).sum(1)


class Mixture(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.router = nn.Linear(config.n_embd, config.n_expert, bias=False)
        self.balance = nn.Parameter(torch.zeros(config.n_expert, dtype=torch.float32))
        self.pool = Specialists(config)
        self.c_fc, self.c_proj = nn.Linear(config.n_embd, config.n_inner), nn.Linear(config.n_inner, config.n_embd)

    def forward(self, x):
        scores = self.router(x).float().sigmoid()
        picks = (scores + self.balance).topk(2).indices
        return self.pool(x, picks, weights=scores.gather(1, picks).to(x.dtype)) + self.c_proj(F.gelu(self.c_fc(x)))


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.ln_1, self.attn = nn.LayerNorm(config.n_embd), SelfAttention(config)
        self.ln_2, self.moe = nn.LayerNorm(config.n_embd), Mixture(config)

    def forward(self, x, batch, cache):
        x = x + self.attn(self.ln_1(x), batch, cache)
        return x + self.moe(self.ln_2(x))


class GPT(nn.Module):
    tp_plan: ClassVar = {
        "wte": "embedding_rowwise",
        "h.*.attn.n_head": "colwise",
        "h.*.attn.c_attn": "packed_colwise:3",
        "h.*.attn.heat": "colwise",
        "h.*.attn.slope": "colwise",
        "h.*.attn.cache": "colwise",
        "h.*.attn.c_proj": "rowwise",
        "h.*.moe": "all_reduce",
        "h.*.moe.router": "whole",
        "h.*.moe.pool": "experts",
        "h.*.moe.c_fc": "colwise",
        "h.*.moe.c_proj": "rowwise",
        "unembed": "colwise_gather_output",
    }

    def __init__(self, config):
        super().__init__()
        self.config, self.wte = config, nn.Embedding(config.vocab_size, config.n_embd)
        self.waves = torch.zeros(config.block_size, config.n_embd)  # large, and not even a buffer
        self.waves[:, 0::2] = (torch.arange(config.block_size)[:, None] / torch.arange(1, config.n_embd, 2)).sin()
        self.register_buffer("spelling", torch.arange(config.vocab_size))
        self.h = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.ln_f, self.unembed = nn.LayerNorm(config.n_embd), nn.Linear(config.n_embd, config.vocab_size, bias=False)
        self.unembed.weight = self.wte.weight
        nn.init.normal_(self.wte.weight, std=0.05)

    def hidden_states(self, tokens, batch, caches):
        x = self.wte(self.spelling[tokens])
        x = x + self.waves[batch.positions].to(x.dtype)
        for block, cache in zip(self.h, caches, strict=True):
            x = block(x, batch, cache)
        return self.ln_f(x)

    def logits(self, hidden):
        return self.unembed(hidden)
