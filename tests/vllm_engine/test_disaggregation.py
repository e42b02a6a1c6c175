"""One server prefills and another decodes, with the pages sent between them by NIXL on loopback."""

import contextlib
import importlib.util
import json

import pytest
import torch

import dsa_compile
from tests.vllm_engine.server import free_port, serve

NEW = 6
FLAGS = "--dtype float32 --skip-tokenizer-init --kv-cache-memory-bytes 16M --gpu-memory-utilization 0.02"
FLAGS += " --max-num-batched-tokens 48 --max-num-seqs 2"


@pytest.mark.skipif(importlib.util.find_spec("nixl") is None, reason="needs `pip install nixl`")
def test_the_decoder_goes_on_from_the_pages_of_the_other_server(folders, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_HOST", "127.0.0.1")
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    folder, device = folders["deepseek"], "cuda" if torch.cuda.is_available() else "cpu"
    prompt = torch.randint(2, 200, (150,), generator=torch.Generator().manual_seed(0)).tolist()
    with contextlib.ExitStack() as stack:

        def start(role):
            monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_PORT", str(free_port()))
            transfer = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": device}
            transfer |= {"kv_load_failure_policy": "fail"}
            flags = [*FLAGS.split(), "--kv-transfer-config", json.dumps(transfer)]
            return stack.enter_context(serve(folder, tmp_path / role, flags))

        prefiller, decoder = start("kv_producer"), start("kv_consumer")
        handing_over = {"do_remote_decode": True, "do_remote_prefill": False}
        prefilled = prefiller.post("/v1/completions", prompt=prompt, max_tokens=1, kv_transfer_params=handing_over)
        where = json.loads(prefilled)["kv_transfer_params"]
        tokens = decoder.answer(prompt=prompt, max_tokens=NEW, kv_transfer_params=where)["token_ids"]
        assert decoder.metric("external_prefix_cache_hits_total") >= 128
    model = dsa_compile.load_model(folder, dtype=torch.float32)
    assert [tokens] == dsa_compile.generate(
        model, [prompt], max_new_tokens=NEW, ignore_eos=True, backend="eager"
    ).tokens
