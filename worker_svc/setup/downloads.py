"""Fetch the CUDA toolkits and Triton. They lie beside the modules, not in the user's Python."""

import asyncio
import importlib.metadata
from pathlib import Path

from evener.errors import EvenerError
from worker_svc.hardware.modules import TRITON_RELEASE, modules_dir, triton_dir
from worker_svc.setup.source import fetch_once, run_pip
from worker_svc.setup.toolchains import CudaToolkit

# The architectures are from `nvcc --list-gpu-code`.
_SINCE_TURING = frozenset({"75", "80", "86", "87", "89", "90", "100", "103", "120", "121"})
PYPI_TOOLKIT = CudaToolkit((13, 0), _SINCE_TURING | {"88", "110"}, origin="PyPI")
# PyPI has no nvcc for CUDA 12, which older drivers and older cards need.
CONDA_TOOLKIT = CudaToolkit(
    (12, 9),
    _SINCE_TURING | {"50", "52", "53", "60", "61", "62", "70", "72", "101"},
    origin="conda-forge",
    has_cxx=True,
)
_PYPI_PACKAGES = "cuda-toolkit[nvcc,cublas,cudart,cccl,nvvm,crt,nvml]==13.0.*"
# With its own g++ and glibc's headers, it builds however new the host's are.
_CONDA_PACKAGES = (
    "cuda-version=12.9",
    "cuda-nvcc-impl",
    "cuda-driver-dev",
    "cuda-nvml-dev",
    "libcublas-dev",
    "gxx=11",
)


def toolkit_dir(toolkit: CudaToolkit) -> Path:
    """Return the folder of PyPI's or conda-forge's CUDA toolkit, which is fetched on first use."""
    folder = modules_dir() / "cuda-toolkit-{}.{}".format(*toolkit.version)
    if toolkit == CONDA_TOOLKIT:
        return fetch_once(folder, lambda scratch: _fetch_from_conda(scratch, folder))
    return fetch_once(folder, _fetch_from_pypi)


def has_triton() -> bool:
    in_environment = importlib.metadata.distributions(name="triton")
    return triton_dir().is_dir() or any(x.version == TRITON_RELEASE for x in in_environment)


def fetch_triton() -> None:
    def fetch(scratch: Path) -> Path:
        _pip_install(f"triton=={TRITON_RELEASE}", scratch / "triton", "Triton")
        return scratch / "triton"

    fetch_once(triton_dir(), fetch)


def _pip_install(requirement: str, target: Path, name: str) -> None:
    """Install a requirement's wheels into the folder `target`. `name` is for the error message."""
    arguments = "install", "--only-binary", ":all:", "--target", str(target), requirement
    run_pip(*arguments, failure=f"{name} could not be fetched.")


def _fetch_from_pypi(scratch: Path) -> Path:
    """Install CUDA's toolkit from its wheels under `scratch`, and return its root."""
    _pip_install(_PYPI_PACKAGES, scratch, "CUDA's toolkit")
    root = scratch / "nvidia" / "cu13"
    # Wheels cannot hold links, and nvcc and CMake look for these names.
    (root / "lib64").symlink_to("lib")
    for library in sorted(root.glob("lib/*.so.*")):
        unversioned = library.with_name(library.name.partition(".so.")[0] + ".so")
        if not unversioned.exists():
            unversioned.symlink_to(library.name)
    return root


def _fetch_from_conda(scratch: Path, destination: Path) -> Path:
    """Install CUDA 12 under `scratch`, and return its root, to be moved to `destination`."""
    import rattler  # it is large, and few hosts need it

    async def fetch() -> None:
        records = await rattler.solve(
            ["conda-forge"],
            _CONDA_PACKAGES,
            gateway=rattler.Gateway(scratch / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(
            records,
            scratch / "toolkit",
            cache_dir=scratch / "packages",
            alternative_target_prefix=destination,
            execute_link_scripts=False,
            show_progress=False,
        )

    try:
        asyncio.run(fetch())
    except Exception as error:  # rattler's errors have no common class
        raise EvenerError(f"CUDA 12 could not be fetched from conda-forge: {error}") from None
    return scratch / "toolkit"
