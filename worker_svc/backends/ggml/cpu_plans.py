"""The CPU keeps ggml's plan for each graph, and runs the graph with it.

ggml's back end plans a graph anew at every run, which visits each node and takes about a twentieth
of a small model's step. The struct is `ggml_cplan`, of `ggml-cpu.h`.
"""

import ctypes
from weakref import WeakKeyDictionary

import numpy as np

from evener import ggml


class _Plan(ctypes.Structure):
    _fields_ = (
        ("work_size", ctypes.c_size_t),
        ("work_data", ctypes.c_void_p),
        ("n_threads", ctypes.c_int),
        ("threadpool", ctypes.c_void_p),
        ("abort_callback", ctypes.c_void_p),
        ("abort_callback_data", ctypes.c_void_p),
        ("use_ref", ctypes.c_bool),
    )


_plan = ctypes.CFUNCTYPE(_Plan, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("ggml_graph_plan", ggml.LIBRARY)
)
_compute = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(_Plan))(
    ("ggml_graph_compute", ggml.LIBRARY)
)


class CpuPlans:
    """All the plans share one working memory, so their graphs run one at a time."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        # Each graph's `ggml_cplan`, by its owner and then by its address and number of threads.
        self._plans = WeakKeyDictionary[object, dict[tuple[int, int], _Plan]]()
        self._work = np.empty(0, np.uint8)
        self._work_address = 0

    def compute(self, graph: int, owner: object) -> int:
        """Run a graph, which must not change while its `owner` lives, and return ggml's status."""
        plans = self._plans.setdefault(owner, {})
        key = graph, self.threads
        if key not in plans:
            plans[key] = _plan(graph, self.threads, None)
        plan = plans[key]
        if plan.work_size > self._work.nbytes:
            self._work = np.empty(plan.work_size, np.uint8)
            self._work_address = self._work.ctypes.data
        plan.work_data = self._work_address
        status: int = _compute(graph, plan)
        return status
