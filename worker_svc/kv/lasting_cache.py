"""Open the disk cache that `--disk-cache-gib` asks for, in a folder that a user's servers share.

A server takes up the conversations of its model that no running server has. It shows that it runs
by a lock on one byte of a file, which the kernel releases however the server ends.
"""

import contextlib
import fcntl
import hashlib
import os
import struct
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from evener.checkpoint.disk_cache import cache_dir
from evener.checkpoint.fingerprint import content_digest, fingerprint, published_files
from evener.errors import InputError
from evener.pipeline.stage_spec import StageSpec
from worker_svc.kv.disk_cache import FORMAT_VERSION, DiskCache, Owner
from worker_svc.kv.files import NamedFiles

_FLOCK = struct.Struct("hhqqi4x")  # a lock's kind, whence, start, length and process


@contextlib.contextmanager
def lasting_cache(spec: StageSpec, backend: str) -> Iterator[DiskCache]:
    """Open the disk cache of conversations that outlasts the server, and mark this run as live.

    It takes over the model's conversations that no running server owns. `backend` is the back end's
    name, on which the cached bytes depend. The first call for a model reads all of the model's
    files, to digest them.
    """
    root = cache_dir() / "conversations"
    files = NamedFiles(root / f"v{FORMAT_VERSION}")
    with contextlib.ExitStack() as stack:
        try:
            root.mkdir(parents=True, exist_ok=True)
            locks = stack.enter_context((root / "running").open("a+b")).fileno()
            _lock(locks, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, spec.run_id)
            identity = _identity(spec, backend, content_digest(spec.model))
            owner = Owner(identity, spec.model, spec.run_id)
            cache = DiskCache(files, owner, spec.disk_cache_bytes, partial(_is_running, locks))
            _adopt(cache, files.folder, identity, spec, backend)
        except OSError as error:
            raise InputError(
                f"The disk cache in {root} cannot be opened: {error}. Set EVENER_CACHE_DIR "
                "elsewhere, or leave out --disk-cache-gib."
            ) from None
        yield cache


def _adopt(cache: DiskCache, folder: Path, identity: str, spec: StageSpec, backend: str) -> None:
    """Make this server the owner of the stored conversations whose digest is `identity`.

    Those of another server that is running stay its own. The manifests in `folder` keep their
    modification times, which order eviction.

    Evener's first release knew a model only by a sample of its weights. Its conversations are taken
    too, unless the model's files have been written since, and from then on have the full identity.
    """
    sample = fingerprint(spec.model, fetch=True)
    sampled_identity = _identity(spec, backend, sample.structure, sample.weights)
    written_ns = max(path.stat().st_mtime_ns for path in published_files(spec.model))
    for entry, manifest in cache.manifests().items():
        # Another server may delete it meanwhile, and a full disk only leaves it unused.
        with contextlib.suppress(OSError):
            status = (folder / entry).stat()
            is_sampled = manifest.identity == sampled_identity and written_ns <= status.st_ctime_ns
            if is_sampled or manifest.identity == identity:
                cache.adopt(entry, manifest)
                os.utime(folder / entry, ns=(status.st_atime_ns, status.st_mtime_ns))


def _identity(spec: StageSpec, backend: str, *model: str) -> str:
    """Return a digest of all that a stored KV cache depends on. `model` is digests of the model.

    The back end's name counts, since back ends order a sliding window's rows differently.
    """
    parts = *model, spec.quantize, spec.yarn_factor, spec.kv, backend
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _is_running(locks: int, run_id: str) -> bool:
    """Return whether some server holds the lock on this run's byte of the open file `locks`."""
    return _lock(locks, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, run_id) != fcntl.F_UNLCK


def _lock(locks: int, command: int, kind: int, run_id: str) -> int:
    """Set or test a one-byte lock in the open file `locks`, at an offset hashed from `run_id`.

    `command` and `kind` are fcntl's, such as F_OFD_GETLK and F_WRLCK. Return the kind of lock that
    the kernel reports. The offset takes seven bytes of the hash, so that it fits a signed 64 bits.
    """
    offset = int.from_bytes(hashlib.sha256(run_id.encode()).digest()[:7])
    reply = fcntl.fcntl(locks, command, _FLOCK.pack(kind, os.SEEK_SET, offset, 1, 0))
    return int(_FLOCK.unpack(reply)[0])
