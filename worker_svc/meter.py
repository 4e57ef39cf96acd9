"""Count where a stage's time and bytes go, under the names of `StepReport`'s fields."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

_RATE_DECAY = 0.9  # for each timing


class Meter:
    """A meter times work by the host's clock, since ggml's events carry no times."""

    def __init__(self) -> None:
        self._totals = defaultdict[str, float](int)

    def add(self, **amounts: float) -> None:
        """Add each amount to the total of its name, which is a field of `StepReport`."""
        for name, amount in amounts.items():
            self._totals[name] += amount

    def add_fetch(self, nbytes: int, link_gbps: float) -> None:
        """Count an upload that the card waited for, and estimate its time from the link's rate.

        ggml cannot time the copy itself.
        """
        ms = nbytes / link_gbps / 1e6
        self.add(link_bytes=nbytes, link_busy_ms=ms, link_wait_ms=ms)

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        """Add the milliseconds that the block takes to the total called `name`."""
        start_s = time.perf_counter()
        yield
        self._totals[name] += 1e3 * (time.perf_counter() - start_s)

    def take(self) -> dict[str, float]:
        """Return the totals since the last call."""
        totals = self._totals
        self._totals = defaultdict(int)
        return totals


class Rate:
    """A transfer rate is a ratio of decaying sums, so a small copy's latency counts for little."""

    def __init__(self) -> None:
        self._nbytes = 0.0
        self._seconds = 0.0
        self.gbps: float | None = None

    def add(self, nbytes: int, seconds: float) -> None:
        """Add one timed transfer to the moving rate, `gbps`, in which older ones count for less."""
        self._nbytes = _RATE_DECAY * self._nbytes + nbytes
        self._seconds = _RATE_DECAY * self._seconds + seconds
        self.gbps = self._nbytes / self._seconds / 1e9
