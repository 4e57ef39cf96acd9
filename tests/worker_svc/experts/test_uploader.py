import itertools
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from worker_svc.backends.ggml.device import Copy
from worker_svc.backends.ggml.emulated import EmulatedCard
from worker_svc.backends.ggml.tensor import ints
from worker_svc.backends.ggml.uploader import Uploader, in_pieces
from worker_svc.meter import Meter


def test_an_abandoned_upload_writes_no_more_and_is_charged_what_it_sent(monkeypatch):
    card = EmulatedCard(1, 100)
    started = threading.Event()
    released = threading.Event()

    def upload(copies, asked_s, original=card.upload):
        started.set()
        released.wait()
        return original(copies, asked_s)

    monkeypatch.setattr(card, "upload", upload)
    data = np.ones(2**20, np.int32)
    (target,) = card.allocate_tensors([ints(len(data))])
    uploader = Uploader(card)
    meter = Meter()
    copy = Copy(target, 0, data.ctypes.data, data.nbytes)
    running = uploader.send([copy], True, meter)
    queued = uploader.send([copy], True, meter)
    started.wait()
    queued.abandon()
    assert not meter.take()
    threading.Timer(0.2, released.set).start()
    running.abandon()
    written = 4 * card.read(target, data.nbytes).view(np.int32).sum()
    assert 0 < written == meter.take()["link_bytes"] < data.nbytes


def test_a_failed_copy_is_raised_to_whoever_waits(monkeypatch):
    card = EmulatedCard(1, 100)
    monkeypatch.setattr(card, "upload", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        Uploader(card).send([Copy(None, 0, 0, 8)], True, Meter()).finish()


@given(st.lists(st.integers(0, 30), max_size=6), st.integers(1, 24))
def test_pieces_carry_every_byte_to_its_place_within_their_limit(sizes, limit):
    def each_byte(copies):
        return [(x.target, x.offset + n, x.address + n) for x in copies for n in range(x.nbytes)]

    copies = [Copy(index, 7, 100 * index, size) for index, size in enumerate(sizes)]
    pieces = list(in_pieces(copies, limit))
    assert each_byte(copy for piece in pieces for copy in piece) == each_byte(copies)
    lengths = [len(each_byte(piece)) for piece in pieces]
    assert all(0 < length <= limit for length in lengths)
    assert all(first + second > limit for first, second in itertools.pairwise(lengths))
