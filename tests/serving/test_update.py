"""New weights go into a loaded model in place, whatever its format, share and arrangement."""

import copy
import dataclasses
import re

import pytest
import torch

import dsa_compile
from dsa_compile import DsaError, update_weights
from dsa_compile.formats.arrangements import rearranged
from dsa_compile.formats.weights import Weight
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.model.checkpoints.tensor_names import entries
from dsa_compile.model.families.deepseek.config import PRESETS
from dsa_compile.model.layers.matrices import tensor_names
from dsa_compile.model.ranks import ALONE, Ranks
from dsa_compile.model.sharding import shard
from dsa_compile.serving import update
from dsa_compile.serving.cuda_graphs import graphed
from tests import checkpoints
from tests.helpers import Rewriting, in_runner

CONFIG = dataclasses.replace(
    PRESETS["tiny"],
    num_hidden_layers=1,
    first_k_dense_replace=0,
    n_routed_experts=4,
    vocab_size=203,
    attention_bias=True,
)
O_PROJ, EXPERTS = "model.layers.0.self_attn.o_proj.weight", "model.layers.0.mlp.experts"
GATE = f"{EXPERTS}.1.gate_proj.weight"


def model_in(format, mode="tensor", ranks=ALONE, mtp=False, device="cpu", **changes):
    source = Source("test", dataclasses.replace(CONFIG, **changes), None, format)
    return source.load(shard(source.plan(mtp=mtp), mode, ranks), torch.device(device))


def named(model):
    """The model's tensors as a checkpoint holds them."""
    return {name: t.clone() for entry in entries(model) for name, t in entry.tensors()}


def bits(model):
    return {name: p.flatten().view(torch.uint8).clone() for name, p in model.named_parameters()}


def assert_same(got, want):
    assert [name for name in want if not got[name].equal(want[name])] == []


@pytest.fixture(scope="module")
def trained():
    """Another model's bf16 weights."""
    return {
        name: -tensor.flip(0) if tensor.ndim > 1 else tensor.flip(0)
        for name, tensor in named(model_in("bf16", mtp=True)).items()
    }


def arrange(model, format):
    """As `arrange_weights` does, with no vendor's library to ask."""
    experts = model.model.layers[0].mlp.experts
    experts.formats = {"gate_up_proj": format, "down_proj": format.replace("+up_first", "")}
    for name, held in experts.formats.items():
        for field, key in enumerate(tensor_names(name, held)):
            if hasattr(experts, key):
                getattr(experts, key).copy_(rearranged(held, field, getattr(experts, key)))
    return model


@pytest.mark.parametrize("format", ["bf16", "fp8_block", "mxfp4", "nvfp4"])
def test_floats_are_quantized_into_the_same_memory(trained, format):
    model = model_in(format, mtp=True)
    addresses = [p.data_ptr() for p in model.parameters()]
    update_weights(model, trained)
    assert addresses == [p.data_ptr() for p in model.parameters()]
    for entry in entries(model):
        got, want = entry.weight.decode(torch.float32), trained[entry.name].float()
        assert got.equal(Weight.encode(want, entry.weight.format).decode(torch.float32)), entry.name
        assert (got - want).norm() < 0.13 * want.norm()


@pytest.mark.parametrize(("format", "mode"), [("fp8_block", "tensor"), ("nvfp4", "tensor"), ("mxfp4", "expert")])
def test_a_rank_takes_its_share_of_floats_and_of_codes(trained, format, mode):
    whole, shares = model_in(format), [model_in(format, mode, Ranks(rank, 2)) for rank in range(2)]
    twin = copy.deepcopy(shares[1])
    for model in (whole, *shares):
        update_weights(model, trained)
    held = [{e.name: (e.weight.decode(torch.float32), e.cut) for e in entries(share)} for share in shares]
    for entry in entries(whole):
        parts, cuts = zip(*(share[entry.name] for share in held if entry.name in share))
        joined = torch.cat(parts, cuts[0].axis)[: entry.shape[0]] if cuts[0] else parts[0]
        assert joined.equal(entry.weight.decode(torch.float32)), entry.name
    update_weights(twin, whole.state_dict())
    assert_same(bits(twin), bits(shares[1]))


@pytest.mark.parametrize(
    "format",
    ["fp8_block+fnuz+shuffled", "fp8_block+pow2+up_first", "mxfp4+shuffled", "nvfp4+one_scale+up_first+swizzled"],
)
def test_an_arranged_model_stays_arranged(trained, format):
    model = model_in(format.partition("+")[0])
    experts = model.model.layers[0].mlp.experts
    for scale in (experts.gate_up_proj_scale_inv, experts.down_proj_scale_inv) if "pow2" in format else ():
        scale.fill_(2.0**-9)
    update_weights(arrange(model, format), trained)
    want = torch.stack(
        [torch.cat([trained[f"{EXPERTS}.{e}.{p}_proj.weight"] for p in ("gate", "up")]) for e in range(4)]
    )
    errors = (experts.matrix("gate_up_proj", torch.float32) - want).norm(dim=-1) / want.float().norm(dim=-1)
    assert errors.max() < (0.05 if "fp8" in format else 0.18)
    if "pow2" in format:
        assert not experts.gate_up_proj_scale_inv.log2().frac().any()
        with pytest.raises(DsaError, match="do not have scales that are powers of two"):
            update_weights(model, named(model_in("fp8_block")))
    if "one_scale" in format:
        assert experts.gate_up_proj_scale_2[:, 0].equal(experts.gate_up_proj_scale_2[:, 1])
        with pytest.raises(DsaError, match="give both in one update"):
            update_weights(model, {GATE: trained[GATE]})
        with pytest.raises(DsaError, match="do not have one tensor scale"):
            update_weights(model, named(model_in("nvfp4")))


def test_a_dequantized_checkpoint_with_ue8m0_scales_comes_back_exactly():
    model = model_in("fp8_block")
    linear = model.model.layers[0].self_attn.o_proj
    linear.weight_scale_inv.copy_(linear.weight_scale_inv.log2().ceil().exp2())
    linear.weight.copy_((linear.weight.float() * 0.7).to(linear.weight.dtype))
    before = linear.matrix("weight", torch.bfloat16)
    update_weights(model, {O_PROJ: before})
    assert linear.matrix("weight", torch.bfloat16).equal(before)


def test_an_iterator_may_reuse_its_buffer_and_send_scales_first(trained):
    want, got, buffer = model_in("fp8_block"), model_in("fp8_block"), torch.empty(1 << 20, dtype=torch.uint8)
    update_weights(want, trained)

    def sent():
        for name, tensor in reversed(named(want).items()):
            yield name, buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)

    update_weights(got, sent())
    assert_same(bits(got), bits(want))


@pytest.mark.parametrize("given_as", [dict, iter])
def test_a_refusal_writes_nothing(trained, given_as):
    model, codes = model_in("fp8_block"), trained[GATE].to(torch.float8_e4m3fn)
    before, others = bits(model), [(O_PROJ, trained[O_PROJ]), ("model.norm.weight", torch.zeros(256))]
    for name, tensor, message in [
        ("model.layers.0.mlp.gate_prj.weight", trained[GATE], "no weight named model.layers.0.mlp.gate_prj.weight"),
        (f"{EXPERTS}.4.up_proj.weight", trained[GATE], "no weight named"),
        (GATE, trained[GATE][1:], r"has shape \[255, 256\], but the config implies \[256, 256\]"),
        (GATE, trained[GATE] / 0, "holds a NaN or an infinity"),
        ("lm_head.weight", torch.full((203, 256), 1e39, dtype=torch.float64), "infinity as torch.bfloat16"),
        (GATE, codes, "give its values and its scales in one update"),
        (GATE, trained[GATE].long(), "belongs to no known quantization"),
        (f"{O_PROJ}_scale_inv", torch.ones(2, 8), "nothing consumes"),
        (GATE, trained[GATE].to("meta"), "must be a tensor with values"),
    ]:
        with pytest.raises(DsaError, match=message):
            update_weights(model, given_as([*others, (name, tensor)]))
    with pytest.raises(DsaError, match=r"\(name, tensor\) pairs"):
        update_weights(model, model.parameters())
    assert_same(bits(model), before)


@pytest.mark.parametrize("format", ["fp8_block", "nvfp4"])
@pytest.mark.parametrize("order", [list, reversed, lambda pairs: sorted(pairs, key=lambda pair: "scale" in pair[0])])
def test_an_update_may_bring_one_tensor_a_call_in_one_buffer(trained, format, order):
    want, got, buffer = model_in(format), model_in(format), torch.empty(1 << 20, dtype=torch.uint8)
    update_weights(want, trained)
    streamed = update.WeightUpdate(got)
    for name, tensor in order(named(want).items()):
        streamed.add([(name, buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor))])
    assert not streamed.waiting
    streamed.finish()
    assert_same(bits(got), bits(want))


def test_finish_refuses_what_is_left_incomplete(trained):
    model = model_in("fp8_block")
    before, streamed = bits(model), update.WeightUpdate(model)
    streamed.add({GATE: trained[GATE].to(torch.float8_e4m3fn)})
    with pytest.raises(DsaError, match=f"{GATE} is incomplete"):
        streamed.finish()
    with pytest.raises(DsaError, match="start another"):
        streamed.add({f"{GATE}_scale_inv": torch.ones(2, 2)})
    assert_same(bits(model), before)


@pytest.mark.parametrize("room", [0, 1 << 30])
@pytest.mark.parametrize("format", ["bf16", "fp8_block"])
@pytest.mark.parametrize("given_as", [dict, lambda own: list(own.items()), lambda own: iter(own.items())])
def test_a_model_s_own_experts_may_change_places(monkeypatch, format, given_as, room):
    monkeypatch.setattr(update, "SCRATCH_BYTES", room)
    model = model_in(format)
    experts = model.model.layers[0].mlp.experts
    want = [experts.matrix(name, torch.float32).roll(1, 0) for name in experts.formats]
    own = {name: tensor for entry in entries(model) for name, tensor in entry.tensors()}
    moved = {re.sub(r"(?<=experts\.)\d", lambda e: str((int(e[0]) + 1) % 4), name): t for name, t in own.items()}
    update_weights(model, given_as(moved))
    assert all(experts.matrix(name, torch.float32).equal(rolled) for name, rolled in zip(experts.formats, want))


def test_data_parallel_ranks_that_are_updated_apart_refuse_alike(trained):
    for rank in range(2):
        model = model_in("fp8_block", "data", Ranks(rank, 2, "never used"))
        before = bits(model)
        with pytest.raises(DsaError, match="holds a NaN"):
            update.WeightUpdate(model, together=[]).replace(trained | {GATE: trained[GATE] / 0})
        assert_same(bits(model), before)
        update.WeightUpdate(model, together=[]).replace(trained)
        update_weights(twin := model_in("fp8_block", "data", Ranks(rank, 2)), trained)
        assert_same(bits(model), bits(twin))


@pytest.mark.parametrize("room", [0, 1 << 30])
def test_a_reload_gives_what_loading_gives(monkeypatch, folders, tmp_path, device, room):
    monkeypatch.setattr(update, "SCRATCH_BYTES", room)
    source = Source.open(checkpoints.quantized(folders["deepseek"], tmp_path / "q", "nvfp4")[0])
    want, got = (source.load(shard(source.plan(), "tensor", Ranks(1, 2)), device) for _ in range(2))
    for parameter in got.parameters():
        parameter.view(-1).view(torch.uint8).fill_(255)
    update.WeightUpdate(got).reload(lambda: source.checkpoint)
    assert_same(bits(got), bits(want))


def test_a_tied_head_is_the_embedding(trained):
    model, embedding = model_in("bf16", tie_word_embeddings=True), trained["model.embed_tokens.weight"]
    with pytest.raises(DsaError, match="new values differ"):
        update_weights(model, trained)
    update_weights(model, trained | {"lm_head.weight": embedding})
    assert model.model.embed_tokens.weight.equal(embedding)


def test_a_transformers_trainers_parameters_give_its_tokens(folders, tmp_path):
    import transformers

    trainer = transformers.AutoModelForCausalLM.from_pretrained(folders["glm"])
    model = dsa_compile.load_model(folders["glm"])
    for parameter in model.parameters():
        parameter.zero_()
    update_weights(model, trainer.state_dict(keep_vars=True))
    got = dsa_compile.generate(model, checkpoints.PROMPTS, max_new_tokens=2, backend="eager")
    assert got.tokens == checkpoints.oracle(folders["glm"], 2)[0]


def step_of(model, **settings):
    """One token through the model, into a fixed buffer."""
    runner = dsa_compile.Runner(model, dsa_compile.allocate_caches(model, 1), **settings)
    zero, out = torch.zeros(1, dtype=torch.int64, device=model.device), torch.zeros(1, 203, device=model.device)
    return lambda: out.copy_(runner.step(zero + 7, dsa_compile.Batch(zero, zero, zero, zero[None]))), out


def test_compiled_code_with_packed_weights_and_quantized_copies_follows(trained):
    model, fresh, options = model_in("bf16"), model_in("bf16"), {"quantize": "fp8_block"}
    update_weights(fresh, trained)
    with in_runner(rewriting := Rewriting()):
        step, _ = step_of(model, options=options)
        before, graphs = step().clone(), len(rewriting.graphs)
        update_weights(model, trained)
        assert step().equal(step_of(fresh, options=options)[0]()) and not step().equal(before)
    assert len(rewriting.graphs) == graphs


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "options"), [("fp8_block", None), ("bf16", {"quantize": "fp8_block"})])
def test_a_captured_graph_follows(trained, device, format, options):
    model = model_in(format, device=device)
    dsa_compile.arrange_weights(model, options)
    step, out = step_of(model, options=options)
    replay = graphed(step)
    replay()
    before = out.clone()
    update_weights(model, trained)
    replay()
    assert not out.equal(before) and out.clone().equal(step())


@pytest.mark.parametrize(("held", "given"), [("fp8_block", "bf16"), ("bf16", "fp8_block"), ("nvfp4", "mxfp4")])
def test_load_state_dict_refuses_another_format_before_it_writes(trained, held, given):
    model, other = model_in(held), model_in(given)
    update_weights(other, trained)
    before, experts = bits(model), (m.model.layers[0].mlp.experts for m in (model, other))
    for module, state in (model, other.state_dict()), (model, trained), (next(experts), next(experts).state_dict()):
        with pytest.raises(DsaError, match="update_weights"):
            module.load_state_dict(state, strict=False)
    assert_same(bits(model), before)
