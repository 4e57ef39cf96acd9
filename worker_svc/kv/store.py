"""Moves conversations between places, and recurrent state between positions.

A token cache has a row for each token, so any prefix of it is valid. Recurrent state is valid at
one position only, and goes back to an earlier one from a snapshot. A row with drafts leaves that
state as it is, until the next row or copy shows how many of its tokens were accepted. A sliding
window forgets too, and so counts as recurrent state here.

`StepValidator` has refused whatever refers to something that is not held.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from evener.models.cache_spec import IndexCache, TokenCache, rows_for
from evener.pipeline.step import Copy, Row
from worker_svc.backends.interface import Backend, Bytes, Model, SlotCache
from worker_svc.kv.token_history import TokenHistory

Snapshot = list[Bytes]  # on the host, and never written again, so places share them


@dataclass
class _Place:
    snapshots: dict[int, Snapshot] = field(default_factory=dict)  # by position
    swapped_out: list[Bytes] = field(default_factory=list)  # its token caches, unless it is a slot
    # Of a slot: the position of its recurrent state, and those that drafts can move it on to.
    live: range = range(0)
    drafts_start: int = 0  # the position of the first pending update
    is_spoilt: bool = False


class KVStore:
    def __init__(
        self,
        models: Sequence[tuple[Model, Backend]],  # the stage's layers, and any draft layer
        history: TokenHistory,
        slots: int,
    ) -> None:
        self._backends, self._slots = [backend for _, backend in models], slots
        self._token_caches: list[tuple[SlotCache, TokenCache | IndexCache]] = [
            (history, TokenCache(1, 1))
        ]
        self._states: list[SlotCache] = []
        for model, backend in models:
            for key, spec in model.caches.items():
                if isinstance(spec, TokenCache | IndexCache):
                    self._token_caches.append((backend.caches[key], spec))
                else:
                    self._states.append(backend.caches[key])
        self._places = {slot: _Place() for slot in range(slots)}

    @property
    def is_recurrent(self) -> bool:
        return bool(self._states)

    def begin(self, row: Row) -> None:
        """Take the row's slot to its position."""
        place = self._places[row.slot]
        if row.position not in place.live or not row.position:
            self._clean(row.slot, row.position)
        if not row.position:
            for state in self._states:
                state.zero(row.slot)
        elif row.position in place.live:
            self._advance(row.slot, row.position)
        elif self._states:
            for state, data in zip(self._states, place.snapshots[row.position], strict=True):
                state.write(row.slot, data)

    def end(self, row: Row, has_drafts: bool) -> None:
        place = self._places[row.slot]
        place.live = range(row.position if has_drafts else row.end, row.end + 1)
        place.drafts_start = row.position
        place.snapshots = {at: kept for at, kept in place.snapshots.items() if at <= row.position}
        place.snapshots = {at: self._snapshot(row.slot, at) for at in row.snapshots}

    def copy(self, copy: Copy) -> Iterator[None]:
        """Yields after each cache, so that a long copy can be overtaken."""
        source = self._places[copy.source]
        snapshots = {at: kept for at, kept in source.snapshots.items() if at < copy.tokens}
        snapshots[copy.tokens] = self._snapshot(copy.source, copy.tokens)
        if copy.target < self._slots:
            self._clean(copy.target, 0)
        target = self._places[copy.target] = _Place(snapshots, is_spoilt=source.is_spoilt)

        for index, (cache, spec) in enumerate(self._token_caches):
            rows = rows_for(spec, copy.tokens)
            if max(copy.source, copy.target) < self._slots:
                cache.copy(copy.source, copy.target, rows)
            elif copy.source < self._slots:
                target.swapped_out.append(cache.read(copy.source, rows))
            elif copy.target < self._slots:
                cache.write(copy.target, source.swapped_out[index][:rows])
            else:
                target.swapped_out.append(source.swapped_out[index][:rows].copy())
            yield

    def free(self, place: int) -> None:
        del self._places[place]

    def mark_spoilt(self, slot: int) -> None:
        """It may hold NaN or infinity, which a mask does not hide from the next conversation."""
        self._places[slot].is_spoilt = True

    def _clean(self, slot: int, kept_tokens: int) -> None:
        if self._places[slot].is_spoilt:
            for cache, spec in self._token_caches:
                cache.zero(slot, rows_for(spec, kept_tokens))
            self._places[slot].is_spoilt = kept_tokens > 0

    def _snapshot(self, place: int, position: int) -> Snapshot:
        snapshots = self._places[place].snapshots
        if position in snapshots or not self._states:
            return snapshots.get(position, [])
        self._advance(place, position)
        return [state.read(place, 1) for state in self._states]

    def _advance(self, slot: int, position: int) -> None:
        place = self._places[slot]
        if self._states and position > place.live.start:
            first = place.live.start - place.drafts_start
            for backend in self._backends:
                backend.accept(slot, range(first, position - place.drafts_start))
        place.live = range(position, place.live.stop)
