"""The families whose caches, configs or drafters are unlike DeepSeek-V3's."""

import pytest

from tests.model.test_deepseek_v4 import stock, with_drafter  # noqa: F401
from tests.model.test_kimi import published  # noqa: F401
from tests.vllm_engine.test_weights import generated, served


def test_deepseek_v4_with_its_drafter(start, with_drafter):  # noqa: F811
    folder, *_ = with_drafter
    llm = start(folder, block_size=16, speculative_config={"method": "mtp", "num_speculative_tokens": 2})
    assert served(llm) == generated(folder)


def test_kimi_k25_serves_text_and_refuses_an_image(start, published):  # noqa: F811
    from PIL import Image

    _, folder = published
    llm = start(folder)
    assert served(llm) == generated(folder)
    with pytest.raises(ValueError, match="text-only models"):
        llm.generate({"prompt_token_ids": [2, 3], "multi_modal_data": {"image": Image.new("RGB", (8, 8))}})
