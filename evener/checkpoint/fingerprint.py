"""A cheap proof that two hosts hold the same checkpoint.

It catches mistakes, such as a fine-tune or an older upload under the same name, and not forgeries.
"""

import functools
import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from evener.checkpoint.gguf_file import HEAD_SUFFIX, read_header
from evener.checkpoint.hf import Folder, weight_files
from evener.checkpoint.locate import display_name, locate
from evener.checkpoint.safetensors import Safetensors
from evener.errors import InputError

_SAMPLED_BYTES = 2**25
_MOST_TENSORS = 4096  # each costs a seek
_LATER_EXPERT = re.compile(r"\.experts\.[1-9]")


@dataclass(frozen=True)
class Fingerprint:
    structure: str  # of the model's settings, and its tensors' names and shapes
    weights: str  # of a sample of each tensor; empty where the weights are not at hand

    def difference(self, other: "Fingerprint") -> str:
        """What tells the two apart, or nothing."""
        if self.structure != other.structure:
            return f"other settings or tensors ({self.structure}, not {other.structure})"
        if self.weights and other.weights and self.weights != other.weights:
            return f"other weights ({self.weights}, not {other.weights})"
        return ""


class _Stored(Protocol):
    @property
    def path(self) -> Path: ...
    @property
    def offset(self) -> int: ...
    @property
    def nbytes(self) -> int: ...


def fingerprint(model: str, *, fetch: bool) -> Fingerprint:
    """Of the files as published, however they are sharded. `fetch` gets a hub model's weights."""
    path, stored = locate(model, weights=fetch), dict[str, _Stored]()
    if path.is_file():
        header = read_header(path)
        prefix = f"{header.metadata.get('general.architecture')}."
        settings = {key: value for key, value in header.metadata.items() if key.startswith(prefix)}
        shapes = [(t.name, t.shape, t.format.id) for t in header.tensors.values()]
        if path.suffix != HEAD_SUFFIX:
            stored.update(header.tensors)
    else:
        folder = Folder(path, display_name(model))
        settings = folder.config.to_gguf()
        shapes = [(t.name, t.shape, t.format.id) for t in folder.tensors("none").values()]
        if fetch or all(file.exists() for file in weight_files(path)):
            stored.update(Safetensors(path).entries)
    structure = hashlib.sha256(repr((sorted(settings.items()), sorted(shapes))).encode())
    try:
        return Fingerprint(structure.hexdigest()[:16], _of_weights(stored) if stored else "")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def _of_weights(stored: Mapping[str, _Stored]) -> str:
    names = sorted(stored)
    if len(names) > _MOST_TENSORS:
        names = [name for name in names if not _LATER_EXPERT.search(name)]
    windows = []
    for tensor in map(stored.__getitem__, names):
        size = min(tensor.nbytes, _SAMPLED_BYTES // len(names))
        windows.append((tensor.path, tensor.offset + (tensor.nbytes - size) // 2, size))
    changed_ns = max(path.stat().st_ctime_ns for path in {path for path, _, _ in windows})
    return _digest(tuple(windows), changed_ns)


@functools.lru_cache(maxsize=1)
def _digest(windows: tuple[tuple[Path, int, int], ...], changed_ns: int) -> str:
    """Remembered until a file changes, so that a recovery does not wait for a disk."""
    digest = hashlib.sha256()
    for path, offset, size in windows:
        with path.open("rb", buffering=0) as file:
            digest.update(os.pread(file.fileno(), size, offset))
    return digest.hexdigest()[:16]
