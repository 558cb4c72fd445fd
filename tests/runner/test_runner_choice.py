"""What ``codegen="auto"`` chooses, and the reason that it gives."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ragged_compile
from ragged_compile import VarLenTensor, codegen
from ragged_compile._torch import compiler
from ragged_compile.report import recording
from ragged_compile.runner import lowering, native

MLP = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256), nn.LayerNorm(256))


@pytest.fixture
def choice(monkeypatch):
    """Gives the remark, or None if there was no choice. Inductor is only noted, not run."""
    handed_over = []

    def inductor(module, inputs, options, rewrite):
        handed_over.append(rewrite.result)
        return module.forward

    monkeypatch.setitem(codegen.CODEGENS, "inductor", inductor)

    def choose(function, *inputs, grad=False, **options):
        with recording() as report, torch.set_grad_enabled(grad):
            ragged_compile.compile(function, **options)(*inputs)
        remark = next((found for found in report.remarks if found.pass_name == "runner"), None)
        assert bool(handed_over) == (remark is None or "under Inductor" in remark.message)
        choose.rewritten_first = any(handed_over)
        return remark

    return choose


def test_products_take_the_runner_and_no_compiler_is_looked_for(choice, monkeypatch):
    monkeypatch.delattr(compiler, "has_cpp_compiler")
    assert choice(MLP, torch.randn(2, 3, 256)).fired


def test_a_block_without_gradients_counts_as_inference(choice):
    assert choice(torch.no_grad()(lambda x: MLP(x)), torch.randn(2, 3, 256), grad=True).fired


def pointwise(x):
    return (x.sin() * x.cos() + x).tanh().exp()


def test_a_pointwise_graph_goes_to_inductor_even_if_its_first_call_is_small(choice):
    assert "x Inductor's time, so" in choice(pointwise, torch.randn(2, 3, 4)).message


def test_a_pointwise_graph_of_a_fixed_small_size_takes_the_runner(choice):
    assert choice(pointwise, torch.randn(2, 3, 4), dynamic=False).fired


def test_convolutions_over_images_go_to_inductor(choice):
    assert not choice(nn.Conv2d(64, 64, 3), torch.randn(2, 64, 40, 40)).fired


def in_an_autocast_block(x):
    with torch.autocast("cpu"):
        return MLP(x)


@pytest.mark.parametrize(
    ("function", "given", "reason"),
    [
        (F.gelu, torch.randn(2, device="meta"), "a tensor on meta"),
        (MLP, VarLenTensor.from_list([torch.randn(2, 256)]), "an input is a VarLenTensor"),
        (in_an_autocast_block, torch.randn(2, 256), "an autocast block"),
    ],
)
def test_what_the_runner_cannot_run(function, given, reason, choice):
    assert reason in choice(lambda x: function(x), given).message
    # Otherwise the passes wait for Inductor's cache to miss.
    assert choice.rewritten_first == (function is in_an_autocast_block)


def test_a_training_graph_is_estimated_too(choice):
    assert choice(MLP, torch.randn(2, 256), grad=True).fired


@pytest.mark.parametrize("options", [{"mode": "default"}, {"inductor": {"size_asserts": False}}])
def test_inductors_settings_select_it(options, choice):
    assert choice(MLP, torch.randn(2, 256), **options) is None


def test_with_no_compiler_the_runner_takes_what_it_can(choice, monkeypatch):
    monkeypatch.setattr(compiler, "has_cpp_compiler", lambda: False)
    assert "no C++ compiler" in choice(pointwise, torch.randn(2, 3, 4)).message


def test_inductor_is_preferred_to_running_in_python(choice, monkeypatch):
    monkeypatch.setattr(native, "is_built", lambda: False)
    assert "not built" in choice(MLP, torch.randn(2, 3, 256)).message


def test_a_fault_in_lowering_is_a_warning(choice, monkeypatch):
    monkeypatch.setenv("RAGGED_COMPILE_STRICT", "0")
    monkeypatch.setattr(lowering, "fuse", None)
    with pytest.warns(UserWarning, match="runner pass failed"):
        assert not choice(MLP, torch.randn(2, 3, 256)).fired


@pytest.mark.slow
def test_the_runner_does_not_import_inductors_compiler():
    program = (
        "import sys, torch, ragged_compile; torch.set_grad_enabled(False);"
        "ragged_compile.compile(torch.nn.Linear(256, 256))(torch.ones(2, 256));"
        "assert not {'torch._inductor.compile_fx', 'torch._inductor.lowering'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
