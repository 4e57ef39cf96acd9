"""Quantise a safetensors folder into a GGUF file, once, and keep it in the cache."""

import contextlib
import glob
import hashlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from evener.checkpoint.disk_cache import beside_newer, cache_dir, is_intact, replacing, seal
from evener.checkpoint.fingerprint import fingerprint
from evener.checkpoint.formats import F32, I32, BlockFormat, Quantize
from evener.checkpoint.gguf_file import DRAFT_PREFIX, TensorInfo, read_header
from evener.checkpoint.hf import Folder, weight_files
from evener.checkpoint.safetensors import Safetensors
from evener.errors import InputError
from evener.ggml import lib
from evener.models.base import TensorSpec, Values
from evener.models.config import Config
from evener.models.layers.rope import RopeSettings
from evener.models.roles import ROPE_DIVISORS

FORMAT_VERSION = 1
VERSION_KEY = "evener.format_version"
_SOURCE_KEY = "evener.source_sample"  # the first files of version 1 lack it
_ROWS_PER_TASK = 1024

Progress = Callable[[int, int], None]  # bytes done, bytes in all


def converted(
    source: Path, name: str, quantize: Quantize, progress: Progress, draft: bool = False
) -> Path:
    """Return the cached GGUF of the safetensors folder `source`, written now if absent or damaged.

    `name` is the model's, for the file's name and for errors. With `draft`, the GGUF holds only the
    draft (MTP) layer. `progress` gets the bytes converted and their total. Writing a GGUF deletes
    those that were made from earlier contents of the same folder.
    """
    Folder(source, name)  # a fault in the config is the one to report first
    weights = Safetensors(source)
    folder = Folder(source, name, weights)
    if draft and folder.family.draft:
        folder.specs = list(folder.family.draft(folder.config).tensors(folder.config.layers))
        name = DRAFT_PREFIX + name
    for spec in folder.specs:
        weights.check(spec)
    path = cache_dir() / f"{name.replace('/', '--')}-{quantize}-{_stamp(folder)}.gguf"
    if _version(path) > FORMAT_VERSION:
        path = beside_newer(path, FORMAT_VERSION)
    # Other weights may have the same path, size and time, as in an image that resets times.
    weights_digest = fingerprint(str(source), fetch=False).weights
    if _is_sound(path, weights_digest):
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):  # workers of one host start together
            if not _is_sound(path, weights_digest):
                with replacing(path) as partial:
                    _write(folder, weights, quantize, weights_digest, partial, progress)
                    seal(partial)
                is_intact(path)  # leaves the receipt that spares each worker the same reading
                _remove_stale_copies(path, source, name, quantize)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error}. Set EVENER_CACHE_DIR elsewhere.") from None
    return path


def _remove_stale_copies(path: Path, source: Path, name: str, quantize: Quantize) -> None:
    """Delete the GGUFs that were converted from `source` before its config or weights changed.

    `path` is the current one. Two folders may have one name, so a `.source` file beside each GGUF
    says which it came from. This writes that of `path`.
    """
    origin = os.fsencode(name if "/" in name else source.resolve())  # a hub id's folder moves
    own = path.with_suffix(".source")
    own.write_bytes(origin)
    with contextlib.suppress(FileNotFoundError):  # another worker may be deleting them too
        for note in path.parent.glob(f"{glob.escape(name.replace('/', '--'))}-{quantize}-*.source"):
            copy = note.with_suffix(".gguf")
            if note != own and note.read_bytes() == origin and _version(copy) <= FORMAT_VERSION:
                for suffix in ".gguf", ".checked", ".source":
                    note.with_suffix(suffix).unlink(missing_ok=True)


def _stamp(folder: Folder) -> str:
    """Return a short digest of the folder's config, and its weights' paths, sizes and times."""
    digest = hashlib.sha256((folder.path / "config.json").read_bytes())
    for path in weight_files(folder.path):
        status = path.stat()
        digest.update(f"{path.resolve()} {status.st_size} {status.st_mtime_ns}".encode())
    return digest.hexdigest()[:12]


def _is_sound(path: Path, weights_digest: str) -> bool:
    """Return whether a cached GGUF is undamaged, of this format version, and of these weights.

    `weights_digest` is the source's `Fingerprint.weights`. A file that records none passes.
    """
    if _version(path) != FORMAT_VERSION or not is_intact(path):
        return False
    return bool(read_header(path).metadata.get(_SOURCE_KEY, weights_digest) == weights_digest)


def _version(path: Path) -> int:
    """Return the file's version of the cache's format, or 0 if there is no telling."""
    try:
        version = read_header(path).metadata.get(VERSION_KEY)
    except InputError:
        return 0
    return version if isinstance(version, int) else 0


def _write(
    folder: Folder,
    weights: Safetensors,
    quantize: Quantize,
    weights_digest: str,
    path: Path,
    progress: Progress,
) -> None:
    """Quantise the folder's tensors on all cores, and write them to `path` as a GGUF.

    `weights_digest` identifies the source's weights, and goes into the metadata.
    """
    tensors = folder.tensors(quantize)
    done = 0
    total = sum(info.nbytes for info in tensors.values())

    def blocks(spec: TensorSpec) -> Iterator[NDArray[np.uint8]]:
        nonlocal done
        for values in weights.values(spec):
            part = _quantise(values, tensors[spec.name].format, pool)
            done += part.nbytes
            progress(done, total)
            yield part

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        contents = [(tensors[spec.name], blocks(spec)) for spec in folder.specs]
        write_gguf(
            path,
            folder.config,
            contents,
            {VERSION_KEY: FORMAT_VERSION, _SOURCE_KEY: weights_digest},
        )


def write_gguf(
    path: Path,
    config: Config,
    tensors: Sequence[tuple[TensorInfo, Iterable[NDArray[np.uint8]]]],
    more: Mapping[str, Any],
) -> None:
    """Write a GGUF whose metadata is the config's keys and `more`.

    Each of `tensors` is a description and its bytes, which come in parts since a tensor may be
    larger than memory. Integers in a tuple are written as uint64, and those in a list as int32.
    """
    if isinstance(config, RopeSettings) and config.rope_divisors:
        divisors = np.array(config.rope_divisors, np.float32)
        info = TensorInfo(ROPE_DIVISORS, divisors.shape, F32)
        tensors = [(info, [divisors.view(np.uint8)]), *tensors]
    writer = gguf.GGUFWriter(path, config.architecture)
    kinds = gguf.GGUFValueType
    scalars = {str: kinds.STRING, int: kinds.UINT32, float: kinds.FLOAT32, bool: kinds.BOOL}
    for key, value in {**config.to_gguf(), **more}.items():
        if isinstance(value, tuple):
            item = kinds.UINT64 if type(value[0]) is int else scalars[type(value[0])]
            writer.add_key_value(key, value, kinds.ARRAY, item)
        elif isinstance(value, list):  # of the 32-bit integers that llama.cpp wants for most keys
            writer.add_key_value(key, value, kinds.ARRAY, kinds.INT32)
        elif isinstance(value, np.int32):
            writer.add_key_value(key, int(value), kinds.INT32)
        elif value is not None:
            writer.add_key_value(key, value, scalars[type(value)])
    for info, _ in tensors:
        kind: Any = info.format.id  # the gguf package's enumeration lacks the newest formats
        writer.add_tensor_info(info.name, info.shape, np.dtype(np.float32), info.nbytes, kind)
    with contextlib.closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    with path.open("ab") as file:
        for _, parts in tensors:
            file.write(bytes(-file.tell() % writer.data_alignment))
            file.writelines(part.data for part in parts)
        file.write(bytes(-file.tell() % writer.data_alignment))


def quantise_rows(rows: Values, target: BlockFormat) -> NDArray[np.uint8]:
    """Return the bytes of a matrix's rows in the target format, as ggml quantises them."""
    if target == I32:
        return rows.astype(np.int32).view(np.uint8)
    blocks = np.empty((len(rows), target.nbytes(rows.shape[1:])), np.uint8)
    lib.quantize_chunk(target.id, rows.ctypes.data, blocks.ctypes.data, 0, *rows.shape, None)
    return blocks


def _quantise(values: Values, target: BlockFormat, pool: Executor) -> NDArray[np.uint8]:
    rows = values.reshape(-1, values.shape[-1])
    parts = (rows[first : first + _ROWS_PER_TASK] for first in range(0, len(rows), _ROWS_PER_TASK))
    return np.concatenate(list(pool.map(quantise_rows, parts, itertools.repeat(target))))
