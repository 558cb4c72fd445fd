import os
import subprocess
import sys

USER_TESTS = """
import sys
import pytest

def run(*sizes):
    import torch
    compiled = torch.compile(lambda x: x * 2, backend="eager")
    for size in sizes:
        compiled(torch.ones(size))

def test_torch_is_not_loaded():
    assert "torch" not in sys.modules

@pytest.mark.max_graphs(2)
def test_marker_passes():
    run(3, 4, 5)

@pytest.mark.max_graphs(1)
def test_marker_fails():
    run(8, 1)

def test_fixture_starts_afresh(assert_max_graphs):
    with assert_max_graphs(1):
        run(8, 8)
"""


def test_marker_and_fixture_in_a_users_project(tmp_path):
    (tmp_path / "test_user.py").write_text(USER_TESTS)
    command = ["-m", "pytest", "--strict-markers", "-p", "pytest_ragged_compile"]
    result = subprocess.run(
        [sys.executable, *command],
        cwd=tmp_path,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert "1 failed, 3 passed" in result.stdout, result.stdout + result.stderr
    assert "FAILED test_user.py::test_marker_fails" in result.stdout
    assert "x: size of dimension 0 went from 8 to 1" in result.stdout


def test_pytest_alone_imports_and_patches_nothing(tmp_path):
    (tmp_path / "test_user.py").write_text(
        "import sys\n"
        "def test_untouched(pytestconfig):\n"
        "    assert pytestconfig.pluginmanager.has_plugin('ragged_compile')\n"
        "    assert 'ragged_compile' not in sys.modules\n"
    )
    result = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True)
    assert b"1 passed" in result.stdout, result.stdout + result.stderr
