import gc
import weakref

from evener.planning.plan import PlanOptions
from evener.rpc.address import Address
from gateway.engine.callers import MemoryBudget
from gateway.router.instance import Instance
from gateway.scheduler.scheduler import Policy
from gateway.settings import Settings


def test_an_unloaded_model_leaves_no_engine_behind(tiny):
    unused = Address("127.0.0.1", 0)
    settings = Settings(str(tiny().path), unused, (unused,), "none", PlanOptions(), Policy())
    instance = Instance(settings, MemoryBudget(), services=None)
    instance.app.openapi()  # which builds every route
    parts = [weakref.ref(instance.engine), weakref.ref(instance.engine.inputs)]
    del instance
    gc.collect()
    assert [part() for part in parts] == [None, None]
