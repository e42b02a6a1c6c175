"""What the plugin makes of vLLM's settings, before any worker starts."""

import itertools
from types import SimpleNamespace

import pytest

MTP = {"method": "mtp", "num_speculative_tokens": 3}


def configured(folder, **settings):
    from vllm import EngineArgs

    return EngineArgs(str(folder), skip_tokenizer_init=True, **settings).create_engine_config()


@pytest.fixture
def with_mtp(folders, tmp_path):
    from tests import checkpoints

    return checkpoints.variant(folders["deepseek"], tmp_path / "model", num_nextn_predict_layers=1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"enable_lora": True}, "does not support LoRA"),
        ({"pipeline_parallel_size": 2, "additional_config": {"dsa": {"require": ["moe"]}}}, "require option with pipe"),
        ({"data_parallel_size": 2, "enable_dbo": True}, "microbatching"),
        ({"compilation_config": {"cudagraph_mode": "PIECEWISE"}}, "piecewise CUDA graphs"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "--kv-cache-dtype fp8_e5m2"),
        ({"load_format": "pt"}, "--load-format pt"),
        ({"quantization": "fp8"}, "quantizing at load"),
        ({"hf_overrides": lambda config: config}, "a function as hf_overrides"),
        ({"additional_config": {"dsa": {"disable": ["fuse"]}}}, "unknown pass 'fuse'"),
        ({"speculative_config": MTP | {"method": "ngram_gpu"}}, "speculative decoding with method ngram_gpu"),
        ({"speculative_config": MTP | {"use_local_argmax_reduction": True}}, "use_local_argmax_reduction in"),
        (
            {"speculative_config": MTP | {"draft_tensor_parallel_size": 1}, "tensor_parallel_size": 2},
            "a drafter on fewer ranks",
        ),
    ],
)
def test_what_is_lacking_is_refused_by_name(with_mtp, settings, message):
    with pytest.raises(ValueError, match=message):
        configured(with_mtp, **settings)


def test_a_drafter_from_another_checkpoint_is_refused(folders, with_mtp):
    with pytest.raises(ValueError, match="a drafter from another checkpoint"):
        configured(folders["deepseek"], speculative_config=MTP | {"model": str(with_mtp)})


def graphs_for(budget=8192, requests=256, drafts=0, family="deepseek_v32", **settings):
    """A CPU engine ends up with no graphs, so this looks at what the plugin asks for."""
    from vllm.config import CompilationConfig

    from dsa_compile.serving.vllm_plugin import graphs

    config = SimpleNamespace(
        compilation_config=CompilationConfig(**settings),
        scheduler_config=SimpleNamespace(max_num_batched_tokens=budget, max_num_seqs=requests),
        model_config=SimpleNamespace(max_model_len=4096, hf_config=SimpleNamespace(model_type=family)),
        speculative_config=SimpleNamespace(num_speculative_tokens=drafts) if drafts else None,
        optimization_level=2,
    )
    graphs.set_defaults(config)
    compilation = config.compilation_config
    sizes = getattr(compilation, "prefill_cudagraph_capture_token_sizes", None) or compilation.cudagraph_capture_sizes
    return compilation.cudagraph_mode.name, sizes


def test_every_step_up_to_2048_tokens_has_a_graph_with_little_padding():
    mode, sizes = graphs_for()
    assert (mode, sizes[0], sizes[-1], len(sizes)) == ("FULL", 1, 2048, 72)
    assert max((size - before - 1) / size for before, size in itertools.pairwise(sizes)) < 1 / 9
    assert graphs_for(budget=16384, family="deepseek_v3")[1][-2:] == [7680, 8192]
    assert graphs_for(budget=300)[1][-2:] == [288, 300]
    assert 100 * 3 in graphs_for(requests=100, drafts=2)[1]


def test_a_users_graph_settings_win():
    assert graphs_for(cudagraph_capture_sizes=[1, 4]) == ("FULL", [1, 4])
    assert graphs_for(max_cudagraph_capture_size=64) == ("FULL", None)
    assert graphs_for(cudagraph_mode="FULL_DECODE_ONLY") == ("FULL_DECODE_ONLY", None)
