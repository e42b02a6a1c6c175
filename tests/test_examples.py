import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
MODELS = {"llama", "own_dsa_model"}  # they only define a class, which test_example_models.py serves
PRINTS = {
    "custom_pattern": "soft_cap -> one_buffer",
    "every_target": "indexer=deep_gemm sparse_mla=flash_mla",
    "find_a_bad_pass": "every pass agrees with eager\ncheaper_activation: a row differs",
    "own_dsa_layer": "sparse_mla -> reference\n\nevery pass agrees",
    "own_engine": "step 8: finished",
    "pass_by_pass": "+sparse_mla",
    "quick_start": "concat_gemms: 1 applied",
    "rl_loop": "step 3: reward",
    "stock_transformers": "route -> reference\n",
}


@pytest.mark.parametrize("example", sorted({file.stem for file in EXAMPLES.glob("*.py")} - MODELS))
def test_example(example, capsys):
    runpy.run_path(str(EXAMPLES / f"{example}.py"), run_name="__main__")
    out = capsys.readouterr().out
    assert PRINTS[example] in out
    assert example != "stock_transformers" or out.endswith("every pass agrees with eager\n")
