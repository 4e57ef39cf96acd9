"""Keep the work done on the parts of recent conversations, for the next turn of each.

A hit shows in the time that a request takes. So, as in the KV cache, a part is found only under the
same key, which holds the cache salt, and only after all the same parts before it.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

Part = TypeVar("Part")

MAX_CONVERSATIONS = 256
_ENTRY_BYTES = 1024  # an upper bound on the cache's own objects for one conversation
_MAX_REWRITTEN_PARTS = 4  # a next turn may differ from its last in this many, and still replace it


@dataclass(frozen=True, eq=False)
class _Entry(Generic[Part]):
    key: Hashable
    parts: Sequence[Part]
    nbytes: int


@dataclass(frozen=True)
class Found(Generic[Part]):
    parts: Sequence[Part] = ()  # those that the new conversation starts with
    continued: _Entry[Part] | None = None  # the kept conversation, if the new one is its next turn


class PrefixCache(Generic[Part]):
    """The cache keeps the latest-used conversations, as lists of parts. Any thread may call it."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._entries = OrderedDict[_Entry[Part], None]()

    def find(self, key: Hashable, count_shared: Callable[[Sequence[Part]], int]) -> Found[Part]:
        """Return the longest run of leading parts that a cached conversation shares with a new one.

        Only those under `key` are searched. `count_shared` says how many of a cached one's first
        parts the new one has. If only its last few differ, the result names it as `continued`, so
        that `keep` replaces it.
        """
        with self._lock:
            entries = [entry for entry in self._entries if entry.key == key]
        counts = {entry: count_shared(entry.parts) for entry in entries}
        best = max(counts, key=lambda entry: (counts[entry], -len(entry.parts)), default=None)
        if best is None or not counts[best]:
            return Found()
        rewritten = len(best.parts) - counts[best]
        is_continued = rewritten <= min(_MAX_REWRITTEN_PARTS, counts[best] // 2)
        return Found(best.parts[: counts[best]], best if is_continued else None)

    def keep(self, key: Hashable, parts: Sequence[Part], nbytes: int, found: Found[Part]) -> None:
        """Cache a conversation's parts, which take `nbytes`, and evict the oldest to make room.

        `found` is what `find` returned for it. If that names an earlier turn, this one replaces it.
        """
        nbytes += _ENTRY_BYTES
        if nbytes > self._max_bytes:
            return
        with self._lock:
            entries = self._entries
            if found.continued and found.continued in entries:
                del entries[found.continued]
            entries[_Entry(key, parts, nbytes)] = None
            total_bytes = sum(entry.nbytes for entry in entries)
            while total_bytes > self._max_bytes or len(entries) > MAX_CONVERSATIONS:
                total_bytes -= entries.popitem(last=False)[0].nbytes


def count_leading(texts: Iterable[str], whole: str, start: int = 0) -> int:
    """Return how many of the texts stand one after another in `whole`, from `start`."""
    count = 0
    for text in texts:
        if not whole.startswith(text, start):
            break
        start += len(text)
        count += 1
    return count
