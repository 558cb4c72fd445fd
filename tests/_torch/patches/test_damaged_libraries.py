import inspect
import sys
from pathlib import Path

import pytest
import torch
from torch._inductor import codecache

from ragged_compile._torch.patches.damaged_libraries import rebuild_damaged_libraries

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads ELF headers")

LIBRARY = Path(torch._C.__file__).read_bytes()


class Builder:
    def __init__(self, target):
        self.target, self.builds = target, 0

    def get_target_file_path(self):
        return str(self.target)

    def build(self):
        self.builds += 1
        self.target.write_bytes(LIBRARY)


def builds(compile_cpp, contents, folder):
    builder = Builder(folder / "kernel.so")
    builder.target.write_bytes(contents)
    compile_cpp(str(folder / "lock"), [builder])
    return builder.builds


@pytest.mark.parametrize("kept", [0, 7, 64, len(LIBRARY) // 2, len(LIBRARY)])
def test_only_a_whole_library_is_kept(kept, tmp_path):
    rebuild_damaged_libraries()
    assert builds(codecache._worker_compile_cpp, LIBRARY[:kept], tmp_path) == (kept < len(LIBRARY))


def test_inductor_alone_still_keeps_an_empty_library(tmp_path):
    unpatched = inspect.unwrap(codecache._worker_compile_cpp)
    assert not builds(unpatched, b"", tmp_path), "Inductor rebuilds it now: remove the patch"
