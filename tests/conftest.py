import functools
import os

import pytest
from hypothesis import settings

from worker_svc.hardware.modules import modules_dir

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_environment(tmp_path_factory):
    """Keep the user's EVENER_* settings and cache out of the tests, but for cards' modules."""
    modules = str(modules_dir().parent)
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("EVENER_")]:
            patch.delenv(name)
        patch.setenv("EVENER_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("EVENER_BACKEND_DIR", modules)
        patch.setenv("GOMP_SPINCOUNT", "300")  # tests share cores, which spinning threads waste
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, own_environment):
    """A function from a name in `testbed.models.settings`, and config overrides, to that model."""
    from testbed.models.tiny import make_tiny

    @functools.cache
    def get(variant="granitemoe", **overrides):
        return make_tiny(variant, tmp_path_factory.mktemp("models") / variant, **overrides)

    return get
