"""Plant a wrong rewrite among the real passes, and let `verify` find it."""

import torch

import dsa_compile
from dsa_compile.extend import Pass


def cheaper_activation(graph: torch.fx.Graph) -> int:
    sites = graph.find_nodes(op="call_function", target=torch.ops.aten.silu.default)
    for node in sites:
        node.target = torch.ops.aten.relu.default
    return len(sites)


model = dsa_compile.load_model("tiny", layers=2, dtype=torch.float32)
positions = torch.arange(40)
batch = dsa_compile.Batch(positions, torch.zeros_like(positions), positions, torch.tensor([[0]], dtype=torch.int32))
args = positions + 100, batch, dsa_compile.allocate_caches(model, pages=1)

print(dsa_compile.verify(model, *args))
planted = Pass("cheaper_activation", cheaper_activation, after="concat_gemms")
print(dsa_compile.verify(model, *args, options={"extensions": [planted]}))
