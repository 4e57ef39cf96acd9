"""Read safetensors as f32, whether they are floats, FP8 with block scales, or MXFP4.

The safetensors package gives no offsets, which fingerprints need, and no BF16 without torch.
"""

import itertools
import json
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from evener.checkpoint.gguf_file import truncated
from evener.checkpoint.hf import FP8_BLOCK, read_json, weight_files
from evener.checkpoint.open_files import OpenFile
from evener.errors import InputError, NotFoundError
from evener.models.base import TensorSpec, Values
from evener.models.roles import is_expert_matrix

_FLOATS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_INTEGERS = {"I64": "<i8", "I32": "<i4"}
_DTYPES = _FLOATS | _INTEGERS | dict.fromkeys(("U8", "I8", "F8_E4M3", "F8_E8M0"), "u1")
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_RENAMES = {
    r"\.weight$": "",
    r"(language|text)_model\.": "",  # the level that a vision model adds
    # DeepSeek V4's, as its makers or transformers save it.
    r"^(?=layers\.|norm$|hc_head)": "model.",
    r"^embed$": "model.embed_tokens",
    r"^head$": "lm_head",
    r"hc_head\.hc_": "hc_head_",
    r"\.attn\.norm$": ".attn.kv_norm",
}


def _minifloats(exponent_bits: int, mantissa_bits: int) -> Values:
    """Return the value of each code of a small float with a sign, an exponent and a mantissa."""
    steps = 2**mantissa_bits
    bias = 2 ** (exponent_bits - 1) - 1
    exponents, mantissas = np.divmod(np.arange(2**exponent_bits * steps), steps)
    magnitudes = np.ldexp((exponents > 0) + mantissas / steps, np.maximum(exponents, 1) - bias)
    return np.concatenate([magnitudes, -magnitudes], dtype=np.float32)


_E4M3 = _minifloats(4, 3)
_E2M1 = _minifloats(2, 1)


@dataclass(frozen=True)
class _Entry:
    name: str
    file: OpenFile
    dtype: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int

    @property
    def path(self) -> Path:
        return self.file.path

    def check(self) -> None:
        """Refuse an entry whose type is unknown, or whose size does not fit its shape."""
        count = math.prod(self.shape)
        if self.dtype not in _DTYPES:
            raise self.unreadable()
        if count * np.dtype(_DTYPES[self.dtype]).itemsize != self.nbytes:
            raise InputError(f"{self.path} is damaged: {self.name} claims {count:,} values.")

    def unreadable(self) -> InputError:
        return InputError(f"{self.path} holds {self.dtype} weights. Use a 16- or 32-bit model.")

    def read(self, expert: int | None = None) -> NDArray[Any]:
        """Read the whole tensor, or only index `expert` of its first dimension, kept as size 1.

        BF16 and E8M0 become f32. Other 8-bit types come as raw bytes.
        """
        self.check()
        shape = self.shape if expert is None else (1, *self.shape[1:])
        nbytes = self.nbytes if expert is None else self.nbytes // self.shape[0]
        raw = self.file.read(self.offset + (expert or 0) * nbytes, nbytes).view(_DTYPES[self.dtype])
        self.file.check_unchanged()
        if self.dtype == "BF16":  # the upper half of an f32
            raw = np.left_shift(raw, 16, dtype=np.uint32).view(np.float32)
        elif self.dtype == "F8_E8M0":  # a power of two
            raw = np.ldexp(np.float32(1), raw.astype(np.int32) - 127)
        return raw.reshape(shape)


class _Source(Protocol):
    """A source gives one of a model's tensors, whichever entries hold it."""

    @property
    def entry(self) -> _Entry:
        """Return the entry to name in a message."""

    def checked_shape(self) -> tuple[int, ...]:
        """Return the shape that `read` gives, or refuse entries that do not fit together."""

    def read(self, expert: int | None) -> Values:
        """Return the whole tensor as f32, or one `expert` of a stack, as a stack of one."""


@dataclass(frozen=True)
class _Floats:
    entry: _Entry

    def checked_shape(self) -> tuple[int, ...]:
        """Return the shape, or refuse a type that is not a float.

        DeepSeek's table from token ids to expert ids (`tid2eid`) may hold integers.
        """
        is_ids = self.entry.dtype in _INTEGERS and self.entry.name.endswith(".tid2eid")
        if self.entry.dtype not in (*_FLOATS, "F8_E8M0") and not is_ids:
            raise self.entry.unreadable()
        self.entry.check()
        return self.entry.shape

    def read(self, expert: int | None) -> Values:
        """Return the whole tensor as f32, or one `expert` of a stack, as a stack of one."""
        return self.entry.read(expert).astype(np.float32, copy=False)


@dataclass(frozen=True)
class _Fp8:
    entry: _Entry
    scales: _Entry

    def checked_shape(self) -> tuple[int, ...]:
        """Return the shape, after checking that each square block of values has one scale."""
        shape = self.entry.shape
        blocks = *shape[:-2], *(math.ceil(size / FP8_BLOCK) for size in shape[-2:])
        if len(shape) < 2 or _Floats(self.scales).checked_shape() != blocks:
            raise _misshapen(self.scales)
        self.entry.check()
        return shape

    def read(self, expert: int | None) -> Values:
        """Dequantise the whole tensor, or one `expert` of a stack, by each block's scale."""
        values = _E4M3[self.entry.read(expert)]
        scales = _Floats(self.scales).read(expert)
        rows, columns = (np.arange(size) // FP8_BLOCK for size in values.shape[-2:])
        return np.asarray(values * scales[..., rows, :][..., columns])


@dataclass(frozen=True)
class _Mxfp4:
    """gpt-oss stores [experts, outputs, blocks, 16] bytes of two values, and a power a block."""

    entry: _Entry
    scales: _Entry

    def checked_shape(self) -> tuple[int, ...]:
        """Return the unpacked [experts, inputs, outputs], after checking the stored shapes.

        A block is 32 four-bit values in 16 bytes, and has one scale.
        """
        for entry in self.entry, self.scales:
            entry.check()
            if entry.dtype != "U8":
                raise entry.unreadable()
        if len(self.scales.shape) != 3 or self.entry.shape != (*self.scales.shape, 16):
            raise _misshapen(self.entry)
        experts, outputs, blocks = self.scales.shape
        return experts, 32 * blocks, outputs

    def read(self, expert: int | None) -> Values:
        """Dequantise all experts, or only `expert`, to [experts, inputs, outputs].

        A byte holds two E2M1 values, low half first. A block's scale is an exponent biased by 127.
        """
        pairs = self.entry.read(expert)
        powers = self.scales.read(expert).astype(np.int32) - 127
        values = np.ldexp(_E2M1[np.stack([pairs & 15, pairs >> 4], -1)], powers[..., None, None])
        return np.asarray(values.reshape(*pairs.shape[:2], -1).swapaxes(1, 2))


@dataclass(frozen=True)
class _Fp4:
    """DeepSeek stores an expert as [outputs, inputs / 2] bytes, and a scale for 32 values."""

    entry: _Entry
    scales: _Entry

    def checked_shape(self) -> tuple[int, ...]:
        """Return the unpacked shape, after checking that each 16 bytes (32 values) have a scale."""
        self.entry.check()
        *rows, blocks = _Floats(self.scales).checked_shape() or (0,)
        if self.entry.shape != (*rows, 16 * blocks):
            raise _misshapen(self.scales)
        return *rows, 32 * blocks

    def read(self, expert: int | None) -> Values:
        """Dequantise the whole tensor, or one `expert` of a stack.

        A byte holds two E2M1 values, low half first, and each 32 values share a scale.
        """
        pairs = self.entry.read(expert)
        scales = _Floats(self.scales).read(expert)
        values = _E2M1[np.stack([pairs & 15, pairs >> 4], -1)].reshape(*scales.shape, 32)
        return np.asarray((values * scales[..., None]).reshape(*scales.shape[:-1], -1))


@dataclass(frozen=True)
class _SideBySide:
    """This source joins several matrices' columns into one matrix."""

    matrices: list[_Source]

    @property
    def entry(self) -> _Entry:
        """Return the file entry of the first of the joined matrices, to stand for them all."""
        return self.matrices[0].entry

    def checked_shape(self) -> tuple[int, ...]:
        """Return the shape of the matrices joined by columns, or refuse unequal numbers of rows."""
        shapes = [matrix.checked_shape() for matrix in self.matrices]
        if len({shape[:-1] for shape in shapes}) > 1 or len(shapes[0]) != 2:
            raise _misshapen(self.entry)
        return shapes[0][0], sum(shape[1] for shape in shapes)

    def read(self, expert: int | None) -> Values:
        """Return the matrices side by side. Of stacked experts, `expert` picks one."""
        return np.hstack([matrix.read(expert) for matrix in self.matrices])


class Safetensors:
    """This reads a folder's tensors, named without `.weight` or a vision model's extra level."""

    def __init__(self, folder: Path) -> None:
        """Read the files' headers, and pair each quantised tensor with its scales.

        `entries` says where each stored tensor lies, and `_sources` reads each as f32. Both are
        keyed by names without `.weight`, such as `model.layers.0.self_attn.q_proj`.
        """
        self._folder = folder
        self.entries = entries = {
            _plain_name(entry.name): entry
            for path in weight_files(folder)
            for entry in _read_table(path)
        }
        self._sources: dict[str, _Source] = {}
        for name, entry in entries.items():
            stem = name.removesuffix("_blocks")
            scales = entries.get(f"{name}.weight_scale_inv") or entries.get(f"{name}.scale")
            if entry.dtype == "F8_E4M3" and scales:
                self._sources[name] = _Fp8(entry, scales)
            elif entry.dtype == "I8" and scales:
                self._sources[name] = _Fp4(entry, scales)
            elif stem != name and (scales := entries.get(f"{stem}_scales")):
                self._sources[stem] = _Mxfp4(entry, scales)
            else:
                self._sources[name] = _Floats(entry)

    def integers(self, source: str) -> tuple[int, ...]:
        """Return the values of the integer tensor named `source`."""
        return tuple(self._find(source)[0].entry.read().tolist())

    def rows(self, source: str) -> int:
        """Return how many rows the table named `source` has, over all its shards."""
        return sum(part.entry.shape[0] for part in self._find(source + ".shard_{}", source))

    def check(self, spec: TensorSpec) -> None:
        """Raise if the tensor is missing or misshapen. This reads none of it.

        A `source` with {} in it names numbered parts, such as experts, whose sizes must add up.
        """
        spec, parts = self._resolve(spec)
        total = 0
        for part in parts:
            stand_in = np.broadcast_to(np.float32(0), part.checked_shape())  # takes no memory
            try:
                shape = spec.rearrange(stand_in).shape
            except (ValueError, IndexError):
                raise _misshapen(part.entry) from None
            if shape[-1:] != spec.shape[-1:] or ("{}" not in spec.source and shape != spec.shape):
                raise _misshapen(part.entry)
            total += math.prod(shape)
        if total != math.prod(spec.shape):
            raise _misshapen(parts[-1].entry)

    def values(self, spec: TensorSpec) -> Iterator[Values]:
        """Yield a tensor's values as f32 in GGUF's layout, one stored part or expert at a time.

        The spec must have passed `check`.
        """
        spec, parts = self._resolve(spec)
        is_stack = is_expert_matrix(spec.name) and "{}" not in spec.source
        for part in parts:
            for expert in range(spec.shape[0]) if is_stack else [None]:
                yield np.ascontiguousarray(spec.rearrange(part.read(expert)))

    def _resolve(self, spec: TensorSpec) -> tuple[TensorSpec, list[_Source]]:
        """Return the spec for the layout that this checkpoint has, and the parts that it names.

        `spec.otherwise` is another layout, such as experts in one stack and not one by one. The
        matrices named in `spec.beside` join the source's columns, as one part.
        """
        if spec.otherwise and spec.otherwise.source in self._sources:
            spec = spec.otherwise
        if spec.beside:
            return spec, [_SideBySide([self._find(x)[0] for x in (spec.source, *spec.beside)])]
        return spec, self._find(spec.source)

    def _find(self, *sources: str) -> list[_Source]:
        """Return the stored tensors for the first of the names `sources` that the checkpoint has.

        A name with {} in it stands for all the tensors that are numbered so, from 0.
        """
        for source in sources:
            names = map(source.format, itertools.count()) if "{}" in source else [source]
            if found := list(itertools.takewhile(self._sources.__contains__, names)):
                return [self._sources[name] for name in found]
        raise InputError(f"{self._folder} lacks the tensor {sources[0].format(0)}.")


def tensor_names(folder: Path) -> list[str]:
    """Return the tensors' names, from the index if there is one, as that is fetched first."""
    if (index := folder / "model.safetensors.index.json").exists():
        names = list(read_json(index).get("weight_map") or ())
    else:
        here = filter(Path.exists, weight_files(folder))
        names = [entry.name for path in here for entry in _read_table(path)]
    return list(map(_plain_name, names))


def _plain_name(name: str) -> str:
    """Return a stored tensor's name as families spell it: no `.weight`, and standard prefixes."""
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _misshapen(entry: _Entry) -> InputError:
    return InputError(
        f"{entry.path}: {entry.name} has the shape {list(entry.shape)}, which does not fit "
        "config.json."
    )


def _read_table(path: Path) -> list[_Entry]:
    """Return the entries in a safetensors file's header."""
    if not path.is_file():
        raise NotFoundError(f"{path} is missing. Evener reads safetensors and GGUF weights only.")
    try:
        file = OpenFile(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    # The file holds the JSON header's length in 8 bytes, that header, and then the tensors.
    start = 8 + int.from_bytes(os.pread(file.descriptor, 8, 0), "little")
    if start > file.nbytes:
        raise truncated(path, file.nbytes, start)
    text = file.read(8, min(start - 8, _MAX_HEADER_BYTES)).tobytes()
    try:
        entries = []
        for name, entry in json.loads(text).items():
            if name != "__metadata__":
                first, end = entry["data_offsets"]
                shape = tuple(map(int, entry["shape"]))
                entries.append(
                    _Entry(name, file, str(entry["dtype"]), shape, start + first, end - first)
                )
        needed = max(entry.offset + entry.nbytes for entry in entries)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{path} has a damaged safetensors header. Download it again.") from None
    if needed > file.nbytes:
        raise truncated(path, file.nbytes, needed)
    return entries
