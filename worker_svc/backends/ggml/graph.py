"""A `Graph` records ggml operations, with host code at the graph breaks between them."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from evener.ggml import TensorStruct, Type, lib
from worker_svc.backends.ggml.device import GgmlDevice
from worker_svc.backends.ggml.tensor import (
    Context,
    GgmlTensor,
    PlacedTensor,
    TensorLayout,
    innermost_first,
    ints,
)

Fill = Callable[[Any], NDArray[Any]]  # from what a run is fed, to an input's values
Made = TypeVar("Made")

_OPS_PER_CONTEXT = 64
_MAX_TENSORS_PER_OP = 2


@dataclass(eq=False)
class Segment:
    """A segment holds the operations between two graph breaks, which become one ggml graph."""

    roots: list[int] = field(default_factory=list)  # nodes to compute, in this order
    tensors: int = 0  # at least as many as its nodes, and as its leaves


class Node(GgmlTensor):
    """A node is a value in a graph. It may be a view with gaps between its rows."""

    def __init__(self, pointer: int, rank: int, graph: "Graph", segment: Segment | None) -> None:
        """Wrap the ggml tensor at `pointer`, which has `rank` dimensions.

        `segment` is the part of the graph that computes it, or None for a weight, a cache or an
        input.
        """
        super().__init__(pointer, rank, None)
        self.graph = graph
        self.segment = segment

    def __add__(self, other: Self) -> "Node":
        return self.graph.op("add", self, other)

    def __mul__(self, other: Self | float) -> "Node":
        if isinstance(other, Node):
            return self.graph.op("mul", self, other)
        return self if other == 1 else self.graph.op("scale", self.contiguous(), other)

    def reshape(self, *shape: int) -> "Node":
        """Return the values in this shape, as a view if the strides allow. One size may be -1."""
        if -1 in shape:
            missing = math.prod(self.shape) // -math.prod(shape)
            shape = tuple(missing if size == -1 else size for size in shape)
        if shape == self.shape:
            return self
        sizes = innermost_first(shape)
        if lib.is_contiguous(self.pointer):
            return self.graph.op("reshape_4d", self, *sizes, rank=len(shape))
        if shape[:-2] == self.shape[:-1] and lib.is_contiguous_rows(self.pointer):
            # Cutting each row into equal parts needs no copy.
            strides = lib.row_size(self.struct.type, shape[-1]), *self._strides()[1:3]
            return self.graph.op("view_4d", self, *sizes, *strides, 0, rank=len(shape))
        return self.graph.op("cont_4d", self, *sizes, rank=len(shape))

    def narrow(self, axis: int, start: int, length: int) -> "Node":
        """Return a slice as a view, or as a copy if the device could not bind its address."""
        if length == self.shape[axis]:
            return self
        shape = list(self.shape)
        strides = self._strides()
        shape[axis] = length
        offset = start * strides[len(shape) - 1 - axis % len(shape)]
        sizes = innermost_first(tuple(shape))
        view = self.graph.op("view_4d", self, *sizes, *strides[1:], offset)
        is_aligned = view.struct.view_offs % self.graph.device.view_alignment == 0
        return view if is_aligned else self.graph.op("cont", view)

    def _strides(self) -> list[int]:
        """Return the strides in bytes, innermost first, that the next recorded operation will see.

        If host code has run since this node was computed, that operation reads a contiguous copy.
        """
        return list(TensorStruct.from_address(self.graph.operand(self)).nb)

    def flat(self, start: int, length: int | None = None) -> "Node":
        """Return a 1-D view of `length` values from `start`, or of all the rest.

        The view may be unaligned, so only `Graph.store` may use it.
        """
        length = length or math.prod(self.shape) - start
        return self.graph.op("view_1d", self, length, start * self.struct.nb[0], rank=1)

    def swap_axes(self, first: int, second: int) -> "Node":
        last = len(self.shape) - 1  # ggml counts axes from the innermost
        order = [0, 1, 2, 3]
        order[last - first] = last - second
        order[last - second] = last - first
        return self.graph.op("permute", self, *order)

    def contiguous(self) -> "Node":
        return self if lib.is_contiguous(self.pointer) else self.graph.op("cont", self)

    def cast(self, kind: Type) -> "Node":
        return self if self.struct.type == kind else self.graph.op("cast", self, kind)

    def expand(self, *shape: int) -> "Node":
        """Repeat the values along every axis that `shape` makes larger."""
        if shape == self.shape:
            return self
        return self.graph.op("repeat_4d", self, *innermost_first(shape), rank=len(shape))


class Graph:
    """A graph computes the nodes that are passed to `keep`, and those that they depend on."""

    def __init__(self, device: GgmlDevice) -> None:
        self.device = device
        self.steps: list[Segment | Callable[[], object]] = []
        self.inputs: list[tuple[GgmlTensor, Fill]] = []
        # Tensors that need memory outside ggml's scratch, which each segment overwrites. Those of
        # one list share it: a node, and the leaf that stands for it after a break.
        self.persistent: list[list[GgmlTensor]] = []
        self.owned: list[object] = []  # all that must live as long as the program
        self._segment = self._new_segment()
        self._last_actions: list[Callable[[], object]] = []
        self._ops_left = 0
        self._made: dict[Hashable, Any] = {}

    def op(self, name: str, *arguments: object, rank: int = 0) -> Node:
        """Call `ggml_<name>`. The result has its first argument's rank, unless one is given."""
        passed = [self.operand(x) if isinstance(x, GgmlTensor) else x for x in arguments]
        pointer = getattr(lib, name)(self._context(), *passed)
        self._segment.tensors += _MAX_TENSORS_PER_OP
        if not rank:
            first = arguments[0]
            rank = len(first.shape) if isinstance(first, GgmlTensor) else 1
        return Node(pointer, rank, self, self._segment)

    def lift(self, tensor: GgmlTensor) -> Node:
        """Return a node for a tensor that exists outside the graph, such as a weight."""
        self.owned.append(tensor)
        return Node(tensor.pointer, len(tensor.shape), self, None)

    def constant(self, values: NDArray[Any]) -> Node:
        """Return a node for a few values, which are uploaded once and stay on the device."""
        return self.lift(self.device.constant(values))

    def input(self, key: Hashable, layout: TensorLayout, fill: Fill) -> Node:
        """Return a tensor that the host fills before each run. Equal keys share one tensor.

        `fill` computes the values from what the run is fed, which is usually a batch.
        """

        def make() -> Node:
            leaf = self._leaf(layout)
            self.inputs.append((leaf, fill))
            self.persistent.insert(0, [leaf])  # so that the inputs lie together
            return self.lift(leaf)

        return self.once(("input", key), make)

    def given(self, values: NDArray[np.int32]) -> Node:
        """Return an input that has these values in every run."""
        return self.input(object(), ints(*values.shape), lambda _: values)

    def arange(self, count: int) -> Node:
        return self.once(("arange", count), lambda: self.given(np.arange(count, dtype=np.int32)))

    def once(self, key: Hashable, make: Callable[[], Made]) -> Made:
        """Return what the graph has under `key`, such as a mask, and make it on the first call."""
        if key not in self._made:
            self._made[key] = make()
        made: Made = self._made[key]
        return made

    def keep(self, node: Node) -> None:
        """Have the graph compute this node, after all that were kept before it."""
        self._segment.roots.append(self.operand(node))

    def store(self, value: Node, target: Node) -> Node:
        """Record a copy of the value into the target, and return the target after that copy."""
        assert target.segment in (None, self._segment), "a view from before a break is a copy"
        stored = self.op("cpy", value, target)
        self.keep(stored)
        return stored

    def compute_into(self, value: Node, target: PlacedTensor) -> None:
        """Put the value in `target`, with no copy if the value's own operation can write there.

        That operation must come after all that read the target's old values.
        """
        if value.segment is self._segment and self._can_place(value):
            target.buffer.place(value, target.offset)
            self.owned.append(target)
            lib.set_output(value.pointer)
            self.keep(value)
        else:
            self.store(value, self.lift(target).flat(0, math.prod(value.shape)))

    def call(self, action: Callable[[], None]) -> None:
        """Break the graph here: end one ggml graph, and begin another.

        On each run, the host calls `action` once the graphs before the break are launched.
        """
        self.steps.append(action)
        self._segment = self._new_segment()

    def call_first(self, action: Callable[[], object]) -> None:
        """On each run, call `action` before any graph, and before the actions added earlier."""
        self.steps.insert(0, action)

    def call_last(self, action: Callable[[], object]) -> None:
        """On each run, call `action` on the host once all graphs are launched."""
        self._last_actions.append(action)

    def concat(self, parts: Sequence[Node], axis: int = 0) -> Node:
        if len(parts) == 1:
            return parts[0]
        half = len(parts) // 2  # by halves, so that no part is copied more than log n times
        left = self.concat(parts[:half], axis)
        right = self.concat(parts[half:], axis)
        return self.op("concat", left, right, len(left.shape) - 1 - axis)

    def close(self) -> None:
        """End the recording, and break the reference cycles that would delay freeing memory."""
        self._made.clear()
        self.steps += self._last_actions

    def operand(self, tensor: GgmlTensor) -> int:
        """Return the pointer by which the next operation is to read the tensor.

        A node from an earlier ggml graph is read through a leaf that preserves its value.
        """
        self._segment.tensors += 1
        if not isinstance(tensor, Node):
            self.owned.append(tensor)
        elif tensor.segment not in (None, self._segment):
            return self.once(("carried", tensor.pointer), lambda: self._carry(tensor)).pointer
        return tensor.pointer

    def _carry(self, node: Node) -> GgmlTensor:
        """Return a leaf through which a later ggml graph can read a node of an earlier one.

        The node, or a contiguous copy, shares the leaf's memory, which lies outside the scratch
        that each graph overwrites.
        """
        assert node.segment
        computed = GgmlTensor(node.pointer, len(node.shape), None)
        if not self._can_place(node):
            computed = GgmlTensor(lib.cont(self._context(), node.pointer), len(node.shape), None)
            node.segment.tensors += 1
        lib.set_output(computed.pointer)  # else ggml may fuse it into its one reader here
        node.segment.roots.append(computed.pointer)
        self.persistent.append([computed, self._leaf(node.layout)])
        return self.persistent[-1][1]

    def _can_place(self, node: Node) -> bool:
        """Return whether we may choose the node's address.

        A view has no memory of its own, and the CPU cannot compute into a card's.
        """
        has_memory = node.struct.view_src or node.struct.data
        return not has_memory and self.device.supports(node.pointer)

    def _leaf(self, layout: TensorLayout) -> GgmlTensor:
        """Return a new tensor that no operation computes, and that has no memory yet."""
        pointer = lib.new_tensor_4d(self._context(), layout.type, *innermost_first(layout.shape))
        return GgmlTensor(pointer, len(layout.shape), None)

    def _new_segment(self) -> Segment:
        """Begin a new run of operations, which will become one ggml graph."""
        segment = Segment()
        self.steps.append(segment)
        return segment

    def _context(self) -> int:
        """Return a ggml context with room for another operation. ggml aborts on a full one."""
        if not self._ops_left:
            self._current = Context(_OPS_PER_CONTEXT * _MAX_TENSORS_PER_OP)
            self.owned.append(self._current)
            self._ops_left = _OPS_PER_CONTEXT
        self._ops_left -= 1
        return self._current.pointer
