"""Sparse attention as a researcher might write it, with none of our modules or ops, gets the same rewrites."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dsa_compile


class SparseAttention(nn.Module):
    def __init__(self, width: int = 64, heads: int = 4, latent: int = 32, keep: int = 8) -> None:
        super().__init__()
        self.heads, self.keep = heads, keep
        self.query, self.latent = nn.Linear(width, heads * latent), nn.Linear(width, latent)
        self.index_query, self.index_key = nn.Linear(width, heads * 16), nn.Linear(width, 16)
        self.index_weight = nn.Linear(width, heads)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, _ = x.shape
        index_query = self.index_query(x).view(batch, length, self.heads, -1)
        per_head = (index_query @ self.index_key(x).mT[:, None]).clamp(min=0)
        scores = (per_head * self.index_weight(x)[..., None]).sum(2)
        position = torch.arange(length)
        picks = torch.where(position <= position[:, None], scores, -torch.inf).topk(self.keep).indices
        rows = self.latent(x)[torch.arange(batch)[:, None, None], picks]
        query = self.query(x).view(batch, length, self.heads, -1)
        return F.scaled_dot_product_attention(query, rows, rows, (picks <= position[:, None])[:, :, None])


result = dsa_compile.verify(SparseAttention(), torch.randn(2, 24, 64))
print(result.report, result, sep="\n\n")
