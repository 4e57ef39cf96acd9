"""This module compiles Triton kernels, and launches them through NVIDIA's driver.

Triton's own launcher needs a CUDA build of torch and a C compiler, and a worker may have neither.
"""

import ctypes
import functools
import importlib.util
from collections.abc import Sequence
from typing import Any

from evener import ggml
from evener.errors import DeviceError
from evener.planning.fast_paths import MIN_TRITON_ARCH
from worker_svc.backends.ggml.kernels.call import Grid, KernelVariant, Launch

_WARP_THREADS = 32
# These are values of the driver's `CUdevice_attribute`.
_CAPABILITY_MAJOR = 75
_CAPABILITY_MINOR = 76
_C_TYPES: dict[str, Any] = {"i32": ctypes.c_int32, "fp32": ctypes.c_float}
_SCRATCH_POINTERS = 2  # Triton gives every kernel these last parameters, which ours never use


def open_kernels(card: int) -> "CudaKernels | None":
    """Return a launcher of Triton kernels for the card with this ggml handle, or None.

    None means that the card is too old, that Triton is not installed, or that the card's ggml
    module lacks our hook for custom operations.
    """
    if not (ggml.extension(card, "doorbell_wait", "v:") and importlib.util.find_spec("triton")):
        return None
    kernels = CudaKernels(card)
    return kernels if kernels.capability >= MIN_TRITON_ARCH else None


def compile_variant(variant: KernelVariant, backend: str, arch: int | str) -> Any:
    """Return Triton's compiled kernel, from its cache on disk if it is there. No card is needed."""
    import triton
    from triton.backends.compiler import GPUTarget

    constants = dict(variant.constants)
    types = [parameter.type for parameter in variant.parameters] + ["constexpr"] * len(constants)
    signature = dict(zip(variant.kernel.arg_names, types, strict=True))
    hints = {
        (index,): [["tt.divisibility", 16]]
        for index, parameter in enumerate(variant.parameters)
        if parameter.is_aligned
    }
    source = triton.compiler.ASTSource(variant.kernel, signature, constants, hints)
    target = GPUTarget(backend, arch, _WARP_THREADS)
    return triton.compile(source, target, {"num_warps": variant.warps})


class CudaKernels:
    def __init__(self, card: int) -> None:
        """Open NVIDIA's driver, and read the compute capability of `card`, a ggml handle."""
        self._card = card
        self._driver = ctypes.CDLL("libcuda.so.1")
        self.load = functools.cache(self._load)
        device = ctypes.c_int()
        self._call("cuDeviceGetByPCIBusId", ctypes.byref(device), ggml.device_props(card).device_id)
        major = self._attribute(device, _CAPABILITY_MAJOR)
        self.capability = 10 * major + self._attribute(device, _CAPABILITY_MINOR)

    def doorbell_callback(self, name: str) -> int:
        """Return the address of a C custom operation by which a CPU graph keeps step with the card.

        "wait" spins until the card sets a flag in pinned memory, and "post" sets the CPU's answer.
        """
        function: Any = ggml.extension(self._card, f"doorbell_{name}", "v:")
        return ctypes.cast(function, ctypes.c_void_p).value or 0

    def _load(self, variant: KernelVariant) -> Launch:
        """Compile a kernel and load it into the driver, and return a function that launches it."""
        compiled = compile_variant(variant, "cuda", self.capability)
        name = compiled.metadata.name.encode()
        # A library's kernel belongs to no context, so any thread can launch it on ggml's stream.
        library = ctypes.c_void_p()
        kernel = ctypes.c_void_p()
        no_options = None, None, 0, None, None, 0
        self._call("cuLibraryLoadData", ctypes.byref(library), compiled.kernel, *no_options)
        self._call("cuLibraryGetKernel", ctypes.byref(kernel), library, name)

        c_arguments = [_C_TYPES.get(x.type, ctypes.c_void_p)() for x in variant.parameters]
        c_arguments += [ctypes.c_void_p() for _ in range(_SCRATCH_POINTERS)]
        pointers = (ctypes.c_void_p * len(c_arguments))(*map(ctypes.addressof, c_arguments))
        block = variant.warps * _WARP_THREADS, 1, 1

        def launch(grid: Grid, values: Sequence[float], stream: int | None) -> None:
            for c_argument, value in zip(c_arguments, values, strict=False):
                c_argument.value = value
            sizes = *grid, *block, compiled.metadata.shared
            self._call("cuLaunchKernel", kernel, *sizes, ctypes.c_void_p(stream), pointers, None)

        return launch

    def _attribute(self, device: ctypes.c_int, attribute: int) -> int:
        value = ctypes.c_int()
        self._call("cuDeviceGetAttribute", ctypes.byref(value), attribute, device)
        return value.value

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._driver, function)(*arguments):
            raise DeviceError(f"CUDA's driver answered {function} with error {status}")
