"""Version 1 of the report's JSON, which users' scripts read. Keys may be added, and none may go."""

import json

from dsa_compile import load_model
from dsa_compile.serving.explain import explain_layers


def test_version_1_keeps_its_keys():
    model = load_model("tiny", layers=1, device="meta", weights="bf16")
    report = json.loads(json.dumps(explain_layers(model, {"target": "sm80", "quantize": "fp8_block"}).to_dict()))
    passes, kernels = report["passes"], report["kernels"]
    assert report["version"] == 1 and {"target", "notes", "passes", "kernels", "weights"} <= report.keys()
    for records, keys in [
        (passes, "name applied skipped seconds sites declined"),
        ([site for record in passes for site in record["sites"]], "where line rewrite lossy"),
        ([site for record in passes for site in record["declined"]], "where line reason"),
        (kernels, "where line op provider lossy rejected"),
        (report["weights"], "where stored runs_in why"),
    ]:
        assert records and all(set(keys.split()) <= record.keys() for record in records), keys
