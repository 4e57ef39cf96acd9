"""Read the metadata and tensor table of a GGUF file or a sharded set, and never its weights.

The gguf package's reader takes seconds on a large vocabulary and stops at formats newer than it.
"""

import mmap
import os
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evener.checkpoint.formats import FORMATS, BlockFormat
from evener.checkpoint.open_files import OpenFile
from evener.errors import InputError, NotFoundError

_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING = 8
_ARRAY = 9
_LENGTH = struct.Struct("<Q")
SHARD_NAME = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf(\.head)?)")
# Files that are published beside a model: vision towers, draft models, importance matrices.
DRAFT_PREFIX = "mtp-"  # of a side file that holds a draft layer
COMPANION_NAME = re.compile(
    r"mmproj|^(mtp|dflash\d?|dspark|eagle\d?|imatrix)(?![a-z])|imatrix\.gguf$", re.IGNORECASE
)
HEAD_SUFFIX = ".head"  # of a file that holds only the start of a GGUF


class CutShortError(InputError):
    """The file ends within its header."""


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]  # outermost dimension first, as in torch
    format: BlockFormat

    @property
    def nbytes(self) -> int:
        return self.format.nbytes(self.shape)


@dataclass(frozen=True)
class StoredTensor(TensorInfo):
    file: OpenFile
    offset: int  # bytes from the start of the file
    scale: float = 1.0  # of a matrix, from the one value of its `.scale` tensor

    @property
    def path(self) -> Path:
        """Return the path at which the file was opened. Another file may lie there by now."""
        return self.file.path


@dataclass(frozen=True)
class Header:
    metadata: Mapping[str, Any]
    tensors: Mapping[str, StoredTensor]


def read_header(path: Path) -> Header:
    """Read `path`, together with the rest of its set if it is any one of the shards."""
    paths = [path]
    if shard := SHARD_NAME.fullmatch(path.name):
        stem = shard["stem"]
        count = shard["count"]
        names = (
            f"{stem}-{index + 1:05}-of-{count}{shard['suffix']}" for index in range(int(count))
        )
        paths = [path.with_name(name) for name in names] or paths
    headers = [read_file(each) for each in paths]
    tensors = {name: tensor for header in headers for name, tensor in header.tensors.items()}
    return Header(headers[0].metadata, tensors)


def read_file(path: Path) -> Header:
    """Read the header of one GGUF file, without the other shards of its set."""
    try:
        file = OpenFile(path)
        if os.pread(file.descriptor, 4, 0) != b"GGUF":
            raise InputError(f"{path} is not a GGUF file.")
        with mmap.mmap(file.descriptor, 0, access=mmap.ACCESS_READ) as data:
            return _Parser(file, data).header()
    except FileNotFoundError:
        raise NotFoundError(f"{path} is missing. Keep all shards in one folder.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (struct.error, OverflowError):
        raise CutShortError(
            f"{path} is truncated or damaged: its header runs past its end. Download it again."
        ) from None


class _Parser:
    """The parser walks a header. A read past the end of the file raises `struct.error`."""

    def __init__(self, file: OpenFile, data: mmap.mmap) -> None:
        self._file = file
        self._path = file.path
        self._data = data
        self._at = 4  # the offset of the next read, which starts after the magic "GGUF"

    def header(self) -> Header:
        """Parse the metadata and the tensor table, and refuse a file that ends before its weights.

        A file named with `HEAD_SUFFIX` is exempt, since it is meant to hold only a GGUF's start.
        """
        version, tensor_count, key_count = self._unpack("IQQ")
        if version not in (2, 3):
            raise InputError(f"{self._path} is GGUF version {version}. Evener reads 2 and 3.")
        self._need((tensor_count + key_count) * _LENGTH.size)
        metadata = {self._string(): self._value(*self._unpack("I")) for _ in range(key_count)}
        table = [self._table_entry() for _ in range(tensor_count)]

        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise self._damaged(f"its alignment is {alignment!r}")
        start = self._at + -self._at % alignment
        tensors = {
            info.name: StoredTensor(info.name, info.shape, info.format, self._file, start + offset)
            for info, offset in table
        }
        end = max((tensor.offset + tensor.nbytes for tensor in tensors.values()), default=0)
        if end > len(self._data) and self._path.suffix != HEAD_SUFFIX:
            raise truncated(self._path, len(self._data), end)
        return Header(metadata, tensors)

    def _table_entry(self) -> tuple[TensorInfo, int]:
        """Parse one tensor's description. Return it, and its offset in the tensor data."""
        name = self._string()
        (rank,) = self._unpack("I")
        if not 1 <= rank <= 4:
            raise self._damaged(f"tensor {name[:80]!r} has {rank} dimensions")
        *sizes, kind, offset = self._unpack(f"{rank}QIQ")
        if kind not in FORMATS:
            raise InputError(f"{self._path}: {name} is in format {kind}, which Evener lacks.")
        if 0 in sizes or sizes[0] % FORMATS[kind].block_values:
            raise self._damaged(f"{name} is not whole {FORMATS[kind].name} blocks")
        return TensorInfo(name, tuple(reversed(sizes)), FORMATS[kind]), offset

    def _value(self, kind: int) -> Any:
        """Parse one metadata value, whose GGUF type number is `kind`."""
        if kind == _STRING:
            return self._string()
        if kind in _SCALARS:
            return self._unpack(_SCALARS[kind])[0]
        if kind == _ARRAY:
            kind, count = self._unpack("IQ")
            self._need(count)
            if kind == _STRING:
                return [self._string() for _ in range(count)]
            if kind in _SCALARS:
                return self._unpack(f"{count}{_SCALARS[kind]}")
        raise self._damaged(f"its metadata has a value of unknown type {kind}")

    def _string(self) -> str:
        """Read a GGUF string, which is its length and then its bytes, and move past it."""
        (length,) = _LENGTH.unpack_from(self._data, self._at)
        self._at += _LENGTH.size
        self._need(length)
        self._at += length
        return self._data[self._at - length : self._at].decode(errors="replace")

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        """Read little-endian values in this `struct` layout, and move past them."""
        values = struct.unpack_from("<" + layout, self._data, self._at)
        self._at += struct.calcsize("<" + layout)
        return values

    def _need(self, count: int) -> None:
        """Raise as `struct` does at the end of its data, unless `count` more bytes remain."""
        if self._at + count > len(self._data):
            raise struct.error

    def _damaged(self, reason: str) -> InputError:
        return InputError(f"{self._path} is damaged: {reason}. Download it again.")


def truncated(path: Path, has_bytes: int, needs_bytes: int) -> InputError:
    return InputError(
        f"{path} is truncated: it has {has_bytes:,} bytes and its tensors need {needs_bytes:,}. "
        "Download it again."
    )
