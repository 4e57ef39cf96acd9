"""Conversations on disk, in a form that does not depend on the split.

    v1/NAME.json                 a conversation's manifest, which lists its parts
    v1/rows-DIGEST/LAYER.CACHE   a part: one cache's rows for a block of tokens
    v1/state-DIGEST/LAYER.CACHE  a part: one cache's recurrent state at a position

A part is named by a digest of the model's identity and of all tokens up to its end. So turns and
conversations share what they have in common, and each stage adds its own layers' files. Every file
ends in a CRC-32 of its name and contents. Nothing is flushed: after a power cut that check fails.
"""

import contextlib
import hashlib
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import structlog
from pydantic import BaseModel, ValidationError

from evener.checkpoint.disk_cache import cache_dir
from evener.pipeline.step import MAX_STORED, Stored
from worker_svc.backends.interface import Bytes

FORMAT_VERSION = 1
BLOCK_TOKENS = 4096
TOKENS_FILE = "tokens"  # in each block: its token ids

_PARTIAL = "partial-"
_ABANDONED_S = 60  # a partial file that old has lost its writer

log = structlog.get_logger()


class Manifest(BaseModel, frozen=True):
    identity: str
    tokens: int
    snapshots: tuple[int, ...]
    blocks: tuple[str, ...]  # parts, each of BLOCK_TOKENS but for the last
    states: dict[int, str]  # parts, by position

    def block_ranges(self) -> Iterator[tuple[str, range]]:
        for index, part in enumerate(self.blocks):
            yield part, range(index * BLOCK_TOKENS, min((index + 1) * BLOCK_TOKENS, self.tokens))


class DiskCache:
    def __init__(self, identity: str, budget_bytes: int, scope: str = "") -> None:
        """`identity` holds all that the caches' bytes depend on. A `scope` makes it temporary."""
        root = cache_dir() / "conversations"
        self._folder = root / (f"temporary-{scope}" if scope else f"v{FORMAT_VERSION}")
        self._identity = hashlib.sha256(identity.encode()).hexdigest()[:32]
        self._budget_bytes = budget_bytes
        for other in root.glob("temporary-*"):
            if other != self._folder:
                shutil.rmtree(other, ignore_errors=True)

    def conversations(self) -> list[Stored]:
        """This model's, least recently used first."""
        found = []
        for path, manifest in reversed(self._manifests()[:MAX_STORED]):
            if manifest.identity == self._identity:
                blocks = [
                    self.read(x, TOKENS_FILE, len(at), 4) for x, at in manifest.block_ranges()
                ]
                tokens = b"".join(block.tobytes() for block in blocks if block is not None)
                if len(tokens) == 4 * manifest.tokens:
                    found.append(Stored(path.stem, tokens, manifest.snapshots))
        return found

    def add(
        self, name: str, tokens: Bytes, snapshots: Sequence[int], is_recurrent: bool
    ) -> Manifest:
        """Write the manifest, which keeps a sweep off the parts that are to follow."""
        block_ends = [*range(BLOCK_TOKENS, len(tokens), BLOCK_TOKENS), len(tokens)]
        positions = [*snapshots, len(tokens)] if is_recurrent else []
        digests, so_far, start = {}, hashlib.sha256(self._identity.encode()), 0
        for end in sorted({*block_ends, *positions}):
            so_far.update(tokens[start:end].data)
            digests[end], start = so_far.hexdigest()[:32], end
        manifest = Manifest(
            identity=self._identity,
            tokens=len(tokens),
            snapshots=tuple(snapshots),
            blocks=tuple(f"rows-{digests[end]}" for end in block_ends),
            states={at: f"state-{digests[at]}" for at in positions},
        )
        self._write(f"{name}.json", memoryview(manifest.model_dump_json().encode()))
        return manifest

    def manifest(self, name: str) -> Manifest | None:
        manifest = self._manifest(f"{name}.json")
        return manifest if manifest and manifest.identity == self._identity else None

    def has(self, part: str, cache: str) -> bool:
        return (self._folder / part / cache).exists()

    def write(self, part: str, cache: str, rows: Bytes) -> None:
        self._write(f"{part}/{cache}", np.ascontiguousarray(rows).reshape(-1).data)

    def read(self, part: str, cache: str, rows: int, row_bytes: int) -> Bytes | None:
        data = self._read(f"{part}/{cache}", rows * row_bytes)
        return None if data is None else data.reshape(rows, row_bytes)

    def forget(self, name: str) -> None:
        """Its parts go with the next sweep."""
        _delete(self._folder / f"{name}.json")

    def sweep(self) -> Iterator[None]:
        """Keep the latest conversations that fit the budget, of any model, and delete all else."""
        entries = list(self._folder.glob("*"))  # first, so that what other stages add is spared
        kept, sizes = set[str](), dict[str, int]()
        for path, manifest in self._manifests()[:MAX_STORED]:
            parts = {*manifest.blocks, *manifest.states.values()}
            for part in parts - sizes.keys():
                sizes[part] = _folder_bytes(self._folder / part)
                yield
            if sum(sizes.get(name, 0) for name in kept | parts) <= self._budget_bytes:
                kept |= {path.name, *parts}
        for path in entries:
            is_recent = time.time() - _modified_s(path) < _ABANDONED_S
            if path.name not in kept and not (path.name.startswith(_PARTIAL) and is_recent):
                _delete(path)
                yield

    def _manifests(self) -> list[tuple[Path, Manifest]]:
        """The latest first."""
        paths = sorted(self._folder.glob("*.json"), key=_modified_s, reverse=True)
        return [(path, found) for path in paths if (found := self._manifest(path.name))]

    def _manifest(self, name: str) -> Manifest | None:
        data = self._read(name)
        with contextlib.suppress(ValidationError):
            return None if data is None else Manifest.model_validate_json(data.tobytes())
        return None

    def _write(self, name: str, data: memoryview) -> None:
        """Whole or not at all, and for its owner alone."""
        path = self._folder / name
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        path.parent.mkdir(0o700, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(prefix=_PARTIAL, dir=self._folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.writelines([data, _checksum(name, data)])
            Path(partial).replace(path)
        finally:
            Path(partial).unlink(missing_ok=True)

    def _read(self, name: str, nbytes: int | None = None) -> Bytes | None:
        """A file that is damaged or of another size is deleted, so that it is written again."""
        path = self._folder / name
        try:
            data, checksum = np.split(np.fromfile(path, np.uint8), [-4])
        except OSError:
            return None
        if checksum.tobytes() == _checksum(name, data.data) and nbytes in (None, len(data)):
            return data
        log.warning("dropping a file of the disk cache that is damaged or outdated", path=str(path))
        _delete(path)
        return None


def _checksum(name: str, data: memoryview) -> bytes:
    return zlib.crc32(data, zlib.crc32(name.encode())).to_bytes(4, "little")


# Any file may vanish at any time, since a host's stages share the folder.
def _modified_s(path: Path) -> float:
    with contextlib.suppress(OSError):
        return path.stat().st_mtime
    return 0.0


def _folder_bytes(folder: Path) -> int:
    with contextlib.suppress(OSError):
        return sum(path.stat().st_size for path in folder.iterdir())
    return 0


def _delete(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.unlink()
