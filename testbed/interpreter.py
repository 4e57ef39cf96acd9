"""Run our Triton kernels on the CPU, in Triton's interpreter, so that a card can be emulated."""

import ctypes
import functools
import subprocess
import tempfile
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from worker_svc.backends.ggml.emulated import EmulatedCard
from worker_svc.hardware.devices import Gpu
from worker_svc.setup.hook import DOORBELL_SOURCE

_interpreted = functools.cache(interpreter.InterpretedFunction)


def interpreting_gpu(*features, threads=1):
    """Return an emulated card that uses these fast paths."""
    plain = Gpu.emulated(threads, memory_gib=4, link_gbps=100)
    device = EmulatedCard(threads, 100, kernels=InterpretedKernels(), features=frozenset(features))
    return Gpu(device, plain.inventory().hosts[0].devices[0], memory_gib=4)


class InterpretedKernels:
    def __init__(self):
        self.variants = set()

    def load(self, variant):
        """Note that this kernel variant was used, and return a function that interprets it."""
        self.variants.add(variant)
        return functools.partial(interpret, variant)

    def doorbell_callback(self, name):
        """Return the address of `wait` or `post`, the C functions by which card and CPU signal."""
        return ctypes.cast(_doorbell_library()[f"ggml_doorbell_{name}"], ctypes.c_void_p).value


def interpret(variant, grid, values, _stream=None):
    """Run a Triton kernel's variant over `grid` on the CPU, in Triton's interpreter.

    `values` are its arguments that are not constants, with pointers as host addresses.
    """
    arguments = map(_as_tensor, variant.parameters, values)
    constants = {name: tl.constexpr(value) for name, value in variant.constants}
    # The interpreter patches the modules that a kernel names, and Triton's own functions name more.
    patches = interpreter._patch_lang(tl.sum.fn)
    try:
        with (
            mock.patch.object(JITFunction, "__call__", _call_interpreted),
            np.errstate(all="ignore"),
        ):
            _interpreted(variant.kernel.fn)[grid](*arguments, **constants)
    finally:
        patches.restore()


def _call_interpreted(function, *arguments, **keywords):
    """Call a `triton.jit` function from inside an interpreted kernel, interpreting it too."""
    return _interpreted(function.fn).rewrite()(*arguments, **keywords)


def _patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
    """Patch Triton's tensor class as its interpreter does, and let a scalar bound a loop.

    The interpreter's own `__index__` is one that numpy 2.4 refuses.
    """
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())


interpreter._patch_lang_tensor = _patch_tensor


def _as_tensor(parameter, value):
    """Wrap a kernel's scalar or pointer argument as a tensor of Triton's interpreter."""
    kind = tl.str_to_ty(parameter.type, None)
    dtype = {"i32": np.int32, "fp32": np.float32}.get(parameter.type, np.uint64)
    data = np.array([value], dtype)
    return tl.tensor(interpreter.TensorHandle(data, kind), kind)


@functools.cache
def _doorbell_library():
    """Compile and load `doorbell.c`, by which a card's graph and the CPU signal each other."""
    with tempfile.NamedTemporaryFile(suffix=".so") as library:
        command = "cc", "-O2", "-shared", "-fPIC", DOORBELL_SOURCE, "-o", library.name
        subprocess.run(command, check=True)
        return ctypes.CDLL(library.name)
