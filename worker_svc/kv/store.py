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
        # By KV handle: the slots, and later any conversations that are swapped out to the host.
        self._host_data = {slot: _HostData() for slot in range(slots)}

    @property
    def is_recurrent(self) -> bool:
        return bool(self._states)

    def accept(self, slot: int, tokens: range | None) -> None:
        """Advance the slot's recurrent state over the tokens that its last step accepted.

        A row with drafts leaves that state as it was. `tokens` are indices into that row, and None
        or an empty range changes nothing.
        """
        if tokens and self._states:
            for backend in self._backends:
                backend.accept(slot, tokens)

    def begin(self, row: Row, accepted: range | None) -> None:
        """Bring the slot's recurrent state to the row's position, before the row is computed.

        At position 0 the state is zeroed. Otherwise it advances over `accepted`, which are indices
        into the slot's previous row, or is restored from a snapshot if `accepted` is None.
        """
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
        """After a row is computed, keep snapshots of recurrent state only at `row.snapshots`.

        One of these positions may be the row's end, whose state is then copied to the host.
        """
        host = self._host_data[row.slot]
        # Those that go are released before a new one is read, as the plan assumes.
        earlier = (at for at in row.snapshots if at <= row.position and at in host.snapshots)
        host.snapshots = {at: host.snapshots[at] for at in earlier}
        host.snapshots = {at: self._snapshot(row.slot, at) for at in row.snapshots}

    def copy(self, copy: Copy) -> Iterator[None]:
        """Copy a prefix's KV cache and recurrent state from one KV handle to another.

        A handle below the slot count is a slot, and any other is swapped out to the host's memory.
        This yields after each cache, so that other steps can overtake a long copy.
        """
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
        """Give a slot room for `resize.tokens` in the KV pool. 0 also drops its checkpoints."""
        if not resize.tokens:
            self._empty(resize.slot)
        for backend in self._backends:
            backend.resize(resize.slot, resize.tokens)

    def save(self, save: Save, disk: DiskCache) -> Iterator[None]:
        """Store a conversation's first `save.tokens` tokens in the disk cache, unless it failed.

        That writes a manifest, and a file for each cache and block of tokens or recurrent state.
        Only the files that the disk lacks are written, and this yields after each.
        """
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
        """Fill a slot with a prefix of a conversation on disk, and yield after each file.

        Return the position at which the slot can resume. That falls short if a file is missing or
        damaged, and for a recurrent model it is the last position whose state could be read.
        """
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
        """Drop a conversation that was swapped out to the host's memory."""
        del self._host_data[handle]

    def failure(self, slot: int) -> str:
        """Return why the slot's contents are invalid, or an empty string if they are valid."""
        return self._host_data[slot].failure

    def mark_failed(self, slot: int, failure: str) -> None:
        """Mark all of the slot as invalid. Its copies inherit that, and it is never saved."""
        self._host_data[slot].failure = failure

    def _rows(self, handle: int, name: str, tokens: range) -> Bytes:
        """Return the rows of the cache `name` for these token positions of a conversation.

        A `handle` below the slot count is a slot, and any other is swapped out to the host's
        memory.
        """
        cache, spec = self._token_caches[name]
        start = rows_for(spec, tokens.start)
        end = rows_for(spec, tokens.stop)
        if handle < self._slots:
            return cache.read(handle, end - start, start)
        return self._host_data[handle].swapped_out[name][start:end]

    def _load_rows(
        self, load: Load, disk: DiskCache, manifest: Manifest
    ) -> Generator[None, None, int]:
        """Read a stored prefix's per-token caches into its slot, and return how many tokens loaded.

        This yields after each file, and stops at the first block that is missing or damaged.
        """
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
        """Forget the slot's snapshots of recurrent state, and any failure."""
        self._clear_failure(slot)
        self._host_data[slot] = _HostData()

    def _clear_failure(self, slot: int) -> None:
        """If the slot is marked as failed, clear the mark and zero its per-token caches.

        They may hold a NaN, which no attention mask would hide from the next conversation.
        """
        if self._host_data[slot].failure:
            for cache, _ in self._token_caches.values():
                cache.zero(slot)
            self._host_data[slot].failure = ""

    def _snapshot(self, handle: int, position: int) -> Snapshot:
        """Return a conversation's recurrent state at `position`, as host bytes by cache name.

        If no snapshot is kept for that position, the state is read from the slot `handle`, which
        must be at that position now.
        """
        snapshots = self._host_data[handle].snapshots
        if position in snapshots:
            return snapshots[position]
        return {name: state.read(handle, 1) for name, state in self._states.items()}
