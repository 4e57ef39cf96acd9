"""`run_kernel` makes a Triton kernel a node of a ggml graph.

The node is a custom operation, for which the CUDA module's hook calls us with its stream. A CUDA
graph captures our launch with ggml's own, so a graph that is replayed runs no Python.
"""

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from evener.ggml import TensorStruct, Type
from worker_svc.backends import kernel_errors
from worker_svc.backends.ggml.device import GgmlDevice
from worker_svc.backends.ggml.graph import Graph, Node
from worker_svc.backends.ggml.kernels.call import Grid, KernelVariant, Launch, Parameter
from worker_svc.backends.ggml.tensor import GgmlTensor, TensorLayout, innermost_first

# A tensor or an array is passed as a pointer to its first value. An array must be pinned memory.
Argument = GgmlTensor | NDArray[Any] | int | float

_MAX_SOURCES = 8  # of a custom operation that works in place
_VECTOR_BYTES = 16
_ELEMENT_TYPES: dict[int, str] = {
    Type.F32: "fp32",
    Type.F16: "fp16",
    Type.BF16: "bf16",
    Type.I32: "i32",
    Type.I64: "i64",
}
_ARRAY_TYPES = {np.float32: "fp32", np.int32: "i32", np.int64: "i64"}
_FLOAT = Parameter("fp32")
_INTEGER = Parameter("i32")


@dataclass
class KernelNode:
    device: GgmlDevice
    launch: Launch
    grid: Grid
    arguments: list[TensorStruct | float]  # a tensor has its address only once it is laid out

    def run(self, stream: int | None) -> None:
        """Launch the kernel on this stream, with the addresses that its tensors now have."""
        values = [x.data if isinstance(x, TensorStruct) else x for x in self.arguments]
        self.launch(self.grid, values, stream)


_nodes = WeakValueDictionary[int, KernelNode]()  # by the address of ggml's node


def run_kernel(
    graph: Graph,
    kernel: Any,
    grid: Sequence[int],
    result: TensorLayout | Node,
    *arguments: Argument,
    warps: int = 4,
    **constants: object,
) -> Node:
    """Record a launch of `kernel(result, *arguments, **constants)`, and return its result.

    If `result` is a layout, the kernel writes new memory that overlaps no argument. If it is a
    node, the kernel changes that in place. The graph knows only of the first eight tensors, so any
    further ones must already have addresses. Each set of constants is compiled when it is first
    recorded, which takes a second, so pass what varies by step as an argument.
    """
    assert graph.device.kernels
    operands = [_operand(graph, x) for x in arguments]
    tensors = [ctypes.addressof(x) for x in operands if isinstance(x, TensorStruct)]
    assert all(TensorStruct.from_address(x).data for x in tensors[_MAX_SOURCES:])
    del tensors[_MAX_SOURCES:]
    custom = (ctypes.c_void_p * len(tensors))(*tensors), len(tensors), _CALLBACK_ADDRESS, 1, None
    if isinstance(result, Node):
        node = graph.op("custom_inplace", result, *custom)
    else:
        sizes = innermost_first(result.shape)
        node = graph.op("custom_4d", result.type, *sizes, *custom, rank=len(result.shape))

    parameters = tuple(map(_parameter, [node, *arguments], [node.struct, *operands]))
    launch = graph.device.kernels.load(
        KernelVariant(kernel, parameters, tuple(constants.items()), warps)
    )
    x, y, z = *grid, *[1] * (3 - len(grid))
    _nodes[node.pointer] = kept = KernelNode(
        graph.device, launch, (x, y, z), [node.struct, *operands]
    )
    graph.owned.append(kept)
    return node


def _operand(graph: Graph, argument: Argument) -> TensorStruct | float:
    """Return a kernel's argument as a tensor's struct, an array's address or a number."""
    if isinstance(argument, GgmlTensor):
        return TensorStruct.from_address(graph.operand(argument))
    if isinstance(argument, np.ndarray):
        graph.owned.append(argument)
        return int(argument.ctypes.data)
    return argument


def _parameter(argument: Argument, operand: TensorStruct | float) -> Parameter:
    """Return Triton's type for a kernel's argument, and for a pointer whether it is aligned.

    `operand` is the same argument as a tensor's struct, an array's address or a number.
    """
    if isinstance(operand, TensorStruct):
        # The allocator aligns whatever has no address yet, so then only a view's offset counts.
        is_aligned = (operand.data or operand.view_offs) % _VECTOR_BYTES == 0
        return _pointer(_ELEMENT_TYPES.get(operand.type, "i8"), is_aligned)
    if isinstance(argument, np.ndarray):
        return _pointer(_ARRAY_TYPES[argument.dtype.type], operand % _VECTOR_BYTES == 0)
    return _FLOAT if isinstance(argument, float) else _INTEGER


@functools.cache
def _pointer(element_type: str, is_aligned: bool) -> Parameter:
    """Describe a Triton kernel's pointer argument, to elements such as `fp32`."""
    return Parameter(f"*{element_type}", is_aligned)


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_int, ctypes.c_void_p)
def _callback(pointer: int, thread: int, _threads: int, stream: int | None) -> None:
    """Launch the kernel of the custom node at `pointer`, when ggml reaches that node.

    An exception cannot cross C frames, so it is kept for the device to raise afterwards.
    """
    if thread:  # on the CPU, each of a graph's threads calls this
        return
    node = _nodes[pointer]
    try:
        node.run(stream)
    except BaseException as error:
        kernel_errors.record(node.device, error)


_CALLBACK_ADDRESS = ctypes.cast(_callback, ctypes.c_void_p).value
