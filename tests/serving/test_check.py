"""`check_checkpoint`: sound models pass, and planted faults fail where they were planted."""

import dataclasses
import gc
import json
import threading
import weakref
from pathlib import Path

import pytest
import torch

import dsa_compile
from dsa_compile import DsaError, check_checkpoint
from dsa_compile.extend import Kernel, Pass
from dsa_compile.formats.fp8 import Activations
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.ops.attention import sparse_mla
from dsa_compile.ops.experts import moe
from dsa_compile.ops.indexer import indexer
from dsa_compile.serving.check.checkpoint import CheckpointCheck
from dsa_compile.serving.check.measures import Gap
from dsa_compile.serving.check.rounding import Rounding
from tests import checkpoints
from tests.helpers import Rewriting, in_runner
from tests.model import test_deepseek_v4, test_kimi
from tests.serving.test_protocol import Net

TEXT, CPU = checkpoints.PROMPTS[0], torch.device("cpu")
LLAMA = f"{Path(__file__).parents[2] / 'examples' / 'llama.py'}:Llama"


@pytest.fixture
def no_inductor():
    with in_runner(Rewriting()):
        yield


def wrong_scale():
    """The experts' result is 6% too large, which is less than the noise of FP8."""
    return Kernel(moe, "planted", lambda *args: moe.reference(*args) * 1.06)


def bad_indexer():
    """It forgets the queries' RoPE, but only for a single token."""

    def run(queries, *rest):
        return indexer.reference(queries._replace(rotation=None) if len(queries.q) == 1 else queries, *rest)

    return Kernel(indexer, "planted", run)


def stale_weight():
    """It keeps one matrix of the first experts that it sees."""
    kept = []

    def run(x, experts, weights, routed, *rest):
        kept.append(kept[0] if kept else routed.down)
        return moe.reference(x, experts, weights, routed._replace(down=kept[0]), *rest)

    return Kernel(moe, "planted", run)


def wrong_softmax_scale():
    def run(graph):
        sites = [node for node in graph.nodes if node.target is sparse_mla]
        for node in sites:
            node.update_arg(2, node.args[2] * 1.3)
        return len(sites)

    return Pass("sharper", run, after="sparse_mla")


def small_checkpoint(family, folder):
    if family == "v4":
        test_deepseek_v4.stock_model(**test_deepseek_v4.LAYERS, **test_deepseek_v4.SMALL_GROUPS).save_pretrained(folder)
    elif family == "kimi":
        test_kimi.stock_model().save_pretrained(folder)
    else:
        checkpoints.write(family, folder)
    return folder


@pytest.mark.parametrize("family", [*checkpoints.KIN, "kimi", "v4"])
def test_each_family_passes(no_inductor, tmp_path, family):
    """DeepSeek-V3.2 and GLM pass in the tests below."""
    report = check_checkpoint(small_checkpoint(family, tmp_path), TEXT, device=CPU, dtype=torch.bfloat16)
    assert report.ok and not report.notes, str(report)
    assert all(0 < block.error.value < 0.05 for block in report.blocks if block.name.endswith("attend"))


def test_fp8_activations_are_explained_only_where_kernels_use_them():
    torch.manual_seed(1)  # with seed 0, the input would equal the noise
    layer, x = dsa_compile.load_model("tiny", layers=1).model.layers[0].mlp.down_proj, torch.randn(64, 256).bfloat16()
    errors = {}
    for target in ("cpu", "sm90"):
        with Rounding(torch.bfloat16, CPU, target, quantize=None):
            rounded = layer(x)
        errors[target] = float(Gap.between(rounded, layer(x)).errors.mean())
    real = float(Gap.between(layer(Activations.encode(x).decode()), layer(x)).errors.mean())
    assert errors["sm90"] == pytest.approx(real, rel=0.15) and errors["cpu"] < real / 5


def test_the_figures_are_those_of_whole_models(no_inductor, folders):
    threads, report = threading.active_count(), check_checkpoint(folders["glm"], TEXT, device=CPU)
    assert report.ok and threading.active_count() <= threads + 1  # tqdm may have started its own
    logits = checkpoints.as_the_engines(folders["glm"])(torch.tensor([TEXT]), use_cache=False).logits[0]
    want = float(torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(TEXT[1:])).exp())
    assert report.perplexity == pytest.approx({"plain": want, "compiled": want, "rounded": want}, rel=1e-4)
    names = [f"model.layers.{i}.{half}" for i in range(4) for half in ("attend", "feed_forward")]
    assert [block.name for block in report.blocks] == names
    kinds = [[each.kind for each in block.picks] for block in report.blocks]
    assert kinds == [["index"], [], [], ["experts"], ["index"], ["experts"], [], ["experts"]]
    assert all(each.value == 1 for block in report.blocks for each in block.picks)
    assert max(block.error.limit for block in report.blocks) < 1e-3


def test_one_layer_has_weights_at_a_time(no_inductor, folders, tmp_path):
    folder = checkpoints.quantized(folders["deepseek"], tmp_path, "fp8_block")[0]
    check, seen = CheckpointCheck(Source.open(folder), CPU, dtype=torch.bfloat16, kv_cache="fp8"), {}

    def listen(block, total):
        gc.collect()
        for model in (check.plain, check.served):
            loaded = {name: p for name, p in model.named_parameters() if "layers" in name and not p.is_meta}
            assert loaded and all(name.startswith(block.layer) for name in loaded) and total == 4
            seen.setdefault(block.layer, []).extend(weakref.ref(p.untyped_storage()) for p in loaded.values())
        assert not any(ref() is not None for layer, refs in seen.items() if layer != block.layer for ref in refs)

    report = check.run(check.checked(TEXT), listen)
    assert report.ok and len(seen) == 2, str(report)


@pytest.mark.parametrize(
    ("plant", "layer", "op", "quantity"),
    [
        (wrong_scale, 1, "moe", "scale in"),
        (bad_indexer, 0, "indexer", "changed index picks in single-token steps"),
        (stale_weight, 2, "moe", ""),
        (wrong_softmax_scale, 0, "sparse_mla", "after the pass sharper"),
    ],
)
def test_planted_faults_fail_at_their_layer_and_op(no_inductor, folders, plant, layer, op, quantity):
    settings = {"device": CPU, "dtype": torch.bfloat16, "layers": layer + 1, "options": {"extensions": [plant()]}}
    report = check_checkpoint(folders["glm"], TEXT, **settings)
    assert not report.ok and report.verdict.startswith("FAIL"), str(report)
    assert report.fault.layer == f"model.layers.{layer}" and op in report.fault.op and quantity in report.fault.reason


def test_a_loaded_model_is_held_to_the_checkpoints_weights(no_inductor, folders):
    model = dsa_compile.load_model(folders["deepseek"])
    assert check_checkpoint(folders["deepseek"], TEXT, model=model).ok
    name = "model.layers.1.mlp.experts.down_proj"
    model.get_parameter(name)[3].mul_(1.1)
    report = check_checkpoint(folders["deepseek"], TEXT, model=model)
    assert report.fault[:2] == ("model.layers.1", name)
    assert [block.ok for block in report.blocks] == [True, True, True, False]
    with pytest.raises(DsaError, match=r"only one of them has model\.layers\.1\.self_attn\.indexer"):
        check_checkpoint(folders["glm"], TEXT, model=model)


class Own(Net):
    def __init__(self, config):
        super().__init__()


def test_a_users_model_with_every_kind_of_cache(no_inductor, tmp_path):
    from safetensors.torch import save_file

    save_file(Net().state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"vocab_size": 11, "dtype": "float32"}))
    text = [token % 11 for token in TEXT]
    report = check_checkpoint(tmp_path, text, model_class=Own, device=CPU, page_size=4)
    want = float((-Net().whole(text[:-1])[range(len(text) - 1), text[1:]].mean()).exp())
    assert report.ok and report.perplexity["compiled"] == pytest.approx(want, rel=1e-4), str(report)


def test_weights_that_are_not_finite_fail_and_the_json_stays_valid(no_inductor, folders, tmp_path):
    tensors = checkpoints.tensors_of(folders["deepseek"])
    tensors["model.layers.0.mlp.up_proj.weight"][0, 0] = torch.nan
    report = check_checkpoint(checkpoints.variant(folders["deepseek"], tmp_path, tensors), TEXT, device=CPU, layers=1)
    found = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert not found["ok"] and found["fault"]["layer"] == "model.layers.0" and found["perplexity"]["plain"] is None
    assert "the plain model's own result is not finite" in report.verdict and "FAIL" in report.to_html()


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (TEXT[:12], {}, "the text has 12 tokens, but the check needs 20 or more: .* top-k of 12"),
        (TEXT, {"max_tokens": 12}, "must be from 20 to 256, to pass the top-k of 12"),
        ("some text " * 9, {}, "must be a list of token ids"),
        ([*TEXT, 200], {}, "token id 200 .* out of range"),
        (TEXT, {"kv_cache": "int8"}, "unknown cache type"),
        (TEXT, {"dtype": "bf16"}, "dtype must be"),
        (TEXT, {"device": "card"}, "device must be"),
    ],
)
def test_bad_input_is_refused_before_a_weight_is_read(folders, monkeypatch, text, settings, message):
    monkeypatch.delattr(Source, "load")
    with pytest.raises(DsaError, match=message):
        check_checkpoint(folders["deepseek"], text, **settings)


def real_widths(preset="deepseek-v3.2"):
    """A dense layer and two with experts. There are fewer heads and smaller experts, as on one rank of eight."""
    source = Source.open(preset)
    sizes = {"num_attention_heads": source.config.num_attention_heads // 8, "moe_intermediate_size": 256}
    sizes |= {"intermediate_size": 2304, "first_k_dense_replace": 1, "n_routed_experts": 32, "vocab_size": 8192}
    return dataclasses.replace(source, config=dataclasses.replace(source.config, **sizes))


def checked_on_gpu(device, plant=None, layers=3, **settings):
    options = {"extensions": [plant()]} if plant else None
    check = CheckpointCheck(real_widths(), device, layers=layers, options=options, **{"kv_cache": "fp8"} | settings)
    return check.run(torch.randint(8192, (2400,), generator=torch.Generator().manual_seed(0)).tolist())


@pytest.mark.gpu
def test_real_kernels_pass_at_real_widths(device):
    report = checked_on_gpu(device)
    assert report.ok, str(report)


@pytest.mark.gpu
@pytest.mark.parametrize(("plant", "layer"), [(wrong_scale, 1), (bad_indexer, 0), (stale_weight, 2)])
def test_planted_faults_fail_at_real_widths(device, plant, layer):
    report = checked_on_gpu(device, plant, layer + 1)
    assert report.fault and report.fault.layer == f"model.layers.{layer}", str(report)
