"""Move the bytes of conversations between slots, the host's memory and the disk.

What each KV handle holds, and at which position its recurrent state is, stands in the `KvLedger`
alone. A sliding window forgets as recurrent state does, and so counts as recurrent state here.
"""

import itertools
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field

from evener.models.cache_spec import IndexCache, TokenCache, rows_for
from evener.pipeline.step import Copy, Load, Resize, Row, Save
from worker_svc.backends.interface import Backend, Bytes, Model, SlotCache
from worker_svc.kv.disk_cache import TOKENS_FILE, DiskCache, Manifest
from worker_svc.kv.token_history import TokenHistory

Snapshot = dict[str, Bytes]  # by cache; on the host, and never written again, so handles share them


@dataclass
class _HostData:
    snapshots: dict[int, Snapshot] = field(default_factory=dict)  # by position
    swapped_out: dict[str, Bytes] = field(default_factory=dict)  # token caches, unless it is a slot
    failure: str = ""  # why what it holds is invalid, if it is


class KVStore:
    def __init__(
        self,
        models: Sequence[tuple[Model, Backend]],  # the stage's layers, and any draft layer
        history: TokenHistory,
        slots: int,
    ) -> None:
        self._backends = [backend for _, backend in models]
        self._slots = slots
        # Both by the name of the cache's files on disk.
        self._token_caches: dict[str, tuple[SlotCache, TokenCache | IndexCache]] = {
            TOKENS_FILE: (history, TokenCache(1, 1))
        }
        self._states: dict[str, SlotCache] = {}
        for model, backend in models:
            for key, spec in model.caches.items():
                name = f"{key.layer}.{key.name}"
                if isinstance(spec, TokenCache | IndexCache):
                    self._token_caches[name] = backend.caches[key], spec
                else:
                    self._states[name] = backend.caches[key]
        self._host_data = {slot: _HostData() for slot in range(slots)}

    @property
    def is_recurrent(self) -> bool:
        return bool(self._states)

    def accept(self, slot: int, tokens: range | None) -> None:
        """Move the slot's recurrent state on by these tokens of its last row, if there are any."""
        if tokens and self._states:
            for backend in self._backends:
                backend.accept(slot, tokens)

    def begin(self, row: Row, accepted: range | None) -> None:
        """Take the slot's recurrent state to the row's position, as the ledger has said to."""
        host = self._host_data[row.slot]
        if not row.position:
            self._clear_failure(row.slot)
            host.snapshots = {}
            for state in self._states.values():
                state.zero(row.slot)
        elif accepted is None:
            for name, state in self._states.items():
                state.write(row.slot, host.snapshots[row.position][name])
        elif accepted:
            self.accept(row.slot, accepted)

    def end(self, row: Row) -> None:
        """Keep only the snapshots that the row names, which may include a new one at its end."""
        host = self._host_data[row.slot]
        # Those that go are released before a new one is read, as the plan assumes.
        earlier = (at for at in row.snapshots if at <= row.position and at in host.snapshots)
        host.snapshots = {at: host.snapshots[at] for at in earlier}
        host.snapshots = {at: self._snapshot(row.slot, at) for at in row.snapshots}

    def copy(self, copy: Copy) -> Iterator[None]:
        """Copy a prefix, and yield after each cache so that a long copy can be overtaken."""
        if copy.target < self._slots:
            self._empty(copy.target)
        source = self._host_data[copy.source]
        snapshots = {at: kept for at, kept in source.snapshots.items() if at < copy.tokens}
        snapshots[copy.tokens] = self._snapshot(copy.source, copy.tokens)
        target = self._host_data[copy.target] = _HostData(snapshots, failure=source.failure)

        for name, (cache, spec) in self._token_caches.items():
            rows = rows_for(spec, copy.tokens)
            if max(copy.source, copy.target) < self._slots:
                cache.copy(copy.source, copy.target, rows)
            elif copy.source < self._slots:
                target.swapped_out[name] = cache.read(copy.source, rows)
            elif copy.target < self._slots:
                cache.write(copy.target, source.swapped_out[name][:rows])
            else:
                target.swapped_out[name] = source.swapped_out[name][:rows].copy()
            yield

    def resize(self, resize: Resize) -> None:
        if not resize.tokens:
            self._empty(resize.slot)
        for backend in self._backends:
            backend.resize(resize.slot, resize.tokens)

    def save(self, save: Save, disk: DiskCache) -> Iterator[None]:
        """Write those of a conversation's files that the disk lacks, and yield after each."""
        host = self._host_data[save.handle]
        if host.failure:
            return
        tokens = self._rows(save.handle, TOKENS_FILE, range(save.tokens))
        snapshots = {at: self._snapshot(save.handle, at) for at in (*save.snapshots, save.tokens)}
        manifest = disk.add(save, tokens, self.is_recurrent)
        for (part, block), name in itertools.product(manifest.block_ranges(), self._token_caches):
            if not disk.has(part, name):
                disk.write(part, name, self._rows(save.handle, name, block))
                yield
        for (position, part), name in itertools.product(manifest.states.items(), self._states):
            if not disk.has(part, name):
                disk.write(part, name, snapshots[position][name])
                yield

    def load(self, load: Load, disk: DiskCache | None) -> Generator[None, None, int]:
        """Fill a slot from what can be read, and return the last position that it can resume at."""
        self._empty(load.slot)
        host = self._host_data[load.slot]
        if not (disk and (manifest := disk.manifest(load.name))):
            return 0
        tokens = yield from self._load_rows(load, disk, manifest)
        if not self._states:
            return tokens
        for position in sorted(at for at in {*load.snapshots, load.tokens} if at <= tokens):
            snapshot = {}
            for name, state in self._states.items():
                part = manifest.states.get(position)
                data = disk.read(part, name, 1, state.row_bytes) if part else None
                if data is None:
                    return max(host.snapshots, default=0)
                snapshot[name] = data
                yield
            host.snapshots[position] = snapshot
        return max(host.snapshots, default=0)

    def free(self, handle: int) -> None:
        del self._host_data[handle]

    def failure(self, slot: int) -> str:
        return self._host_data[slot].failure

    def mark_failed(self, slot: int, failure: str) -> None:
        """Mark all of the slot as invalid. Its copies inherit that, and it is never saved."""
        self._host_data[slot].failure = failure

    def _rows(self, handle: int, name: str, tokens: range) -> Bytes:
        """Return one cache's rows for these tokens, from a slot or from the host's memory."""
        cache, spec = self._token_caches[name]
        start = rows_for(spec, tokens.start)
        end = rows_for(spec, tokens.stop)
        if handle < self._slots:
            return cache.read(handle, end - start, start)
        return self._host_data[handle].swapped_out[name][start:end]

    def _load_rows(
        self, load: Load, disk: DiskCache, manifest: Manifest
    ) -> Generator[None, None, int]:
        """Read the token caches up to the first damaged block, and return the tokens read."""
        for part, block in manifest.block_ranges():
            if block.start >= load.tokens:
                break
            for name, (cache, spec) in self._token_caches.items():
                start = rows_for(spec, block.start)
                end = rows_for(spec, block.stop)
                if (rows := disk.read(part, name, end - start, cache.row_bytes)) is None:
                    return block.start
                cache.write(load.slot, rows[: rows_for(spec, load.tokens) - start], start)
                yield
        return min(load.tokens, manifest.tokens)

    def _empty(self, slot: int) -> None:
        self._clear_failure(slot)
        self._host_data[slot] = _HostData()

    def _clear_failure(self, slot: int) -> None:
        """Zero a failed slot's caches, since no mask hides a NaN from the next conversation."""
        if self._host_data[slot].failure:
            for cache, _ in self._token_caches.values():
                cache.zero(slot)
            self._host_data[slot].failure = ""

    def _snapshot(self, handle: int, position: int) -> Snapshot:
        """Return the snapshot at this position. If none is kept, the live state must be there."""
        snapshots = self._host_data[handle].snapshots
        if position in snapshots:
            return snapshots[position]
        return {name: state.read(handle, 1) for name, state in self._states.items()}
