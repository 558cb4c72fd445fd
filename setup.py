"""Builds the C++ kernels into the package. Everything else is declared in pyproject.toml.

Torch is no requirement of the build, since pip would download a second one for it. A library that
cannot be built is left out, and the package then builds it on first use.
"""

import importlib.util
import logging
import os
import platform
import shutil
import site
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

KERNELS = Path("ragged_compile", "kernels")
# Importing the package would import torch.
spec = importlib.util.spec_from_file_location(
    "recipes", Path(__file__).parent / KERNELS / "recipes.py"
)
recipes = importlib.util.module_from_spec(spec)
spec.loader.exec_module(recipes)

# For each instruction set, best first, the macro by which a compiler says that a CPU has it.
MACROS = {"avx512_bf16": "__AVX512BF16__", "avx512": "__AVX512BW__", "avx2": "__AVX2__"}


def instruction_sets(only_this_cpu):
    if platform.machine() != "x86_64":
        return ["portable"]
    if not only_this_cpu:
        return list(recipes.INSTRUCTION_SETS)
    defined = recipes.run_compiler("-march=native", "-dM", "-E", "-xc++", os.devnull).split()
    return [next((name for name, macro in MACROS.items() if macro in defined), "portable")]


def installed_torches():
    """One folder for each release. An isolated build hides the environment from ``sys.path``."""
    places = [*sys.path, *site.getsitepackages(), site.getusersitepackages()]
    for prefix in filter(None, map(os.environ.get, ("VIRTUAL_ENV", "CONDA_PREFIX"))):
        places += Path(prefix).glob("lib/python3*/site-packages")
    if fetched := os.environ.get("RAGGED_COMPILE_TORCHES"):
        places = sorted(Path(fetched).iterdir())
    found = {}
    for folder in (Path(place, "torch").absolute() for place in places):
        if os.path.exists(folder / "version.py") and os.path.exists(folder / "include"):
            found.setdefault(recipes.torch_release(folder), folder)
    return found.values()


def provide(recipe, root):
    """Put one library under ``root``, unless it cannot be built."""
    folder, cache = recipe.folder_in(root), recipes.chosen_cache()
    built = recipes.find(recipe.folder_in(recipes.PREBUILT))
    built = built or (cache and recipes.find(recipes.cache_folder(recipe, cache)))
    try:
        if not recipes.find(folder):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            recipes.copy(built, folder) if built else recipes.build(recipe, folder)
    except (recipes.BuildError, OSError) as error:
        if os.environ.get("RAGGED_COMPILE_TORCHES"):
            raise  # a wheel for others must be whole
        logging.warning("%s is left to be built on first use. %s", recipe.name, error)


class BuildWithKernels(build_py):
    def run(self):
        super().run()
        root = Path("" if self.editable_mode else self.build_lib, KERNELS, recipes.PREBUILT.name)
        try:
            cores = instruction_sets(only_this_cpu=self.editable_mode)
        except (recipes.BuildError, OSError) as error:
            logging.warning("The kernels are left to be built on first use. %s", error)
            return
        wanted = [*map(recipes.bridge, installed_torches()), *map(recipes.core, cores)]
        # The environments that share a checkout each have their own bridge.
        kept = set(root.glob("bridge-*")) if self.editable_mode else set()
        for outdated in set(root.glob("*")) - kept - {recipe.folder_in(root) for recipe in wanted}:
            shutil.rmtree(outdated, ignore_errors=True)
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
            list(pool.map(lambda recipe: provide(recipe, root), wanted))


class Native(Distribution):
    def has_ext_modules(self):
        return True


class WheelForAnyPython(bdist_wheel):
    """The libraries are loaded by ctypes, so they depend on the platform but not on Python."""

    def get_tag(self):
        return "py3", "none", super().get_tag()[2]


# A source archive lacks the symlink ragged_compile/passes, so the passes are found apart.
passes = [f"ragged_compile.{name}" for name in find_packages(include=["passes*"])]
setup(
    packages=sorted({*find_packages(include=["ragged_compile*"]), *passes}),
    distclass=Native,
    cmdclass={"build_py": BuildWithKernels, "bdist_wheel": WheelForAnyPython},
)
