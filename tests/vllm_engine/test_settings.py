"""What the plugin makes of vLLM's settings, before any worker starts."""

import dataclasses
import importlib.metadata
import itertools
import logging
import tomllib

import pytest

from dsa_compile.serving import vllm as plugin
from dsa_compile.serving.vllm.fields import FIELDS
from tests.vllm_engine import documented, own_models
from tests.vllm_engine.resolving import configured, resolved

MTP = {"method": "mtp", "num_speculative_tokens": 3}
pytestmark = pytest.mark.usefixtures("as_on_a_gpu")


@pytest.fixture
def warnings(caplog):
    (logger := logging.getLogger("vllm.plugins.dsa")).addHandler(caplog.handler)
    yield lambda: [r.getMessage() for r in caplog.records if r.name == logger.name and r.levelno >= logging.WARNING]
    logger.removeHandler(caplog.handler)


@pytest.mark.parametrize(("variables", "model", "flags"), documented.commands())
def test_every_documented_command_resolves_to_our_loader_and_whole_graphs(
    folder_of, tmp_path, monkeypatch, warnings, variables, model, flags
):
    monkeypatch.delenv("VLLM_PLUGINS")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    if (preset := documented.PRESET_OF[model]) is None:
        own_models.write_llama(folder := tmp_path)
    else:
        folder = folder_of(preset)
    monkeypatch.chdir(documented.ROOT)
    config = resolved(folder, flags)
    mode = config.compilation_config.cudagraph_mode
    assert (
        config.load_config.load_format == "dsa" and mode.has_full_cudagraphs() and not mode.has_piecewise_cudagraphs()
    )
    assert warnings() == []


def test_the_manual_has_commands_for_each_of_these_models():
    assert {model for _, model, _ in documented.commands()} == documented.PRESET_OF.keys()


@pytest.mark.parametrize("name", FIELDS)
def test_every_field_of_vllms_configs_has_been_judged_once(name):
    import vllm.config

    from dsa_compile.serving.vllm.refusals import is_setting

    kind = getattr(vllm.config, name)
    theirs = sorted(field.name for field in dataclasses.fields(kind) if is_setting(kind, field))
    assert sorted(" ".join(FIELDS[name]).split()) == theirs


def test_a_field_that_no_one_has_judged_is_refused(folder_of, monkeypatch):
    monkeypatch.setitem(
        FIELDS,
        "ModelConfig",
        FIELDS["ModelConfig"]._replace(engine=FIELDS["ModelConfig"].engine.replace("max_logprobs", "")),
    )
    with pytest.raises(ValueError, match=r"does not support a change of model_config\.max_logprobs"):
        configured(folder_of(), max_logprobs=3)


def connector(name, **extra):
    from vllm.config import KVTransferConfig

    return KVTransferConfig(kv_connector=name, kv_role="kv_both", kv_connector_extra_config=extra)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"enable_lora": True}, "does not support LoRA"),
        ({"pipeline_parallel_size": 2, "additional_config": {"dsa": {"require": ["moe"]}}}, "require option with pipe"),
        ({"data_parallel_size": 2, "enable_dbo": True}, "microbatching"),
        ({"compilation_config": {"cudagraph_mode": "PIECEWISE"}}, "piecewise CUDA graphs"),
        ({"compilation_config": {"cudagraph_mode": "FULL_AND_PIECEWISE"}}, "piecewise CUDA graphs"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "--kv-cache-dtype fp8_e5m2"),
        ({"kv_cache_dtype": "fp8", "dtype": "float32"}, "an FP8 cache needs a 16-bit model"),
        ({"attention_config": {"indexer_kv_dtype": "bf16"}}, "indexer_kv_dtype bf16"),
        ({"attention_config": {"indexer_logits_dtype": "bfloat16"}}, "indexer_logits_dtype bfloat16"),
        ({"attention_backend": "FLASHMLA_SPARSE"}, "attention_config.backend"),
        ({"moe_backend": "triton"}, "kernel_config.moe_backend"),
        ({"load_format": "pt"}, "--load-format pt"),
        ({"safetensors_load_strategy": "eager"}, "--safetensors-load-strategy eager"),
        ({"model_loader_extra_config": {"threads": 4}}, "unknown key 'threads'"),
        ({"quantization_config": {"linear": "fp8_per_block"}}, "model_config.quantization_config"),
        ({"cpu_offload_gb": 1}, "weight offloading"),
        ({"runner": "pooling"}, "--runner pooling"),
        ({"additional_config": {"dsa": True}}, "takes an object"),
        ({"additional_config": {"dsa": {"adapter": ["a", "b"]}}}, "adapter in --additional-config takes one name"),
        ({"hf_overrides": lambda config: config}, "a function as hf_overrides"),
        ({"hf_overrides": {"hidden_act": "gelu"}}, "hidden_act is 'gelu'"),
        ({"additional_config": {"dsa": {"disable": ["fuse"]}}}, "unknown pass 'fuse'"),
        ({"weight_transfer_config": {"backend": "sparse_nccl"}}, "weight transfer backend sparse_nccl"),
        ({"kv_offloading_size": 1, "kv_offloading_backend": "lmcache"}, "--kv-offloading-backend lmcache"),
        ({"speculative_config": MTP | {"use_local_argmax_reduction": True}}, "use_local_argmax_reduction"),
        (
            {"speculative_config": MTP | {"draft_tensor_parallel_size": 1}, "tensor_parallel_size": 2},
            "a drafter on fewer ranks",
        ),
    ],
)
def test_what_is_lacking_is_refused_by_name(folder_of, settings, message):
    with pytest.raises(ValueError, match=message):
        configured(folder_of(), **settings)


def test_quantizing_at_load_and_a_drafter_from_another_checkpoint_are_refused(folders, folder_of):
    with pytest.raises(ValueError, match="quantizing at load"):
        configured(folders["deepseek"], quantization="fp8_per_block")
    with pytest.raises(ValueError, match="a drafter from another checkpoint"):
        configured(folder_of("deepseek-v3.2"), speculative_config=MTP | {"model": str(folder_of())})


@pytest.mark.parametrize(("name", "value"), [("VLLM_MLA_DISABLE", "1"), ("VLLM_RELOAD_MODE", "layerwise")])
def test_variables_are_refused_too(folder_of, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"does not support {name}"):
        configured(folder_of())


def test_only_connectors_that_need_no_call_from_a_layer_are_accepted(folder_of):
    import inspect

    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    from dsa_compile.serving.vllm.refusals import KV_CONNECTORS

    for name in KV_CONNECTORS:
        kind = KVConnectorFactory.get_connector_class_by_name(name)
        for hook in (kind.wait_for_layer_load, kind.save_kv_layer):
            assert inspect.unwrap(hook).__code__.co_names == (), f"{name}.{hook.__name__} does something"
    assert configured(folder_of(), kv_offloading_size=1).compilation_config.cudagraph_mode.name == "FULL"
    member = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    for refused in (connector("ExampleConnector"), connector("MultiConnector", connectors=[member])):
        with pytest.raises(ValueError, match="the KV connector ExampleConnector"):
            configured(folder_of(), kv_transfer_config=refused)


def test_a_worker_refuses_piecewise_graphs_that_were_chosen_after_our_hook(folder_of, monkeypatch):
    from vllm.config import CUDAGraphMode

    from dsa_compile.serving.vllm import model

    config = configured(folder_of())
    config.compilation_config.cudagraph_mode = CUDAGraphMode.PIECEWISE
    with pytest.raises(ValueError, match="piecewise CUDA graphs"):
        model.DsaForCausalLM(vllm_config=config).load()


def test_settings_that_tune_what_we_replace_are_named_in_the_log(folder_of, monkeypatch, warnings):
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM", "0")
    configured(folder_of(), compilation_config={"pass_config": {"fuse_allreduce_rms": True}})
    assert "No effect" in warnings()[0] and "compilation_config.pass_config, VLLM_USE_DEEP_GEMM" in warnings()[0]


def test_the_plugin_is_off_unless_it_is_asked_for_and_then_serves_or_stops(folder_of, tmp_path, monkeypatch):
    from vllm import ModelRegistry

    own_models.write_llama(llama := tmp_path / "llama")
    with pytest.raises(ValueError, match=r"plugin is switched on, but cannot serve .*llama"):
        configured(llama)
    assert configured(folder_of()).load_config.load_format == "dsa"

    monkeypatch.delenv("VLLM_PLUGINS")
    assert configured(folder_of(), additional_config={"other": 1}).load_config.load_format == "auto"
    assert configured(folder_of(), additional_config={"dsa": {}}).load_config.load_format == "dsa"
    assert configured(folder_of(), load_format="dsa").compilation_config.cudagraph_mode.name == "FULL"
    with pytest.raises(ValueError, match=r"plugin is switched on, but cannot serve .*llama"):
        configured(llama, additional_config={"dsa": {}})
    for architecture in ("DeepseekV3ForCausalLM", "HYV4ForCausalLM"):  # its vision models build these inside themselves
        assert ModelRegistry.models[architecture].module_name.startswith("vllm.")


def test_vllm_still_chooses_the_tokenizer_of_a_family(folder_of):
    assert configured(folder_of("deepseek-v3.2")).model_config.tokenizer_mode == "deepseek_v32"


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("Capped", {}, r"it would skip the rest of Capped\.forward"),
        ("Absent", {}, "Absent"),
        (
            "FourKinds",
            {"pipeline_parallel_size": 2},
            "pipeline parallelism needs a method cut_to_stage, which FourKinds",
        ),
        ("FourKinds", {"kv_offloading_size": 1}, "KV connectors for a model with a cache on 'compressed:3'"),
        ("FourKinds", {"enable_return_routed_experts": True}, "FourKinds has no picks to record"),
    ],
)
def test_what_a_users_class_lacks_is_refused_by_name(tmp_path, name, settings, message):
    own_models.write_four_kinds(tmp_path)
    with pytest.raises(ValueError, match=message):
        configured(tmp_path, additional_config=own_models.named(name), **settings)


def test_rows_that_differ_by_rank_are_offloaded_on_one_rank_only(tmp_path):
    own_models.write_llama(tmp_path)
    llama = {"dsa": {"model_class": f"{documented.ROOT}/examples/llama.py:Llama"}}
    assert configured(tmp_path, additional_config=llama, kv_offloading_size=1).kv_transfer_config is not None
    with pytest.raises(ValueError, match="the KV connector NixlConnector here"):
        configured(tmp_path, additional_config=llama, kv_transfer_config=connector("NixlConnector"))
    with pytest.raises(ValueError, match="the KV connector OffloadingConnector here"):
        configured(tmp_path, additional_config=llama, kv_offloading_size=1, tensor_parallel_size=2)


def test_vllms_batch_invariance_turns_ours_on(folder_of, monkeypatch):
    from dsa_compile.serving.vllm.settings import options_of

    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert options_of(configured(folder_of())) == {"batch_invariant": True}
    with pytest.raises(ValueError, match="VLLM_BATCH_INVARIANT is set, but batch_invariant is false"):
        configured(folder_of(), additional_config={"dsa": {"batch_invariant": False}})


def test_the_extra_and_the_plugin_name_the_release_that_is_tested(folder_of, monkeypatch):
    project = tomllib.loads((documented.ROOT / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["vllm"] == [f"vllm~={plugin.VLLM_RELEASE}.0"]
    assert importlib.metadata.version("vllm").startswith(plugin.VLLM_RELEASE)
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.35.1")
    monkeypatch.setattr("vllm.EngineArgs.create_engine_config", lambda args: "vLLM's own")
    plugin.register()
    monkeypatch.delenv("VLLM_PLUGINS")
    assert configured(folder_of()) == "vLLM's own"
    with pytest.raises(SystemExit, match=r'^the dsa plugin needs vLLM 0.36, not 0.35.1: pip install "vllm~=0.36.0"$'):
        configured(folder_of(), additional_config={"dsa": {}})


@pytest.fixture
def graphs_for(folder_of):
    def resolve(preset="deepseek-v3.2", budget=8192, requests=256, level=2, drafts=None, **compilation):
        sizes = {"max_num_batched_tokens": budget, "max_num_seqs": requests, "speculative_config": drafts}
        config = configured(folder_of(preset), optimization_level=level, compilation_config=compilation, **sizes)
        compilation = config.compilation_config
        return compilation.cudagraph_mode.name, compilation.prefill_cudagraph_capture_token_sizes

    return resolve


def test_every_step_up_to_8192_tokens_has_a_graph_with_little_padding(graphs_for):
    mode, sizes = graphs_for(budget=16384)
    assert (mode, sizes[0], sizes[-1], len(sizes)) == ("FULL", 1, 8192, 88)
    assert max((size - before - 1) / size for before, size in itertools.pairwise(sizes)) < 1 / 9
    assert graphs_for(budget=300)[1][-2:] == [288, 300]
    assert 100 * 4 in graphs_for(requests=100, drafts=MTP)[1]
    assert (graphs_for(level=1)[0], graphs_for(level=0)[0]) == ("FULL", "NONE")


def test_a_users_graph_settings_win(graphs_for, folder_of):
    assert graphs_for(prefill_cudagraph_capture_token_sizes=[1, 4]) == ("FULL", [1, 4])
    assert graphs_for(max_prefill_cudagraph_capture_tokens=64)[1][-1] == 64
    assert graphs_for(cudagraph_mode="FULL_DECODE_ONLY")[0] == "FULL_DECODE_ONLY"
    assert configured(folder_of(), enforce_eager=True).compilation_config.cudagraph_mode.name == "NONE"
