"""The package as a user gets it, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAM = """
import sys, torch
layer, x = torch.nn.Linear(3, 4), torch.randn(2, 3)
compiled = torch.compile(layer, backend="ragged", options={"codegen": "aten"})
torch.testing.assert_close(compiled(x), layer(x))
print(sys.modules["ragged_compile.passes.linear"].__file__)
"""


def run(*command, **settings):
    done = subprocess.run(command, capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stderr
    return done.stdout


def sources(package):
    found = [
        Path(top, name) for top, _, names in os.walk(package, followlinks=True) for name in names
    ]
    return {path.relative_to(package) for path in found if path.suffix not in (".pyc", "")}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A copy, so that the build leaves nothing in the checkout."""
    copy = tmp_path_factory.mktemp("repository")
    for name in ("ragged_compile", "passes"):
        skipped = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=skipped)
    for name in ("pyproject.toml", "README.md", "pytest_ragged_compile.py"):
        shutil.copy(ROOT / name, copy)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "Copy"]):
        run("git", *arguments, cwd=copy)
    return copy


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_backend_works_without_an_import(repository, route, tmp_path):
    pip, offline = [sys.executable, "-m", "pip"], ["--no-deps", "--no-build-isolation"]
    package = f"git+{repository.as_uri()}"
    if route == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, repository)
        (package,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    run(*pip, "install", *offline, "--target", site, package)

    assert sources(site / "ragged_compile") == sources(ROOT / "ragged_compile")
    assert not (site / "passes").exists() and (site / "pytest_ragged_compile.py").exists()
    environment = os.environ | {"PYTHONPATH": str(site)}
    assert run(sys.executable, "-c", PROGRAM, env=environment, cwd=tmp_path).startswith(str(site))
