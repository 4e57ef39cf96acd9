"""Find the compilers and SDKs on this host that can build a back-end module."""

import os
import platform
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

Version = tuple[int, int]

# ggml-vulkan.cpp uses VK_EXT_layer_settings, which came with these headers.
MIN_VULKAN_HEADERS = 272
_CUDA_HEADERS = "cuda_runtime.h", "cublas_v2.h", "nvml.h"


@dataclass(frozen=True)
class CudaToolkit:
    version: Version
    archs: frozenset[str]  # those that its nvcc compiles for
    nvcc: Path | None = None  # None for one that is fetched when it is needed
    root: Path | None = None
    origin: str = ""  # where it is fetched from
    has_cxx: bool = False  # whether it brings a C++ compiler, with glibc's headers

    def __str__(self) -> str:
        return "CUDA {}.{} from {}".format(*self.version, self.nvcc or self.origin)


@dataclass(frozen=True)
class Rocm:
    version: Version
    archs: frozenset[str]  # those that its rocBLAS has kernels for
    root: Path
    clang: Path

    def __str__(self) -> str:
        return "ROCm {}.{}".format(*self.version)


@dataclass(frozen=True)
class Toolchains:
    has_cxx: bool = True
    cuda: tuple[CudaToolkit, ...] = ()
    rocm: Rocm | None = None
    vulkan_lacks: tuple[str, ...] = ()  # parts of the Vulkan SDK


def find_toolchains(root: Path = Path("/")) -> Toolchains:
    compiler = (os.environ.get("CXX", "").strip() or "c++").split()[0]
    return Toolchains(
        has_cxx=shutil.which(compiler) is not None,
        cuda=_cuda_toolkits(root),
        rocm=_rocm(root),
        vulkan_lacks=_vulkan_lacks(root),
    )


def sdk_prefixes(root: Path = Path("/")) -> list[Path]:
    """Return the folders where the Vulkan SDK's parts may be, best first."""
    named = [os.environ.get("VULKAN_SDK"), os.environ.get("CONDA_PREFIX")]
    return [*(Path(prefix) for prefix in named if prefix), root / "usr/local", root / "usr"]


def glibc_version() -> Version:
    return _version(r"(\d+)\.(\d+)", platform.libc_ver()[1]) or (0, 0)


def cuda_include_dir(nvcc: Path, root: Path, header: str = "cuda_runtime.h") -> Path | None:
    """Return the folder in which the CUDA toolkit at `root` has this header, if there is one."""
    # Debian's headers lie beside its nvcc script, and NVIDIA's HPC SDK has cuBLAS in its own tree.
    homes = root, nvcc.parents[1], *root.glob("targets/*"), *root.glob("../../math_libs/*")
    return next((home / "include" for home in homes if (home / "include" / header).exists()), None)


def _cuda_toolkits(root: Path) -> tuple[CudaToolkit, ...]:
    """Find the installed toolkits. As in CMake, CUDACXX names the only compiler to consider."""
    if "CUDACXX" in os.environ:
        candidates = [shutil.which(os.environ["CUDACXX"])]
    else:
        homes = [Path(os.environ[n]) for n in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(n)]
        usual = [*sorted(root.glob("usr/local/cuda*"), reverse=True), root / "opt/cuda"]
        candidates = [
            *(shutil.which(home / "bin/nvcc") for home in homes),
            shutil.which("nvcc"),
            *(shutil.which(home / "bin/nvcc") for home in usual),
        ]
    toolkits: dict[Path | None, CudaToolkit] = {}
    for nvcc in dict.fromkeys(Path(each).resolve() for each in candidates if each):
        if toolkit := _cuda_toolkit(nvcc):
            toolkits.setdefault(toolkit.root, toolkit)
    return tuple(toolkits.values())


def _cuda_toolkit(nvcc: Path) -> CudaToolkit | None:
    """Describe a toolkit, unless it is broken or incomplete. `nvcc` may be a wrapper script."""
    version = _version(r"release (\d+)\.(\d+)", _output(nvcc, "--version"))
    top = re.search(r"^#\$ TOP=(.+)", _output(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull), re.M)
    root = Path(top[1]).resolve() if top else nvcc.parents[1]
    if not (version and all(cuda_include_dir(nvcc, root, name) for name in _CUDA_HEADERS)):
        return None
    archs = re.findall(r"sm_(\d+)", _output(nvcc, "--list-gpu-code"))
    return CudaToolkit(version, frozenset(archs), nvcc, root)


def _rocm(root: Path) -> Rocm | None:
    """Describe the ROCm at ROCM_PATH, or else in a usual folder under `root`, if there is one."""
    named = os.environ.get("ROCM_PATH")
    for home in [Path(named)] if named else [root / "opt/rocm", root / "usr"]:
        hipconfig = home / "bin/hipconfig"
        version = _version(r"^(\d+)\.(\d+)", _output(hipconfig, "--version"))
        if version:
            kernels = " ".join(path.name for path in home.glob("lib*/**/rocblas/**/*gfx*"))
            clang = Path(_output(hipconfig, "--hipclangpath").strip()) / "clang"
            return Rocm(version, frozenset(re.findall(r"gfx[0-9a-f]+", kernels)), home, clang)
    return None


def _vulkan_lacks(root: Path) -> tuple[str, ...]:
    """Return the names of the Vulkan SDK's parts that a build needs and this host lacks."""

    def first(path: str) -> Path | None:
        return next((p / path for p in sdk_prefixes(root) if (p / path).exists()), None)

    lacks = []
    if not (first("bin/glslc") or shutil.which("glslc")):
        lacks.append("glslc")
    core = first("include/vulkan/vulkan_core.h")
    stated = re.search(r"#define VK_HEADER_VERSION (\d+)", core.read_text()) if core else None
    if not stated or int(stated[1]) < MIN_VULKAN_HEADERS:
        lacks.append(f"Vulkan headers 1.3.{MIN_VULKAN_HEADERS} or later")
    if not first("include/spirv/unified1/spirv.hpp"):
        lacks.append("SPIR-V headers")
    return tuple(lacks)


def _version(pattern: str, text: str) -> Version | None:
    """Return the (major, minor) that the pattern's two groups match in `text`, if it matches."""
    found = re.search(pattern, text)
    return (int(found[1]), int(found[2])) if found else None


def _output(program: Path, *flags: str) -> str:
    """Return what the program prints, which is nothing if it is absent or fails."""
    try:
        done = subprocess.run([program, *flags], capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return "" if done.returncode else done.stdout + done.stderr
