"""Time a card's link, on the path that experts take."""

import itertools
import time
from collections.abc import Callable

from evener.ggml import Type
from worker_svc.backends.ggml.device import Copy
from worker_svc.backends.ggml.tensor import TensorLayout
from worker_svc.hardware.devices import Gpu
from worker_svc.meter import Meter

_EXPERT_BYTES = 2**21
_SOURCE_EXPERTS = 32
_LINK_RUN_S = 0.05


def link_gbps(seconds_for: Callable[[int], float]) -> float:
    """Return the link's rate, from copies that double until they take long enough to time.

    `seconds_for` uploads a number of bytes to the card, and returns how long that took.
    """
    nbytes = 2**15
    while True:
        seconds = seconds_for(nbytes)
        if seconds >= _LINK_RUN_S:  # a stall only ever adds time, so the best of three counts
            seconds = min(seconds, seconds_for(nbytes), seconds_for(nbytes))
        if seconds >= _LINK_RUN_S:
            return nbytes / seconds / 1e9
        nbytes *= 2


def link_timer(card: Gpu) -> Callable[[int], float]:
    """Return a function that uploads a number of bytes to the card, and returns the seconds taken.

    The bytes go in copies of an expert's size, into a few buffers in turn, from a source that is
    larger than a CPU's cache.
    """
    source, is_pinned = card.device.try_allocate_pinned(_SOURCE_EXPERTS * _EXPERT_BYTES)
    source.fill(1)
    targets = card.device.allocate_tensors([TensorLayout(Type.I8, (_EXPERT_BYTES,))] * 8)

    def seconds_for(nbytes: int) -> float:
        addresses = range(source.ctypes.data, source.ctypes.data + len(source), _EXPERT_BYTES)
        size = min(nbytes, _EXPERT_BYTES)
        ends = zip(itertools.cycle(targets), itertools.cycle(addresses), range(nbytes // size))
        copies = (Copy(target, 0, address, size) for target, address, _ in ends)
        start_s = time.perf_counter()
        card.uploader.send(copies, is_pinned, Meter()).finish()
        return time.perf_counter() - start_s

    return seconds_for
