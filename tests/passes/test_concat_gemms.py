import copy
import io
import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load, save
from torch import nn

import dsa_compile
from dsa_compile.formats.weights import Weight
from dsa_compile.model.layers import Linear
from tests.helpers import Rewriting, compare, held_bytes


class Projections(nn.Module):
    def __init__(self, body=None, biases=(False,) * 3, rows=(32, 16, 16)):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(24, n, bias) for n, bias in zip(rows, biases))
        self.body = body or (lambda m, x: (m.q(x), m.k(x), m.v(x)))

    def forward(self, x):
        return self.body(self, x)


@pytest.mark.parametrize("biases", [(False,) * 3, (True,) * 3, (True, False, True)])
@pytest.mark.parametrize("shape", [(24,), (1, 24), (2, 5, 24), (0, 24)])
def test_merges(biases, shape):
    assert compare(Projections(biases=biases), torch.randn(shape)).applied("concat_gemms") == 1


@pytest.mark.parametrize(
    "product",
    [
        lambda x, w: x @ w.T,
        lambda x, w: torch.einsum("btd,nd->btn", x, w),
        lambda x, w: torch.mm(x.flatten(0, 1), w.t()),
        lambda x, w: F.linear(x.to(w.dtype).contiguous(), w),
    ],
)
def test_other_spellings(product):
    rewriting = compare(Projections(lambda m, x: (m.q(x), product(x, m.k.weight))), torch.randn(2, 5, 24))
    assert rewriting.applied("concat_gemms") == 1


def test_different_inputs_are_left_alone():
    model = Projections(lambda m, x: (m.q(x[:, :24]), m.k(x[:, 1:]), m.v(x[:, :24] + 1)))
    assert compare(model, torch.randn(3, 25)).applied("concat_gemms") == 0


def test_a_write_to_the_input_in_between_is_respected():
    def body(m, x):
        q = m.q(x)
        x[:, :4].mul_(2)
        return q, m.k(x)

    rewriting = compare(Projections(body), torch.randn(3, 24))
    assert rewriting.applied("concat_gemms") == 0 and "written in between" in rewriting.reasons("concat_gemms")


def test_dtypes_are_not_merged_by_downcasting():
    model = Projections(lambda m, x: (m.q(x), m.k(x.float())))
    model.q.bfloat16()
    rewriting = compare(model, torch.randn(3, 24).bfloat16(), tolerance=0)
    assert rewriting.applied("concat_gemms") == 0 and "float32" in rewriting.reasons("concat_gemms")


def test_plain_arguments_are_not_moved():
    rewriting = compare(lambda x, a, b: (F.linear(x, a), F.linear(x, b)), *torch.randn(3, 8, 8).unbind())
    assert rewriting.applied("concat_gemms") == 0 and "no parameter" in rewriting.reasons("concat_gemms")


@torch.library.custom_op("dsa_test::row_stride", mutates_args=())
def row_stride(x: torch.Tensor) -> torch.Tensor:
    return torch.tensor(x.stride(0))


row_stride.register_fake(lambda x: x.new_empty((), dtype=torch.int64))


def test_slices_show_eagers_strides():
    def body(m, x):
        q, k, v = m.q(x), m.k(x), m.v(x)
        v[:, ::2].add_(1)
        return q.view(-1) * 2, row_stride(k), k.view(-1, 4), v

    model, x = Projections(body), torch.randn(3, 24)
    assert compare(model, x, inductor=True).applied("concat_gemms") == 1
    assert [t.stride() for t in torch.compile(model, backend="dsa")(x)] == [t.stride() for t in model(x)]


@pytest.mark.parametrize("rows", [*itertools.permutations((256, 576, 128)), (576, 192, 128)])
def test_fp8_scales_stay_exact_in_every_order(rows):
    layers = nn.ModuleList(Linear(256, n) for n in rows)
    for layer, n, gain in zip(layers, rows, (1e-3, 1, 1e3)):
        layer.declare("weight", (n, 256), "fp8_block")
        layer.weight.data, layer.weight_scale_inv.data = Weight.encode(torch.randn(n, 256) * gain, "fp8_block")[:2]
    rewriting = compare(
        lambda x: [layer(x) / gain for layer, gain in zip(layers, (1e-2, 10, 1e4))], torch.randn(3, 256)
    )
    assert (rewriting.applied("concat_gemms"), rewriting.applied("quantize")) == (1, 3)
    assert ("inside a block" in rewriting.reasons("concat_gemms")) == (192 in rows)


def test_weights_exist_once_and_follow_every_update():
    model, x, rewriting = Projections(biases=(True,) * 3), torch.randn(3, 24), Rewriting()
    compiled, before = torch.compile(model, backend=rewriting), held_bytes(model)
    old = model.v.weight
    updates = [
        lambda: None,
        lambda: model.load_state_dict(Projections(biases=(True,) * 3).state_dict()),
        lambda: model.load_state_dict(Projections(biases=(True,) * 3).state_dict(), assign=True),
        lambda: model.q.weight.copy_(torch.randn(32, 24)),
        lambda: model.k.weight.data.copy_(torch.randn(16, 24)),
        lambda: setattr(model.k.bias, "data", torch.randn(16)),
        lambda: setattr(model.v, "weight", nn.Parameter(old + 1)),
        lambda: model.double().float(),
    ]
    for update in updates:
        update()
        torch.testing.assert_close(compiled(x), model(x))
        assert held_bytes(model) == before
    assert len(rewriting.graphs) == 1
    model.k.weight = model.v.weight
    torch.testing.assert_close(compiled(x), model(x))


def test_instances_share_a_graph_and_keep_their_own_answers():
    x, rewriting, body = torch.randn(3, 24), Rewriting(), Projections().body
    for model in [Projections(body) for _ in range(3)] * 2:
        torch.testing.assert_close(torch.compile(model, backend=rewriting)(x), model(x))
    assert len(rewriting.graphs) == 1


def test_saving_and_copying_after_packing():
    model = Projections()
    want = copy.deepcopy(model.state_dict())
    with torch.inference_mode():
        torch.compile(model, backend=Rewriting())(torch.randn(3, 24))
    torch.save(model.k.weight, file := io.BytesIO())
    assert file.tell() < 2 * model.k.weight.nbytes + 1000
    for got in (load(save(model.state_dict())), copy.deepcopy(model).state_dict()):
        torch.testing.assert_close(got, dict(want), rtol=0, atol=0)
    with torch.enable_grad():
        model.q(torch.ones(24, requires_grad=True)).sum().backward()
    assert model.q.weight.grad.all()


def test_a_second_graph_uses_a_run_of_the_pack_or_declines():
    model, x = Projections(), torch.randn(3, 24)
    compare(model, x)
    addresses = [p.data_ptr() for p in model.parameters()]
    assert compare(lambda x: (model.q(x), model.k(x)), x).applied("concat_gemms") == 1
    apart = compare(lambda x: (model.q(x), model.v(x)), x)
    assert apart.applied("concat_gemms") == 0 and "different neighbours" in apart.reasons("concat_gemms")
    assert addresses == [p.data_ptr() for p in model.parameters()]


def test_a_real_language_model():
    from transformers import AutoModelForCausalLM

    try:
        model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    ids, rewriting, before = torch.randint(40000, (2, 12)), Rewriting(), sum(p.nbytes for p in model.parameters())
    want = model(ids, use_cache=False).logits
    assert dsa_compile.explain(model, ids, use_cache=False).applied("concat_gemms") == 60
    torch.testing.assert_close(
        torch.compile(model, backend=rewriting)(ids, use_cache=False).logits, want, rtol=1e-4, atol=1e-3
    )
    assert rewriting.applied("concat_gemms") == 60
    assert held_bytes(model) <= 1.001 * before


def _tied(weight):
    weight.data = (other := torch.randn_like(weight))
    return other


def _in_numpy(weight):
    weight.data = torch.from_numpy(array := weight.numpy().copy())
    return array


def _through_storage(weight):
    storage = weight.untyped_storage()
    return SimpleNamespace(__imul__=lambda _: storage.fill_(0))


VIEWERS = {  # each gives something else that sees the weight's memory, and the reason that declines the merge
    "a view": (lambda weight: weight.detach().T[1:], "another tensor"),
    "a tie through .data": (_tied, "another tensor"),
    "its storage": (_through_storage, "another tensor"),
    "an export to NumPy": (lambda weight: weight.numpy(), "another tensor"),
    "an import from NumPy": (_in_numpy, "outside torch"),
}


@pytest.mark.parametrize("when", ["before compiling", "in a later instance", "after packing"])
@pytest.mark.parametrize("name", VIEWERS)
def test_results_follow_whatever_else_sees_a_weight(name, when):
    (view, reason), model, x, rewriting = VIEWERS[name], Projections(), torch.randn(3, 24), Rewriting()
    if when != "before compiling":
        torch.compile(model if when == "after packing" else Projections(model.body), backend=rewriting)(x)
    viewer, compiled = view(model.k.weight.requires_grad_(False)), torch.compile(model, backend=rewriting)
    before = compiled(x)[1]
    viewer.__imul__(3)
    torch.testing.assert_close(compiled(x), model(x))
    assert not model(x)[1].allclose(before)
    if when == "before compiling":
        assert rewriting.applied("concat_gemms") == 0 and reason in rewriting.reasons("concat_gemms")


@pytest.mark.parametrize("packed_first", [False, True])
def test_shared_memory_stays_shared(packed_first):
    model, x = Projections(), torch.randn(3, 24)
    compiled = torch.compile(model, backend=Rewriting())
    if packed_first:
        compiled(x)
    model.share_memory().q.weight.neg_()
    torch.testing.assert_close(compiled(x), model(x))
    assert all(p.is_shared() for p in model.parameters())


def test_a_packed_weight_that_is_transposed_where_it_lies():
    model, x = Projections(rows=(24, 24, 24)), torch.randn(3, 24)
    compiled = torch.compile(model, backend=Rewriting())
    compiled(x)
    model.k.weight.data = model.k.weight.data.T
    torch.testing.assert_close(compiled(x), model(x))


@pytest.mark.parametrize("second_instance", [False, True])
def test_weights_that_are_tied_after_a_compile_both_follow_updates(second_instance):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            return self.gate(x).sigmoid() * self.up(x)

    model, x, rewriting = Gated(), torch.randn(3, 8), Rewriting()
    forward = torch.compile(Gated.forward, backend=rewriting)
    forward(model, x)
    model = Gated() if second_instance else model
    model.up.weight, model.up.bias = model.gate.weight, model.gate.bias
    for _ in range(2):
        torch.testing.assert_close(forward(model, x), model(x))
        model.load_state_dict(Gated().state_dict())
    assert rewriting.applied("concat_gemms") == 1
