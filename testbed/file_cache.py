"""Measure how much of a file the system has cached."""

import ctypes
import mmap
import os
from pathlib import Path

import numpy as np
import psutil
import pytest

_LIBC = ctypes.CDLL(None, use_errno=True)


def cached_bytes(path, offset=0, nbytes=None):
    """Return the bytes of a file, or of `nbytes` from `offset`, that are in the page cache."""
    mapped = np.memmap(path, np.uint8, "r")
    pages = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
    start = ctypes.c_void_p(mapped.ctypes.data)
    if _LIBC.mincore(start, ctypes.c_size_t(len(mapped)), ctypes.c_void_p(pages.ctypes.data)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    end = offset + (nbytes or len(mapped))
    part = pages[-(-offset // mmap.PAGESIZE) : end // mmap.PAGESIZE + 1]
    return mmap.PAGESIZE * int(np.count_nonzero(part & 1))


def skip_without_a_disk(path):
    """Skip the running test if `path` is on a tmpfs, whose files never leave RAM."""
    mounts = (
        x for x in psutil.disk_partitions(all=True) if Path(path).is_relative_to(x.mountpoint)
    )
    if max(mounts, key=lambda mount: len(mount.mountpoint)).fstype == "tmpfs":
        pytest.skip("The temporary folder lies in RAM.")
