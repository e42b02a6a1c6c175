"""Loading, overriding and replacing the weights of a running engine."""

import contextlib

import pytest
import torch

import dsa_compile
from dsa_compile.formats.weights import Weight
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.serving import runner
from tests import checkpoints
from tests.model import test_lora

NEW = 4


def served(llm):
    from vllm import SamplingParams

    llm.reset_prefix_cache(reset_connector=True)
    prompts = [{"prompt_token_ids": prompt} for prompt in checkpoints.PROMPTS]
    done = llm.generate(prompts, SamplingParams(max_tokens=NEW, temperature=0, ignore_eos=True), use_tqdm=False)
    return [list(request.outputs[0].token_ids) for request in done]


def generated(source):
    source = source if isinstance(source, Source) else Source.open(source)
    model = source.load(source.plan(torch.float32), torch.device("cpu"))
    return dsa_compile.generate(model, checkpoints.PROMPTS, max_new_tokens=NEW, ignore_eos=True, backend="eager").tokens


def reload(llm, **arguments):
    llm.collective_rpc("reload_weights", kwargs=arguments)


def parameters(llm):
    return llm.apply_model(lambda model: dict(model.named_parameters()))[0]


def test_weights_are_replaced_in_place_and_a_bad_update_changes_nothing(start, rewriting, folders, tmp_path):
    first, plain = checkpoints.quantized(folders["deepseek"], tmp_path / "first", "fp8_block")
    changed = {name: t.flip(0) if "proj" in name else t for name, t in checkpoints.tensors_of(plain).items()}
    second = checkpoints.quantized(
        checkpoints.variant(plain, tmp_path / "v", changed), tmp_path / "second", "fp8_block"
    )[0]
    llm = start(first)
    before, addresses, compiled = served(llm), [p.data_ptr() for p in parameters(llm).values()], len(rewriting.graphs)
    assert before == generated(first) != generated(second)

    reload(llm, weights_path=str(second))
    assert served(llm) == generated(second)
    reload(llm, weights_iterator=iter(checkpoints.tensors_of(first).items()))
    assert served(llm) == before

    tensors = checkpoints.tensors_of(second)
    partial = checkpoints.variant(
        second, tmp_path / "partial", {n: t for n, t in tensors.items() if "1.input" not in n}
    )
    for arguments, message in [
        ({"weights_iterator": iter([*tensors.items(), ("model.extra.weight", torch.ones(1))])}, "model.extra.weight"),
        ({"weights_path": str(partial)}, "is missing model.layers.1.input_layernorm.weight"),
        ({"weights_path": str(checkpoints.variant(second, tmp_path / "other", index_topk=4))}, "differs .* index_topk"),
    ]:
        with pytest.raises(ValueError, match=message):
            reload(llm, **arguments)
        assert served(llm) == before

    for parameter in parameters(llm).values():  # as after sleep at level 2, which a CPU engine ignores
        parameter.data.view(torch.uint8).fill_(255)
    reload(llm)
    assert served(llm) == generated(second)
    assert [p.data_ptr() for p in parameters(llm).values()] == addresses and len(rewriting.graphs) == compiled


def test_no_page_of_the_old_weights_is_served(start, folders, tmp_path):
    from vllm import SamplingParams

    tensors = checkpoints.tensors_of(folders["deepseek"])
    changed = {name: t.flip(0) if "proj" in name else t for name, t in tensors.items()}
    second = checkpoints.variant(folders["deepseek"], tmp_path, changed)
    llm, prompt = start(folders["deepseek"]), list(range(2, 72))

    def answer():
        settings = SamplingParams(max_tokens=NEW, temperature=0, ignore_eos=True)
        (done,) = llm.generate([{"prompt_token_ids": prompt}], settings, use_tqdm=False)
        return done.num_cached_tokens, list(done.outputs[0].token_ids)

    _, before = answer()
    parameters(llm)  # a call that changes nothing
    assert answer() == (64, before)
    reload(llm, weights_path=str(second))
    model = dsa_compile.load_model(second, dtype=torch.float32)
    (want,) = dsa_compile.generate(model, [prompt], max_new_tokens=NEW, ignore_eos=True, backend="eager").tokens
    assert answer() == (0, want) and want != before
    llm.apply_model(lambda model: model.load_weights(tensors.items()))
    assert answer() == (0, before)


def test_a_trainer_may_send_fp8_values_and_scales_one_tensor_a_call(start, folders, tmp_path):
    folder = checkpoints.quantized(folders["deepseek"], tmp_path, "fp8_block")[0]
    llm, tensors = (
        start(folder, load_format="dummy", weight_transfer_config={"backend": "inproc"}),
        checkpoints.tensors_of(folder),
    )

    def send(pairs):
        llm.collective_rpc("start_weight_update")
        for pair in pairs:
            llm.collective_rpc("update_weights", args=({"weights": [pair]},))
        llm.collective_rpc("finish_weight_update")

    name = "model.layers.0.self_attn.o_proj.weight"
    with pytest.raises(ValueError, match=f"{name} is incomplete"):
        send([(name, tensors[name])])
    with pytest.raises(ValueError, match="update_info"):  # the trainer fails, between two of our calls
        llm.collective_rpc("start_weight_update")
        llm.collective_rpc("update_weights", args=({"weights": [(name, torch.zeros_like(tensors[name]))]},))
        llm.collective_rpc("update_weights", args=({"nothing": 0},))
    send(tensors.items())
    assert served(llm) == generated(folder)


def test_dummy_weights_need_only_the_config_and_real_ones_can_follow(start, folders, tmp_path):
    (tmp_path / "config.json").write_text((folders["glm"] / "config.json").read_text())
    llm = start(tmp_path, load_format="dummy")
    assert served(llm) == generated(Source.open(tmp_path).with_random_weights())
    reload(llm, weights_path=str(folders["glm"]))
    assert served(llm) == generated(folders["glm"])


@pytest.mark.parametrize(("extra", "held"), [({}, "fp8_block"), ({"weights": "mxfp8"}, "mxfp8")])
def test_mxfp8_is_regrouped_for_a_gpu_unless_kept_and_reloads_so(start, monkeypatch, folders, tmp_path, extra, held):
    monkeypatch.setattr("dsa_compile.serving.vllm.checkpoints.on_gpu", lambda: True)
    name, tensors = "model.layers.0.self_attn.o_proj.weight", checkpoints.tensors_of(folders["deepseek"])
    declared, made = {"quant_method": "modelopt", "quant_algo": "MXFP8"}, []
    for i, matrix in enumerate((tensors[name], tensors[name].flip(0))):
        weight = Weight.encode(matrix, "mxfp8")
        packed = tensors | {name: weight.data, f"{name}_scale": weight.scale}
        made.append(checkpoints.variant(folders["deepseek"], tmp_path / str(i), packed, quantization_config=declared))
    llm = start(made[0], model_loader_extra_config=extra)
    assert llm.apply_model(lambda model: model.model.model.layers[0].self_attn.o_proj.stored("weight").format) == [held]
    reload(llm, weights_path=str(made[1]))
    assert served(llm) == generated(Source.open(made[1], held)) != generated(Source.open(made[0], held))


def test_hf_overrides_reach_the_model(start, folders, tmp_path):
    overrides = {"index_topk": 4, "rope_parameters": {"rope_type": "default", "rope_theta": 100.0}}
    want = generated(checkpoints.variant(folders["deepseek"], tmp_path, **overrides))
    assert served(start(folders["deepseek"], hf_overrides=overrides)) == want != generated(folders["deepseek"])


def test_the_router_and_the_logits_may_be_float32_in_a_bfloat16_model(start, folders):
    llm = start(folders["deepseek"], dtype="bfloat16", hf_overrides={"head_dtype": "float32"})
    held, hidden = parameters(llm), torch.randn(2, 160).bfloat16()
    (logits,) = llm.apply_model(lambda model: model.compute_logits(hidden))
    torch.testing.assert_close(logits, hidden.float() @ held["lm_head.weight"].float().T)
    assert held["model.layers.1.mlp.gate.weight"].dtype == torch.float32
    assert held["lm_head.weight"].dtype == torch.bfloat16


def test_graphs_are_compiled_while_the_weights_load(start, rewriting, folders, monkeypatch):
    from dsa_compile.serving.vllm import model

    counts, arrange = [], model.arrange_weights
    monkeypatch.setattr(runner, "builds_kernels", lambda *_: True)
    monkeypatch.setattr(runner, "only_building_kernels", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(model, "arrange_weights", lambda *args: counts.append(len(rewriting.graphs)) or arrange(*args))
    assert served(start(folders["deepseek"])) == generated(folders["deepseek"])
    assert counts == [len(rewriting.graphs)] != [0]


def test_a_lora_adapter_is_merged_at_the_start_and_replaced_by_a_reload(start, folders, tmp_path):
    torch.manual_seed(0)
    base, adapters, want = folders["deepseek"], [], []
    for i, names in enumerate((test_lora.LINEARS[:2], test_lora.LINEARS[2:])):
        adapters.append(
            test_lora.write_adapter(tmp_path / str(i), test_lora.adapt(test_lora.reference_of(base), names))
        )
        want.append(generated(Source.open(base, adapter=adapters[-1])))
    llm = start(base, additional_config={"dsa": {"adapter": str(adapters[0])}})
    assert served(llm) == want[0] != generated(base)
    reload(llm, weights_path=str(adapters[1]))
    assert served(llm) == want[1] != want[0]
    reload(llm)  # as after sleep
    assert served(llm) == want[1]
