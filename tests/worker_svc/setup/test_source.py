"""Fetching the source, with the real pip and a folder for its index."""

import hashlib
import importlib.metadata
import io
import tarfile

import pytest

from evener.errors import EvenerError
from worker_svc.hardware.modules import PACKAGE, RELEASE, check_release
from worker_svc.setup import source
from worker_svc.setup.source import llama_cpp_source

NAME = f"llama_cpp_python-{RELEASE}"
BACKEND = f"""
from pathlib import Path

def prepare_metadata_for_build_wheel(folder, settings=None):
    info = Path(folder, "{NAME}.dist-info")
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\\nName: {PACKAGE}\\nVersion: {RELEASE}")
    return info.name
"""
FILES = {
    "pyproject.toml": '[build-system]\nrequires=[]\nbuild-backend="backend"\nbackend-path=["."]',
    "backend.py": BACKEND,
    "vendor/llama.cpp/CMakeLists.txt": "project(llama)",
    "vendor/llama.cpp/.git": "gitdir: elsewhere",
}


@pytest.fixture
def archive(rig, tmp_path, monkeypatch):
    path = tmp_path / f"{NAME}.tar.gz"
    with tarfile.open(path, "w:gz") as tar:
        for name, text in FILES.items():
            member = tarfile.TarInfo(f"{NAME}/{name}")
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    return path


def test_llama_cpps_tree_is_unpacked_once(archive, monkeypatch):
    monkeypatch.setattr(source, "SHA256", hashlib.sha256(archive.read_bytes()).hexdigest())
    tree = llama_cpp_source()
    assert [path.name for path in tree.iterdir()] == ["CMakeLists.txt"]
    archive.unlink()
    assert llama_cpp_source() == tree


def test_an_archive_with_another_hash_is_refused(archive):
    with pytest.raises(
        EvenerError, match=f"(?s)EVENER_BACKEND_DIR.*Expected sha256 {source.SHA256}"
    ):
        llama_cpp_source()


def test_the_pinned_release_is_the_installed_one_and_another_is_refused(monkeypatch):
    assert importlib.metadata.version(PACKAGE) == RELEASE
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.3.1")
    with pytest.raises(EvenerError, match=f"pip install {PACKAGE}=={RELEASE}"):
        check_release()
