"""The manual's recipe for transformers, run as it is printed."""

import re
from pathlib import Path

import torch
import transformers
from torch._dynamo.backends import registry

from tests.helpers import Rewriting


def test_the_recipe_compiles_the_decode_step(folders, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "transformers.md").read_text()
    recipe, rewriting = re.search(r"```python\n(.*?)```", page, re.S)[1], Rewriting()
    monkeypatch.setitem(registry._BACKENDS, "dsa", None)
    monkeypatch.setitem(registry._COMPILER_FNS, "dsa", lambda graph, examples, mode: rewriting(graph, examples))
    model = transformers.AutoModelForCausalLM.from_pretrained(folders["deepseek"], num_hidden_layers=1)
    model.generation_config.max_new_tokens = model.generation_config.min_new_tokens = 3
    exec(recipe, {"transformers": transformers, "model": model, "ids": torch.randint(2, 200, (1, 20))})
    assert len(rewriting.graphs) == 1 and rewriting.applied("indexer") == 1
