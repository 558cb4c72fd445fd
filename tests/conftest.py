import collections
import contextlib
import logging
import os

import guards
import pytest
import sampling
import torch

from ragged_compile._cache_folder import VARIABLE, cache_root, make_folder

# A pass that fails or adds a guard must fail the test, not fall back.
os.environ["RAGGED_COMPILE_STRICT"] = "1"
os.environ["RAGGED_COMPILE_QUIET"] = "1"
guards.check_every_pass()
KERNELS = cache_root() / "kernels"

# Given a handler on this log, such as pytest's, torch formats every graph that it compiles.
logging.getLogger("torch.__trace").addHandler = lambda handler: None


def use_new_cache(folders, patch):
    """No stored graph is in it, but the kernels, which take long to build, are shared."""
    folder = folders.mktemp("cache")
    with contextlib.suppress(OSError):
        make_folder(KERNELS)
        (folder / "kernels").symlink_to(KERNELS)
    patch.setenv(VARIABLE, str(folder))
    return folder


@pytest.fixture(autouse=True, scope="session")
def cache_for_wider_fixtures(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        yield use_new_cache(tmp_path_factory, patch)


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        yield use_new_cache(tmp_path_factory, patch)


@pytest.fixture(autouse=True)
def fresh_compiler():
    """A graph cached by an earlier test would hide the pass under test."""
    torch.compiler.reset()
    torch.manual_seed(0)
    # In torch 2.11, threads that call with `dynamic=True` may leave this changed.
    torch._dynamo.config.assume_static_by_default = True


@pytest.fixture
def threads(request):
    """Run with this many threads: the kernels cut their work by that number."""
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("there is no GPU")


def pytest_report_header():
    return f"sample: {sampling.TURN} (set {sampling.VARIABLE} to run the same cases again)"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    cases = collections.defaultdict(list)
    for item in items:
        marks = {mark.name: mark for mark in item.iter_markers()}
        if "sampled" in marks and not marks.keys() & {"slow", "cuda"}:
            cases[item.function, marks["sampled"].kwargs.get("one_in", 5)].append(item)
    for (_, one_in), group in cases.items():
        for place, item in enumerate(group):
            if not sampling.is_chosen(place, len(group), one_in):
                item.add_marker("slow")
