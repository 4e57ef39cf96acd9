"""Builds the real CUDA module, which needs no card and takes most of a core-hour."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from worker_svc.hardware.modules import Module, is_installed

pytestmark = pytest.mark.cuda_build

KEPT = Path(__file__).parents[3] / ".build/cuda"  # so that a run that is stopped resumes
LOAD = """
import sys
from evener.ggml import lib
print(lib.backend_reg_name(lib.backend_load(sys.argv[1].encode())).decode())
"""


def test_the_module_builds_with_pypis_toolkit_and_loads_from_another_folder(monkeypatch):
    monkeypatch.setenv("CUDACXX", "")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("EVENER_CACHE_DIR", str(KEPT))
    monkeypatch.setenv("EVENER_BACKEND_DIR", str(KEPT / "built"))
    setup = "setup", "--backend", "cuda", "--arch", "90"
    subprocess.run([sys.executable, "-m", "evener_cli", *setup], check=True)

    moved = (KEPT / "built").rename(KEPT / f"moved-{os.getpid()}")
    monkeypatch.setenv("EVENER_BACKEND_DIR", str(moved))
    module = Module("cuda", "90")
    try:
        assert is_installed(module)
        command = sys.executable, "-c", LOAD, module.library
        loaded = subprocess.run(command, capture_output=True, text=True, check=True)
    finally:
        moved.rename(KEPT / "built")
    assert loaded.stdout.splitlines()[-1] == "CUDA"
    assert "failed to initialize CUDA" in loaded.stdout + loaded.stderr
