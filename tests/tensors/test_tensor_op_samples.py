"""Torch's own sample inputs: a subclass gives the dense answer, or says that it cannot."""

import itertools
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only
from varlen_cases import DEVICES, make

from ragged_compile.tensors import CategoricalTensor, StringTensor, VarLenTensor

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.parametrize("device", DEVICES)]

# These are random, leave memory unset or need a GPU; and squeeze keeps the batch dimension.
LEFT_OUT = ("empty", "rand", "dropout", "bernoulli", "normal", "uniform", "jiterator", "squeeze")


def ops_for(cls, *, handled=True):
    def has_handler(info):
        name = info.name.removeprefix("nn.functional.").replace(".", "_")
        return bool(name in cls._handlers or cls._handler_for_family(name))

    chosen = [info for info in op_db if not any(word in info.name for word in LEFT_OUT)]
    return [pytest.param(i, id=i.full_name) for i in chosen if has_handler(i) == handled]


def samples(info, device):
    for dtype in [d for d in (torch.float64, torch.float32, torch.int64) if d in info.dtypes][:1]:
        trains = dtype.is_floating_point and info.supports_autograd
        found = info.sample_inputs(device, dtype, requires_grad=trains)
        yield from (sample for sample in found if not sample.kwargs.get("dropout_p"))


def as_rows(dense, holes):
    if dense.dim() < 2 or len(dense) == 0 or dense.layout != torch.strided:
        return dense
    return make(list(dense), holes and dense.dtype != torch.bool)


def accepted(info, device, holes):
    """Yield the samples that the op takes with a var-len input, each with a maker of that input."""
    for sample in samples(info, device):
        ragged = partial(tree_map_only, torch.Tensor, partial(as_rows, holes=holes), sample.input)
        if not any(isinstance(leaf, VarLenTensor) for leaf in tree_leaves(ragged())):
            continue
        try:
            info(ragged(), *sample.args, **sample.kwargs)
        except (NotImplementedError, ValueError) as error:
            # One row never broadcasts to many, nor one item to a longer row.
            assert "to_padded" in str(error) or "does not broadcast" in str(error)
        else:
            yield sample, ragged


def with_gradients(result, sample):
    def trained(tree):
        return [leaf for leaf in tree_leaves(tree) if getattr(leaf, "requires_grad", False)]

    result = tree_map_only(VarLenTensor, lambda x: x.to_padded(), result)
    outputs, inputs = trained(result), trained([sample.input, sample.args, sample.kwargs])
    if not outputs or not inputs:
        return result
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(output.shape, generator=generator).to(output) for output in outputs]
    found = torch.autograd.grad(outputs, inputs, weights, materialize_grads=True)
    return result, [grad.to_dense() for grad in found]


def check(info, op, cases):
    for sample, ragged in cases:
        actual = with_gradients(op(ragged(), *sample.args, **sample.kwargs), sample)
        expected = with_gradients(info(sample.input, *sample.args, **sample.kwargs), sample)
        assert_close(actual, expected, equal_nan=True, rtol=1e-5, atol=1e-5)


def first(cases, count):
    taken = list(itertools.islice(cases, count))
    if not taken:
        pytest.skip("no sample of this op has a form that the subclass takes")
    return taken


def through_the_backend(info):
    def call(*args, **kwargs):
        return info.op(*args, **kwargs)

    return torch.compile(call, backend="ragged", options={"codegen": "aten"})


@pytest.mark.parametrize("info", ops_for(VarLenTensor))
def test_var_len(info, device):
    check(info, info, first(accepted(info, device, holes=True), 12))


@pytest.mark.slow
@pytest.mark.parametrize("info", ops_for(VarLenTensor) + ops_for(VarLenTensor, handled=False))
def test_var_len_on_every_sample_of_every_op(info, device):
    for holes in (False, True):
        check(info, info, accepted(info, device, holes))


@pytest.mark.slow
@pytest.mark.parametrize("info", ops_for(VarLenTensor))
def test_var_len_through_the_backend(info, device):
    check(info, through_the_backend(info), first(accepted(info, device, holes=True), 1))


def spell(numbers):
    return tree_map_only((int, float), str, numbers.tolist())


def accepted_as_text(info, kind, device):
    def convert(dense):
        return kind.from_list(spell(dense.flatten()), device=device).view(dense.shape)

    for sample in samples(info, device):
        text = tree_map_only(torch.Tensor, convert, sample.input)
        try:
            info(text, *sample.args, **sample.kwargs)
        except NotImplementedError as error:
            assert "does not support" in str(error)
        else:
            yield sample, text


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", [StringTensor, CategoricalTensor])
@pytest.mark.parametrize("info", [op for op in ops_for(StringTensor) if op.id != "to"])
def test_strings(info, kind, compiled, device):
    op, count = (through_the_backend(info), 2) if compiled else (info, 12)
    for sample, text in first(accepted_as_text(info, kind, device), count):
        actual = op(text, *sample.args, **sample.kwargs)
        expected = info(sample.input, *sample.args, **sample.kwargs)
        listed = tree_map_only(torch.Tensor, lambda tensor: tensor.tolist(), actual)
        assert listed == tree_map_only(torch.Tensor, spell, expected)
