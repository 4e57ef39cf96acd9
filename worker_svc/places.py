"""What a stage remembers of each conversation, in its slots and parked on the host.

A cache has an entry for each token, so any prefix of it is valid. Recurrent state is valid at one
position only, and goes back to an earlier one from a snapshot. So a step with drafts leaves that
state as it is: layers note what each token would do to it, and it takes in the accepted ones when
the next row or copy shows how many they were.

The `Ledger` has refused whatever refers to something that is not held.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from evener.pipeline.step import Copy, Row
from evener.planning.memory import KvFormat

Snapshot = list[Tensor]  # on the host, and never written again, so places share them
Accept = Callable[[Tensor, Tensor], object]  # moves one slot's state on, by the notes of tokens


class Cache(Protocol):
    def parking(self, tokens: int) -> "Cache":
        """Room on the host for one slot of this cache."""

    def copy_from(self, slot: int, source: Any, source_slot: int, tokens: int) -> None: ...


AnyCache = TypeVar("AnyCache", bound=Cache)


@dataclass
class _Place:
    caches: list[Cache]
    slot: int  # within those caches
    # The position of the slot's recurrent state, if it has one, and those after each noted token.
    live: range = range(0)
    snapshots: dict[int, Snapshot] = field(default_factory=dict)  # by position


class Places:
    """Layers declare what they keep, as they are built. Each part has a dimension of slots."""

    def __init__(self, slots: int, context: int, kv: KvFormat, spec: int = 0) -> None:
        self.slots, self.context, self.kv, self.spec = slots, context, kv, spec
        self._caches: list[Cache] = []
        self._recurrent: list[Tensor] = []
        self._noted: list[tuple[Tensor, Tensor, Accept]] = []  # each a state and its notes
        self._places = {slot: _Place(self._caches, slot) for slot in range(slots)}

    @property
    def is_recurrent(self) -> bool:
        return bool(self._recurrent)

    def keep(self, cache: AnyCache) -> AnyCache:
        self._caches.append(cache)
        return cache

    def keep_recurrent(
        self, device: torch.device, *shape: int, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """State that is all zeros at the start of a conversation."""
        self._recurrent.append(torch.empty(self.slots, *shape, dtype=dtype, device=device))
        return self._recurrent[-1]

    def keep_notes(self, state: Tensor, *shape: int, accept: Accept) -> Tensor:
        """Room beside recurrent `state` for a note on each token of a row with drafts."""
        notes = state.new_zeros(self.slots, self.spec + 1 if self.spec else 0, *shape)
        self._noted.append((state, notes, accept))
        return notes

    def begin(self, row: Row) -> None:
        """Take the row's slot to its position."""
        place = self._places[row.slot]
        if not row.position:
            for state in self._recurrent:
                state[row.slot] = 0
        elif row.position in place.live:
            self._advance(place, row.position)
        else:
            for index, state in enumerate(self._recurrent):
                state[row.slot] = place.snapshots[row.position][index]

    def end(self, row: Row, is_noted: bool) -> None:
        place = self._places[row.slot]
        place.live = range(row.position if is_noted else row.end, row.end + 1)
        place.snapshots = {at: kept for at, kept in place.snapshots.items() if at <= row.position}
        place.snapshots = {at: self._snapshot(place, at) for at in row.snapshots}

    def copy(self, copy: Copy) -> Iterator[None]:
        """Yields after each cache, so that a long copy can be overtaken."""
        source = self._places[copy.source]
        snapshots = {at: kept for at, kept in source.snapshots.items() if at < copy.tokens}
        snapshots[copy.tokens] = self._snapshot(source, copy.tokens)
        if copy.target >= self.slots:
            self._places[copy.target] = _Place([c.parking(copy.tokens) for c in self._caches], 0)
        target = self._places[copy.target]
        for into, cache in zip(target.caches, source.caches, strict=True):
            into.copy_from(target.slot, cache, source.slot, copy.tokens)
            yield
        target.live, target.snapshots = range(0), snapshots

    def free(self, place: int) -> None:
        del self._places[place]

    def _snapshot(self, place: _Place, position: int) -> Snapshot:
        if position in place.snapshots or not self._recurrent:
            return place.snapshots.get(position, [])
        self._advance(place, position)
        return [state[place.slot].to("cpu", copy=True) for state in self._recurrent]

    def _advance(self, place: _Place, position: int) -> None:
        if count := place.live.index(position):
            for state, notes, accept in self._noted:
                accept(state[place.slot], notes[place.slot, :count])
                notes[place.slot] = notes[place.slot].roll(-count, 0)
            place.live = place.live[count:]
