"""GLM-5.3-Flash, which has all four kinds of cache."""

from tests.checkpoints import PROMPTS
from tests.model.test_glm5_next import stock, with_drafter  # noqa: F401
from tests.vllm_engine.test_weights import NEW, generated, served


def test_glm_flash_with_its_drafter_and_the_prefix_cache(start, with_drafter):  # noqa: F811
    from vllm import SamplingParams

    folder, _ = with_drafter
    drafts = {"method": "mtp", "num_speculative_tokens": 2}
    llm = start(folder, block_size=16, enable_prefix_caching=True, speculative_config=drafts)
    assert served(llm) == (want := generated(folder))
    (again,) = llm.generate({"prompt_token_ids": PROMPTS[0]}, SamplingParams(max_tokens=NEW, temperature=0))
    assert again.num_cached_tokens and list(again.outputs[0].token_ids) == want[0]
