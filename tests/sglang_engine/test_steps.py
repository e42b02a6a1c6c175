"""What only a captured step meets, on SGLang's own `ForwardBatch`: padding, and the table of the longest context."""

from types import SimpleNamespace

import pytest
import torch

PAGES = {3: [7, 2, 0, 0], 1: [1, 0, 0, 0], 0: [0, 0, 0, 0]}  # of each request; 0 is padding


@pytest.mark.parametrize(
    ("mode", "lengths", "slots", "requests"),
    [
        ("DECODE", None, [9, 4, 0], [0, 1, 2]),
        ("TARGET_VERIFY", None, [9, 10, 4, 5, 0, 0], [0, 0, 1, 1, 2, 2]),
        ("DRAFT_EXTEND_V2", None, [9, 10, 4, 5, 0, 0], [0, 0, 1, 1, 2, 2]),
        ("EXTEND", [3, 1, 0], [31, 8, 9, 4, 0, 0], [0, 0, 0, 1, 0, 0]),
    ],
)
def test_a_captured_step_writes_nothing_for_its_padding(mode, lengths, slots, requests):
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode

    from dsa_compile.serving.sglang.attention import Backend

    req_to_token = torch.zeros(4, 20, dtype=torch.int32)
    req_to_token[3, :7] = torch.tensor([28, 29, 30, 31, 8, 9, 10])
    req_to_token[1, :2] = torch.tensor([4, 5])
    runner = SimpleNamespace(
        req_to_token_pool=SimpleNamespace(req_to_token=req_to_token, size=3),
        token_to_kv_pool=None,
        page_size=4,
        model=SimpleNamespace(drafted=2),
        model_config=SimpleNamespace(context_len=10),  # drafts may reach into a fourth page
        is_draft_worker=False,
        device="cpu",
    )
    step = ForwardBatch(
        forward_mode=ForwardMode[mode],
        batch_size=3,
        input_ids=torch.arange(len(slots)),
        positions=torch.zeros(len(slots), dtype=torch.int64),
        req_pool_indices=torch.tensor(list(PAGES)),
        seq_lens=torch.tensor([6, 1, 1]),
        seq_lens_sum=8,
        extend_seq_lens=lengths and torch.tensor(lengths),
        out_cache_loc=torch.tensor(slots),
    )
    backend = Backend(runner)
    backend.init_forward_metadata_in_graph(step)
    tokens, batch = backend.tokens_and_batch(step)
    assert tokens.data_ptr() == step.input_ids.data_ptr()  # a replay must read the buffer that SGLang refills
    assert batch.requests.tolist() == requests
    assert batch.slots.tolist() == [slot or -1 for slot in slots]
    assert batch.block_table.tolist() == list(PAGES.values())
