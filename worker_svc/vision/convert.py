"""Make an mmproj from a safetensors model, once, with llama.cpp's own converter."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from evener.checkpoint.disk_cache import cache_dir, is_intact, replacing, seal
from evener.checkpoint.hf import weight_files
from evener.checkpoint.locate import display_name, is_on_hub
from evener.errors import InputError
from evener.pipeline.mmproj import find_mmproj
from worker_svc.hardware.modules import RELEASE
from worker_svc.setup.source import llama_cpp_source

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def open_mmproj(model: str, choice: str) -> Path:
    """Return the path of the model's mmproj on this host, which is fetched or converted as needed.

    `choice` is the value of --mmproj: a file's path, or "auto" for the one in or beside the model.
    """
    path = find_mmproj(model, choice, weights=True)
    if path is None:
        raise InputError(f"This worker's host has no mmproj beside {model}. Copy it there.")
    return _converted(model, path) if path.is_dir() else path


def _converted(model: str, folder: Path) -> Path:
    """Return the cached mmproj of a safetensors model, and make it first if there is none."""
    if is_on_hub(model) and not any((folder / name).exists() for name in _PROCESSOR_FILES):
        from evener.checkpoint.hub import fetch_into  # slow to import

        fetch_into(model, folder, _PROCESSOR_FILES)
    name = display_name(model).replace("/", "--")
    path = cache_dir() / "mmproj" / f"{name}-{_stamp(folder)}.gguf"
    if is_intact(path):
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not is_intact(path):
                with replacing(path) as partial:
                    _run_converter(folder, partial)
                    seal(partial)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error}. Set EVENER_CACHE_DIR elsewhere.") from None
    return path


def _stamp(folder: Path) -> str:
    """Return a digest of a safetensors model's configs, its weight files' stats and the converter.

    It goes in the cached mmproj's name, so that a change to any of them makes another file.
    """
    digest = hashlib.sha256(RELEASE.encode())
    for name in "config.json", *_PROCESSOR_FILES:
        digest.update((folder / name).read_bytes() if (folder / name).exists() else b"")
    for path in weight_files(folder):
        status = path.stat()
        digest.update(f"{path.resolve()} {status.st_size} {status.st_ctime_ns}".encode())
    return digest.hexdigest()[:12]


def _run_converter(folder: Path, target: Path) -> None:
    converter = llama_cpp_source() / "convert_hf_to_gguf.py"
    done = subprocess.run(
        [sys.executable, converter, folder, "--mmproj", "--outtype", "f16", "--outfile", target],
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2]
        raise InputError(
            f"llama.cpp's converter cannot make an mmproj from {folder}: {reason:.300}. "
            "Give one with --mmproj."
        )
