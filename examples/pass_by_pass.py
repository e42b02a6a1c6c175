"""Write the graph after every pass, and read what one pass changed."""

import tempfile
from pathlib import Path

import torch

import dsa_compile

model = dsa_compile.load_model("tiny", layers=1)
positions = torch.arange(20)
batch = dsa_compile.Batch(positions, torch.zeros_like(positions), positions, torch.tensor([[0]], dtype=torch.int32))
args = positions + 100, batch, dsa_compile.allocate_caches(model, pages=1)

with tempfile.TemporaryDirectory() as folder:
    dsa_compile.explain(model, *args, options={"dump_dir": folder})
    for graph in sorted(Path(folder).glob("graph_0/[0-9]*.txt")):
        print(f"{graph.stem:24} {len(graph.read_text().splitlines()):4} nodes")
    print(next(Path(folder).glob("graph_0/*_sparse_mla.diff")).read_text())
