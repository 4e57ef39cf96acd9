"""Tell checkpoints apart: cheaply for two hosts, and by every byte for stored conversations.

A fingerprint catches mistakes, such as a fine-tune or an older upload under the same name, and not
forgeries. Stored conversations of the first release are known by its `structure` and `weights`, so
those two must be computed as they are.
"""

import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import structlog
from filelock import FileLock

from evener.checkpoint.disk_cache import cache_dir
from evener.checkpoint.gguf_file import HEAD_SUFFIX, read_header
from evener.checkpoint.hf import Folder, weight_files
from evener.checkpoint.locate import display_name, locate
from evener.checkpoint.safetensors import Safetensors
from evener.errors import InputError
from evener.models.config import Config

_SAMPLED_BYTES = 2**25
_MAX_TENSORS = 4096  # each costs a seek
_LATER_EXPERT = re.compile(r"\.experts\.[1-9]")

# The settings that a folder's `structure` is made of. Later ones count in its `config` only.
_STRUCTURE_KEYS = """
    block_count embedding_length vocab_size context_length embedding_scale residual_scale
    logit_scale final_logit_softcapping feed_forward_length expert_count expert_used_count
    expert_gating_func hyper_connection.count attention.layer_norm_rms_epsilon attention.head_count
    attention.head_count_kv attention.key_length attention.key_length_swa attention.scale
    attention.sliding_window attention.sliding_window_pattern attention.recurrent_layers
    attention.compress_ratios rope.dimension_count rope.dimension_count_swa rope.freq_base
    rope.freq_base_swa rope.scaling.type rope.scaling.factor rope.scaling.original_context_length
    rope.scaling.yarn_attn_factor rope.scaling.yarn_beta_fast rope.scaling.yarn_beta_slow
    rope.scaling.yarn_truncate rope.scaling.yarn_log_multiplier ple.layers ple.layer_multipliers
    ple.head_offsets ple.head_vocab_sizes
"""
# These are in it too, as 0 for a family without such a part.
_ZERO_UNLESS_STATED = """
    attention.kv_lora_rank attention.q_lora_rank attention.key_length_mla attention.value_length_mla
    attention.indexer.head_count attention.indexer.key_length attention.indexer.top_k
    expert_shared_feed_forward_length expert_shared_count expert_group_count expert_group_used_count
    ssm.conv_kernel ssm.group_count ssm.state_size ssm.time_step_rank ssm.inner_size
    hyper_connection.low_rank embedding_length_per_layer_input ple.ngram_size ple.conv_kernel
    ple.eos_token_id ple.rows
"""

log = structlog.get_logger()


@dataclass(frozen=True)
class Fingerprint:
    structure: str  # of the model's settings, and its tensors' names and shapes
    weights: str  # of a sample of each tensor; empty where the weights are not at hand
    config: str  # of the settings that GGUF has no keys for, such as llama3's rope factor

    def difference(self, other: "Fingerprint") -> str:
        """Say what tells the two checkpoints apart, or return "" if nothing does."""
        if self.structure != other.structure:
            return f"other settings or tensors ({self.structure}, not {other.structure})"
        if self.config != other.config:
            return f"other settings in its config.json ({self.config}, not {other.config})"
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
    """Return digests of a model's settings, tensor shapes and sampled weights, however sharded.

    With `fetch`, a hub model's weights are downloaded. Without it, the digest of the weights is
    empty unless they are already here.
    """
    path = locate(model, weights=fetch)
    stored: dict[str, _Stored] = {}
    config = ""
    if path.is_file():
        header = read_header(path)
        prefix = f"{header.metadata.get('general.architecture')}."
        settings = {key: value for key, value in header.metadata.items() if key.startswith(prefix)}
        shapes = [(t.name, t.shape, t.format.id) for t in header.tensors.values()]
        if path.suffix != HEAD_SUFFIX:
            stored.update(header.tensors)
    else:
        folder = Folder(path, display_name(model))
        settings = _structural_settings(folder.config)
        config = hashlib.sha256(folder.config.model_dump_json().encode()).hexdigest()[:16]
        shapes = [(t.name, t.shape, t.format.id) for t in folder.tensors("none").values()]
        if fetch or all(file.exists() for file in weight_files(path)):
            stored.update(Safetensors(path).entries)
    structure = hashlib.sha256(repr((sorted(settings.items()), sorted(shapes))).encode())
    try:
        weights = _of_weights(stored) if stored else ""
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    return Fingerprint(structure.hexdigest()[:16], weights, config)


def _structural_settings(config: Config) -> dict[str, Any]:
    """Return the settings of a safetensors model that `Fingerprint.structure` hashes, by GGUF key.

    The keys and defaults are fixed as in the first release, since stored conversations are matched
    by that hash.
    """
    prefix = f"{config.architecture}."
    stated = {key.removeprefix(prefix): value for key, value in config.to_gguf().items()}
    unstated = dict.fromkeys(_ZERO_UNLESS_STATED.split(), 0) | {
        "expert_feed_forward_length": stated.get("feed_forward_length"),
        "expert_weights_norm": True,
        "expert_weights_scale": 1.0,
        "full_attention_interval": 4,
    }
    keys = {*_STRUCTURE_KEYS.split(), *unstated}
    return {prefix + key: value for key, value in (unstated | stated).items() if key in keys}


def published_files(model: str) -> list[Path]:
    """Return the files that hold the model's settings and weights."""
    path = locate(model, weights=True)
    if path.is_file():
        return sorted({path, *(tensor.path for tensor in read_header(path).tensors.values())})
    return [path / "config.json", *sorted(weight_files(path))]


def file_stamps(model: str) -> list[tuple[int, int]]:
    """Return the size and the time of writing of each published file."""
    return [(each.st_size, each.st_mtime_ns) for each in map(os.stat, published_files(model))]


def content_digest(model: str) -> str:
    """Return a digest of every byte of the model. A file is read only once after each change."""
    return hashlib.sha256("".join(map(_file_digest, published_files(model))).encode()).hexdigest()


def _file_digest(path: Path) -> str:
    """Return a file's SHA-256, from a receipt in the cache if the file has not changed."""
    name = hashlib.sha256(bytes(path.resolve())).hexdigest()[:32]
    receipt = cache_dir() / "digests" / "v1" / name
    receipt.parent.mkdir(parents=True, exist_ok=True)
    # A host's workers start together, and only one of them need read the file.
    with FileLock(receipt.with_suffix(".lock")), path.open("rb") as file:
        status = os.fstat(file.fileno())
        stamp = f"{status.st_ino} {status.st_size} {status.st_ctime_ns}".encode()
        with contextlib.suppress(FileNotFoundError):
            digest, _, stamped = receipt.read_bytes().partition(b" ")
            # A receipt from the same tick of the clock cannot vouch for the rest of that tick.
            if stamped == stamp and receipt.stat().st_mtime_ns > status.st_ctime_ns:
                return digest.decode()
        log.info("reading a model's file once, to tie the disk cache to it", path=str(path))
        digest = hashlib.file_digest(file, "sha256").hexdigest().encode()
        receipt.write_bytes(digest + b" " + stamp)  # one that is cut short matches no stamp
        return digest.decode()


def _of_weights(stored: Mapping[str, _Stored]) -> str:
    """Return a digest of a sample of bytes from the middle of each tensor.

    Each tensor costs a seek, so where there are very many, only each layer's first expert counts.
    """
    names = sorted(stored)
    if len(names) > _MAX_TENSORS:
        names = [name for name in names if not _LATER_EXPERT.search(name)]
    windows = []
    for tensor in map(stored.__getitem__, names):
        size = min(tensor.nbytes, _SAMPLED_BYTES // len(names))
        windows.append((tensor.path, tensor.offset + (tensor.nbytes - size) // 2, size))
    changed_ns = max(path.stat().st_ctime_ns for path in {path for path, _, _ in windows})
    return _digest(tuple(windows), changed_ns)


@functools.lru_cache(maxsize=1)
def _digest(windows: tuple[tuple[Path, int, int], ...], changed_ns: int) -> str:
    """Hash the byte ranges in `windows`, which are each a path, an offset and a size.

    `changed_ns` is when the files last changed. It serves only to expire the cached result, which
    spares a recovery from reading the disk.
    """
    digest = hashlib.sha256()
    for path, offset, size in windows:
        with path.open("rb", buffering=0) as file:
            digest.update(os.pread(file.fileno(), size, offset))
    return digest.hexdigest()[:16]
