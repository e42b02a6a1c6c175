"""A user's own class is loaded, quantized, cut among ranks and updated, or is told what is wrong."""

import dataclasses
import functools
import json
import pickle
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

import dsa_compile
from dsa_compile import DsaError, layers, load_model, update_weights
from dsa_compile.cli.launch import run_on_ranks
from dsa_compile.formats.weights import Weight
from dsa_compile.model.checkpoints import loading
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.model.checkpoints.tensor_names import entries
from dsa_compile.model.layers.matrices import tensor_names
from dsa_compile.model.ranks import Ranks
from dsa_compile.model.sharding import MODES, shard
from dsa_compile.serving.explain import explain_layers
from dsa_compile.serving.plan_check import check_plan
from tests.checkpoints import MX
from tests.helpers import Rewriting, in_runner
from tests.model import own_models
from tests.model.own_models import GPT, SIZES
from tests.serving.test_ranks import ON_CPU

PROMPTS = [[3, 1, 4, 1, 5, 9, 2, 6], [50, 7]]
FILE, CPU = f"{own_models.__file__}:GPT", torch.device("cpu")
SCHEMES = {
    "fp8_block": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "mxfp4": {"quant_method": "quark", "global_quant_config": {"weight": MX}},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
}


def trained(seed=0):
    torch.manual_seed(seed)
    model = GPT(SimpleNamespace(**SIZES)).requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) * (0.1 if parameter.ndim == 1 else 0.05))
    model.spelling.copy_(torch.randperm(51))
    return model


def saved(folder, tensors, **config):
    folder.mkdir(exist_ok=True)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(SIZES | {"dtype": "float32"} | config))
    return folder


def quantized(folder, format):
    """A checkpoint with its experts one by one, and the plain model that has the same values."""
    plain, tensors = trained(), {}
    for entry in entries(plain):
        if entry.name.endswith("weight") and entry.name.split(".")[-2] in (
            "c_attn",
            "c_proj",
            "c_fc",
            "w1",
            "w2",
            "w3",
        ):
            coded = Weight.encode(entry.weight.data, format)
            entry.weight.data.copy_(coded.decode(torch.float32))
            tensors |= {name: part for name, part in zip(tensor_names(entry.name, format), coded) if part is not None}
        else:
            tensors[entry.name] = entry.weight.data
    return saved(folder, tensors, quantization_config=SCHEMES[format]), plain


def run(model, backend="eager"):
    result = dsa_compile.generate(model, PROMPTS, max_new_tokens=4, backend=backend, page_size=8)
    return result.tokens, pytest.approx([p for row in result.logprobs for p in row], abs=1e-4)


def assert_alike(model, want, backend="eager"):
    (tokens, logprobs), (right_tokens, right_logprobs) = run(model, backend), run(want)
    assert tokens == right_tokens and logprobs.expected == right_logprobs


def variant(**attributes):
    return type("Variant", (GPT,), attributes)


@pytest.fixture
def folder(tmp_path):
    return saved(tmp_path / "gpt", trained().state_dict())


@pytest.mark.parametrize("model_class", [GPT, FILE, "tests.model.own_models:GPT"], ids=["class", "file", "module"])
def test_it_loads_with_its_ties_and_buffers(folder, model_class):
    model = load_model(folder, model_class=model_class)
    assert model.unembed.weight is model.wte.weight and type(model.h[0].attn.c_attn) is nn.Linear
    assert_alike(model, trained())


def test_only_what_was_asked_for_in_float32_stays_so(folder):
    model = load_model(folder, model_class=GPT, dtype=torch.bfloat16)
    wide = [name for name, p in model.h[0].named_parameters() if p.dtype == torch.float32]
    assert wide == ["moe.balance"] and model.waves.equal(trained().waves)


def test_planning_a_huge_model_allocates_nothing(tmp_path):
    saved(tmp_path, {}, n_embd=8192, n_inner=32768, n_expert=512)
    plan = Source.open(tmp_path, model_class=GPT, random=True).plan()
    assert sum(p.numel() for p in plan.parameters()) > 8e11 and plan.waves.any()


def test_a_renaming_reaches_each_expert_and_its_own_names_still_serve(tmp_path):
    names = {r"^h\.": "model.layers.", r"pool\.(\d+)\.": r"expert_\1.", "wte": "model.embed"}
    renamed, want = variant(checkpoint_names=names), trained()
    want.checkpoint_names = names
    tensors = {entry.name: entry.weight.data for entry in entries(want)}
    assert "model.layers.1.moe.expert_3.w2.weight" in tensors and "unembed.weight" not in tensors
    model = load_model(saved(tmp_path, tensors), model_class=renamed)
    assert_alike(model, want)
    update_weights(model, trained(1).state_dict())
    assert_alike(model, trained(1))
    assert len(load_model(tmp_path, model_class=renamed, layers=1).h) == 1


@pytest.mark.parametrize("format", SCHEMES)
def test_a_quantized_checkpoint_stays_quantized_in_plain_layers(tmp_path, format):
    folder, plain = quantized(tmp_path, format)
    model = load_model(folder, model_class=GPT)
    assert {p.itemsize for name, p in model.h[0].named_parameters() if name.endswith("packed")} == {1}
    assert model.h[0].moe.pool.w2.equal(plain.h[0].moe.pool.w2)
    report = explain_layers(load_model(folder, model_class=GPT, dtype=torch.bfloat16), {"target": "sm90"}, tokens=4)
    assert (report.applied("quantize"), report.applied("moe")) == (8, 2)
    served = {k["provider"] for k in report.to_dict()["kernels"] if k["op"] in ("moe", "quantized_linear")}
    assert served and "reference" not in served
    assert_alike(model, plain)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8_block", "mxfp4"])
def test_quantized_plain_layers_run_on_our_kernels(tmp_path, device, format):
    folder, plain = quantized(tmp_path, format)
    model = load_model(folder, model_class=GPT, dtype=torch.bfloat16, device=device)
    dsa_compile.arrange_weights(model)
    settings = {"max_new_tokens": 3, "prompt_logprobs": True}
    got = dsa_compile.generate(model, PROMPTS, options={"require": ["quantize", "moe"]}, **settings)
    want = dsa_compile.generate(plain, PROMPTS, backend="eager", **settings)
    errors = torch.tensor(got.prompt_logprobs[0]) - torch.tensor(want.prompt_logprobs[0])
    assert errors.abs().median() < 0.3


def test_quantized_plain_layers_compile_update_and_cast(tmp_path):
    folder, plain = quantized(tmp_path, "fp8_block")
    model, blank = load_model(folder, model_class=GPT), load_model(folder, model_class=GPT, random_weights=True)
    dsa_compile.arrange_weights(blank)
    update_weights(blank, model.state_dict())
    with in_runner(rewriting := Rewriting()):
        assert_alike(blank, plain, "dsa")
    assert rewriting.applied("moe") == 1
    update_weights(model, trained(1).state_dict())
    got, want = model.h[1].moe.pool.w3, trained(1).h[1].moe.pool.w3
    assert 0 < (got - want).norm() < 0.05 * want.norm()
    with pytest.raises(DsaError, match="update_weights"):
        model.load_state_dict(plain.state_dict(), strict=False)
    linear = model.bfloat16().h[0].attn.c_attn
    assert [t.dtype for t in (linear.weight, linear.bias, linear.weight_scale_inv)] == [torch.bfloat16] * 2 + [
        torch.float32
    ]


def test_random_weights_take_a_format_and_spare_the_router_and_the_head(folder):
    (folder / "model.safetensors").unlink()
    model = load_model(folder, model_class=GPT, random_weights=True, weights="mxfp4")
    formats = {entry.name: entry.weight.format for entry in entries(model)}
    assert formats["h.0.moe.pool.3.w1.weight"] == formats["h.0.attn.c_attn.weight"] == "mxfp4"
    assert formats["h.0.moe.router.weight"] == formats["wte.weight"] == "plain"
    assert all(-10 < p <= 0 for p in run(model)[1].expected)


@pytest.mark.parametrize("buffer_bytes", [3000, 1 << 20])
def test_a_rank_reads_its_heads_of_each_packed_projection(monkeypatch, tmp_path, buffer_bytes):
    monkeypatch.setattr(loading, "BUFFER_BYTES", buffer_bytes)
    folder, plain = quantized(tmp_path, "mxfp4")
    source = Source.open(folder, model_class=GPT)
    share = source.load(shard(source.plan(), "tensor", Ranks(1, 2)), CPU).h[0].attn
    assert share.c_attn.weight.equal(plain.h[0].attn.c_attn.weight.view(3, 2, 128, 128)[:, 1].flatten(0, 1))
    assert (share.n_head, share.cache.width, share.slope.tolist()) == (2, 256, [0.25, 0.125])
    assert not share.c_proj.bias.any()


def test_part_of_a_model_is_loaded_at_a_time(folder):
    source = Source.open(folder, model_class=GPT)
    model = source.load(source.plan(), CPU, only=lambda name: name.startswith("h.1."))
    assert model.wte.weight.is_meta and model.h[1].moe.pool.w1.equal(trained().h[1].moe.pool.w1)
    dsa_compile.arrange_weights(model)
    assert_alike(source.load(model, CPU, only=lambda name: not name.startswith("h.1.")), trained())


class HeadlessGPT(GPT):
    """It multiplies by the embedding's weight itself, and sums where transformers' plans do."""

    tp_plan = {key: word for key, word in GPT.tp_plan.items() if key not in ("unembed", "h.*.moe")}  # noqa: RUF012
    ignored_weights = ("unembed",)

    def __init__(self, config):
        super().__init__(config)
        del self.unembed

    def logits(self, hidden):
        return F.linear(hidden, self.wte.weight)


def on_two_ranks(folder, fp8_folder, plain, ranks):
    for mode in MODES:
        model = load_model(folder, model_class=GPT, parallel=mode)
        assert model.h[0].moe.pool.w1.numel() == 4 * 256 * 128 // 2
        assert_alike(model, trained())
        update_weights(model, trained(1).state_dict())
        assert_alike(model, trained(1))
    assert_alike(load_model(folder, model_class=HeadlessGPT, parallel="tensor"), trained())
    ours = functools.partial(load_model, "tiny", model_class=OfOurLayers, dtype=torch.float32)
    assert_alike(ours(parallel="tensor"), ours())
    with in_runner(rewriting := Rewriting()):
        assert_alike(load_model(fp8_folder, model_class=GPT, parallel="expert"), plain, "dsa")
    return rewriting.applied("moe")


@pytest.mark.skipif(sys.platform != "linux", reason="the test names Linux's loopback interface")
def test_two_ranks_give_the_same_tokens_before_and_after_an_update(monkeypatch, folder, tmp_path):
    for name, value in ON_CPU.items():
        monkeypatch.setenv(name, value)
    assert run_on_ranks(functools.partial(on_two_ranks, folder, *quantized(tmp_path / "fp8", "fp8_block")), 2) == 1


def test_a_sum_that_the_code_would_skip_is_refused(folder):
    source = Source.open(folder, model_class=HeadlessGPT)
    model = source.load(shard(source.plan(), "tensor", Ranks(0, 2)), CPU)
    for moe in (block.moe for block in model.h):
        moe.forward = lambda x, moe=moe: moe.pool(x, x[:, :2].long(), x[:, :2]) + moe.c_fc(x) @ moe.c_proj.weight.T
    with pytest.raises(DsaError, match=r"sums the result of h\.0\.moe\.c_proj .* never calls that module"):
        dsa_compile.Runner(model, dsa_compile.allocate_caches(model, 1), backend="eager")


def test_a_plan_is_not_left_unchecked_for_lack_of_memory(folder, monkeypatch):
    source = Source.open(folder, model_class=HeadlessGPT)
    model = source.load(shard(source.plan(), "tensor", Ranks(0, 2)), CPU)
    caches = dsa_compile.allocate_caches(model, 1)
    monkeypatch.setattr("dsa_compile.model.checkpoints.build.free_memory", lambda device: 0)
    with pytest.raises(DsaError, match="will not fit"):
        dsa_compile.Runner(model, caches, backend="eager")


def runner_of_a_rank(name, model_class):
    source = Source.open(name, model_class=model_class)
    model = source.load(shard(source.plan(), "tensor", Ranks(0, 2)), CPU)
    return dsa_compile.Runner(model, dsa_compile.allocate_caches(model, 1), backend="eager")


def test_the_plan_check_covers_the_code_that_fills_a_block_drafters_caches():
    source = Source.open("tiny-v4.1")
    model = source.load(shard(source.plan(mtp=True), "tensor", Ranks(0, 2)), CPU)
    model.mtp.store_context = mock.Mock(wraps=model.mtp.store_context)
    check_plan(model)
    model.mtp.store_context.assert_called_once()


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        (
            dict.fromkeys(("h.*.attn.n_head", "h.*.attn.heat", "h.*.attn.slope"), "whole"),
            r"unflatten in h\.0\.attn \(.*own_models\.py:\d+\).* a rank \[2, 128, 2, 4, 32\]",
        ),
        ({"h.*.attn.c_attn": "colwise"}, r"chunk in h\.0\.attn .* a rank \[2, 128\] of \[2, 384\]"),
    ],
)
def test_a_plan_that_would_cut_through_heads_is_refused(folder, changes, complaint):
    forgetful = type("Forgetful", (GPT,), {"tp_plan": GPT.tp_plan | changes})
    with pytest.raises(DsaError, match=complaint):
        runner_of_a_rank(folder, forgetful)


@pytest.mark.parametrize("norm", [lambda x: F.rms_norm(x, x.shape[-1:]), lambda x: x - x.mean(-1, keepdim=True)])
def test_a_norm_across_all_heads_is_refused(monkeypatch, folder, norm):
    def forward(self, x):
        return F.linear(norm(x), self.weight, self.bias)

    monkeypatch.setattr(nn.Linear, "forward", forward)
    with pytest.raises(DsaError, match=r"in h\.0\.attn\.c_proj .* \[2, 128\] of \[2, 256\], to average over"):
        runner_of_a_rank(folder, GPT)


def test_a_subclass_of_ours_runs_a_preset_and_must_plan_what_it_adds():
    class Gated(layers.CausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.model.layers[0].self_attn.extra = nn.Linear(256, 256)

    model = load_model("tiny", model_class=Gated, layers=1)
    assert_alike(model, load_model("tiny", layers=1))
    with pytest.raises(DsaError, match=r"does not name model\.layers\.0\.self_attn\.extra\.weight"):
        shard(Source.open("tiny", model_class=Gated).plan(), "tensor", Ranks(0, 2))
    Gated.tp_plan = Gated.tp_plan | {"model.layers.*.self_attn.extra": "whole"}
    assert shard(Source.open("tiny", model_class=Gated).plan(), "tensor", Ranks(0, 2)).model.layers[0].ranks.size == 2


@dataclasses.dataclass
class Sizes:
    vocab_size: int
    n_embd: int
    n_head: int
    n_inner: int
    n_expert: int
    block_size: int
    n_layer: int = 7


class OfOurLayers(nn.Module):
    """Its blocks bring their own plans."""

    tp_plan = {"embed": "embedding_rowwise"}  # noqa: RUF012

    def __init__(self, config):
        super().__init__()
        self.config, self.embed = config, nn.Embedding(config.vocab_size, config.hidden_size)
        self.rotary = layers.Rotary(config.qk_rope_head_dim)
        self.attention, self.moe = layers.Attention(config, has_indexer=True), layers.MoE(config)

    def hidden_states(self, tokens, batch, caches):
        x = self.embed(tokens)
        x = x + self.attention(x, None, self.rotary(batch.positions), batch, caches[0])[0]
        return x + self.moe(x)

    def logits(self, hidden):
        return hidden @ self.embed.weight.T / 100


def test_a_dataclass_takes_its_fields_from_the_config(folder):
    saved(folder, {}, eos_token_id=5)
    config = Source.open(folder, model_class=variant(config_class=Sizes)).config
    assert config == Sizes(**SIZES) and config.eos_token_id == 5


def test_the_keys_that_the_runtime_reads_are_checked(folder):
    config = Source.open(saved(folder, {}, vocab_size=51.0, eos_token_id=[1.0, 2]), model_class=GPT).config
    assert repr((config.vocab_size, config.eos_token_id)) == "(51, [1, 2])"
    for change, message in ({"eos_token_id": "2"}, "eos_token_id cannot be '2'"), ({"n_layer": 10**6}, "limit is 512"):
        with pytest.raises(DsaError, match=message):
            Source.open(saved(folder, {}, **change), model_class=GPT)


def test_another_process_can_read_a_source_whose_class_is_in_a_file(folder, monkeypatch):
    (folder / "mine.py").write_text(
        "from tests.model.own_models import GPT\nclass Settings:\n    from_json = classmethod(lambda cls, raw: cls())\n"
        "class Mine(GPT):\n    config_class = Settings\n"
    )
    monkeypatch.setattr(sys, "path", list(sys.path))
    source = Source.open(folder, model_class=f"{folder}/mine.py:Mine")
    sent = pickle.dumps(source)
    del sys.modules[type(source.config).__module__]
    assert type(pickle.loads(sent).config).__name__ == "Settings"


def test_a_checkpoint_cannot_name_a_class(folder):
    (folder / "model.py").write_text("raise SystemExit('it ran')")
    saved(folder, {}, model_type="mine", auto_map={"AutoModelForCausalLM": "model.GPT"}, model_class=FILE)
    with pytest.raises(DsaError, match=r"unknown model type 'mine'.*--model-class"):
        load_model(folder)


def derives_a_buffer(self, config):
    GPT.__init__(self, config)
    self.register_buffer("twice", self.h[0].moe.pool.w1 * 2)


@pytest.mark.parametrize(
    ("model_class", "message"),
    [
        ("GPT", "named as FILE.py:Class or module:Class"),
        ("absent.py:GPT", "there is no file .*absent.py"),
        ("no_such_module:GPT", "cannot import no_such_module"),
        ("tests.model.own_models:Gpt", "has no class Gpt; its models: GPT"),
        ("tests.model.own_models:SIZES", "must be a subclass of torch.nn.Module"),
        (nn.Identity(), "not an instance"),
        (variant(logits=None), r"lacks a method logits\(hidden\)"),
        (variant(__init__=lambda self, config: config.n_kv), r"no attribute 'n_kv' \(.*test_own_model.py:\d+\)"),
        (variant(__init__=derives_a_buffer), "the buffer twice has no values"),
        (variant(config_class=dict), "must be a dataclass, or have from_json"),
        (variant(checkpoint_names={"(": ""}), "no regular expression"),
        (variant(checkpoint_names={"ln_2": "ln_1"}), "gives both h.0.ln_1.weight and h.0.ln_2.weight the name"),
    ],
)
def test_a_bad_class_is_refused(folder, model_class, message):
    with pytest.raises(DsaError, match=message):
        load_model(folder, model_class=model_class)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"h.1.attn.heat": None}, "is missing h.1.attn.heat"),
        ({"h.1.moe.pool.w2": None}, "is missing h.1.moe.pool.0.w2.weight"),
        ({"ln_f.bias": None, "norm.bias": torch.ones(128)}, "missing ln_f.bias. It has norm.bias, .* checkpoint_names"),
        ({"h.0.attn.mask": torch.ones(3)}, "nothing in the model consumes h.0.attn.mask"),
        ({"h.0.ln_1.bias": torch.ones(3)}, r"h.0.ln_1.bias has shape \[3\], but the config implies \[128\]"),
        ({"h.0.moe.pool.w1": torch.ones(5, 256, 128)}, "implies a stack of 4 experts"),
        ({"spelling": torch.ones(51)}, "spelling has dtype torch.float32"),
        ({"unembed.weight": torch.ones(51, 128)}, "ties unembed.weight to wte.weight, but their stored values differ"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, change, message):
    tensors = {name: tensor for name, tensor in (trained().state_dict() | change).items() if tensor is not None}
    with pytest.raises(DsaError, match=message):
        load_model(saved(tmp_path, tensors), model_class=GPT)


@pytest.mark.parametrize(
    ("change", "mode", "size", "message"),
    [
        (None, "tensor", 2, "Variant has no tp_plan"),
        ({}, "tensor", 8, "h.0.attn.n_head is 4, which does not divide among 8 ranks"),
        ({"h.*.atn.c_proj": "rowwise"}, "tensor", 2, "'h.*.atn.c_proj', which names nothing"),
        ({"ln_f": "sideways"}, "tensor", 2, "unknown word 'sideways'"),
        ({"ln_f": "colwise"}, "tensor", 2, "ln_f, which is a LayerNorm and not a linear layer"),
        ({"unembed": None}, "tensor", 2, "unembed.weight is tied to wte.weight"),
        ({"h.*.moe.c_fc": None}, "tensor", 2, "h.0.moe is summed over the ranks, but .* not name h.0.moe.c_fc.weight"),
        ({"h.*.attn.c_proj": None, "h.*.attn.c_proj.weight": "rowwise"}, "tensor", 2, "nothing would sum"),
        ({"h.*.attn.c_attn.weight": "colwise"}, "tensor", 2, "cuts h.0.attn.c_attn.weight twice"),
        ({"h.*.moe": "experts"}, "data", 2, "h.0.moe cannot be dealt out among ranks: it has no stack"),
    ],
)
def test_a_bad_plan_is_refused(folder, change, mode, size, message):
    plan = None if change is None else {key: word for key, word in (GPT.tp_plan | change).items() if word}
    with pytest.raises(DsaError, match=message):
        shard(Source.open(folder, model_class=variant(tp_plan=plan)).plan(), mode, Ranks(0, size))
