"""Store conversations on disk, in a form that does not depend on the split.

    NAME.json                 a conversation's manifest, which lists its parts
    rows-DIGEST/LAYER.CACHE   a part: one cache's rows for a block of tokens
    state-DIGEST/LAYER.CACHE  a part: one cache's recurrent state at a position

A part is named by a digest of the model's identity, the salt, and all tokens up to its end. So
turns and conversations share what they have in common, and each stage adds its own layers' files.
Every file ends in a CRC-32 of its name and contents. Nothing is flushed: after a power cut that
check fails.
"""

import contextlib
import hashlib
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import structlog
from pydantic import BaseModel, ValidationError

from evener.pipeline.step import MAX_STORED, Save, Stored
from worker_svc.backends.interface import Bytes
from worker_svc.kv.files import Files

FORMAT_VERSION = 1
BLOCK_TOKENS = 4096
TOKENS_FILE = "tokens"  # in each block: its token ids

_MANIFEST = ".json"
_TOKEN_BYTES = 4
_CHECKSUM_BYTES = 4

log = structlog.get_logger()


class Manifest(BaseModel, frozen=True):
    identity: str
    tokens: int
    snapshots: tuple[int, ...]
    blocks: tuple[str, ...]  # parts, each of BLOCK_TOKENS but for the last
    states: dict[int, str]  # parts, by position
    # The first release to store conversations wrote none of the rest.
    salt: str = ""
    message_ends: tuple[int, ...] = ()
    model: str = ""
    run_id: str = ""

    @property
    def parts(self) -> set[str]:
        """Return the names of the folders that hold this conversation's KV blocks and states."""
        return {*self.blocks, *self.states.values()}

    def block_ranges(self) -> Iterator[tuple[str, range]]:
        """Yield the folder name of each block of the KV cache, and the token positions in it."""
        for index, part in enumerate(self.blocks):
            yield part, range(index * BLOCK_TOKENS, min((index + 1) * BLOCK_TOKENS, self.tokens))


@dataclass(frozen=True)
class Owner:
    """A stored conversation belongs to one run of one server."""

    identity: str  # a digest of all that the caches' bytes depend on
    model: str  # as the server names it
    run_id: str


class DiskCache:
    def __init__(
        self,
        files: Files,
        owner: Owner,
        budget_bytes: int,
        is_running: Callable[[str], bool] = lambda run_id: False,
    ) -> None:
        """`owner` is this server's run, and `budget_bytes` limits the size of its model's files.

        `is_running` takes the run id of another server that shares the files, and tells whether
        that server is up.
        """
        self._files = files
        self._owner = owner
        self._budget_bytes = budget_bytes
        self._is_running = is_running

    def conversations(self) -> list[Stored]:
        """Return this server's stored conversations, least recently used first.

        One whose token ids cannot all be read back is left out.
        """
        found = []
        own = [(entry, each) for entry, each in self.manifests().items() if self._is_own(each)]
        for entry, each in own[-MAX_STORED:]:
            blocks = [
                self.read(part, TOKENS_FILE, len(positions), _TOKEN_BYTES)
                for part, positions in each.block_ranges()
            ]
            tokens = b"".join(block.tobytes() for block in blocks if block is not None)
            if len(tokens) == _TOKEN_BYTES * each.tokens:
                name = entry.removesuffix(_MANIFEST)
                found.append(Stored(name, tokens, each.snapshots, each.salt, each.message_ends))
        return found

    def add(self, save: Save, tokens: Bytes, is_recurrent: bool) -> Manifest:
        """Write and return a conversation's manifest, which names the folders for its caches.

        `tokens` holds a row of bytes for each token id. A folder is named by a digest of all tokens
        up to its end, so conversations share their common prefix. With `is_recurrent`, each
        snapshot and the end also get a folder for the state. The caller writes the folders
        afterwards, and the manifest keeps `sweep` from deleting them.
        """
        block_ends = [*range(BLOCK_TOKENS, len(tokens), BLOCK_TOKENS), len(tokens)]
        positions = [*save.snapshots, len(tokens)] if is_recurrent else []
        so_far = hashlib.sha256(f"{self._owner.identity}{save.salt:32}".encode())
        digests = {}
        start = 0
        for end in sorted({*block_ends, *positions}):
            so_far.update(tokens[start:end].data)
            digests[end] = so_far.hexdigest()[:32]
            start = end
        manifest = Manifest(
            tokens=len(tokens),
            snapshots=save.snapshots,
            blocks=tuple(f"rows-{digests[end]}" for end in block_ends),
            states={at: f"state-{digests[at]}" for at in positions},
            salt=save.salt,
            message_ends=save.message_ends,
            **vars(self._owner),
        )
        self._write(save.name + _MANIFEST, manifest.model_dump_json().encode())
        return manifest

    def adopt(self, entry: str, manifest: Manifest) -> None:
        """Rewrite the manifest in the file `entry` as this server's, unless its owner is up."""
        if not (self._is_own(manifest) or self._is_in_use_elsewhere(manifest)):
            adopted = manifest.model_copy(update=vars(self._owner))
            self._write(entry, adopted.model_dump_json().encode())

    def manifest(self, name: str) -> Manifest | None:
        """Return the manifest of the conversation saved as `name`, if this server owns one."""
        manifest = self._manifest(name + _MANIFEST)
        return manifest if manifest and self._is_own(manifest) else None

    def manifests(self) -> dict[str, Manifest]:
        """Return every server's manifests by their file names, least recently used first."""
        entries = (entry for entry in self._files.entries() if entry.endswith(_MANIFEST))
        return {entry: found for entry in entries if (found := self._manifest(entry))}

    def has(self, part: str, cache: str) -> bool:
        """Return whether the folder `part`, of one KV block or state, has this cache's file."""
        return self._files.has(f"{part}/{cache}")

    def write(self, part: str, cache: str, rows: Bytes) -> None:
        """Store one cache's rows as a file in the folder `part`, of one KV block or state."""
        self._write(f"{part}/{cache}", np.ascontiguousarray(rows).reshape(-1).data)

    def read(self, part: str, cache: str, rows: int, row_bytes: int) -> Bytes | None:
        """Return one cache's file in the folder `part` as [rows, row_bytes], if it is intact."""
        data = self._read(f"{part}/{cache}", rows * row_bytes)
        return None if data is None else data.reshape(rows, row_bytes)

    def forget(self, name: str) -> None:
        """Delete a conversation's manifest. The next `sweep` deletes the data that only it used."""
        self._files.delete(name + _MANIFEST)

    def sweep(self) -> Iterator[None]:
        """Delete all but this model's latest conversations that fit the budget, yielding often.

        Those of other models, and those of other servers that are running, are spared.
        """
        entries = self._files.entries()  # first, so that what other stages add is spared
        spared: set[str] = set()
        sizes: dict[str, int] = {}  # of the parts that count against the budget
        count = 0
        for entry, manifest in reversed(self.manifests().items()):
            if manifest.model not in ("", self._owner.model) or self._is_in_use_elsewhere(manifest):
                spared |= {entry, *manifest.parts}
                continue
            more = {}
            for part in manifest.parts - sizes.keys():
                more[part] = self._files.size_bytes(part)
                yield
            if count < MAX_STORED and sum((sizes | more).values()) <= self._budget_bytes:
                spared |= {entry, *manifest.parts}
                sizes |= more
                count += 1
        for entry in entries:
            if entry not in spared:
                self._files.delete(entry)
                yield

    def _is_own(self, manifest: Manifest) -> bool:
        """Return whether a stored conversation is of this model, and of this run of the server."""
        return Owner(manifest.identity, manifest.model, manifest.run_id) == self._owner

    def _is_in_use_elsewhere(self, manifest: Manifest) -> bool:
        """Return whether a stored conversation belongs to another server that is still running."""
        return manifest.run_id != self._owner.run_id and self._is_running(manifest.run_id)

    def _manifest(self, entry: str) -> Manifest | None:
        """Parse the manifest in the file `entry`, or return None if it is missing or invalid."""
        data = self._read(entry)
        with contextlib.suppress(ValidationError):
            return None if data is None else Manifest.model_validate_json(data.tobytes())
        return None

    def _write(self, name: str, data: bytes | memoryview) -> None:
        self._files.write(name, [data, _checksum(name, data)])

    def _read(self, name: str, nbytes: int | None = None) -> Bytes | None:
        """Return a file's contents without their checksum, or None if it is missing or unusable.

        A file that is damaged, or does not hold `nbytes` if that is given, is deleted, so that the
        next save writes it again.
        """
        if (sealed := self._files.read(name)) is None:
            return None
        data, checksum = np.split(sealed, [-_CHECKSUM_BYTES])
        if checksum.tobytes() == _checksum(name, data.data) and nbytes in (None, len(data)):
            return data
        log.warning("dropping a file of the disk cache that is damaged or outdated", name=name)
        self._files.delete(name)
        return None


def layer_of(name: str) -> int | None:
    """Return the layer of a file named FOLDER/LAYER.CACHE, or None for a manifest or token ids."""
    layer = name.partition("/")[2].partition(".")[0]
    return int(layer) if layer.isdecimal() else None


def _checksum(name: str, data: bytes | memoryview) -> bytes:
    return zlib.crc32(data, zlib.crc32(name.encode())).to_bytes(_CHECKSUM_BYTES, "little")
