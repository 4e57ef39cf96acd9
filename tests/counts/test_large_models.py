"""GLM-5.3-Flash and DeepSeek V4.1-Flash at full size, on two null cards of 24 GiB."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from bench.null_cuda.build import built_libraries
from bench.offload.counts import DRIVER_GIB, _wait_within_memory
from evener.checkpoint import read_shape
from evener.planning.memory import GIB
from tests.counts import large_models

pytestmark = pytest.mark.counts


def count(engine, model):
    libraries = built_libraries()
    output = model.with_suffix(".json")
    command = sys.executable, "-m", large_models.__name__, libraries.device, engine, model, output
    environment = os.environ | {"LD_PRELOAD": str(libraries.host), "OPENBLAS_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=environment) as process:
        _wait_within_memory(process)
    assert not process.returncode
    return SimpleNamespace(**json.loads(output.read_text()))


@pytest.fixture(scope="module", params=large_models.EXPERT_FORMATS)
def run(request):
    # Reading a hole takes no page cache in a tmpfs, as it would on a disk.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        model = Path(folder, "model.gguf")
        large_models.write_stand_in(request.param, model)
        plan = large_models.planned(read_shape(str(model), "none"))
        return SimpleNamespace(plan=plan, ours=count("evener", model), theirs=count("llama", model))


def test_nothing_falls_back_to_the_cpu_or_races(run):
    assert (run.ours.fallbacks, run.ours.faults) == ([], [])


def test_each_card_stays_within_its_plan_and_caches_what_that_promised(run):
    assert len(run.plan.stages) == 2
    for stage, peak, cached in zip(
        run.plan.stages, run.ours.peak_bytes, run.ours.cache_bytes, strict=True
    ):
        assert peak - large_models.BALLAST_BYTES + DRIVER_GIB * GIB <= stage.memory.total_bytes
        assert 0.98 * stage.cache_bytes <= cached <= stage.cache_bytes


def test_a_token_launches_no_more_kernels_than_in_libllama(run):
    print(f"{run.ours.kernels:.0f} kernels, and {run.theirs.kernels:.0f} in libllama")
    assert 0 < run.ours.kernels <= run.theirs.kernels
