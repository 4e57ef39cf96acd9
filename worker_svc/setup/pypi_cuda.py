"""NVIDIA's CUDA toolkit from PyPI, for hosts that have none. Modules load its cuBLAS."""

import tempfile
from pathlib import Path

from filelock import FileLock

from worker_svc.hardware.modules import modules_dir
from worker_svc.setup.source import run_pip
from worker_svc.setup.toolchains import CudaToolkit

# CUDA 12's packages hold no nvcc. The architectures are from `nvcc --list-gpu-code`.
PYPI_TOOLKIT = CudaToolkit(
    version=(13, 0),
    archs=frozenset(map(str, (75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121))),
)
_REQUIREMENT = "cuda-toolkit[nvcc,cublas,cudart,cccl,nvvm,crt,nvml]==13.0.*"
FOLDER_NAME = "cuda-toolkit-13.0"  # beside the modules, which find it by a relative path


def pypi_toolkit_root() -> Path:
    """Fetched on first use, and never into the user's environment."""
    folder = modules_dir() / FOLDER_NAME
    with FileLock(f"{folder}.lock"), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        if not folder.is_dir():
            run_pip(
                *("install", "--only-binary", ":all:", "--target", scratch, _REQUIREMENT),
                failure="CUDA's toolkit could not be fetched. Install one from NVIDIA, or run "
                "`evener setup --backend vulkan`.",
            )
            unpacked = Path(scratch, "nvidia", "cu13")
            _add_links(unpacked)
            unpacked.rename(folder)
    return folder


def _add_links(root: Path) -> None:
    """Wheels cannot hold links, and nvcc and CMake look for these names."""
    (root / "lib64").symlink_to("lib")
    for library in sorted(root.glob("lib/*.so.*")):
        unversioned = library.with_name(library.name.partition(".so.")[0] + ".so")
        if not unversioned.exists():
            unversioned.symlink_to(library.name)
