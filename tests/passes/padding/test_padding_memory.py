"""No value has an entry for each sequence, query and key, unless the model's own mask needs it."""

import pytest
import torch
import transformers
import zoo
from forcing import runner_forced

import ragged_compile
from ragged_compile.testing import assert_matches_eager

SIZES = {
    "vocab_size": zoo.VOCABULARY,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def encoder(kind, attention=None):
    own = {"d_kv": 8, "d_ff": 16} if kind == "t5" else {"intermediate_size": 16, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **SIZES, **own, use_cache=False)
    model = transformers.AutoModel.from_config(config, attn_implementation=attention).eval()
    return zoo.Pooled(model.encoder if kind == "t5" else model)


def batch(count, length):
    mask = (torch.arange(length) < torch.randint(1, 12, (count, 1))).long()
    return torch.randint(3, zoo.VOCABULARY, mask.shape) * mask, mask


@pytest.mark.parametrize(
    "model", [("bert",), ("bert", "eager"), ("mpnet",), ("t5",), ("llama",)], ids=" ".join
)
@torch.no_grad()
def test_ten_times_the_batch_and_length_build_no_whole_mask(model):
    compiled = ragged_compile.compile(model := encoder(*model))
    calls = [zoo.make_batch(kind, 4, 13) for kind in ("right", "left", "empty row")]
    with runner_forced():
        assert_matches_eager(model, calls, compiler=lambda _: compiled, max_graphs=1)
    count, length = 320, 400
    with torch.profiler.profile(profile_memory=True) as profile:
        compiled(*batch(count, length))
    largest = max(event.cpu_memory_usage for event in profile.events())
    assert 0 < largest < count * length * length / 4


def attend(bias):
    def run(q, k, v, shared, mask):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, bias(shared, mask))

    return run


LOWEST = torch.finfo().min
BIASES = {
    "filled": (lambda shared, mask: torch.where(mask, shared.tanh(), LOWEST), True),
    "summed": (lambda shared, mask: shared.tanh() + torch.where(mask, 0.0, LOWEST), True),
    "a weak fill": (lambda shared, mask: torch.where(mask, shared, -1e4), False),
    "not zero": (lambda shared, mask: shared.tanh() + torch.where(mask, 1.0, LOWEST), False),
    "masked twice": (
        lambda shared, mask: (
            shared.masked_fill(shared > 0, LOWEST) + torch.where(mask, 0.0, LOWEST)
        ),
        False,
    ),
}


@pytest.mark.parametrize("name", BIASES)
def test_a_mask_is_taken_out_of_a_bias_only_where_that_changes_nothing(name):
    bias, fires = BIASES[name]
    mask = (torch.arange(6) < torch.tensor([[6], [2], [0]]))[:, None, None]
    call = *torch.randn(3, 3, 2, 6, 4), torch.randn(1, 2, 6, 6), mask
    assert bool(ragged_compile.explain(attend(bias), *call).fired("attention")) == fires
    assert_matches_eager(attend(bias), [call], options={"codegen": "aten"}, rtol=1e-3, atol=1e-3)
    # A query that sees no key gives its scores a gradient in eager.
    learning = call[0].clone().requires_grad_(), *call[1:]
    assert not ragged_compile.explain(attend(bias), *learning).fired("attention")
