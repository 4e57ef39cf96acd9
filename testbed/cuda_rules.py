"""Check what ggml's CUDA and HIP kernels demand of a graph, without a card.

Breaking one of these passes on the CPU and on Vulkan. On CUDA it falls back, aborts, or gives wrong
values. They were read from `ggml/src/ggml-cuda` in the pinned llama.cpp.
"""

import numpy as np

from evener.ggml import TensorStruct, Type, lib
from worker_svc.backends.ggml.device import GgmlDevice
from worker_svc.backends.ggml.scheduler import GraphScheduler

_FLOATS = Type.F32, Type.F16
_NO_KERNEL_NEEDED = {"NONE", "RESHAPE", "VIEW", "PERMUTE"}
_ELEMENTWISE = {"ABS", "SGN", "RELU", "SILU", "SOFTPLUS", "SQRT", "SCALE", "CLAMP"}
_ELEMENTWISE |= {"TANH", "FILL"}
_ON_CONTIGUOUS_F32 = _ELEMENTWISE | {
    "SOFT_MAX",
    "SUM_ROWS",
    "ARGSORT",
    "TOP_K",
    "PAD",
    "POOL_1D",
}
_CASTS = {(a, b) for kinds in (_FLOATS, (Type.F32, Type.I32)) for a in kinds for b in kinds}


def _sources(node):
    return [TensorStruct.from_address(src) for src in TensorStruct.from_address(node).src if src]


def _rows_are_even(x):
    """Return whether a ggml tensor's rows are one stride apart, across its outer axes too."""
    return all(x.ne[i] == 1 or x.nb[i] == x.nb[i - 1] * x.ne[i - 1] for i in (2, 3))


def attention_has_kernel(q, k, v):
    """Return whether CUDA's flash attention has a kernel for these ggml tensors' head widths.

    The widest heads need at least two query heads for each key head. In latent attention (MLA), the
    values must also be a view of the keys.
    """
    is_shared = q.ne[2] >= 2 * k.ne[2]
    if (k.ne[0], v.ne[0]) == (576, 512):
        return is_shared and (v.view_src, v.view_offs) == (k.view_src, k.view_offs)
    widths = 64, 72, 128, 256
    return k.ne[0] == v.ne[0] and (k.ne[0] in widths or (k.ne[0] == 512 and is_shared))


def broken_rule(node):
    """Return in words the rule of CUDA's kernels that a ggml node breaks, or None if it is fine."""
    name, sources = lib.op_desc(node).decode(), _sources(node)
    result = TensorStruct.from_address(node)
    if name in _NO_KERNEL_NEEDED or name in ("ARANGE", "CUSTOM", "CONT", "CONCAT", "TOP_K_MASK"):
        return None
    first = sources[0]
    if name in _ON_CONTIGUOUS_F32:
        holds = first.type == Type.F32 and lib.is_contiguous(result.src[0])
        return None if holds else f"{name} needs contiguous f32"
    match name:
        case "NORM" | "RMS_NORM" | "ROPE" | "SIGMOID":
            holds, rule = first.type == Type.F32 and first.nb[0] == 4, "whole rows of f32"
        case "ADD" | "SUB" | "MUL" | "DIV" | "REPEAT":
            holds, rule = all(x.type in _FLOATS for x in sources), "no integer arithmetic"
        case "DSV4_HC_PRE" | "DSV4_HC_POST" | "DSV4_HC_COMB":
            holds, rule = all(x.type == Type.F32 for x in sources), "f32, at any strides"
        case "SWIGLU" | "SWIGLU_OAI" | "SWIGLU_CLAMP" | "GEGLU":
            holds = all(x.type == Type.F32 and x.nb[0] == 4 and _rows_are_even(x) for x in sources)
            rule = "whole rows of f32, evenly spaced"
        case "ADD_ID":
            holds = [x.nb[0] for x in sources] == [4, 4, 4] and sources[1].type == Type.F32
            rule = "whole rows of f32"
        case "CPY":
            holds, rule = (first.type, result.type) in _CASTS, "no such conversion"
        case "GET_ROWS":
            holds = first.type in (*_FLOATS, Type.Q8_0, Type.I32)
            rule = "rows of f32, f16, Q8_0 or int32 only"
        case "SET_ROWS":
            holds, rule = first.type == Type.F32, "rows are stored from f32"
        case "MUL_MAT" | "MUL_MAT_ID":
            holds, rule = sources[1].type == Type.F32 and sources[1].nb[0] == 4, "f32 inputs only"
            if name == "MUL_MAT_ID" and sources[2].ne[1] > 8192:
                holds, rule = False, "at most 8,192 tokens, whose ids must fit shared memory"
        case "FLASH_ATTN_EXT":
            holds, rule = attention_has_kernel(*sources[:3]), "this head width"
            if sources[1].ne[1] % 256:
                holds, rule = False, "the fast kernels need keys in 256s"
        case "LIGHTNING_INDEXER":
            holds, rule = (
                first.ne[0] == 128 and first.ne[1] in (4, 32, 64),
                "4, 32 or 64 heads of 128",
            )
        case "SSM_CONV":
            holds = first.ne[1] % 128 == 0 and sources[1].ne[0] in (2, 3, 4, 5, 7, 9, 15)
            rule = "channels in 128s, and certain numbers of taps"
        case "GATED_DELTA_NET":
            holds = first.ne[0] in (16, 32, 64, 128) and list(first.nb) == list(sources[1].nb)
            rule = "heads of 16 to 128, with q and k laid out alike"
        case _:
            holds, rule = False, "nobody has read CUDA's rules for it"
    return None if holds else f"{name}: {rule}"


def broken_id_rule(node):
    """Return in words how a MUL_MAT_ID node's expert ids break CUDA's rules, or None.

    The node must have run in host memory, with its ids kept as an output.
    """
    stack, _, ids = _sources(node)
    data = np.ctypeslib.as_array(
        (np.ctypeslib.as_ctypes_type(np.int32) * (ids.nb[1] // 4 * ids.ne[1])).from_address(
            ids.data
        )
    )
    by_token = np.sort(data.reshape(ids.ne[1], -1)[:, : ids.ne[0]])
    if by_token.min() < 0 or by_token.max() >= stack.ne[2]:
        return "MUL_MAT_ID: an id is -1, or past the stack"
    return "MUL_MAT_ID: a token has one slot twice" if (np.diff(by_token) == 0).any() else None


def _nodes(graph):
    return [lib.graph_node(graph, i) for i in range(lib.graph_n_nodes(graph))]


def _products(graph):
    """Return the graph's MUL_MAT_ID nodes, which multiply tokens by their experts."""
    return [node for node in _nodes(graph) if lib.op_desc(node) == b"MUL_MAT_ID"]


def check_shapes(graph):
    """Assert that CUDA has a kernel for the types and shapes of every node in a ggml graph."""
    broken = {broken_rule(node) for node in _nodes(graph)} - {None}
    assert not broken, broken


def enforce(monkeypatch):
    """Patch the ggml back end to assert CUDA's rules on every graph of a card, real or emulated.

    Expert ids are checked only on an emulated card, where reading them costs no wait.
    """
    launch = GgmlDevice.launch

    def is_emulated(device):
        return device.is_card and device.is_host

    def checked(original):
        """Wrap a scheduler's method to check the graph first, and to keep its expert ids."""

        def method(scheduler, graph):
            device = scheduler.device
            if device.is_card:
                check_shapes(graph.pointer)
                assert all(map(device.supports, graph.nodes())), "the CPU runs an operation"
            for node in _products(graph.pointer) if is_emulated(device) else ():
                lib.set_output(TensorStruct.from_address(node).src[2])
            original(scheduler, graph)

        return method

    def checked_launch(device, graph, owner):
        launch(device, graph, owner)
        broken = set(map(broken_id_rule, _products(graph) if is_emulated(device) else ())) - {None}
        assert not broken, broken

    monkeypatch.setattr(GraphScheduler, "reserve", checked(GraphScheduler.reserve))
    monkeypatch.setattr(GraphScheduler, "lay_out", checked(GraphScheduler.lay_out))
    monkeypatch.setattr(GgmlDevice, "launch", checked_launch)
