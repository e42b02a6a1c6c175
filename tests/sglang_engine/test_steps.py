"""What only a captured step meets, on SGLang's own `ForwardBatch`: padding, and the table of the longest context."""

from types import SimpleNamespace

import torch


def test_a_captured_step_writes_nothing_for_its_padding():
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode

    from dsa_compile.serving.sglang.attention import Backend

    req_to_token = torch.zeros(4, 20, dtype=torch.int32)
    req_to_token[3, :6] = torch.tensor([28, 29, 30, 31, 8, 9])
    req_to_token[1, :1] = 4
    pools = {"req_to_token_pool": SimpleNamespace(req_to_token=req_to_token), "token_to_kv_pool": None}
    backend = Backend(SimpleNamespace(**pools, page_size=4, model_config=SimpleNamespace(context_len=14)))
    step = ForwardBatch(
        forward_mode=ForwardMode.DECODE,
        batch_size=3,
        input_ids=torch.tensor([7, 8, 9]),
        positions=torch.tensor([5, 0, 0]),
        req_pool_indices=torch.tensor([3, 1, 0]),
        seq_lens=torch.tensor([6, 1, backend.get_cuda_graph_seq_len_fill_value()]),
        seq_lens_sum=8,
        out_cache_loc=torch.tensor([9, 4, 0]),
    )
    backend.init_forward_metadata_in_graph(step)
    tokens, batch = backend.forward_metadata
    assert tokens.data_ptr() == step.input_ids.data_ptr()  # a replay must read the buffer that SGLang refills
    assert (batch.requests.tolist(), batch.slots.tolist()) == ([0, 1, 2], [9, 4, -1])
    assert batch.block_table.tolist() == [[7, 2, 0, 0], [1, 0, 0, 0], [0, 0, 0, 0]]
