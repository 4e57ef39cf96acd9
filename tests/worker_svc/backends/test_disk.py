import errno
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evener.checkpoint.open_files import OpenFile
from testbed.file_cache import cached_bytes, skip_without_a_disk
from testbed.stages import Stages, family_model, prompt
from worker_svc.backends import storage
from worker_svc.backends.disk import BLOCK_BYTES, Disk, Read, drop_from_file_cache, placed_like
from worker_svc.hardware.devices import Cpu

DATA = np.random.default_rng(0).integers(0, 256, 3 * 2**20 + 5, np.uint8)
PLACES = st.integers(0, len(DATA)) | st.sampled_from(range(0, len(DATA), BLOCK_BYTES))


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("disk") / "data"
    DATA.tofile(path)
    opened = OpenFile(path)
    os.fsync(opened.descriptor)
    return opened


def read(disk, file, start, end, is_ordinary=True):
    memory = np.zeros(end - start + BLOCK_BYTES, np.uint8)
    target = placed_like(memory, start, end - start)
    disk.read([Read(file, start, target, is_ordinary)])
    assert np.count_nonzero(memory) == np.count_nonzero(target)
    return target


@pytest.mark.parametrize("disk", [Disk(uses_file_cache=True), Disk(uses_file_cache=False)])
@given(ends=st.tuples(PLACES, PLACES | st.just(len(DATA))).map(sorted), is_ordinary=st.booleans())
def test_any_part_of_a_file_is_read_whole(file, disk, ends, is_ordinary):
    assert (read(disk, file, *ends, is_ordinary) == DATA[slice(*ends)]).all()


@pytest.mark.parametrize("has_direct_io", [True, False])
def test_a_read_past_the_file_cache_leaves_nothing_there(file, monkeypatch, has_direct_io):
    def open_without_direct_io(path, flags, original=os.open):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return original(path, flags)

    skip_without_a_disk(file.path)
    if not has_direct_io:
        monkeypatch.setattr(os, "open", open_without_direct_io)
    drop_from_file_cache(file)
    assert (read(Disk(uses_file_cache=False), file, 7, 2**20) == DATA[7 : 2**20]).all()
    assert cached_bytes(file.path) == 0
    read(Disk(uses_file_cache=True), file, 7, 2**20)
    assert cached_bytes(file.path) >= 2**20


def test_a_table_keeps_little_of_the_file_cache_where_ram_is_short(tmp_path, monkeypatch):
    skip_without_a_disk(tmp_path)
    model = family_model(tmp_path, "granitemoe", vocabulary=8192)
    table = model.tensors["token_embd.weight"]
    os.fsync(table.file.descriptor)
    tokens = [128 * token for token in prompt(64)]
    expected = Stages(Cpu(1), model).logits((0, 0, tokens))
    monkeypatch.setattr(storage, "MAX_CACHED_TABLE_BYTES", 2**16)
    stages = Stages(Cpu(1), model, ram_bytes=0)
    np.testing.assert_allclose(stages.logits((0, 0, tokens)), expected, atol=1e-4)
    assert cached_bytes(table.path, table.offset, table.nbytes // 2) <= 2**16
