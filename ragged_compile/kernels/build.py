"""Load the C++ kernels: those built with the package, or else those built on first use.

There are two libraries. The core holds the kernels and is built for an instruction set. The bridge
registers them with torch, and is built for one release of it. A wheel holds several of each.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
import tempfile
import threading
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from filelock import FileLock

from ragged_compile._cache_folder import cache_root, make_folder, open_to_others
from ragged_compile._torch.kernels import stable_function
from ragged_compile.kernels import recipes
from ragged_compile.kernels.recipes import BuildError, Recipe

# After this long, another process's build is taken to be stuck, and this one builds by itself.
PATIENCE_SECONDS = 180


class _Library:
    """One native library of this process, which is built at most once."""

    def __init__(self, recipe: Callable[[], Recipe]) -> None:
        self.recipe = recipe
        self.loaded: ctypes.PyDLL | None = None
        self.failure: Exception | None = None
        self.is_looked_for = False
        self.forget_threads()

    def forget_threads(self) -> None:
        self.lock = threading.Lock()
        self.started = False

    def start(self) -> None:
        if not self.started and self.loaded is None and self.failure is None:
            self.started = True
            threading.Thread(target=self._prepare, name="ragged_compile build", daemon=True).start()

    def _prepare(self) -> None:
        with self.lock, contextlib.suppress(OSError):
            recipe = self.recipe()
            try:
                if self.loaded is None and self.failure is None and not _find_prebuilt(recipe):
                    _find_or_build(recipe)
            except BuildError as error:
                self.failure = error

    def load(self) -> ctypes.PyDLL | None:
        with self.lock:
            if self.loaded is None and self.failure is None:
                try:
                    self.loaded = _load(self.recipe())
                except (BuildError, OSError) as error:
                    self.failure = error
        return self.loaded


class _Loader:
    """The kernels of this process, connected to torch once, with at most one warning."""

    def __init__(self) -> None:
        self.core = _Library(lambda: recipes.core(instruction_set()))
        self.bridge = _Library(lambda: recipes.bridge(Path(torch.__file__).parent))
        self.is_done = self.is_connected = False
        self.lock = threading.Lock()

    def forget_threads(self) -> None:
        self.lock = threading.Lock()
        self.core.forget_threads()
        self.bridge.forget_threads()

    def load(self) -> None:
        with self.lock:
            shortfall = None if self.is_done else self._connect()
            self.is_done = True
        if shortfall:
            warnings.warn(f"ragged_compile {shortfall}", RuntimeWarning, stacklevel=3)

    def _connect(self) -> str | None:
        self.bridge.start()
        core = self.core.load()
        bridge = core and self.bridge.load()
        if core is None or bridge is None:
            return (
                "runs its attention and linear layers in plain PyTorch, which is right but slower, "
                "because its C++ kernels could not be built for this CPU and this release of "
                f"torch. {self.core.failure or self.bridge.failure}"
            )
        core.ragged_start.restype = ctypes.c_void_p
        table = core.ragged_start(
            stable_function("torch_parallel_for"),
            stable_function("torch_get_num_threads"),
            has_bf16_matrix_unit(),
        )
        bridge.ragged_register(ctypes.c_void_p(table), core.ragged_with_team)
        self.is_connected = True
        return None


def has_bf16_matrix_unit() -> bool:
    features = torch.cpu.get_capabilities()
    return bool(features.get("amx_bf16") or features.get("bf16"))


_loader = _Loader()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _loader.forget_threads())


def kernels_available() -> bool:
    """Whether the C++ kernels run here. The first call loads or builds them, or warns."""
    if not _loader.is_done:
        _loader.load()
    return _loader.is_connected


def ready_core() -> ctypes.PyDLL | None:
    """The core, if it needs no build and no wait."""
    core = _loader.core
    if core.loaded is None and not core.is_looked_for:
        core.is_looked_for = True
        with contextlib.suppress(OSError):
            return core.load() if _find_prebuilt(core.recipe()) else None
    return core.loaded


def start_build() -> None:
    """Begin any build in the background, so that it overlaps other work such as tracing."""
    _loader.core.start()
    _loader.bridge.start()


def forget_prepacked(storage_address: int) -> None:
    """Drop the prepacked copies of the weights in one storage, or in all for 0."""
    if core := _loader.core.loaded:
        core.ragged_forget_prepacked(ctypes.c_int64(storage_address))


def count_prepacked() -> int:
    return core.ragged_count_prepacked() if (core := _loader.core.loaded) else 0


def instruction_set() -> str:
    """Torch's own choice, so that ``ATEN_CPU_CAPABILITY`` applies."""
    chosen = torch.backends.cpu.get_cpu_capability().lower()
    if chosen == "avx512" and torch.cpu.get_capabilities().get("avx512_bf16"):
        return "avx512_bf16"
    return chosen if chosen in recipes.INSTRUCTION_SETS else "portable"


def _load(recipe: Recipe) -> ctypes.PyDLL:
    # PyDLL holds the interpreter's lock during calls, so a finalizer may make one at any time.
    # A prebuilt library fails to load on a system with an older C++ runtime than the builder's.
    with contextlib.suppress(OSError):
        if prebuilt := _find_prebuilt(recipe):
            library = ctypes.PyDLL(str(prebuilt))
            _keep_in_chosen_cache(recipe, prebuilt)
            return library
    try:
        return ctypes.PyDLL(str(_find_or_build(recipe)))
    except OSError:
        # The cache cannot be written, trusted or waited for, or its library does not load here.
        with tempfile.TemporaryDirectory(prefix="ragged_kernels_") as folder:
            return ctypes.PyDLL(str(recipes.build(recipe, Path(folder))))


def _find_prebuilt(recipe: Recipe) -> Path | None:
    return recipes.find(recipe.folder_in(recipes.PREBUILT))


def _keep_in_chosen_cache(recipe: Recipe, library: Path) -> None:
    """That folder may be shipped to an install that has neither prebuilt kernels nor a compiler."""
    if root := recipes.chosen_cache():
        with contextlib.suppress(OSError):
            if not recipes.find(folder := recipes.cache_folder(recipe, root)):
                make_folder(folder)
                with FileLock(folder / "lock", timeout=0):
                    recipes.copy(library, folder)


def _find_or_build(recipe: Recipe) -> Path:
    chosen = recipes.chosen_cache()
    folder = recipes.cache_folder(recipe, chosen or cache_root() / "kernels")
    if not chosen and (unsafe := open_to_others(folder)):
        raise PermissionError(f"other users can write to {unsafe}")
    _remove_leftovers(folder.parent)
    if found := recipes.find(folder):
        return found
    recipes.compiler()  # without one, leave no empty folder behind
    make_folder(folder)
    with FileLock(folder / "lock", timeout=PATIENCE_SECONDS):
        library = recipes.find(folder) or recipes.build(recipe, folder)
        for damaged in set(folder.glob("*.so")) - {library}:
            damaged.unlink()
    # The process that this one waited for may have been killed.
    _remove_leftovers(folder.parent)
    return library


def _remove_leftovers(root: Path) -> None:
    """A build holds its folder's lock, so scratch beside a free lock is that of a killed one."""
    for scratch in root.glob(f"{recipes.FOLDER_PATTERN}/build_*"):
        with contextlib.suppress(OSError), FileLock(scratch.parent / "lock", timeout=0):
            shutil.rmtree(scratch)
