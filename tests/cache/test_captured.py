"""A stored graph is used exactly when tracing again would give the same one."""

import importlib
import logging
import os
import subprocess
import sys
import textwrap

import pytest
import torch
from damage import damaged

import ragged_compile
from ragged_compile import cache
from ragged_compile.cache import store
from ragged_compile.report import recording
from ragged_compile.testing import assert_max_graphs, record_graphs

SOURCE = """
import os
import types

import torch
from torch import nn

import stored_settings as settings

SHIFT = 1.0
EXTRAS = {"other": 1}


def scaled(factor):
    return lambda x, power=1: (x * factor) ** power


double = scaled(2)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)

    def forward(self, x):
        return self.norm(self.linear(x))


class Model(nn.Module):
    gain = 3

    def __init__(self):
        super().__init__()
        self.block, self.config = Block(), types.SimpleNamespace(bias=0.5)

    def forward(self, x):
        y = abs(double(self.block(x))) * self.gain + SHIFT + self.config.bias
        y = y * getattr(settings, "SCALE", 1)
        try:
            y = y + EXTRAS["offset"]
        except KeyError:
            pass
        try:
            y = y + self.offset
        except AttributeError:
            pass
        return {"y": -y if os.environ.get("STORED_SIGN") else y}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Import the model's file anew, as a restart would, with some of its text replaced."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "stored_settings.py").write_text("")

    def load_module(old="", new=""):
        assert old in SOURCE
        (tmp_path / "stored_model.py").write_text(SOURCE.replace(old, new) if old else SOURCE)
        importlib.invalidate_caches()
        forget()
        return importlib.import_module("stored_model")

    def forget():
        for name in ("stored_model", "stored_settings"):
            sys.modules.pop(name, None)
        torch._dynamo.symbolic_convert._import_module.cache_clear()

    yield load_module
    forget()


def start(model, *inputs, **options):
    """What becomes of the graphs of a process that has none. Its answers must be eager's."""
    torch.compiler.reset()
    compiled = ragged_compile.compile(model, **options)
    with cache.outcomes() as found, torch.no_grad():
        for given in inputs or [torch.randn(5, 8)]:
            torch.testing.assert_close(compiled(given), model(given))
    return found


def fates(*arguments, **options):
    return [outcome.what for outcome in start(*arguments, **options)]


def entries(folder):
    return sorted(path for path in (folder / "graphs").glob("*") if path.suffix != ".lock")


def shifted(x):
    return x.relu() + 1


def test_a_restart_loads_the_graph_and_runs_it_on_other_weights_and_sizes(load, monkeypatch):
    assert fates(load().Model()) == ["stored"]
    monkeypatch.setattr("ragged_compile.api.compile_graph", None)
    model = load("SHIFT =", "# A comment moves every line.\nSHIFT =").Model()
    assert fates(model, torch.randn(7, 8), torch.randn(3, 8)) == ["loaded"]


EDITS = {
    "forward": ("+ SHIFT", "- SHIFT"),
    "a submodule's forward": ("self.norm(self.linear(x))", "self.linear(self.norm(x))"),
    "a global": ("SHIFT = 1.0", "SHIFT = 2.0"),
    "a closure": ("scaled(2)", "scaled(4)"),
    "a default": ("power=1", "power=2"),
    "a class attribute": ("gain = 3", "gain = 4"),
    "the config": ("bias=0.5", "bias=1.5"),
    "an argument of torch's module": ("LayerNorm(8)", "LayerNorm(8, eps=0.5)"),
    "a missing weight": ("Linear(8, 8)", "Linear(8, 8, bias=False)"),
    "a hidden builtin": ("SHIFT = 1.0", "SHIFT = 1.0\nabs = torch.tanh"),
    "a new attribute of a module": ("SHIFT = 1.0", "SHIFT = 1.0\nsettings.SCALE = 2"),
    "a key that was missing": ('"other"', '"offset"'),
    "an attribute that was missing": ("(bias=0.5)", "(bias=0.5)\n        self.offset = 1"),
    "a new __call__": (
        "class Model",
        "Block.__call__ = lambda self, x: self.forward(x) + 1\nclass Model",
    ),
}


def test_every_edit_is_noticed(load):
    assert fates(load().Model()) == ["stored"]
    for name, edit in EDITS.items():
        assert fates(load(*edit).Model()) == ["stored"], name
    assert fates(load().Model()) == ["loaded"]


def test_every_patch_and_hook_is_noticed(load):
    module, linear, layer_norm = load(), torch.nn.Linear.forward, torch.layer_norm
    assert fates(module.Model()) == ["stored"]
    patches = [
        (torch.nn.Linear, "forward", lambda self, x: linear(self, x) ** 2),
        (torch.nn.functional, "linear", lambda x, weight, bias: x @ weight),
        (torch, "layer_norm", lambda *arguments: layer_norm(*arguments) + 1),
        (module.Block.forward, "__code__", (lambda self, x: self.linear(x)).__code__),
    ]
    for patch in patches:
        with pytest.MonkeyPatch.context() as patcher:
            patcher.setattr(*patch)
            assert "loaded" not in fates(module.Model()), patch
    with pytest.MonkeyPatch.context() as patcher:
        patcher.setenv("STORED_SIGN", "-")
        assert "loaded" not in fates(module.Model())

    changes = [
        lambda block: block.norm.register_forward_hook(lambda _, given, result: result + 1),
        lambda block: block.register_forward_pre_hook(lambda _, given: given[0] ** 2),
        lambda block: setattr(block, "forward", shifted),
    ]
    for change in changes:
        model = module.Model()
        change(model.block)
        assert "loaded" not in fates(model)

    def add_one(owner, given, result):
        return result + 1 if type(owner) is torch.nn.LayerNorm else None

    with torch.nn.modules.module.register_module_forward_hook(add_one), pytest.warns(match="hooks"):
        assert "loaded" not in fates(module.Model())
    assert fates(module.Model()) == ["loaded"]


def test_another_dtype_cpu_option_mode_or_version_is_noticed(load):
    module = load()
    model = module.Model()
    assert fates(model) == ["stored"]
    assert fates(module.Model().double(), torch.randn(5, 8).double()) == ["stored"]
    assert fates(model, freeze=True) == ["stored"]
    assert fates(model, torch.randn(1, 8)) == ["stored"]
    assert fates(model, torch.randn(8, 5).T) == ["stored"]
    with torch.inference_mode():
        assert fates(model) == ["stored"]
    patches = [
        (torch.backends.cpu, "get_cpu_capability", lambda: "another"),
        (torch, "__version__", type(torch.__version__)(f"{torch.__version__}.1")),
        (module, "__version__", "2"),
        (cache.captured, "source_digest", lambda: "another"),
    ]
    for patch in patches:
        with pytest.MonkeyPatch.context() as patcher:
            patcher.setattr(*patch, raising=False)
            assert fates(model) == ["stored"], patch
    assert fates(model) == ["loaded"]


@pytest.mark.parametrize("threads", [1], indirect=True)
def test_another_number_of_threads_takes_the_same_graph(threads):
    assert fates(shifted) == ["stored"]
    torch.set_num_threads(2)
    assert fates(shifted) == ["loaded"]


def test_a_loaded_graph_is_guarded_and_counted_like_a_traced_one(load):
    start(load().Model())
    module = load()
    model, x = module.Model(), torch.randn(5, 8)
    torch.compiler.reset()
    compiled = ragged_compile.compile(model)
    with torch.no_grad(), cache.outcomes() as found:
        with assert_max_graphs(1) as log:
            compiled(x)
        assert [entry.kind for entry in log.compilations] == ["first"]
        with assert_max_graphs(0):
            compiled(torch.randn(9, 8))
        module.double = torch.tanh
        with record_graphs() as log:
            torch.testing.assert_close(compiled(x), model(x))
    assert [entry.kind for entry in log.compilations] == ["recompile"]
    assert [outcome.what for outcome in found] == ["loaded", "stored"]


def test_stored_constants_do_not_keep_a_number_from_becoming_a_symbol(load):
    model, x = load().Model(), torch.randn(5, 8)
    for model.gain in (2, 3, 4):
        assert fates(model) == ["stored"]
    torch.compiler.reset()
    compiled = ragged_compile.compile(model)
    with assert_max_graphs(2), torch.no_grad():
        for model.gain in (2, 3, 4):
            torch.testing.assert_close(compiled(x), model(x))


def reads_environment(x):
    return x + len(os.getenv("STORED_SIGN", ""))


@torch.compiler.assume_constant_result
def length_of(name):
    return len(os.environ.get(name, ""))


def assumes_a_constant(x):
    return x + length_of("STORED_SIGN")


def uses_an_address(x):
    return x + 1, id(shifted)


def breaks(x):
    x = x + 1
    torch._dynamo.graph_break()
    return x * 2


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (reads_environment, "os.getenv"),
        (assumes_a_constant, "assumed to give a constant"),
        (uses_an_address, "the address of an object"),
        (breaks, "graph break"),
    ],
)
def test_what_cannot_be_checked_is_not_stored(function, reason, cache_folder):
    (outcome,) = start(function)
    assert outcome.what == "not stored" and reason in outcome.reason
    assert not entries(cache_folder)


def test_a_guard_of_an_unknown_kind_is_not_stored(monkeypatch):
    monkeypatch.delitem(cache.facts._RULES, "TENSOR_MATCH")
    assert "TENSOR_MATCH" in start(shifted)[0].reason


def test_a_recording_gets_its_remarks_and_logging_does_not_stop_a_load(load, caplog):
    model = load().Model()
    start(model)
    with recording() as report:
        assert fates(model) == ["stored"]
    assert report.graphs[0].remarks
    with caplog.at_level(logging.INFO, "ragged_compile"):
        assert fates(model) == ["loaded"]
    assert "the graph of Model was loaded" in caplog.text


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-9],
        lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
        lambda content: content.replace(b"format 1", b"format 9", 1),
    ],
)
def test_a_damaged_or_foreign_entry_is_rebuilt(damage, cache_folder):
    start(shifted)
    (entry,) = entries(cache_folder)
    entry.write_bytes(damage(entry.read_bytes()))
    assert fates(shifted) == ["stored"]
    assert fates(shifted) == ["loaded"]


def test_no_seeded_damage_to_an_entry_is_ever_read(cache_folder):
    start(shifted)
    (entry,) = entries(cache_folder)
    content, key = entry.read_bytes(), entry.name.partition("-")[0]
    for seed in range(1000):
        entry.write_bytes(broken := damaged(content, seed))
        if seed < 10 and broken != content:
            assert fates(shifted) == ["stored"]
        else:
            assert bool(list(store.read(key))) == entry.exists() == (broken == content)


def test_a_real_restart_loads_from_a_copy_of_the_folder(load, tmp_path, cache_folder):
    """This process has imported and compiled much else, and has other addresses and hashes."""
    assert fates(load().Model()) == ["stored"]
    copy = tmp_path / "image"
    subprocess.run(["cp", "-R", cache_folder, copy], check=True)
    script = """
        import torch, ragged_compile, stored_model
        from ragged_compile import cache
        model, x = stored_model.Model(), torch.randn(4, 8)
        with cache.outcomes() as found, torch.no_grad():
            torch.testing.assert_close(ragged_compile.compile(model)(x), model(x))
        print(*found)
    """
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        cwd=tmp_path,
        env=os.environ | {"RAGGED_COMPILE_CACHE_DIR": str(copy)},
        capture_output=True,
        text=True,
    )
    assert result.stdout.strip() == "the graph of Model was loaded", result.stderr


def test_workers_that_share_an_empty_cache_compile_a_graph_once(load, tmp_path):
    load()
    script = """
        import pathlib, sys, time, torch, ragged_compile, stored_model
        from ragged_compile import cache
        model = ragged_compile.compile(stored_model.Model())
        pathlib.Path(f"{sys.argv[1]}.ready").touch()
        while len(list(pathlib.Path().glob("*.ready"))) < 2:
            time.sleep(0.001)
        with cache.outcomes() as found, torch.no_grad():
            model(torch.randn(4, 8))
        print(*(outcome.what for outcome in found))
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    settings = {"cwd": tmp_path, "env": os.environ | {"CXX": "none"}, "stdout": subprocess.PIPE}
    workers = [subprocess.Popen([*command, name], text=True, **settings) for name in "ab"]
    assert sorted(worker.communicate()[0] for worker in workers) == ["loaded\n", "stored\n"]
