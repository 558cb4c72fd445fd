import pytest
import torch
from torch._dynamo.variables import torch_function

from ragged_compile._torch.patches.cat_tuples import find_in_tuples


def test_dynamo_needs_the_patch_to_look_inside_tuples(monkeypatch):
    class Overrides:
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return args[0][1] + 1

    def join(first, second):
        return torch.cat((first, second))

    compiled, given = torch.compile(join, backend="eager", fullgraph=True), torch.zeros(2)
    try:
        compiled(Overrides(), given)
    except torch._dynamo.exc.Unsupported:
        pass
    else:
        pytest.fail("Dynamo now looks inside tuples: remove the patch")

    monkeypatch.setattr(torch_function, "_flatten_vts", torch_function._flatten_vts)
    find_in_tuples(Overrides)
    assert torch.equal(compiled(Overrides(), given), join(Overrides(), given))
