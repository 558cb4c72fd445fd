"""What the native libraries are made from, and how one is compiled and found again.

The package's own build runs this file where torch cannot be imported, so it uses only the standard
library. A finished library appears by one rename, and its name holds the hash of its bytes. So a
build that was killed, or raced with another, or a file damaged since, is never loaded.
"""

from __future__ import annotations

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).with_name("cpu")
PREBUILT = Path(__file__).with_name("prebuilt")
_AVX512 = "-mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma -mf16c"
INSTRUCTION_SETS = {
    "avx512_bf16": f"{_AVX512} -mavx512bf16",
    "avx512": _AVX512,
    "avx2": "-mavx2 -mfma -mf16c",
    "portable": "",
}
_HASH_DIGITS = 24
FOLDER_PATTERN = f"*-{'[0-9a-f]' * _HASH_DIGITS}"
INSTALL_ADVICE = (
    "Install a C++20 compiler (`apt install g++`, `dnf install gcc-c++` or "
    "`xcode-select --install`), or set CXX to one."
)


class BuildError(Exception):
    """A library cannot be built here. The message says why."""


class Recipe(NamedTuple):
    name: str
    source: Path
    flags: str
    torch_folder: Path | None = None

    def folder_in(self, root: Path, compiler: str = "") -> Path:
        """Its name changes with everything that decides the library, and with nothing else."""
        release = self.torch_folder and torch_release(self.torch_folder)
        facts = (sys.platform, platform.machine(), release, compiler, _all_flags(self))
        key = hashlib.sha256(repr(facts).encode())
        for text in _with_includes(self.source, {}).values():
            key.update(text)
        return root / f"{self.name}-{key.hexdigest()[:_HASH_DIGITS]}"


def core(instruction_set: str) -> Recipe:
    # A word of the products holds a float or two bfloat16, and is read as either.
    flags = "-O2 -ftree-vectorize -ffp-contract=fast -fno-math-errno -fno-strict-aliasing"
    flags += f" {INSTRUCTION_SETS[instruction_set]}"
    return Recipe(f"core_{instruction_set}", SOURCES / "core.cpp", flags)


def bridge(torch_folder: Path) -> Recipe:
    return Recipe("bridge", SOURCES / "bridge.cpp", "-O2", torch_folder)


def torch_release(torch_folder: Path) -> tuple[str, ...]:
    """The version and the commit. The builds for the CPU and for CUDA share their C++ API."""
    text = (torch_folder / "version.py").read_text()
    return tuple(re.findall(r"^(?:__version__|git_version)\b.*?['\"]([^'\"+]*)", text, re.M))


def cache_folder(recipe: Recipe, root: Path) -> Path:
    """Unlike a prebuilt library, one in a cache is that of the compiler that was asked for."""
    return recipe.folder_in(root, os.environ.get("CXX", ""))


def chosen_cache() -> Path | None:
    chosen = os.environ.get("RAGGED_COMPILE_KERNEL_DIR")
    return Path(chosen).absolute() if chosen else None


def _all_flags(recipe: Recipe) -> list[str]:
    common = "-std=c++20 -shared -fPIC -pthread -DNDEBUG -fvisibility=hidden -w"
    return shlex.split(f"{common} {recipe.flags} {os.environ.get('RAGGED_COMPILE_CXXFLAGS', '')}")


def _with_includes(source: Path, texts: dict[Path, bytes]) -> dict[Path, bytes]:
    texts[source.resolve()] = text = source.read_bytes()
    for name in re.findall(rb'^\s*#\s*include\s*"(.+?)"', text, re.M):
        included = source.parent / name.decode()
        if included.resolve() not in texts:
            _with_includes(included, texts)
    return texts


def _name_of(library: Path) -> str:
    return f"{hashlib.sha256(library.read_bytes()).hexdigest()[:_HASH_DIGITS]}.so"


def find(folder: Path) -> Path | None:
    return next((path for path in folder.glob("*.so") if path.name == _name_of(path)), None)


def compiler() -> list[str]:
    if os.name != "posix":
        raise BuildError("They need Linux or macOS.")
    chosen = os.environ.get("CXX")
    for command in [shlex.split(chosen)] if chosen else [["g++"], ["c++"], ["clang++"]]:
        if command and shutil.which(command[0]):
            return command
    missing = f"CXX names {chosen!r}, which was not found." if chosen else "No compiler was found."
    raise BuildError(f"{missing} {INSTALL_ADVICE}")


def run_compiler(*arguments: str) -> str:
    command = compiler()
    done = subprocess.run(
        [*command, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    if done.returncode:
        raise BuildError(f"{INSTALL_ADVICE} {command[0]} failed:\n{done.stdout[:2000]}")
    return done.stdout


def build(recipe: Recipe, folder: Path) -> Path:
    arguments = [*_all_flags(recipe), str(recipe.source)]
    if torch := recipe.torch_folder:
        arguments += [f"-I{torch / 'include'}", f"-L{torch / 'lib'}", "-ltorch_cpu", "-lc10"]
        if sys.platform == "darwin":
            arguments += ["-undefined", "dynamic_lookup"]
    with tempfile.TemporaryDirectory(prefix="build_", dir=folder) as scratch:
        library = Path(scratch, "library")
        run_compiler(*arguments, "-o", str(library))
        return library.replace(folder / _name_of(library))


def copy(library: Path, folder: Path) -> Path:
    with tempfile.TemporaryDirectory(prefix="build_", dir=folder) as scratch:
        return Path(shutil.copy(library, scratch)).replace(folder / library.name)
