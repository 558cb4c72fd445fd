import pytest
import torch

from ragged_compile.testing import assert_matches_eager


def spoil(change):
    """Make a backend that passes the graph's first output through ``change``."""

    def backend(graph, example_inputs):
        return lambda *args: [change(graph(*args)[0], args)]

    return backend


def square(x):
    return x * x


def test_right_answers_pass_and_inputs_are_untouched():
    x = torch.ones(3)
    log = assert_matches_eager(lambda x: x.add_(1) * 2, [(x,), x], backend="aot_eager")
    assert log.graphs == 1
    assert x.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda y, args: y + 0.01, "output differs from eager: Tensor-likes are not close"),
        (lambda y, args: y[None], "'shape' do not match"),
        (lambda y, args: y.double(), "'dtype' do not match"),
        (lambda y, args: y.T.contiguous().T, r"strides are \(1, 2\), but eager's are \(3, 1\)"),
        (lambda y, args: y + 0 * args[0].data.zero_(), r"input\[0\] differs"),
        (lambda y, args: 2 * y - y.detach(), r"gradient of input\[0\] differs"),
        (lambda y, args: y.detach(), r"gradient of input\[0\] is missing"),
    ],
)
def test_each_kind_of_difference_is_caught(change, message):
    x = torch.randn(2, 3, requires_grad=True)
    with pytest.raises(AssertionError, match=f"call 1: .*{message}"):
        assert_matches_eager(square, [(x,)], backend=spoil(change))


def test_gradients_of_parameters_are_compared():
    model = torch.nn.Sequential(torch.nn.Linear(3, 2))
    backend = spoil(lambda y, args: 2 * y - y.detach())
    with pytest.raises(AssertionError, match=r"gradient of 0\.weight"):
        assert_matches_eager(model, [torch.randn(4, 3)], backend=backend)


def test_graph_limit_and_compile_options():
    inputs = [torch.randn(n) for n in (3, 4)]
    assert_matches_eager(square, inputs, backend="eager", dynamic=True, max_graphs=1)
    with pytest.raises(AssertionError, match="call 2 recompiled square"):
        assert_matches_eager(square, inputs, backend="eager", max_graphs=1)


def test_a_check_that_checks_nothing_fails():
    with pytest.raises(AssertionError, match="nothing was compiled"):
        assert_matches_eager(square, [torch.ones(2)], compiler=lambda fn: fn)
    with pytest.raises(ValueError, match="inputs is empty"):
        assert_matches_eager(square, [])
