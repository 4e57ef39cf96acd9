"""Time the disk that holds a model, on the path that experts take."""

import os
import tempfile
import time
from pathlib import Path

import numpy as np

from evener.checkpoint.disk_cache import cache_dir
from evener.checkpoint.open_files import OpenFile
from worker_svc.backends.disk import Disk, Read

# A decode step waits for a few experts at a time, each of which lies in three places.
_READ_BYTES = 2**20
_READS_AT_ONCE = 6
_MAX_ROUNDS = 40
_MAX_SECONDS = 0.3
_SCRATCH_BYTES = 64 * 2**20
_GBPS_RANGE = 0.001, 1000


def disk_gbps(file: OpenFile) -> float:
    """Return the rate of reads from random places in the file, past the file cache.

    The rate is the median round's, in GB/s. The first round only warms up.
    """
    disk = Disk(uses_file_cache=False)
    targets = np.ones((_READS_AT_ONCE, min(_READ_BYTES, file.nbytes)), np.uint8)
    # With a fixed seed, a cache below the system could answer a second probe's reads.
    rng = np.random.default_rng()
    seconds: list[float] = []
    while len(seconds) < _MAX_ROUNDS and sum(seconds[1:]) < _MAX_SECONDS:
        offsets = rng.integers(file.nbytes - targets.shape[1] + 1, size=len(targets)).tolist()
        start_s = time.perf_counter()
        disk.read(Read(file, *each) for each in zip(offsets, targets, strict=True))
        seconds.append(time.perf_counter() - start_s)
    return float(np.clip(targets.nbytes / np.median(seconds[1:]) / 1e9, *_GBPS_RANGE))


def cache_disk_gbps() -> float:
    """Return the random-read rate of the disk that holds Evener's cache, from a scratch file."""
    cache_dir().mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=cache_dir(), prefix="probe-") as scratch:
        scratch.write(np.random.default_rng(0).bytes(_SCRATCH_BYTES))
        scratch.flush()
        os.fsync(scratch.fileno())
        return disk_gbps(OpenFile(Path(scratch.name)))
