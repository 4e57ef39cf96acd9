"""Evener keeps the files that it can rebuild in one cache folder."""

import contextlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

import platformdirs

# The CRC-32 of any bytes that end in the CRC-32 of those before.
_SEALED_CRC = 0x2144DF1C

_partials: set[Path] = set()  # being written by this process


def cache_dir() -> Path:
    return Path(os.environ.get("EVENER_CACHE_DIR") or platformdirs.user_cache_dir("evener"))


@contextlib.contextmanager
def replacing(path: Path, writer: object = "") -> Iterator[Path]:
    """Yield a temporary path to write, which atomically replaces `path` if the block succeeds.

    Processes that may write `path` at the same time each give their own `writer`, such as their
    pid, which goes into the temporary name.
    """
    partial = path.with_suffix(f".partial{writer}")
    _partials.add(partial)
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
        _partials.discard(partial)


def remove_partials() -> None:
    """Delete unfinished files, in a process that ends without waiting for their writers."""
    for partial in list(_partials):
        partial.unlink(missing_ok=True)


def beside_newer(path: Path, version: int) -> Path:
    """Return the path for a file of format `version`, when a newer Evener's file is at `path`."""
    return path.with_suffix(f".v{version}{path.suffix}")


def seal(path: Path) -> None:
    """Append the checksum that `is_intact` looks for."""
    checksum = _crc(path).to_bytes(4, "little")
    with path.open("ab") as file:
        file.write(checksum)


def is_intact(path: Path) -> bool:
    """Return whether a file still matches the checksum that `seal` appended to it.

    A `.checked` receipt beside it records a success, so it is read only once after each change.
    """
    receipt = path.with_suffix(".checked")
    try:
        status = path.stat()
        stamp = f"{status.st_ino} {status.st_size} {status.st_ctime_ns}".encode()
        with contextlib.suppress(OSError):
            # A receipt from the same tick of the clock cannot vouch for the rest of that tick.
            if receipt.read_bytes() == stamp and receipt.stat().st_mtime_ns > status.st_ctime_ns:
                return True
        if _crc(path) != _SEALED_CRC:
            return False
    except OSError:
        return False
    with contextlib.suppress(OSError):  # a cache may be read-only
        receipt.write_bytes(stamp)
    return True


def _crc(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            value = zlib.crc32(block, value)
    return value
