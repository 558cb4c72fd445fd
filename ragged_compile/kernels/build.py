"""Build the C++ kernels on first use, keep them in torch's cache, and load them.

A finished library appears by one rename, and its name holds the hash of its bytes. So a build that
was killed, or raced with another, or a file damaged since, is never loaded.
"""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import warnings
from pathlib import Path

import torch
from filelock import FileLock

from ragged_compile._torch.kernels import cache_root, uses_cxx11_abi

SOURCES = Path(__file__).with_name("cpu")
# The binding is mostly torch's headers, which are slow to optimise and gain nothing from it.
UNITS = {
    "binding.cpp": "-O1",
    "runner/interpreter.cpp": "-O1",
    "kernels.cpp": "-O2 -ftree-vectorize",
}
ISA_FLAGS = {
    "AVX512": "-mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma -mf16c",
    "AVX2": "-mavx2 -mfma -mf16c",
}
# After this long, another process's build is taken to be stuck, and this one builds by itself.
PATIENCE_SECONDS = 180
_HASH_DIGITS = 24
INSTALL_ADVICE = (
    "Install a C++20 compiler (`apt install g++`, `dnf install gcc-c++` or "
    "`xcode-select --install`), or set CXX to one."
)


class BuildError(Exception):
    """The kernels cannot be built here. The message says why."""


class _Loader:
    """The kernels of this process: built at most once, with at most one warning."""

    def __init__(self) -> None:
        self.library: ctypes.CDLL | None = None
        self.failure: str | None = None
        self.warned = False
        self.forget_threads()

    def forget_threads(self) -> None:
        self.lock = threading.Lock()
        self.started = False

    def prepare(self) -> None:
        with self.lock, contextlib.suppress(OSError):
            try:
                if self.library is None and self.failure is None:
                    _find_or_build(_cache_folder())
            except BuildError as error:
                self.failure = str(error)

    def load(self) -> None:
        with self.lock:
            if self.library is None and self.failure is None:
                try:
                    self.library = _load()
                except (BuildError, OSError) as error:
                    self.failure = str(error)
            warn, self.warned = self.library is None and not self.warned, True
        if warn:
            warnings.warn(
                "ragged_compile runs its attention and linear layers in plain PyTorch, which is "
                f"right but slower, because its C++ kernels could not be built. {self.failure}",
                RuntimeWarning,
                stacklevel=3,
            )


_loader = _Loader()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_loader.forget_threads)


def kernels_available() -> bool:
    """Whether the C++ kernels run here. The first call builds them, or warns that it cannot."""
    if _loader.library is None:
        _loader.load()
    return _loader.library is not None


def start_build() -> None:
    """Begin the build in the background, so that it overlaps other work such as tracing."""
    if not _loader.started and _loader.library is None:
        _loader.started = True
        # Importing in the background could deadlock with the caller's own imports.
        with contextlib.suppress(OSError):
            cache_root()
        threading.Thread(target=_loader.prepare, name="ragged_compile build", daemon=True).start()


def forget_prepacked(storage_address: int) -> None:
    """Drop the prepacked copies of the weights in one storage, or in all for 0."""
    if _loader.library is not None:
        _loader.library.ragged_forget_prepacked(ctypes.c_int64(storage_address))


def count_prepacked() -> int:
    return 0 if _loader.library is None else _loader.library.ragged_count_prepacked()


def _load() -> ctypes.CDLL:
    # PyDLL holds the interpreter's lock during calls, so a finalizer may make one at any time.
    try:
        return ctypes.PyDLL(str(_find_or_build(_cache_folder())))
    except OSError:
        # The cache cannot be written or is stuck, or its library does not load on this system.
        with tempfile.TemporaryDirectory(prefix="ragged_kernels_") as folder:
            return ctypes.PyDLL(str(_build(Path(folder))))


def _flags() -> list[str]:
    flags = "-std=c++20 -fPIC -DNDEBUG -fvisibility=hidden -ffp-contract=fast -w"
    # A word of the products holds a float or two bfloat16, and is read as either.
    flags += " -fno-strict-aliasing -fno-math-errno"
    flags += f" -D_GLIBCXX_USE_CXX11_ABI={int(uses_cxx11_abi())}"
    flags += " -Xclang -fopenmp" if sys.platform == "darwin" else " -fopenmp"
    isa, features = torch.backends.cpu.get_cpu_capability(), torch.cpu.get_capabilities()
    if isa in ISA_FLAGS:
        flags += f" {ISA_FLAGS[isa]} -DCPU_CAPABILITY={isa} -DCPU_CAPABILITY_{isa}"
    if isa == "AVX512" and features.get("avx512_bf16"):
        flags += " -mavx512bf16"
    if features.get("amx_bf16") or features.get("bf16"):
        flags += " -DRAGGED_BFLOAT16_MATRIX_UNIT"
    return shlex.split(f"{flags} {os.environ.get('RAGGED_COMPILE_CXXFLAGS', '')}")


def _cache_folder() -> Path:
    facts = (torch.__version__, torch.version.git_version, platform.machine(), sys.platform)
    key = hashlib.sha256(repr((facts, os.environ.get("CXX"), _flags(), UNITS)).encode())
    for source in sorted([*SOURCES.rglob("*.h"), *SOURCES.rglob("*.cpp")]):
        key.update(source.read_bytes())
    root = os.environ.get("RAGGED_COMPILE_KERNEL_DIR") or cache_root() / "ragged_kernels"
    return Path(root).absolute() / key.hexdigest()[:_HASH_DIGITS]


def _name_of(library: Path) -> str:
    return f"{hashlib.sha256(library.read_bytes()).hexdigest()[:_HASH_DIGITS]}.so"


def _find(folder: Path) -> Path | None:
    return next((path for path in folder.glob("*.so") if path.name == _name_of(path)), None)


def _find_or_build(folder: Path) -> Path:
    _remove_leftovers(folder.parent)
    if found := _find(folder):
        return found
    if os.name != "posix":
        raise BuildError("They need Linux or macOS.")
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock", timeout=PATIENCE_SECONDS):
        library = _find(folder) or _build(folder)
        for damaged in set(folder.glob("*.so")) - {library}:
            damaged.unlink()
    # The process that this one waited for may have been killed.
    _remove_leftovers(folder.parent)
    return library


def _remove_leftovers(root: Path) -> None:
    """A build holds its folder's lock, so scratch beside a free lock is that of a killed one."""
    for scratch in root.glob(f"{'[0-9a-f]' * _HASH_DIGITS}/build_*"):
        with contextlib.suppress(OSError), FileLock(scratch.parent / "lock", timeout=0):
            shutil.rmtree(scratch)


def _compiler() -> list[str]:
    chosen = os.environ.get("CXX")
    for command in [shlex.split(chosen)] if chosen else [["g++"], ["c++"], ["clang++"]]:
        if command and shutil.which(command[0]):
            return command
    missing = f"CXX names {chosen!r}, which was not found." if chosen else "No compiler was found."
    raise BuildError(f"{missing} {INSTALL_ADVICE}")


def _build(folder: Path) -> Path:
    command, torch_folder = [*_compiler(), *_flags()], Path(torch.__file__).parent
    with tempfile.TemporaryDirectory(prefix="build_", dir=folder) as scratch:
        objects = {unit: f"{scratch}/{Path(unit).stem}.o" for unit in UNITS}
        compiling = [*command, f"-I{torch_folder / 'include'}", "-c"]
        _run_all(
            [
                [*compiling, *level.split(), str(SOURCES / unit), "-o", objects[unit]]
                for unit, level in UNITS.items()
            ]
        )
        library = Path(scratch, "library")
        linking = ["-shared", f"-L{torch_folder / 'lib'}", "-ltorch_cpu", "-lc10"]
        if sys.platform == "darwin":
            linking += ["-undefined", "dynamic_lookup"]
        _run_all([[*command, *objects.values(), *linking, "-o", str(library)]])
        return library.replace(folder / _name_of(library))


def _run_all(commands: list[list[str]]) -> None:
    with contextlib.ExitStack() as stack:
        running = [
            stack.enter_context(
                subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                )
            )
            for command in commands
        ]
        outputs = [process.communicate()[0].decode(errors="replace") for process in running]
    for command, process, output in zip(commands, running, outputs):
        if process.returncode:
            raise BuildError(f"{INSTALL_ADVICE} {command[0]} failed:\n{output[:2000]}")
