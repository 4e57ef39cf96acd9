import ctypes
import threading
import weakref
from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from worker_svc.backends.ggml.device import EmulatedLink, GgmlDevice
from worker_svc.backends.ggml.tensor import ints
from worker_svc.offload.uploader import Part, Uploader, Urgency, in_pieces


def test_a_miss_goes_ahead_of_queued_prefetches_and_swaps():
    order, started, go = [], threading.Event(), threading.Event()

    class HeldLink(EmulatedLink):
        def book(self, nbytes, earliest_s):
            started.set()
            go.wait()
            order.append(nbytes)
            return 0.0

    device = GgmlDevice(1, link=HeldLink(1))
    uploader, (target,) = Uploader(device), device.allocate_tensors([ints(8)])

    def send(nbytes, urgency):
        return uploader.send([Part(target, 0, np.zeros(nbytes, np.uint8))], urgency)

    sent = [send(9, Urgency.PREFETCH)]
    started.wait()
    sent += map(send, range(1, 5), [Urgency.SWAP, *[Urgency.PREFETCH] * 2, Urgency.MISS])
    (lent,) = device.allocate_tensors([ints(8)])
    swap = uploader.send([Part(lent, 0, np.zeros(8, np.uint8))], Urgency.SWAP)
    lent = weakref.ref(lent.buffer)
    assert swap.abandon().nbytes == 0
    assert lent() is None  # though its piece is still in the queue
    go.set()
    assert [each.wait().nbytes for each in sent] == [9, 1, 2, 3, 4]
    assert order == [9, 4, 2, 3, 1]


@given(
    st.lists(st.tuples(st.integers(0, 9), st.lists(st.integers(0, 3), max_size=5)), max_size=6),
    st.integers(1, 24),
    st.booleans(),
)
def test_pieces_carry_every_byte_to_its_place_within_their_limit(gathers, limit, is_pinned):
    rng, parts, expected = np.random.default_rng(0), [], []
    for width, rows in gathers:
        data = rng.integers(0, 255, (4, width), np.uint8)
        parts.append(Part(None, len(expected), data, rows))
        expected += data[rows].ravel().tolist()
    pieces, arrived = list(in_pieces(parts, limit)), np.full(len(expected), 255, np.uint8)
    for part in (part for piece in pieces for part in piece):
        staging = np.empty(limit, np.uint8)
        for _, address, nbytes, offset in part.copies() if is_pinned else [part.stage(staging)]:
            arrived[offset : offset + nbytes] = list(ctypes.string_at(address, nbytes))
    assert arrived.tolist() == expected
    sizes = [sum(part.nbytes for part in piece) for piece in pieces]
    assert all(0 < size <= limit for size in sizes)
    assert all(sum(neighbours) > limit for neighbours in pairwise(sizes))
