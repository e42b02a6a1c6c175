"""Compile any PyTorch module with the "dsa" backend, and ask what it did."""

import torch
from torch import nn

import dsa_compile


class GatedMLP(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(64)
        self.gate, self.up, self.down = nn.Linear(64, 128), nn.Linear(64, 128), nn.Linear(128, 64)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.norm(x)
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


model, x = GatedMLP(), torch.randn(4, 64)
print(dsa_compile.explain(model, x))

with torch.no_grad():  # the rewrites are for inference
    compiled = torch.compile(model, backend="dsa")
    torch.testing.assert_close(compiled(x), model(x))
print("compiled and eager agree")
