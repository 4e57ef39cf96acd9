import json
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from worker_svc.kernels.cuda.decoders import DECODERS
from worker_svc.probe.host import usable_cores

pytestmark = pytest.mark.kernels
# The most shared memory of one thread block, from the CUDA programming guide.
SHARED_KIB = {75: 64, 86: 99, 89: 99, 90: 227, 120: 99}


def compile_for(target):
    command = sys.executable, "-m", "tests.gpu.compile", str(target)
    environment, root = os.environ | {"TRITON_INTERPRET": "0"}, Path(__file__).parents[2]
    return subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)


@pytest.fixture(scope="module")
def compilers():
    with ThreadPoolExecutor(usable_cores()) as pool:
        yield {target: pool.submit(compile_for, target) for target in SHARED_KIB}


@pytest.mark.parametrize("target", SHARED_KIB, ids="sm_{}".format)
def test_every_kernel_compiles_and_fits_shared_memory(compilers, target):
    process = compilers[target].result()
    assert not process.returncode, process.stderr[-4000:]
    names, sizes, shared = zip(*json.loads(process.stdout), strict=True)
    counts = Counter(names)
    assert min(counts[name] for name in ("_gather", "_matvec", "_matmul")) >= len(DECODERS)
    assert min(counts[name] for name in ("_store", "_attend", "_merge")) >= 3
    assert counts["_step"] == 2
    assert min(sizes) > 0
    assert max(shared) <= SHARED_KIB[target] * 1024
