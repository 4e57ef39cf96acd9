"""The null device in this process: its cards, the routing that it injects, and its counts."""

import ctypes
import json
import re
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock
from weakref import WeakKeyDictionary

from bench.null_cuda.triton_kernels import NullKernels
from evener.ggml import DeviceType, lib
from worker_svc.backends.ggml.cpu_plans import CpuPlans

CARDS = 2
CARD_GIB = 80


@dataclass(frozen=True)
class Counts:
    """These count what the cards were given in one step. docs/counts.md defines each figure."""

    figures: dict[str, float]
    kernels: dict[str, float]  # by name


class NullDevice:
    """A process can have only one null device. The thread that makes it is the compute thread."""

    def __init__(self, library: Path) -> None:
        """Load the null device's shared `library` as ggml's CUDA back end, with `CARDS` cards."""
        self.faults: list[str] = []  # races and bad ids, each with the calls that led to it
        self._library = ctypes.CDLL(str(library))
        self._library.null_cuda_take_counts.restype = ctypes.c_char_p
        self._library.null_cuda_begin_step.argtypes = ctypes.c_int, ctypes.c_int64, ctypes.c_bool
        self._library.null_cuda_submit_task.restype = ctypes.c_size_t
        self._library.null_cuda_peak_bytes.restype = ctypes.c_size_t
        for verb in "start", "finish", "join":
            getattr(self._library, f"null_cuda_{verb}_task").argtypes = (ctypes.c_size_t,)
        self._on_fault = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(self._note_fault)
        self._library.null_cuda_attach(self._on_fault)
        registry = lib.backend_load(bytes(library))
        self.cards: list[int] = [lib.backend_reg_dev_get(registry, at) for at in range(CARDS)]
        # Kept plans would bypass the CPU's back end, in which the device makes products free.
        cpu = lib.backend_dev_init(lib.backend_dev_by_type(DeviceType.CPU), None)
        lib.backend_cpu_set_n_threads(cpu, 1)
        mock.patch.object(
            CpuPlans, "compute", lambda _, graph, owner: lib.backend_graph_compute_async(cpu, graph)
        ).start()

    def kernels(self, card: int) -> NullKernels:
        """Return a stand-in for our Triton kernels, which counts their launches on this card."""
        return NullKernels(self._library, card)

    def route(self, top_k: int, position: int = 0, is_decode: bool = False) -> None:
        """Set the made-up routing for the next step, whose first token is at `position`.

        The device computes nothing, so it gives each token `top_k` experts that depend on its
        position.
        """
        self._library.null_cuda_begin_step(top_k, position, is_decode)

    @contextmanager
    def following_thread_pools(self) -> Iterator[None]:
        """Within the block, tell the device's race detector about thread pools' tasks.

        A task is then ordered with other threads only by its submission and by a call of its
        future's `result`. Otherwise a task's wait for its copies would count for a thread that
        never waited for it.
        """
        library = self._library
        plain_submit = ThreadPoolExecutor.submit
        plain_result = Future.result
        tasks = WeakKeyDictionary[Future[Any], int]()

        def submit(
            pool: ThreadPoolExecutor, function: Callable[..., Any], /, *args: Any, **kwargs: Any
        ) -> Future[Any]:
            task = library.null_cuda_submit_task()

            def run() -> Any:
                library.null_cuda_start_task(task)
                return function(*args, **kwargs)

            future = plain_submit(pool, run)
            future.add_done_callback(lambda _: library.null_cuda_finish_task(task))
            tasks[future] = task
            return future

        def result(future: Future[Any], timeout: float | None = None) -> Any:
            value = plain_result(future, timeout)
            if future in tasks:
                library.null_cuda_join_task(tasks[future])
            return value

        with (
            mock.patch.object(ThreadPoolExecutor, "submit", submit),
            mock.patch.object(Future, "result", result),
        ):
            yield

    def peak_bytes(self) -> list[int]:
        """Return the most that has ever been allocated on each card."""
        return [self._library.null_cuda_peak_bytes(card) for card in range(CARDS)]

    def take_faults(self) -> list[str]:
        """Return and clear the races and bad ids found so far, each with its stack trace.

        Each kind of fault is noted only once between two calls.
        """
        self._library.null_cuda_forget_faults()
        faults = self.faults
        self.faults = []
        return faults

    def count(self, step: Callable[[], object]) -> Counts:
        """Run a step, and return what it gave the cards and how long the host worked."""
        self._library.null_cuda_take_counts()
        process_start_ns = time.process_time_ns()
        thread_start_ns = time.thread_time_ns()
        step()
        thread_ns = time.thread_time_ns() - thread_start_ns
        helper_ns = time.process_time_ns() - process_start_ns - thread_ns

        figures = json.loads(self._library.null_cuda_take_counts())
        figures["host_ms"] = (thread_ns - figures.pop("untimed_ns")) / 1e6
        figures["helper_ms"] = max(0, helper_ns - figures.pop("untimed_helper_ns")) / 1e6
        kernels = Counter[str]()
        for signature, launches in figures.pop("by_signature"):
            kernels[kernel_name(signature)] += launches
        return Counts(figures, dict(kernels))

    def _note_fault(self, message: bytes) -> None:
        callers = traceback.format_stack(limit=9)[:-1]
        self.faults.append(f"{message.decode()}\n{''.join(callers)}")


def kernel_name(signature: str) -> str:
    """Return a kernel's name, with the template arguments that tell its uses apart.

    For example, a C++ `signature` of a quantised product may give "mul_mat_q:Q8_0".
    """
    found = re.search(r"(\w+)\(", signature)
    name = found[1] if found else signature
    parts = [name, *re.findall(r"= op_(\w+)", signature)[:1]]
    if name.startswith("mul_mat_"):
        parts += re.findall(r"GGML_TYPE_(\w+)", signature)[:1]
    parts += re.findall(r"(fusion|sparse) = true", signature)
    return ":".join(parts)


def total(steps: Sequence[Counts]) -> Counts:
    """Return the steps' counts added up, figure by figure and kernel by kernel."""
    figures = Counter[str]()
    kernels = Counter[str]()
    for step in steps:
        figures.update(step.figures)
        kernels.update(step.kernels)
    return Counts(dict(figures), dict(kernels))
