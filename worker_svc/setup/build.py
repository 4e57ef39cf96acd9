"""Build one module with CMake. A build that stops keeps its objects, and the next resumes."""

import contextlib
import ctypes
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

import cmake
import ninja
import psutil
from filelock import FileLock, Timeout

from evener.checkpoint.disk_cache import cache_dir
from evener.errors import EvenerError, InputError
from evener.planning.memory import GIB
from worker_svc.hardware.host import available_ram_bytes, usable_cores
from worker_svc.hardware.modules import RELEASE, install, is_current, modules_dir
from worker_svc.setup import downloads
from worker_svc.setup.choose import Recipe
from worker_svc.setup.patches import patched_headers, patched_source
from worker_svc.setup.source import llama_cpp_source
from worker_svc.setup.toolchains import (
    CudaToolkit,
    Rocm,
    cuda_include_dir,
    glibc_version,
    sdk_prefixes,
)

# A report is told the current activity, the steps done, and their total, which is 0 if unknown.
Report = Callable[[str, int, int], None]

_CMAKE = str(Path(cmake.CMAKE_BIN_DIR, "cmake"))
_NINJA = str(Path(ninja.BIN_DIR, "ninja"))
_RAM_PER_JOB_BYTES = 2 * GIB
# f16 is always built, and serves f32 too.
_ATTENTION_VARIANTS = "f16-f16;q8_0-q8_0"
# Older drivers cannot unpack what nvcc's --compress-mode makes.
_MIN_DRIVER_FOR_COMPRESSION = (12, 4)
_EXCERPT_LINES = 8
_REMEDIES = {
    "unsupported GNU version": "This nvcc needs an older g++. Install one, and name it, as in "
    "CUDAHOSTCXX=g++-12.",
    "Invalid capability operand": "This glslc's optimiser is older than its compiler, as in some "
    "of conda-forge's builds. Use your distribution's glslc, or the Vulkan SDK's.",
    "Killed": "The compiler ran out of memory. Set CMAKE_BUILD_PARALLEL_LEVEL=1.",
    "No space left": "The disk is full. Free some, or move the cache with EVENER_CACHE_DIR.",
}


def build_jobs() -> int:
    stated = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", "")
    if stated.isdecimal() and int(stated):
        return int(stated)
    return max(1, min(usable_cores(), available_ram_bytes() // _RAM_PER_JOB_BYTES))


def build(recipe: Recipe, report: Report) -> None:
    """Compile and install a back-end module, unless another process has done so meanwhile."""
    module = recipe.module
    attempts = cache_dir() / "builds" / f"{RELEASE}-{module}"
    # Each toolkit has a folder, so that trying one again does not spoil the objects of the next.
    work = attempts / re.sub(r"[^\w.]+", "-", str(recipe.toolkit or "default"))
    try:
        modules_dir().mkdir(parents=True, exist_ok=True)
        attempts.parent.mkdir(parents=True, exist_ok=True)
        with _locked(module.folder, report), _locked(attempts, report):
            if is_current(module):  # the process that held the lock has built it
                return
            options = configure(recipe, work, report)
            report("compiling", 0, 0)
            command = [_NINJA, "-C", str(work), "-j", str(build_jobs()), f"ggml-{module.backend}"]
            _run(command, work / "build.log", report)
            install(module, work / "bin" / module.library.name, options)
            shutil.rmtree(attempts)
    except OSError as error:
        raise EvenerError(
            f"{module} could not be built: {error}. EVENER_BACKEND_DIR and EVENER_CACHE_DIR "
            "choose where it is kept and built."
        ) from None


def configure(recipe: Recipe, work: Path, report: Report) -> list[str]:
    """Run CMake to generate a back-end module's build in `work`, and return the options it got.

    `report` is told the current activity, the steps done and their total, which is 0 if unknown.
    """
    report("preparing llama.cpp's source", 0, 0)
    # CMake starts at llama.cpp's root, since ggml alone would turn CUDA graphs off.
    source = patched_source(llama_cpp_source(), recipe.module.backend, work / "source")
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_BUILD_WITH_INSTALL_RPATH": "ON",
        "BUILD_SHARED_LIBS": "ON",
        "GGML_BACKEND_DL": "ON",
        "GGML_CPU": "OFF",
        "GGML_NATIVE": "OFF",
        "LLAMA_ALL_WARNINGS": "OFF",
        "LLAMA_BUILD_APP": "OFF",
        "LLAMA_BUILD_COMMON": "OFF",
        f"GGML_{recipe.module.backend.upper()}": "ON",
    }
    if isinstance(recipe.toolkit, CudaToolkit):
        settings |= _cuda_settings(recipe, recipe.toolkit, work, report)
    elif isinstance(recipe.toolkit, Rocm):
        settings |= _hip_settings(recipe, recipe.toolkit)
    else:
        settings["CMAKE_PREFIX_PATH"] = ";".join(map(str, sdk_prefixes()))
    options = [f"-D{name}={value}" for name, value in settings.items()]
    try:
        options += shlex.split(os.environ.get("EVENER_CMAKE_ARGS", ""))
    except ValueError as error:
        raise InputError(f"EVENER_CMAKE_ARGS is not quoted as for a shell: {error}.") from None

    report("configuring", 0, 0)
    work.mkdir(parents=True, exist_ok=True)
    generator = ["-G", "Ninja", f"-DCMAKE_MAKE_PROGRAM={_NINJA}"]
    # --fresh forgets the last attempt's compilers and settings, and keeps the subfolders' objects.
    command = [_CMAKE, "--fresh", "-S", str(source), "-B", str(work), *generator, *options]
    _run(command, work / "configure.log", report)
    return options


def _cuda_settings(
    recipe: Recipe, toolkit: CudaToolkit, work: Path, report: Report
) -> dict[str, str]:
    """Return CMake's variables for a CUDA module, and fetch the toolkit if the host lacks it."""
    settings = {
        # Machine code and no PTX, which lets a driver run what a later minor release built.
        "CMAKE_CUDA_ARCHITECTURES": f"{recipe.module.arch}-real",
        "GGML_CUDA_FA_QUANTS": _ATTENTION_VARIANTS,
        "GGML_CUDA_NCCL": "OFF",  # a worker has one card
    }
    oldest_driver = recipe.cuda_driver or (toolkit.version[0], 0)
    if oldest_driver < _MIN_DRIVER_FOR_COMPRESSION:
        settings["GGML_CUDA_COMPRESSION_MODE"] = "none"
    if root := toolkit.root:
        settings["CMAKE_INSTALL_RPATH"] = f"{root}/lib64;{root}/lib"
    else:
        report("preparing CUDA's toolkit", 0, 0)
        root = downloads.toolkit_dir(toolkit)
        settings["CUDAToolkit_ROOT"] = str(root)
        settings["CMAKE_INSTALL_RPATH"] = f"$ORIGIN/../{root.name}/lib"
    nvcc = toolkit.nvcc or root / "bin/nvcc"
    settings["CMAKE_CUDA_COMPILER"] = str(nvcc)
    if toolkit.has_cxx:
        settings["CMAKE_C_COMPILER"] = str(root / "bin/gcc")
        settings["CMAKE_CXX_COMPILER"] = str(root / "bin/g++")
        settings["CMAKE_CUDA_HOST_COMPILER"] = str(root / "bin/g++")
    elif include := cuda_include_dir(nvcc, root):
        headers = patched_headers(include, glibc_version(), work / "include")
        if headers:
            settings["CMAKE_CUDA_FLAGS_INIT"] = f'-I"{headers}"'
    # The scratch pool wastes less on virtual memory, which links to the driver or to its stub.
    stub = next(root.glob("**/stubs/libcuda.so"), None)
    if driver := stub or (recipe.cuda_driver and _driver_library()):
        settings["CUDA_cuda_driver_LIBRARY"] = str(driver)
    else:
        settings["GGML_CUDA_NO_VMM"] = "ON"
    return settings


def _driver_library() -> str | None:
    """Return the path of the NVIDIA driver's library, as the dynamic linker finds it."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return next((m.path for m in psutil.Process().memory_maps() if "/libcuda.so" in m.path), None)


def _hip_settings(recipe: Recipe, rocm: Rocm) -> dict[str, str]:
    return {
        "CMAKE_HIP_COMPILER": str(rocm.clang),
        "CMAKE_PREFIX_PATH": str(rocm.root),
        "CMAKE_INSTALL_RPATH": f"{rocm.root}/lib",
        "GPU_TARGETS": recipe.module.arch,
        "GGML_CUDA_FA_QUANTS": _ATTENTION_VARIANTS,
    }


def _locked(folder: Path, report: Report) -> contextlib.AbstractContextManager[object]:
    """Take the folder's lock, and tell `report` of any wait. Exiting the result releases it."""
    lock = FileLock(f"{folder}.lock")
    try:
        return lock.acquire(blocking=False)
    except Timeout:
        report("waiting for another process that is building it", 0, 0)
        return lock.acquire()


def _run(command: list[str], log: Path, report: Report) -> None:
    """Run a command into `log` and report Ninja's progress. Raise with its error if it fails."""
    environment = os.environ | {
        "NINJA_STATUS": "[%f/%t] ",
        "PATH": os.pathsep.join([os.environ.get("PATH", os.defpath), ninja.BIN_DIR]),
        "GIT_CEILING_DIRECTORIES": str(cache_dir()),  # else CMake asks an enclosing repository
    }
    with (
        log.open("w", buffering=1) as file,
        subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process,
    ):
        assert process.stdout
        try:
            total_steps = 0
            for line in process.stdout:
                file.write(line)
                step = re.match(r"\[(\d+)/(\d+)\] ", line)
                # Ninja prints [done/total]. The shader generator's own build prints such lines too,
                # which are told apart by a total of at most half the main build's.
                if step and 2 * int(step[2]) > total_steps:
                    total_steps = int(step[2])
                    report("compiling", int(step[1]), total_steps)
        except BaseException:
            process.terminate()  # Ninja then stops its compilers
            raise
    if process.returncode:
        raise EvenerError(_explain(log))


def _explain(log: Path) -> str:
    """Return a message that quotes the log's first error, or else its end, with any remedy."""
    text = log.read_text()
    lines = text.strip().splitlines()
    errors = (number for number, line in enumerate(lines) if re.search(r"\b[Ee]rror\b", line))
    start = next(errors, -_EXCERPT_LINES)
    excerpt = "\n".join(f"    {line:.200}" for line in lines[start:][:_EXCERPT_LINES])
    remedies = [remedy for symptom, remedy in _REMEDIES.items() if symptom in text]
    advice = [*remedies, f"The whole log is {log}. `evener setup` resumes where it stopped."]
    return f"The build failed:\n{excerpt}\n{' '.join(advice)}"
