import gc
import shutil
import time

import pytest

from testbed.local_workers import LocalWorkers
from testbed.site import Site


@pytest.fixture
async def site(tiny, tmp_path, monkeypatch):
    site = Site(
        shutil.copytree(tiny("mixtral").path, tmp_path / "model"), LocalWorkers(monkeypatch)
    )
    gc.freeze()  # workers collect after each stage, and need not walk all that the tests hold
    yield site
    gc.unfreeze()
    await site.close()


@pytest.fixture
def paced(site):
    """A long reply then outlasts the 0.2 s that a server takes to stop."""
    site.workers.before_each_step(lambda step: time.sleep(0.005))
