"""Tell how far a long load has come."""

import time
from collections.abc import Callable

import structlog

from evener.planning.memory import GIB

log = structlog.get_logger()

_PERIOD_S = 2


class Progress:
    """Progress is logged every few seconds, and given to `report` as a sentence."""

    def __init__(self, report: Callable[[str], None] = lambda _: None) -> None:
        self._report = report

    def of(self, activity: str, total_bytes: int) -> Callable[[int], None]:
        """Begin an activity, and return a function to call as more of its bytes are done."""
        start_s = reported_s = time.perf_counter()
        done_bytes = 0

        def advance(nbytes: int) -> None:
            nonlocal done_bytes, reported_s
            done_bytes += nbytes
            now_s = time.perf_counter()
            # The end is always told, unless the whole activity was brief.
            since_s = start_s if done_bytes == total_bytes else reported_s
            if now_s - since_s < _PERIOD_S:
                return
            reported_s = now_s
            gib = f"{done_bytes / GIB:.1f} of {total_bytes / GIB:.1f}"
            gbps = round(done_bytes / (now_s - start_s) / 1e9, 2)
            log.info(activity, gib=gib, gbps=gbps)
            self._report(f"{activity}: {gib} GiB, at {gbps} GB/s")

        return advance
