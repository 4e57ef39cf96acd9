"""Each built back-end module has a folder, which holds its library and a manifest."""

import contextlib
import hashlib
import importlib.metadata
import json
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from evener.checkpoint.disk_cache import cache_dir, replacing
from evener.errors import EvenerError

PACKAGE = "llama-cpp-python"
RELEASE = "0.3.38"
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"  # of its source

Backend = Literal["cuda", "hip", "vulkan"]
BACKEND_NAMES: dict[Backend, str] = {"cuda": "CUDA", "hip": "HIP", "vulkan": "Vulkan"}
# We launch its kernels ourselves, and so depend on their calling convention. The Makefile reads it.
TRITON_RELEASE = "3.6.0"
MANIFEST_VERSION = 2  # CUDA modules of version 1 lack the hook, and serve without it
# Ada runs Ampere's machine code, and ggml has no kernel of its own for it.
_SHARED_CUDA_ARCHS = {"89": "86"}


@dataclass(frozen=True)
class Module:
    """A module is a back end for one architecture, so a new card rebuilds nothing for others."""

    backend: Backend
    arch: str = ""  # such as 86 or gfx1100; Vulkan's shaders suit every card

    def __str__(self) -> str:
        return f"{self.backend}-{self.arch}" if self.arch else self.backend

    @property
    def folder(self) -> Path:
        return modules_dir() / str(self)

    @property
    def library(self) -> Path:
        return self.folder / f"libggml-{self.backend}.so"

    @property
    def manifest(self) -> Path:
        return self.folder / "manifest.json"


def check_release() -> None:
    """Raise unless ggml is of the modules' release, since they share its private structs."""
    installed = importlib.metadata.version(PACKAGE)
    if installed != RELEASE:
        raise EvenerError(
            f"{PACKAGE} is {installed}, and Evener's back ends are built for {RELEASE}. "
            f"Run `pip install {PACKAGE}=={RELEASE}`."
        )


def modules_dir() -> Path:
    root = Path(os.environ.get("EVENER_BACKEND_DIR") or cache_dir() / "backends")
    return root.absolute() / f"llama-cpp-python-{RELEASE}"


def triton_dir() -> Path:
    """Return the folder that `evener setup` installs Triton in, for this release of Python."""
    return modules_dir() / f"triton-{TRITON_RELEASE}-{sys.implementation.cache_tag}"


def cuda_module(arch: str) -> Module:
    """Return the CUDA module that serves cards of this compute capability, such as "89".

    Those cards share the module for "86", unless only one that was built for "89" is installed.
    """
    own = Module("cuda", arch)
    shared = Module("cuda", _SHARED_CUDA_ARCHS.get(arch, arch))
    return own if is_installed(own) and not is_installed(shared) else shared


def installed_digest(module: Module) -> str | None:
    """Return the library's SHA-256 as built, if it is installed."""
    return _manifest(module).get("sha256")


def is_installed(module: Module) -> bool:
    return installed_digest(module) is not None


def is_current(module: Module) -> bool:
    """Return whether the back-end module is installed, and a new build would add nothing.

    A CUDA module of manifest version 1 lacks the hook by which ggml runs Evener's own kernels.
    """
    lacks_hook = module.backend == "cuda" and _manifest(module).get("version") == 1
    return is_installed(module) and not lacks_hook


def _manifest(module: Module) -> dict[str, Any]:
    """Return the manifest, or nothing unless the library is whole and from the pinned source."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        manifest: dict[str, Any] = json.loads(module.manifest.read_text())
        if (
            1 <= manifest["version"] <= MANIFEST_VERSION
            and manifest["source_sha256"] == SHA256
            and manifest["bytes"] == module.library.stat().st_size
        ):
            return manifest
    return {}


def install(module: Module, built: Path, cmake_options: list[str]) -> None:
    """Copy the library `built` into the module's folder, and write the module's manifest.

    The caller must hold the folder's lock. The manifest comes last, since it marks the module as
    installed.
    """
    module.folder.mkdir(parents=True, exist_ok=True)
    module.manifest.unlink(missing_ok=True)
    with replacing(module.library) as partial:
        shutil.copyfile(built, partial)
    with module.library.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    manifest = {
        "version": MANIFEST_VERSION,
        "backend": module.backend,
        "arch": module.arch,
        "source_sha256": SHA256,
        "bytes": module.library.stat().st_size,
        "sha256": digest,
        "cmake_options": cmake_options,
    }
    with replacing(module.manifest) as partial:
        partial.write_text(json.dumps(manifest, indent=2) + "\n")
