"""A LoRA adapter in PEFT's format, merged at load or by an update, against transformers with its factors applied."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

import dsa_compile
from dsa_compile import DsaError
from tests import checkpoints

RANK, ALPHA, TOKENS = 4, 8, list(range(3, 40))
ATTENTION = "model.layers.1.self_attn"
LINEARS = [f"{ATTENTION}.{name}" for name in ("q_b_proj", "kv_b_proj", "o_proj")] + ["model.layers.0.mlp.up_proj"]


def reference_of(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def write_adapter(folder, tensors, **config):
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "use_dora": False} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    named = {f"base_model.model.{name}": tensor.contiguous() for name, tensor in tensors.items()}
    save_file(named, folder / "adapter_model.safetensors")
    return folder


def adapt(reference, names, rank=RANK, scale=ALPHA / RANK):
    """Run factors beside these linear layers, as PEFT does. Returns the adapter's tensors."""
    tensors = {}
    for name in names:
        linear = reference.get_submodule(name)
        a, b = torch.randn(rank, linear.in_features) / 16, torch.randn(linear.out_features, rank) / 8
        linear.register_forward_hook(lambda _, args, out, a=a, b=b: out + scale * args[0] @ a.T @ b.T)
        tensors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
    return tensors


def scores(model):
    result = dsa_compile.generate(model, [TOKENS], max_new_tokens=0, prompt_logprobs=True, backend="eager")
    return torch.tensor(result.prompt_logprobs[0])


def scores_by(reference):
    logprobs = reference(torch.tensor([TOKENS])).logits[0, :-1].log_softmax(-1)
    return logprobs[range(len(TOKENS) - 1), TOKENS[1:]]


def assert_equal(model, reference):
    torch.testing.assert_close(scores(model), scores_by(reference), atol=2e-4, rtol=0)


def test_linear_layers_experts_the_embedding_and_a_saved_module(folders, tmp_path):
    torch.manual_seed(0)
    reference = reference_of(folders["deepseek"])
    plain = scores_by(reference)
    tensors = adapt(reference, LINEARS, scale=ALPHA / RANK**0.5)
    tensors |= adapt(reference, ["lm_head"], rank=2, scale=3 / 2**0.5)

    embedding = reference.model.embed_tokens.weight
    a, b = torch.randn(RANK, len(embedding)) / 8, torch.randn(embedding.shape[1], RANK) / 64
    embedding += ALPHA / RANK**0.5 * (b @ a).T
    tensors |= {"model.embed_tokens.lora_embedding_A": a, "model.embed_tokens.lora_embedding_B": b}

    experts = "model.layers.1.mlp.experts"
    # PEFT gives gate and up together twice the rank.
    for wrapped, name, rank in ((f"{experts}.base_layer", "gate_up_proj", 2 * RANK), (experts, "down_proj", RANK)):
        stack = reference.get_parameter(f"{experts}.{name}")
        count, rows, columns = stack.shape
        a, b = torch.randn(count * rank, columns) / 16, torch.randn(rows, rank * count) / 8
        for expert in range(count):
            stack[expert] += ALPHA / rank**0.5 * b[:, expert::count] @ a[expert * rank : (expert + 1) * rank]
        tensors |= {f"{wrapped}.lora_A.weight": a, f"{wrapped}.lora_B.weight": b}
    tensors["model.norm.weight"] = reference.model.norm.weight.mul_(1.25)

    patterns = {"rank_pattern": {"lm_head": 2, r".*\.gate_up_proj": 2 * RANK}, "alpha_pattern": {"lm_.*": 3}}
    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    adapter = write_adapter(tmp_path, tensors, use_rslora=True, target_parameters=stacks, **patterns)
    assert_equal(dsa_compile.load_model(folders["deepseek"], dtype=torch.float32, adapter=adapter), reference)
    assert (scores_by(reference) - plain).abs().mean() > 0.1


def test_an_update_replaces_one_adapter_with_another_or_with_none(folders, tmp_path):
    torch.manual_seed(0)
    base, (first, second) = folders["deepseek"], (reference_of(folders["deepseek"]) for _ in range(2))
    model = dsa_compile.load_model(base, dtype=torch.float32)
    for reference, names in ((first, LINEARS[:2]), (second, LINEARS[2:])):
        dsa_compile.update_weights(model, base, adapter=write_adapter(tmp_path, adapt(reference, names)))
        assert_equal(model, reference)
    dsa_compile.update_weights(model, base)
    assert_equal(model, reference_of(base))


def test_the_change_to_a_quantized_matrix_is_never_rounded_away(folders, tmp_path):
    torch.manual_seed(0)
    fp8, dequantized = checkpoints.quantized(folders["deepseek"], tmp_path / "fp8", "fp8_block")
    reference = reference_of(dequantized)
    adapter = write_adapter(tmp_path / "adapter", adapt(reference, LINEARS))
    model = dsa_compile.load_model(fp8, dtype=torch.float32, adapter=adapter)
    assert_equal(model, reference)
    assert model.get_submodule(f"{ATTENTION}.q_a_proj").weight.dtype == torch.float8_e4m3fn

    model = dsa_compile.load_model(fp8, dtype=torch.float32)
    before = scores(model)
    with pytest.raises(DsaError, match="as fp8_block, which would round the adapter's change away"):
        dsa_compile.update_weights(model, fp8, adapter=adapter)
    assert scores(model).equal(before)


def pair(module=f"{ATTENTION}.q_a_proj", rank=RANK, rows=96):
    return {f"{module}.lora_A.weight": torch.ones(rank, 160), f"{module}.lora_B.weight": torch.ones(rows, rank)}


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        (pair(), {"use_dora": True}, "sets use_dora to True"),
        (pair(), {"a_later_feature": 1}, "sets a_later_feature"),
        (pair(), {"init_lora_weights": "pissa"}, "sets init_lora_weights to 'pissa'"),
        (pair(), {"peft_type": "IA3"}, "only LORA can be merged"),
        (pair(), {"lora_alpha": "8"}, "needs a number as lora_alpha"),
        (pair(rank=8), {}, "fit none of the checkpoint's weights at its rank"),
        (pair(rows=5), {}, "fit none"),
        (pair("model.layers.9.mlp.up_proj"), {}, r"for model\.layers\.9\.mlp\.up_proj fit none"),
        (dict([pair().popitem()]), {}, "only one of lora_A and lora_B"),
        ({name: tensor / 0 for name, tensor in pair().items()}, {}, "must hold finite floats"),
        ({f"{ATTENTION}.o_proj.lora_magnitude_vector": torch.ones(3)}, {}, "no LoRA factor and no weight"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(folders, tmp_path, tensors, config, message):
    with pytest.raises(DsaError, match=message):
        dsa_compile.load_model(folders["deepseek"], adapter=write_adapter(tmp_path, tensors, **config))


def test_a_tied_weight_is_not_changed_for_both_its_uses(folders, tmp_path):
    tensors = {n: t for n, t in checkpoints.tensors_of(folders["deepseek"]).items() if n != "lm_head.weight"}
    tied = checkpoints.variant(folders["deepseek"], tmp_path / "tied", tensors, tie_word_embeddings=True)
    with pytest.raises(DsaError, match=r"changes lm_head\.weight, which the model ties"):
        dsa_compile.load_model(tied, adapter=write_adapter(tmp_path / "adapter", pair("lm_head")))
