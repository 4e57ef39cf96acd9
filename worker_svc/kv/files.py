"""Keep the disk cache's files in a folder, or together in one file that has no name.

A *name* is `ENTRY` or `ENTRY/FILE`, so an *entry* is a file or a folder of files.
"""

import contextlib
import mmap
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import IO, NamedTuple, Protocol

import numpy as np

from worker_svc.backends.interface import Bytes

_PARTIAL = "partial-"
_ABANDONED_S = 60  # a partial file that old has lost its writer


class Files(Protocol):
    def entries(self) -> list[str]:
        """Return the entries in the order that they were written."""

    def has(self, name: str) -> bool: ...

    def size_bytes(self, folder: str) -> int: ...

    def read(self, name: str) -> Bytes | None: ...

    def write(self, name: str, pieces: Iterable[bytes | memoryview]) -> None:
        """Write the file whole or not at all, and for its owner alone."""

    def delete(self, name: str) -> None: ...


class NamedFiles:
    """These files lie in a folder that a host's stages share, so any may vanish at any time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def entries(self) -> list[str]:
        times_s = {path.name: _modified_s(path) for path in self.folder.glob("*")}
        abandoned_s = time.time() - _ABANDONED_S
        done = (x for x in times_s if not x.startswith(_PARTIAL) or times_s[x] < abandoned_s)
        return sorted(done, key=times_s.__getitem__)

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def size_bytes(self, folder: str) -> int:
        with contextlib.suppress(OSError):
            return sum(path.stat().st_size for path in (self.folder / folder).iterdir())
        return 0

    def read(self, name: str) -> Bytes | None:
        with contextlib.suppress(OSError):
            return np.fromfile(self.folder / name, np.uint8)
        return None

    def write(self, name: str, pieces: Iterable[bytes | memoryview]) -> None:
        path = self.folder / name
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        path.parent.mkdir(0o700, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(prefix=_PARTIAL, dir=self.folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.writelines(pieces)
            Path(partial).replace(path)
        finally:
            Path(partial).unlink(missing_ok=True)

    def delete(self, name: str) -> None:
        shutil.rmtree(self.folder / name, ignore_errors=True)
        with contextlib.suppress(OSError):
            (self.folder / name).unlink()


class _Extent(NamedTuple):
    offset: int
    nbytes: int


class UnnamedFiles:
    """These files are extents of one unlinked file, which is freed however the process ends.

    Any thread may use them.
    """

    def __init__(self, folder: Path) -> None:
        """`folder` chooses the file system."""
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._end = 0
        self._extents: dict[str, dict[str, _Extent]] = {}  # by entry, and then by name
        self._lock = threading.Lock()

    def names(self) -> list[str]:
        with self._lock:
            return [name for files in self._extents.values() for name in files]

    def entries(self) -> list[str]:
        return list(self._extents)

    def has(self, name: str) -> bool:
        return name in self._beside(name)

    def size_bytes(self, folder: str) -> int:
        with self._lock:
            return sum(extent.nbytes for extent in self._beside(folder).values())

    def read(self, name: str) -> Bytes | None:
        with self._lock, contextlib.suppress(OSError):
            if self._file and (extent := self._beside(name).get(name)):
                data = np.empty(extent.nbytes, np.uint8)
                os.preadv(self._file.fileno(), [data.data], extent.offset)
                return data
        return None

    def write(self, name: str, pieces: Iterable[bytes | memoryview]) -> None:
        self.delete(name)
        with self._lock:
            if not self._file:
                self._folder.mkdir(parents=True, exist_ok=True)
                self._file = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
            with open(self._file.fileno(), "wb", closefd=False) as file:
                file.seek(self._end)
                file.writelines(pieces)
                extent = _Extent(self._end, file.tell() - self._end)
            self._extents.setdefault(_entry(name), {})[name] = extent
            self._end += extent.nbytes + -extent.nbytes % mmap.PAGESIZE

    def delete(self, name: str) -> None:
        with self._lock:
            files = self._beside(name)
            for each in [each for each in files if name in (each, _entry(each))]:
                self._release(files.pop(each))
            if not files:
                self._extents.pop(_entry(name), None)

    def close(self) -> None:
        with self._lock:
            if self._file:
                self._file.close()
            self._file = None
            self._extents.clear()

    def _beside(self, name: str) -> dict[str, _Extent]:
        """Return all the files of this name's entry."""
        return self._extents.get(_entry(name), {})

    def _release(self, extent: _Extent) -> None:
        """Punch a hole. Where the file system cannot, the space is freed with the file."""
        assert self._file
        with (
            contextlib.suppress(OSError),
            mmap.mmap(self._file.fileno(), extent.nbytes, offset=extent.offset) as pages,
        ):
            pages.madvise(mmap.MADV_REMOVE)


def _entry(name: str) -> str:
    """Return the first part of a file's path, which names the entry that it belongs to."""
    return name.partition("/")[0]


def _modified_s(path: Path) -> float:
    with contextlib.suppress(OSError):
        return path.stat().st_mtime
    return 0.0
