"""A signal gives a worker's process one of these faults, at its next step."""

import ctypes
import os
import signal
import threading
from pathlib import Path

HANG, ABORT, THROW = signal.SIGUSR1, signal.SIGUSR2, signal.SIGRTMIN
LAST_WORDS = "an illegal memory access was encountered"


def environment():
    """Return an environment in which workers obey the signals HANG, ABORT and THROW.

    It puts this folder's `sitecustomize` on the path, so it works however a worker is started.
    """
    folder = Path(__file__).parent
    return os.environ | {"PYTHONPATH": f"{folder}{os.pathsep}{folder.parents[1]}"}


def install():
    """Make the signals HANG, ABORT and THROW cause their faults at this process's next step."""
    from evener import ggml
    from worker_svc.model_runner import ModelRunner

    base, asked = ctypes.CDLL(str(ggml.LIBRARY_FOLDER / "libggml-base.so.1")), []

    def abort():  # as CUDA's back end does
        base.ggml_log_internal(ggml.LOG_LEVEL_ERROR, b"CUDA error: %s", LAST_WORDS.encode())
        base.ggml_abort(b"/ggml/src/ggml-cuda.cu", 1, b"CUDA error")

    def throw():  # as Vulkan's does
        base.ggml_log_internal(ggml.LOG_LEVEL_ERROR, b"%s", LAST_WORDS.encode())
        ctypes.CDLL("libstdc++.so.6")["_ZSt21__throw_runtime_errorPKc"](b"ErrorDeviceLost")

    def compute(*arguments, original=ModelRunner.compute):
        while asked:
            asked.pop()()
        return (yield from original(*arguments))

    ModelRunner.compute = compute
    for number, fault in ((HANG, threading.Event().wait), (ABORT, abort), (THROW, throw)):
        signal.signal(number, lambda *_, fault=fault: asked.append(fault))
