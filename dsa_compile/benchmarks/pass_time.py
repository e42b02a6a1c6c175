"""Time in the passes for one graph of a whole model, by depth. It needs no GPU and no weights.

python -m dsa_compile.benchmarks.pass_time
"""

import torch

import dsa_compile


def seconds_in_passes(layers: int) -> float:
    model = dsa_compile.load_model("deepseek-v3.2", layers=layers, device="meta")
    ids, positions, requests, slots = (torch.empty(16, dtype=torch.int64, device="meta") for _ in range(4))
    batch = dsa_compile.Batch(positions, requests, slots, torch.empty(16, 512, dtype=torch.int32, device="meta"))
    caches = dsa_compile.allocate_caches(model, 512, kv_cache="fp8", target="sm90")
    report = dsa_compile.explain(model, ids, batch, caches, options={"target": "sm90"})
    return sum(entry["seconds"] for entry in report.to_dict()["passes"])


def main() -> None:
    for layers in (6, 61):
        seconds = seconds_in_passes(layers)
        print(f"{layers} layers: {seconds:.1f} s, {seconds / layers:.2f} s a layer")


if __name__ == "__main__":
    main()
