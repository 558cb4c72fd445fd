"""The folder: where it is, how large it grows, and whose it must be."""

import os
import stat
from pathlib import Path

import pytest
import torch

import ragged_compile
from ragged_compile import cache
from ragged_compile._cache_folder import cache_root, open_to_others
from ragged_compile.cache import store


def payloads(key):
    return [payload for _, payload in store.read(key)]


def fate():
    torch.compiler.reset()
    with cache.outcomes() as found:
        assert ragged_compile.compile(lambda x: x + 1)(torch.ones(3)).tolist() == [2, 2, 2]
    return [outcome.what for outcome in found]


def test_the_folder_follows_its_variable_and_then_xdg(monkeypatch, tmp_path, cache_folder):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_root() == cache_folder
    monkeypatch.delenv("RAGGED_COMPILE_CACHE_DIR")
    assert cache_root() == tmp_path / "ragged_compile"
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert cache_root() == Path.home() / ".cache" / "ragged_compile"


def test_the_entry_that_was_used_longest_ago_goes_first(monkeypatch):
    monkeypatch.setenv("RAGGED_COMPILE_CACHE_MB", "1")
    for age, key in enumerate("ab"):
        store.write(key, "entry", bytes(400_000))
        os.utime(next(store.read(key))[0], (age, age))
    store.mark_used(next(store.read("a"))[0])
    store.write("c", "entry", bytes(400_000))
    assert [len(payloads(key)) for key in "abc"] == [1, 0, 1]


def test_a_limit_of_zero_turns_the_cache_off_and_a_bad_one_warns(monkeypatch):
    assert fate() == ["stored"]
    monkeypatch.setenv("RAGGED_COMPILE_CACHE_MB", "0")
    assert fate() == []
    monkeypatch.setenv("RAGGED_COMPILE_CACHE_MB", "plenty")
    with pytest.warns(RuntimeWarning, match="RAGGED_COMPILE_CACHE_MB must be a number"):
        assert fate() == ["loaded"]


def test_an_entry_under_another_key_is_removed():
    store.write("a", "entry", b"payload")
    path, _ = next(store.read("a"))
    moved = path.rename(path.with_name("b-entry.graph"))
    assert payloads("b") == [] and not moved.exists()


def test_a_read_only_folder_is_read(monkeypatch):
    """File modes do not stop root, so the calls that write are made to fail."""
    assert fate() == ["stored"]

    def refuse(*arguments, **keywords):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr(store, "open", refuse, raising=False)
    monkeypatch.setattr(os, "utime", refuse)
    assert fate() == ["loaded"]
    with torch.inference_mode():
        assert fate() == ["not stored"]


def test_a_folder_that_cannot_be_made_costs_only_the_trace(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("RAGGED_COMPILE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert fate() == ["not stored"]


@pytest.mark.parametrize("level", [0, 1, 2], ids=["entry", "graphs", "root"])
def test_nothing_is_read_that_others_can_change(level):
    store.write("a", "entry", b"payload")
    path, _ = next(store.read("a"))
    opened = (path, *path.parents)[level]
    opened.chmod(opened.stat().st_mode | stat.S_IWOTH)
    with pytest.warns(RuntimeWarning, match="another user can change"):
        assert payloads("a") == []


def test_another_users_folder_is_not_trusted(tmp_path, monkeypatch):
    if os.geteuid() == 0:
        os.chown(tmp_path, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    assert open_to_others(tmp_path) == tmp_path.resolve()


def test_no_umask_opens_what_is_written(monkeypatch, tmp_path):
    monkeypatch.setenv("RAGGED_COMPILE_CACHE_DIR", str(tmp_path / "new" / "cache"))
    before = os.umask(0)
    try:
        store.write("a", "entry", b"payload")
    finally:
        os.umask(before)
    assert payloads("a") == [b"payload"]
