"""The package as a user gets it, away from the checkout."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ragged_compile._cache_folder import cache_root
from ragged_compile.kernels import recipes

ROOT = Path(__file__).parents[2]
PROGRAM = """
import sys, torch
layer, x = torch.nn.Linear(3, 4), torch.randn(2, 3)
compiled = torch.compile(layer, backend="ragged", options={"codegen": "aten"})
torch.testing.assert_close(compiled(x), layer(x))
print(sys.modules["ragged_compile.passes.linear"].__file__)
"""
PROFILED = """
import json, torch
layer, x = torch.nn.Linear(32, 32), torch.randn(2, 2, 5, 32)
def model(x):
    return torch.nn.functional.layer_norm(x + torch.nn.functional.gelu(layer(x)), (32,))
compiled = torch.compile(model, backend="ragged")
with torch.no_grad():
    torch.testing.assert_close(compiled(x), model(x))
    with torch.profiler.profile() as profile:
        compiled(x)
from ragged_compile.kernels.build import _loader
ops = [event.name for event in profile.events() if event.name.startswith("ragged::")]
print(json.dumps({"core": _loader.core.loaded._name, "ops": ops}))
"""
PIP, OFFLINE = [sys.executable, "-m", "pip"], ["--no-deps", "--no-build-isolation"]


def run(*command, **settings):
    done = subprocess.run(command, capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stderr
    return done.stdout


def sources(package):
    found = [
        Path(top, name) for top, _, names in os.walk(package, followlinks=True) for name in names
    ]
    return {path.relative_to(package) for path in found if path.suffix not in (".pyc", ".so", "")}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A copy, so that the build leaves nothing in the checkout."""
    copy = tmp_path_factory.mktemp("repository")
    for name in ("ragged_compile", "passes"):
        skipped = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=skipped)
    for name in (
        "pyproject.toml",
        "setup.py",
        "README.md",
        "pytest_ragged_compile.py",
        ".gitignore",
    ):
        shutil.copy(ROOT / name, copy)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "Copy"]):
        run("git", *arguments, cwd=copy)
    return copy


def prebuilt(folder):
    libraries = folder.glob("ragged_compile/kernels/prebuilt/*/*.so")
    return {library.parent.name.partition("-")[0]: library for library in libraries}


def assert_is_whole(site):
    assert sources(site / "ragged_compile") == sources(ROOT / "ragged_compile")
    assert not (site / "passes").exists() and (site / "pytest_ragged_compile.py").exists()


@pytest.mark.slow
def test_a_git_url_installs_without_a_compiler_and_the_backend_needs_no_import(
    repository, tmp_path
):
    site, url = tmp_path / "site", f"git+{repository.as_uri()}"
    no_compiler = os.environ | {"CXX": "no-such-compiler"}
    run(*PIP, "install", *OFFLINE, "--target", site, url, env=no_compiler)
    assert_is_whole(site)
    assert not prebuilt(site)
    environment = os.environ | {"PYTHONPATH": str(site)}
    assert run(sys.executable, "-c", PROGRAM, env=environment, cwd=tmp_path).startswith(str(site))


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names the x86 instruction sets")
def test_a_wheel_runs_its_kernels_with_no_compiler_and_empty_caches(repository, tmp_path):
    reuse = {"RAGGED_COMPILE_KERNEL_DIR": str(cache_root() / "kernels")}
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, repository, env=reuse | dict(os.environ))
    (wheel,) = tmp_path.glob("*-py3-none-*_x86_64.whl")
    site, home = tmp_path / "site", tmp_path / "home"
    run(*PIP, "install", *OFFLINE, "--target", site, wheel)
    assert_is_whole(site)
    libraries = prebuilt(site)
    assert set(libraries) == {"bridge", *(f"core_{name}" for name in recipes.INSTRUCTION_SETS)}

    def profile(**variables):
        bare = {"PATH": "", "PYTHONPATH": str(site), "HOME": str(home), "TMPDIR": str(home)}
        command = (sys.executable, "-W", "error::RuntimeWarning", "-c", PROFILED)
        home.mkdir(exist_ok=True)
        return json.loads(run(*command, env=bare | variables, cwd=tmp_path))

    found = profile()
    assert Path(found["core"]) in libraries.values()
    assert found["ops"] == ["ragged::_run_program", "ragged::_linear", "ragged::_norm"]

    # As on an old CPU.
    found = profile(ATEN_CPU_CAPABILITY="default")
    assert Path(found["core"]) == libraries["core_portable"]
    assert found["ops"] == ["ragged::_run_program", "ragged::_linear", "ragged::_norm"]
    assert not list(home.rglob("*.so"))


def test_a_source_archive_installs_whole(repository, tmp_path):
    checkout = shutil.copytree(repository, tmp_path / "checkout", symlinks=True)
    hook = "import sys; from setuptools import build_meta; build_meta.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", hook, tmp_path, cwd=checkout)
    (archive,), site = tmp_path.glob("*.tar.gz"), tmp_path / "site"
    run(*PIP, "install", *OFFLINE, "--target", site, archive, env=os.environ | {"CXX": "none"})
    assert_is_whole(site)


def test_an_editable_install_builds_for_this_cpu_alone(repository, tmp_path):
    checkout = shutil.copytree(repository, tmp_path / "checkout", symlinks=True)
    for unit in ("core.cpp", "bridge.cpp"):
        (checkout / "ragged_compile" / "kernels" / "cpu" / unit).write_text("int edited;")
    shutil.rmtree(checkout / "ragged_compile" / "kernels" / "prebuilt", ignore_errors=True)
    hook = "import sys; from setuptools import build_meta; build_meta.build_editable(sys.argv[1])"
    run(sys.executable, "-c", hook, tmp_path, cwd=checkout)
    bridge, core = sorted(checkout.glob("ragged_compile/kernels/prebuilt/*/*.so"))
    assert bridge.parent.name.startswith("bridge-") and core.parent.name.startswith("core_")
