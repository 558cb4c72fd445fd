"""The option ``precision``, through the whole backend."""

import copy
import sys

import psutil
import pytest
import torch
import torch.nn.functional as F
import transformers
import zoo
from blocks import Block, inputs
from expecttest import assert_expected_inline
from forcing import runner_forced
from work import measured_share

import ragged_compile
from ragged_compile import hf
from ragged_compile.report import recording

INT8 = {"freeze": True, "precision": "int8"}


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad(), runner_forced():
        yield


def bert():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=2, **sizes)
    return transformers.BertModel(config, add_pooling_layer=False).eval()


@pytest.mark.parametrize(("precision", "error"), [("int8", 0.05), ("bfloat16", 0.02)])
def test_it_rounds_a_little_and_still_skips_the_padding(precision, error):
    block, call = Block(), inputs(batch=5, length=20)
    compiled = ragged_compile.compile(block, freeze=True, precision=precision)
    with recording() as report:
        assert 1e-5 < (compiled(*call) - block(*call)).abs().max() < error
    assert_expected_inline(
        "\n".join(report.fired("linear")).replace(precision, "P"),
        """\
ran a linear on the tuned kernel, with P weights
fused a linear with gelu, with P weights""",
    )
    assert measured_share(block, call, compiled) < 0.8


@pytest.mark.parametrize("codegen", ["aten", "inductor"])
def test_the_plain_backend_and_each_codegen_agree(codegen):
    layer, x = torch.nn.Linear(70, 9), torch.randn(4, 70)
    plain = torch.compile(layer, backend="ragged", options={**INT8, "codegen": codegen})
    assert torch.equal(plain(x), ragged_compile.compile(layer, **INT8)(x))
    assert not torch.equal(plain(x), layer(x))


@pytest.mark.parametrize("threads", [2], indirect=True)
def test_a_texts_result_is_the_same_to_the_bit_in_any_batch(threads):
    model, lengths = bert(), [500, 7, 130, 13, 2]
    texts = [torch.randint(1, 50, (length,)) for length in lengths]

    @ragged_compile.compile(**INT8)
    def encode(ids):
        return model(ids, attention_mask=ids != 0).last_hidden_state * (ids != 0)[..., None]

    together = encode(torch.nn.utils.rnn.pad_sequence(texts, batch_first=True))
    for text, expected in zip(texts, together):
        for ids in (text[None], F.pad(text, (0, 5))[None], torch.stack([text, text.flip(0)])):
            assert torch.equal(encode(ids)[0, : len(text)], expected[: len(text)])


def test_a_weight_that_is_no_parameter_stays_in_full_precision():
    layer, x, given = torch.nn.Linear(16, 16), torch.randn(3, 16), torch.randn(5, 16)

    def both(x, given):
        return layer(x).sin(), F.linear(x, given).cos()

    with recording() as report:
        rounded, exact = ragged_compile.compile(both, **INT8)(x, given)
    torch.testing.assert_close(exact, both(x, given)[1])
    assert (rounded - both(x, given)[0]).abs().max() > 1e-5
    assert "in full precision as its weights are not parameters" in report.fired("linear")[1]


def test_refresh_quantises_the_new_weights():
    layer, x = torch.nn.Linear(16, 16, bias=False), torch.randn(3, 16)
    compiled = ragged_compile.compile(layer, **INT8)
    before = compiled(x)
    layer.weight.data *= 2
    ragged_compile.refresh()
    assert torch.equal(compiled(x), before * 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int8"}, "needs freeze=True"),
        ({"precision": "int2", "freeze": True}, "'full', 'int8', 'bfloat16'"),
        ({**INT8, "skip_passes": "linear"}, 'needs the pass "linear"'),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    for wrap in (ragged_compile.compile, hf.accelerate):
        with pytest.raises(ValueError, match=message):
            wrap(Block(), **options)


def test_training_and_other_devices_are_refused():
    compiled = ragged_compile.compile(Block(), **INT8)
    with torch.enable_grad(), pytest.raises(RuntimeError, match="is for inference"):
        compiled(*inputs())
    on_meta = ragged_compile.compile(torch.nn.Linear(4, 4, device="meta"), **INT8)
    with pytest.raises(RuntimeError, match="is for the CPU"):
        on_meta(torch.ones(2, 4, device="meta"))


@pytest.mark.slow
def test_a_model_in_bfloat16_may_run_in_int8():
    model, mask = bert().bfloat16(), zoo.make_mask("right", 3, 9)
    ids = torch.randint(1, 50, mask.shape)
    expected = model(ids, attention_mask=mask).last_hidden_state
    found = hf.accelerate(model, **INT8)(ids, attention_mask=mask).last_hidden_state
    assert found.dtype == torch.bfloat16
    assert torch.cosine_similarity(found.float(), expected.float(), -1).min() > 0.999


def resident_bytes(tensor):
    """Of the mapping that the tensor lies in, and whether that is of a file."""
    for mapping in psutil.Process().memory_maps(grouped=False):
        start, end = (int(bound, 16) for bound in mapping.addr.split("-"))
        if start <= tensor.data_ptr() < end:
            return mapping.rss, mapping.path != "[anon]" and mapping.path != "[heap]"


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_originals_leave_memory_and_stay_whole():
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(3)))
    original, x = copy.deepcopy(model.state_dict()), torch.randn(2, 2048)
    viewed = model[2].weight.data
    compiled = ragged_compile.compile(model, **INT8)
    before = compiled(x)
    size, is_file = resident_bytes(model[0].weight)
    assert is_file and size < model[0].weight.nbytes / 2
    assert viewed.data_ptr() == model[2].weight.data_ptr()
    torch.testing.assert_close(model.state_dict(), original, rtol=0, atol=0)

    model[0].weight[1000:] *= 2
    ragged_compile.refresh()
    assert torch.cosine_similarity(compiled(x), model(x)).min() > 0.999
    assert not torch.allclose(compiled(x), before, atol=0.01)
    assert torch.equal(model[0].weight[1000:], original["0.weight"][1000:] * 2)


def test_experts_get_the_precision():
    weights = torch.nn.Parameter(torch.randn(3, 32, 16).bfloat16())
    x, ends = torch.randn(9, 16).bfloat16(), torch.tensor([2, 2, 9], dtype=torch.int32)

    def experts(x):
        return F.grouped_mm(x, weights.transpose(1, 2), offs=ends)

    with recording() as report:
        found = ragged_compile.compile(experts, **INT8)(x)
    assert report.fired("linear") == [
        "ran the chosen experts on the tuned kernel, with int8 weights"
    ]
    assert torch.cosine_similarity(found.float(), experts(x).float()).min() > 0.995
