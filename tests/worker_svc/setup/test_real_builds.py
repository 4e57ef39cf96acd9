"""Builds, links and loads the real modules. Each needs no card, and takes most of a core-hour."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from worker_svc.hardware.modules import Module, is_current
from worker_svc.setup.toolchains import glibc_version

pytestmark = pytest.mark.builds

KEPT = Path(os.environ.get("BUILDS") or Path(__file__).parents[3] / ".build/builds")
# ctypes binds every symbol at once, so a kernel that was left out but is still called shows here.
LOAD = """
import ctypes, sys
from evener.ggml import lib
ctypes.CDLL(sys.argv[1])
registry = lib.backend_load(sys.argv[1].encode())
has_hook = lib.backend_reg_get_proc_address(registry, b"ggml_doorbell_wait")
print(lib.backend_reg_name(registry).decode(), "with the hook" if has_hook else "plain")
"""


@pytest.fixture
def built_and_loaded(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDACXX", "")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "")
    monkeypatch.setenv("EVENER_CACHE_DIR", str(KEPT))  # so that a run that is stopped resumes

    def run(module):
        built = KEPT / "built"
        monkeypatch.setenv("EVENER_BACKEND_DIR", str(built))
        setup = "setup", "--backend", module.backend, "--arch", module.arch
        subprocess.run([sys.executable, "-m", "evener_cli", *setup], check=True)

        # A toolkit's stub stands in for the driver, to which the module may be linked.
        moved = built.rename(KEPT / "moved")
        try:
            if stub := next(moved.glob("**/stubs/libcuda.so"), None):
                (tmp_path / "libcuda.so.1").symlink_to(stub)
                monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
            monkeypatch.setenv("EVENER_BACKEND_DIR", str(moved))
            assert is_current(module)
            output = subprocess.check_output(
                [sys.executable, "-c", LOAD, module.library], text=True
            )
            return output.splitlines()[-1], module.manifest.read_text()
        finally:
            moved.rename(built)

    return run


def test_cuda12_is_fetched_for_a_pascal_card(built_and_loaded):
    name, manifest = built_and_loaded(Module("cuda", "61"))
    assert name == "CUDA with the hook"
    assert "cuda-toolkit-12.9" in manifest


def test_cuda13_builds_on_a_glibc_that_declares_rsqrt(built_and_loaded):
    assert glibc_version() >= (2, 42), "`make test-cuda13-build` runs this on a newer system"
    name, manifest = built_and_loaded(Module("cuda", "86"))
    assert name == "CUDA with the hook"
    assert "cuda-toolkit-13.0" in manifest


def test_hip_builds_for_rdna3(built_and_loaded):
    name, _ = built_and_loaded(Module("hip", "gfx1100"))
    assert name == "ROCm plain"
