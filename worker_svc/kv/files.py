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
        """Return the names of the top-level files and folders, in the order they were written."""

    def has(self, name: str) -> bool: ...

    def size_bytes(self, folder: str) -> int: ...

    def read(self, name: str) -> Bytes | None:
        """Return the file's bytes, or None if it is missing or cannot be read."""

    def write(self, name: str, pieces: Iterable[bytes | memoryview]) -> None:
        """Write `pieces` as one file, whole or not at all, which only this user can read."""

    def delete(self, name: str) -> None:
        """Delete a file, or a folder with its files, if it exists."""


class NamedFiles:
    """These files lie in a folder that a host's stages share, so any may vanish at any time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def entries(self) -> list[str]:
        """Return the names of the top-level files and folders, oldest first.

        A temporary file is listed only once it is so old that its writer must have died.
        """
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
        """Write `pieces` as one file, atomically by a rename, which only this user can read."""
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
        """Delete a file, or a folder with its files, if it exists."""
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
        """`folder` is where the one unlinked file that holds all the data is made, at first use."""
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._end = 0
        self._extents: dict[str, dict[str, _Extent]] = {}  # by entry, and then by name
        self._lock = threading.Lock()

    def names(self) -> list[str]:
        """Return the name of every file, with its folder if it has one."""
        with self._lock:
            return [name for files in self._extents.values() for name in files]

    def entries(self) -> list[str]:
        """Return the names of the top-level files and folders, in the order they were made."""
        return list(self._extents)

    def has(self, name: str) -> bool:
        """Return whether a file of this name, such as FOLDER/FILE, is stored."""
        return name in self._beside(name)

    def size_bytes(self, folder: str) -> int:
        """Return the total size of the files that are stored under this folder's name."""
        with self._lock:
            return sum(extent.nbytes for extent in self._beside(folder).values())

    def read(self, name: str) -> Bytes | None:
        """Return a stored file's bytes from the backing file, or None if they cannot be read."""
        with self._lock, contextlib.suppress(OSError):
            if self._file and (extent := self._beside(name).get(name)):
                data = np.empty(extent.nbytes, np.uint8)
                os.preadv(self._file.fileno(), [data.data], extent.offset)
                return data
        return None

    def write(self, name: str, pieces: Iterable[bytes | memoryview]) -> None:
        """Append `pieces` to the backing file as the file `name`, in place of any earlier one.

        Each file starts on a page boundary, so that its space can be freed alone.
        """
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
        """Delete the file `name`, or all the files of that folder, and free their space."""
        with self._lock:
            files = self._beside(name)
            for each in [each for each in files if name in (each, _entry(each))]:
                self._release(files.pop(each))
            if not files:
                self._extents.pop(_entry(name), None)

    def close(self) -> None:
        """Discard every file. A later write starts a new backing file."""
        with self._lock:
            if self._file:
                self._file.close()
            self._file = None
            self._extents.clear()

    def _beside(self, name: str) -> dict[str, _Extent]:
        """Return the byte range of each file, by name, that has the same first path component."""
        return self._extents.get(_entry(name), {})

    def _release(self, extent: _Extent) -> None:
        """Free a byte range of the backing file, by punching a hole in it.

        Where the file system cannot do that, the space is freed when the file is closed.
        """
        assert self._file
        with (
            contextlib.suppress(OSError),
            mmap.mmap(self._file.fileno(), extent.nbytes, offset=extent.offset) as pages,
        ):
            pages.madvise(mmap.MADV_REMOVE)


def _entry(name: str) -> str:
    """Return the top-level file or folder that a name such as FOLDER/FILE belongs to."""
    return name.partition("/")[0]


def _modified_s(path: Path) -> float:
    with contextlib.suppress(OSError):
        return path.stat().st_mtime
    return 0.0
