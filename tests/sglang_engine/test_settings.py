"""Arguments, as SGLang's own parser and resolution treat them with the plugin on. No engine starts."""

import json
import logging
import shlex

import pytest
import torch

from dsa_compile import DsaError
from dsa_compile.benchmarks.vllm_race.checkpoint import config_json
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.serving import sglang as plugin
from dsa_compile.serving.sglang import fields
from tests import checkpoints
from tests.sglang_engine.conftest import DEVICE
from tests.sglang_engine.test_serve import LLAMA
from tests.vllm_engine import documented
from tests.vllm_engine.own_models import write_four_kinds, write_llama

MTP = "--speculative-algorithm EAGLE"
OWN = "tests.vllm_engine.own_models"


def resolved(folder, flags=""):
    from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
    from sglang.srt.server_args import prepare_server_args

    args = prepare_server_args(["--model-path", str(folder), "--device", DEVICE, *shlex.split(flags)])
    args.resolve_once()
    args.check_server_args()
    return resolving_view(args), model_config_of(args)


@pytest.mark.parametrize(("model", "flags"), documented.sglang_commands())
def test_every_documented_command_resolves(tmp_path, monkeypatch, model, flags):
    if (preset := documented.PRESET_OF[model]) is None:
        write_llama(tmp_path)
    else:
        (tmp_path / "config.json").write_text(json.dumps(config_json(PRESETS[preset])))
    monkeypatch.chdir(documented.ROOT)
    args, _ = resolved(tmp_path, shlex.join(flags))
    assert args.attention_backend == plugin.NAME


def test_every_listed_field_is_one_of_sglangs_and_is_listed_once():
    from sglang.srt.server_args import ServerArgs

    listed = [*fields.HONOURED, *fields.ENGINE, *fields.REFUSED, *fields.REPLACED]
    assert set(listed) <= set(ServerArgs.__struct_fields__) and len(listed) == len(set(listed))
    assert {ServerArgs._NS_BY_FIELD[name] for name in fields.REFUSED} <= fields.ACCEPTED_GROUPS
    assert set(ServerArgs._NS_BY_FIELD.values()) > fields.ACCEPTED_GROUPS


def test_every_other_field_is_refused_by_its_name():
    from sglang.srt.server_args import ServerArgs

    from dsa_compile.serving.sglang.refusals import check_arguments, is_accepted

    others = [name for name in ServerArgs.__struct_fields__ if not is_accepted(name) and name not in fields.REPLACED]
    assert len(others) > 300
    for name in others:
        with pytest.raises(DsaError, match=f"does not support --{name.replace('_', '-')}$"):
            check_arguments(ServerArgs(model_path="any", **{name: "changed"}))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--speculative-algorithm EAGLE3", "--speculative-algorithm EAGLE3"),
        (f"{MTP} --speculative-eagle-topk 2", "--speculative-eagle-topk 2"),
        (f"{MTP} --speculative-num-steps 0", "--speculative-num-steps 0"),
        (f"{MTP} --speculative-draft-model-path other", "--speculative-draft-model-path"),
        (f"{MTP} --speculative-token-map hot.pt --speculative-adaptive", "(?=.*-token-map)(?=.*-adaptive)"),
        ("--pp-size 2", "--pp-size"),
        ("--tp-size 2 --attn-dp-size 2", "--attn-dp-size"),
        ("--tp-size 4 --ep-size 2", "--ep-size 2 with --tp-size 4"),
        ("--moe-a2a-backend deepep", "--moe-a2a-backend deepep"),
        ("--enable-hierarchical-cache --enable-lora", "(?=.*--enable-lora)(?=.*--enable-hierarchical-cache)"),
        ("--quantization fp8", "--quantization"),
        ("--load-format gguf", "--load-format gguf"),
        ("--model-impl transformers", "--model-impl transformers"),
        ("--cuda-graph-backend-prefill breakable", "--cuda-graph-backend-prefill breakable"),
        ("""--cuda-graph-config '{"decode": {"backend": "breakable"}}'""", "--cuda-graph-backend-decode breakable"),
        ("--kv-cache-dtype fp8_e5m2", "--kv-cache-dtype fp8_e5m2"),
        ("--kv-cache-dtype bf16 --dtype float16", "--kv-cache-dtype bf16"),
        ("--kv-cache-dtype fp8_e4m3 --dtype float32", "an FP8 cache needs a 16-bit model"),
        ("--page-size 0", "page size must be at least 1"),
        ("--model-loader-extra-config [1]", "--model-loader-extra-config takes a JSON object"),
        ("""--model-loader-extra-config '{"model_class": 3}'""", "model_class .* takes one name"),
        ("""--model-loader-extra-config '{"no_such": 3}'""", "no_such"),
        ("""--json-model-override-args '{"model_type": "unheard_of"}'""", "unheard_of"),
    ],
)
def test_a_refusal_names_its_cause(folders, flags, cause):
    with pytest.raises(DsaError, match=cause):
        resolved(folders["deepseek"], flags)


@pytest.mark.parametrize(
    ("name", "cause"), [("FourKinds", "every cache must be Paged, but .* has a"), ("Capped", "would skip the rest")]
)
def test_a_model_that_cannot_be_served_is_refused(tmp_path, name, cause):
    write_four_kinds(tmp_path)
    with pytest.raises(DsaError, match=cause):
        resolved(tmp_path, f"--model-loader-extra-config '{json.dumps({'model_class': f'{OWN}:{name}'})}'")


def test_sglang_sees_a_plain_model_with_the_checkpoints_limits(folders, tmp_path):
    folder, _ = checkpoints.quantized(folders["deepseek"], tmp_path / "model", "fp8_block")
    overrides = """--json-model-override-args '{"max_position_embeddings": 192}'"""
    args, config = resolved(folder, f"--dtype bfloat16 --attention-backend fa3 {overrides}")
    assert (args.attention_backend, args.page_size, args.disable_radix_cache) == (plugin.NAME, 64, False)
    assert (config.quantization, config.dtype, config.context_len) == (None, torch.bfloat16, 192)
    assert (config.vocab_size, config.hf_eos_token_id) == (200, {1})


@pytest.mark.parametrize(("flags", "prefill"), [("", "full"), ("--disable-prefill-cuda-graph", "disabled")])
def test_steps_are_captured_whole_where_sglang_would_cut_them(folders, monkeypatch, flags, prefill):
    monkeypatch.setattr("sglang.srt.model_executor.cuda_graph_config.default_prefill_backend", lambda: "breakable")
    args, _ = resolved(folders["deepseek"], flags)
    assert (args.cuda_graph_config.decode.backend, args.cuda_graph_config.prefill.backend) == ("full", prefill)


def test_sglangs_log_level_shows_the_plugins_lines_and_not_the_compilers_reports(caplog):
    from dsa_compile.serving.sglang.logs import logger

    caplog.set_level(logging.INFO)
    assert logger.isEnabledFor(logging.INFO) and not logging.getLogger("dsa_compile").isEnabledFor(logging.INFO)


def test_only_the_plugin_takes_its_load_format(folders):
    from sglang.srt.configs.load_config import LoadConfig

    args, _ = resolved(folders["deepseek"], "--load-format dsa")
    assert args.load_format == "auto"
    with pytest.raises(ValueError, match="'dsa' is not a valid LoadFormat"):
        LoadConfig(load_format="dsa")


def test_a_model_without_a_drafter_is_refused_one(tmp_path):
    write_llama(tmp_path)
    with pytest.raises(DsaError, match="mtp"):
        resolved(tmp_path, f"{MTP} --model-loader-extra-config '{json.dumps({'model_class': LLAMA})}'")


@pytest.mark.parametrize(("family", "chat_format"), [("deepseek", "dsv32"), ("glm", None)])
def test_the_chat_format_is_that_of_the_checkpoints_architecture(folders, family, chat_format):
    from sglang.srt.entrypoints.openai.chat_encoding import resolve_chat_encoding_spec

    _, config = resolved(folders[family])
    assert resolve_chat_encoding_spec(hf_config=config.hf_config, tokenizer=None) == chat_format


def test_arguments_resolved_before_the_plugin_was_loaded_are_refused(tmp_path, monkeypatch):
    write_llama(tmp_path)
    monkeypatch.setattr("sglang.srt.arg_groups.resolution_hooks._HOOKS", {})
    monkeypatch.setattr("sglang.srt.configs.model_config._MODEL_CONFIG_FACTORIES", {})
    with pytest.raises(DsaError, match="before it loaded the plugin"):
        resolved(tmp_path)


@pytest.fixture
def load_again(monkeypatch):
    """SGLang's own loading of plugins, with a plugin that is broken."""
    from sglang.srt import plugins

    monkeypatch.setattr(plugins, "_plugins_loaded", False)
    monkeypatch.setattr("dsa_compile.serving.sglang.hooks.install", lambda: 1 / 0)
    return plugins.load_plugins


def test_a_failure_of_the_plugin_ends_the_start_up(load_again):
    with pytest.raises(SystemExit, match="the plugin cannot start: ZeroDivisionError"):
        load_again()


def test_another_release_ends_the_start_up(load_again, monkeypatch):
    monkeypatch.setattr(plugin, "SGLANG_RELEASE", "0.1")
    with pytest.raises(SystemExit, match=r"needs SGLang 0\.1, not 1\.0\.1"):
        load_again()


def test_switched_off_the_plugin_does_nothing(load_again, monkeypatch, caplog):
    monkeypatch.delenv(plugin.SWITCH)
    load_again()
    assert "Failed" not in caplog.text
