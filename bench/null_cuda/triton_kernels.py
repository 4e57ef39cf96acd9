"""Our Triton kernels on the null device, where they are counted and only `fetch` has an effect."""

import ctypes
import math
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace

import numpy as np
from numpy.typing import NDArray

from worker_svc.backends.ggml.kernels.call import Grid, KernelVariant, Launch


class NullKernels:
    """At each run of a graph, the device launches a kernel of indices with no stream."""

    def __init__(self, library: ctypes.CDLL, card: int) -> None:
        self._library = library
        self._card = card
        library.null_cuda_launch.argtypes = ctypes.c_char_p, ctypes.c_void_p
        library.null_cuda_count_upload.argtypes = ctypes.c_int, ctypes.c_size_t

    def load(self, variant: KernelVariant) -> Launch:
        """Return a function that stands in for launching this Triton kernel. Nothing compiles."""
        return partial(self._launch, variant)

    def doorbell_callback(self, name: str) -> int:
        return 0  # the device skips any graph in which the CPU has experts

    def _launch(
        self, variant: KernelVariant, grid: Grid, values: Sequence[float], stream: int | None
    ) -> None:
        """Count a launch on `stream`, or with no stream emulate the `fetch` kernel on the host.

        `fetch` copies missed experts to the card, and later operations need the cache slots that it
        assigns. `values` are the kernel's arguments, with pointers as addresses.
        """
        name = variant.kernel.__name__
        if stream:
            self._library.null_cuda_launch(name.encode(), stream)
            return
        assert name == "fetch", f"The null device cannot work out the indices of {name}."
        arguments = dict(zip(variant.kernel.arg_names, values, strict=False))
        nbytes = _play_fetch(SimpleNamespace(**arguments, **dict(variant.constants)))
        self._library.null_cuda_count_upload(self._card, nbytes)


def _play_fetch(call: SimpleNamespace) -> int:
    """Emulate the `fetch` kernel, which gives each routed expert a slot in the card's cache.

    `call` has the kernel's arguments by name, with arrays as addresses. The outputs are written in
    place and no weights are copied. Return the bytes that the kernel would read over the link.
    """
    tokens = call.choices // call.top_k
    ids = _ints(call.ids, tokens, call.ids_stride)[:, : call.top_k].ravel().tolist()
    slot_of = _ints(call.slot_of, call.layer + 1, call.experts)[-1]
    is_overwritten = _ints(call.is_overwritten, call.first_slot + int(slot_of.max()) + 1)
    is_overwritten = is_overwritten[call.first_slot :]
    slots = {x: slot_of[x] for x in ids if slot_of[x] >= 0 and not is_overwritten[slot_of[x]]}
    missed = [x for x in dict.fromkeys(ids) if x not in slots]
    spare = _ints(call.spare_slots, call.layer + 1, call.width)[-1].tolist()
    free = missed if call.is_whole else [x for x in spare if x not in slots.values()]
    slots |= zip(missed, free, strict=False)
    fetches = _ints(call.fetch_counts, call.layer + 1, call.width + 1)[-1, len(missed)]

    _ints(call.routed, call.choices)[:] = [slots[x] for x in ids]
    report = _ints(call.report, 3, call.MAX_CHOICES)
    report[0, : call.choices] = ids
    report[2, : call.choices] = [x if x in missed[fetches:] else -1 for x in ids]
    for expert in missed[:fetches]:
        report[1, ids.index(expert)] = slots[expert]
        _ints(call.is_overwritten, call.first_slot + slots[expert] + 1)[-1] = 1
    parts = _ints(call.parts, call.layer + 1, 3, 2 * call.MAX_PARTS).view(np.int64)
    # Row 2 of a layer's `parts` has the size of each of an expert's tensors, in 4-byte words.
    return int(4 * fetches * parts[-1, 2].sum())


def _ints(address: int, *shape: int) -> NDArray[np.int32]:
    """Return a writable int32 array of this shape, over the memory at `address`."""
    memory = (ctypes.c_int32 * math.prod(shape)).from_address(address)
    return np.frombuffer(memoryview(memory), np.int32).reshape(shape)
