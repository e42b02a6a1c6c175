"""DeepSeek-V4.1 in float32 against whole_v41.py. The prompts are many times the window and the candidates."""

import pytest
import tokenizers
import torch

import dsa_compile
from dsa_compile import DsaError
from dsa_compile.formats.weights import Weight
from dsa_compile.model.checkpoints.load_model import Source
from dsa_compile.model.families.deepseek_v41.config import V41Config
from dsa_compile.model.families.deepseek_v41.model import DeepseekV41
from dsa_compile.model.families.deepseek_v41.ngrams import NgramHash, token_classes
from dsa_compile.model.ranks import Ranks
from dsa_compile.model.sharding import shard
from dsa_compile.serving.session import Session
from dsa_compile.serving.update import WeightUpdate
from tests.checkpoints import PROMPTS
from tests.helpers import Rewriting, in_runner
from tests.model import whole_v41
from tests.model.oracles import assert_same_answers, drafted_on_two_ranks, generated
from tests.model.whole_v41 import SIZES, Whole

TENSORS = whole_v41.random_tensors()
ORACLE = Whole(TENSORS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return whole_v41.write(tmp_path_factory.mktemp("v41"), TENSORS)


@pytest.mark.parametrize(("page_size", "chunk"), [(64, None), (4, 17), (1, 7)])
def test_the_plain_model(folder, page_size, chunk):
    assert_same_answers(ORACLE, generated(dsa_compile.load_model(folder), page_size=page_size, prefill_chunk=chunk))


def test_the_rewritten_model(tmp_path):
    sizes = SIZES | whole_v41.TWO_LAYERS | {"index_source_layer_ids": [0, 1], "candidate_source_layer_id": 0}
    model = dsa_compile.load_model(whole_v41.write(tmp_path, tensors := whole_v41.random_tensors(sizes), sizes))
    with in_runner(rewriting := Rewriting()):
        assert_same_answers(Whole(tensors, sizes), generated(model, backend="dsa", prefill_chunk=200))
    expected = {"joint_attention": 2, "softmax_pool": 1, "block_indexer": 2, "moe": 1}
    assert {name: rewriting.applied(name) for name in expected} == expected


def test_each_block_of_drafts_is_that_of_its_text_whatever_was_rejected_before(folder, monkeypatch):
    model, blocks, all_logits = dsa_compile.load_model(folder, mtp=True), [], []
    draft_block, head = Session.draft_block, model.logits
    model.draft_logits = lambda hidden: all_logits.append(head(hidden)) or all_logits[-1]

    def noting(session):
        draft_block(session)
        blocks.append((session.position.tolist(), session.pending.tolist(), all_logits[-1].unflatten(0, (-1, 3))))
        if len(blocks) % 2:  # random weights rarely agree, so every other block starts with a right draft
            for row, (text, position) in enumerate(zip(texts, blocks[-1][0])):
                session.pending[row, 1] = text[position + 1]

    prompts = PROMPTS[1:]
    texts = [prompt + tokens for prompt, tokens in zip(prompts, generated(model, prompts, max_new_tokens=12).tokens)]
    monkeypatch.setattr(Session, "draft_block", noting)
    result = generated(model, prompts, max_new_tokens=8, mtp=3, page_size=2, prefill_chunk=9)
    assert 0 < result.acceptance_rate < 1
    assert_same_answers(ORACLE, result, prompts)
    for block in blocks[:4]:
        for text, position, (_, *drafts), logits in zip(texts, *block):
            want_logits, want_drafts = ORACLE.drafts(text[: position + 1], 3)
            torch.testing.assert_close(logits, want_logits, atol=1e-4, rtol=1e-4)
            assert drafts == want_drafts


def test_two_ranks(folder):
    for result in drafted_on_two_ranks(folder):
        assert_same_answers(ORACLE, result)


def test_the_published_formats(tmp_path):
    """FP8 in blocks of 32 x 32, MXFP8 tables and MXFP4 experts, all under E8M0 scales."""
    plain, packed = dict(TENSORS), dict(TENSORS)
    for name, tensor in TENSORS.items():
        module = name.removesuffix(".weight")
        is_linear = module.endswith(("wq_a", "wq_b", "n.wkv", "m.wkv", "wo_a", "wo_b", "w1", "w2", "w3", "main_proj"))
        if is_linear or module.endswith("engram.embed"):
            format = "mxfp4" if ".experts." in name else "fp8_block_32x32+pow2" if is_linear else "mxfp8"
            weight = Weight.encode(tensor, format)
            exponents = weight.scale if weight.scale.itemsize == 1 else (weight.scale.view(torch.int32) >> 23).byte()
            packed[name] = weight.data.view(torch.int8) if weight.is_4_bit else weight.data
            packed[f"{module}.scale"], plain[name] = exponents.view(torch.float8_e8m0fnu), weight.decode(torch.float32)
    scheme = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [32, 32], "expert_dtype": "fp4"}
    whole_v41.write(tmp_path, packed, quantization_config=scheme)

    for weights, held in ((None, "fp8_block_32x32"), ("fp8_block", "fp8_block")):
        model = dsa_compile.load_model(tmp_path, mtp=True, weights=weights)
        layer = model.layers[3]
        formats = [module.formats["weight"] for module in (layer.attn.wo_a, model.mtp.main_proj, layer.engram.embed)]
        assert formats == [held, held, "mxfp8"] and layer.ffn.experts.formats["down_proj"] == "mxfp4"
        assert_same_answers(Whole(plain), generated(model, PROMPTS[1:2], max_new_tokens=2), PROMPTS[1:2])

    source = Source.open(tmp_path, "fp8_block")  # a rank's share of a block of 128 gets a scale of its own
    model = source.load(shard(source.plan(layers=1), "tensor", Ranks(1, 2)), torch.device("cpu"))
    shared, name = model.layers[0].ffn.shared_experts, "layers.0.ffn.shared_experts.w2"
    whole = Weight.encode(plain[f"{name}.weight"], "fp8_block+pow2")
    in_128s = {f"{name}.weight": whole.data, f"{name}.weight_scale_inv": whole.scale}
    for update in ({}, {f"{name}.{part}": packed[f"{name}.{part}"] for part in ("weight", "scale")}, in_128s):
        if update:
            WeightUpdate(model, together=[]).replace(update.items())
        got = shared.down_proj.matrix("weight", torch.float32)
        torch.testing.assert_close(got, plain[f"{name}.weight"][:, 32:], atol=1e-5, rtol=0)


def test_the_tables_need_the_tokenizer_that_they_were_trained_with(tmp_path):
    whole_v41.write(tmp_path, TENSORS, SIZES | {"engram_compressed_vocab_size": 101})
    with pytest.raises(DsaError, match="has 100 distinct spellings, but engram_compressed_vocab_size is 101"):
        dsa_compile.load_model(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(DsaError, match="addressed through the tokenizer"):
        dsa_compile.load_model(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"compress_ratios": [0, 2]}, "for each of 6 layers"),
        ({"compress_ratios": [0, 2, 1, 1, 1, 1]}, "layer 2 has the compress ratio 1, but its last kv source does not"),
        ({"index_source_layer_ids": [1]}, "layer 3 is a source"),
        ({"candidate_source_layer_id": 1}, "layer 3 makes new rows"),
        ({"candidate_topk_blocks": 1}, "index_topk of them"),
        ({"engram_num_embeddings": [400, 500]}, r"at least \[384, 552\]"),
        ({"dspark_target_layer_ids": []}, "--mtp needs a drafter"),
        ({"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
    ],
)
def test_what_the_model_does_not_implement_is_refused(change, message):
    with pytest.raises(DsaError, match=message), torch.device("cpu"):
        DeepseekV41(V41Config.from_json(SIZES | change), mtp=True)


def test_the_primes_fill_the_published_tables_exactly():
    assert NgramHash(V41Config()).primes.sum((1, 2)).tolist() == [384006168, 384016682]


def test_tokens_are_hashed_alike_whatever_their_case_accents_and_spaces(tmp_path):
    """In a byte-level vocabulary, Ġ is a space, Ċ a line break, and Ã alone half of a character."""
    alike = [["the", "ĠThe", "THE"], ["cafe", "cafÃ©"], ["Ġ", "ĠĠ", "Ċ"], ["Ã"], ["Ä"], ["aĠb", "AĊĠb"], ["ab"]]
    words = [word for group in alike for word in group]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "the"))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = V41Config(vocab_size=len(words), engram_compressed_vocab_size=len(alike), _name_or_path=str(tmp_path))
    assert token_classes(config).tolist() == [number for number, group in enumerate(alike) for _ in group]
