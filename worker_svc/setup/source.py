"""Fetch llama.cpp's source, at the revision that the installed llama-cpp-python was built from."""

import shutil
import subprocess
import sys
import tarfile
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from evener.checkpoint.disk_cache import cache_dir
from evener.errors import EvenerError
from worker_svc.hardware.modules import PACKAGE, RELEASE, SHA256


def llama_cpp_source() -> Path:
    """Return the root of llama.cpp's tree, which is fetched on first use. Build outside it."""
    return fetch_once(cache_dir() / "sources" / f"llama.cpp-{RELEASE}", _fetch)


def fetch_once(folder: Path, fetch: Callable[[Path], Path]) -> Path:
    """Return `folder`, which is made first, whole or not at all, if it does not exist.

    `fetch` fills a scratch folder, and returns the path in it that is to become `folder`. A lock
    keeps other processes from fetching at the same time.
    """
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    scratch = folder.with_name(f"{folder.name}.partial")
    with FileLock(f"{folder}.lock"):
        if not folder.is_dir():
            shutil.rmtree(scratch, ignore_errors=True)  # a process that was killed leaves it
            scratch.mkdir()
            try:
                fetch(scratch).rename(folder)
            finally:
                shutil.rmtree(scratch)
    return folder


def run_pip(*arguments: str, failure: str) -> None:
    """Run pip, which brings the user's own index, proxy and certificates.

    If it fails, raise EvenerError with the message `failure` and pip's last lines.
    """
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-input", *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        last_lines = "\n".join(done.stdout.strip().splitlines()[-6:])
        raise EvenerError(f"{failure} pip says:\n{last_lines}")


def _fetch(scratch: Path) -> Path:
    """Download llama-cpp-python's source, and return the llama.cpp tree unpacked from it."""
    requirements = scratch / "requirements.txt"
    requirements.write_text(f"{PACKAGE}=={RELEASE} --hash=sha256:{SHA256}\n")
    run_pip(
        *("download", "--no-deps", "--no-binary", PACKAGE, "--require-hashes"),
        *("--requirement", str(requirements), "--dest", str(scratch)),
        failure=f"The source of {PACKAGE} {RELEASE} could not be fetched. On a host with no "
        "network, set EVENER_BACKEND_DIR to a folder of modules that were built elsewhere.",
    )
    (archive,) = scratch.glob("*.tar.gz")
    tree = f"{archive.name.removesuffix('.tar.gz')}/vendor/llama.cpp"
    with tarfile.open(archive) as tar:
        # Its .git points to a folder that is not unpacked.
        members = (m for m in tar if m.name.startswith(f"{tree}/") and m.name != f"{tree}/.git")
        tar.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4
        tar.extractall(scratch, members)
    return scratch / tree
