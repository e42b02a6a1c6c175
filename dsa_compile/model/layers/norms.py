"""RMSNorm and LayerNorm, computed in float32."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .matrices import FixedDtypes, frozen


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = frozen(width), eps

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps) * self.weight).to(x.dtype)


class LayerNorm(FixedDtypes):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.bias = frozen(width, dtype=torch.float32), frozen(width, dtype=torch.float32)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x.float(), self.weight.shape, self.weight, self.bias, self.eps).to(x.dtype)
