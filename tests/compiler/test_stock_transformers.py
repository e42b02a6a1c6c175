import pytest
import torch
import transformers

from tests.helpers import Rewriting


@pytest.mark.parametrize("family", ["deepseek", "glm"])
def test_generate_on_a_left_padded_batch(folders, family):
    model = transformers.AutoModelForCausalLM.from_pretrained(folders[family], dtype=torch.float32).eval()
    ids, mask, rewriting = torch.randint(2, 200, (2, 40)), torch.ones(2, 40, dtype=torch.int64), Rewriting()
    mask[1, :9] = 0
    settings = {"attention_mask": mask, "max_new_tokens": 5, "pad_token_id": 0, "cache_implementation": "static"}
    config = transformers.CompileConfig(backend=lambda *args: rewriting(*args), mode=None, fullgraph=True)
    config._compile_all_devices = True
    want = model.generate(ids, disable_compile=True, **settings)
    assert model.generate(ids, compile_config=config, **settings).equal(want)
    assert rewriting.applied("indexer") == 2 and rewriting.applied("concat_gemms") >= 6
