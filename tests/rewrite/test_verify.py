"""Each pass here does one forbidden thing to memory, and the verifier stops it."""

import pytest
import torch

import ragged_compile
from ragged_compile import pipeline

aten = torch.ops.aten


def program(x, total):
    early = total.sin()
    total.add_(x.exp())
    total.mul_(2)
    y = x.cos()
    return early, y, y[1:], x.tan(), x.neg()[:1].as_strided((2,), (1,)) * 1


def find(editor, op):
    (node,) = editor.graph.find_nodes(op="call_function", target=op)
    return node


def replace(editor, old, op, *args):
    with editor.before(old):
        editor.redirect(old, editor.emit(op, *args), old.users)
    editor.graph.erase_node(old)


def drop_a_write(editor):
    write = find(editor, aten.mul_.Tensor)
    replace(editor, write, aten.mul.Tensor, *write.args)


def write_to_a_copy(editor):
    write = find(editor, aten.mul_.Tensor)
    with editor.before(write):
        editor.redirect(write.args[0], editor.emit(aten.clone.default, write.args[0]), [write])


def swap_two_writes(editor):
    first, second = find(editor, aten.add_.Tensor), find(editor, aten.mul_.Tensor)
    editor.redirect(first, first.args[0], [second])
    first.prepend(second)


def read_after_the_write(editor):
    find(editor, aten.mul_.Tensor).append(find(editor, aten.sin.default))
    editor.has_changed = True


def add_a_write(editor):
    result = find(editor, aten.tan.default)
    with editor.before(editor.graph.output_node()):
        editor.redirect(
            result, editor.emit(aten.abs_.default, result), [editor.graph.output_node()]
        )


def copy_a_returned_view(editor):
    view = editor.graph.output_node().args[0][2]
    replace(editor, view, aten.slice_copy.Tensor, *view.args)


def return_one_tensor_twice(editor):
    old = find(editor, aten.tan.default)
    editor.redirect(old, find(editor, aten.cos.default), old.users)


def replace_addressed_memory(editor):
    old = find(editor, aten.neg.default)
    replace(editor, old, aten.mul.Tensor, old.args[0], -1)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (drop_a_write, "mul_ was dropped"),
        (write_to_a_copy, "moved past a write|no longer shares"),
        (swap_two_writes, "moved past a write"),
        (read_after_the_write, "moved past a write"),
        (add_a_write, "were added"),
        (copy_a_returned_view, "no longer shares"),
        (return_one_tensor_twice, "now shares memory with cos"),
        (replace_addressed_memory, "neg was dropped"),
    ],
)
def test_a_pass_that_changes_an_effect_fails(fault, message, monkeypatch):
    monkeypatch.setattr(pipeline, "PASSES", [("test", fault)])
    compiled = ragged_compile.compile(program, codegen="aten", dynamic=False)
    with pytest.raises(Exception, match=message):
        compiled(torch.randn(3), torch.randn(3))
