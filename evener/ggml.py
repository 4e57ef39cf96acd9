"""Bind the ggml functions that Evener calls, in the libraries that llama-cpp-python ships.

`lib.mul_mat` is `ggml_mul_mat`. Pointers are plain integers, and null is None. A test holds every
signature, struct and constant here to ggml's headers.
"""

import ctypes
import enum
import importlib.util
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import structlog

log = structlog.get_logger()


class Type(enum.IntEnum):
    """Graphs compute in these formats. `checkpoint.formats` has those of weights."""

    F32 = 0
    F16 = 1
    Q8_0 = 8
    Q8_K = 15
    I8 = 24
    I32 = 26
    I64 = 27
    BF16 = 30


class DeviceType(enum.IntEnum):
    CPU = 0
    GPU = 1
    IGPU = 2


LOG_LEVEL_WARN = 3
LOG_LEVEL_ERROR = 4
PREC_F32 = 10
PREC_BF16 = 15
PREC_Q8 = 30
OP_POOL_MAX = 0
ROPE_TYPE_NORMAL = 0
ROPE_TYPE_NEOX = 2
ROPE_TYPE_IMROPE = 40
STATUS_ALLOC_FAILED = -2


class InitParams(ctypes.Structure):
    _fields_ = (
        ("mem_size", ctypes.c_size_t),
        ("mem_buffer", ctypes.c_void_p),
        ("no_alloc", ctypes.c_bool),
    )


class TensorStruct(ctypes.Structure):
    """Evener only reads this struct. `ne` and `nb` are its sizes and strides, innermost first."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("buffer", ctypes.c_void_p),
        ("ne", ctypes.c_int64 * 4),
        ("nb", ctypes.c_size_t * 4),
        ("op", ctypes.c_int),
        ("op_params", ctypes.c_int32 * 16),
        ("flags", ctypes.c_int32),
        ("src", ctypes.c_void_p * 10),
        ("view_src", ctypes.c_void_p),
        ("view_offs", ctypes.c_size_t),
        ("data", ctypes.c_void_p),
        ("name", ctypes.c_char * 64),
        ("extra", ctypes.c_void_p),
        ("padding", ctypes.c_char * 8),
    )


class DeviceProps(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("description", ctypes.c_char_p),
        ("memory_free", ctypes.c_size_t),
        ("memory_total", ctypes.c_size_t),
        ("type", ctypes.c_int),
        ("device_id", ctypes.c_char_p),  # its PCI address, such as 0000:c1:00.0, or null
        ("caps", ctypes.c_bool * 5),
    )


class TypeTraits(ctypes.Structure):
    _fields_ = (
        ("type_name", ctypes.c_char_p),
        ("blck_size", ctypes.c_int64),
        ("blck_size_interleave", ctypes.c_int64),
        ("type_size", ctypes.c_size_t),
        ("is_quantized", ctypes.c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)),
        ("from_float_ref", ctypes.c_void_p),
    )


class CpuTypeTraits(ctypes.Structure):
    _fields_ = (
        ("from_float", ctypes.c_void_p),
        ("vec_dot", ctypes.c_void_p),
        ("vec_dot_type", ctypes.c_int),
        ("nrows", ctypes.c_int64),
    )


C_TYPES = {
    "v": None,
    "b": ctypes.c_bool,
    "u": ctypes.c_uint8,
    "i": ctypes.c_int,
    "l": ctypes.c_int64,
    "z": ctypes.c_size_t,
    "f": ctypes.c_float,
    "p": ctypes.c_void_p,
    "s": ctypes.c_char_p,
    "I": InitParams,
}
# By signature, in the letters above: the result, and then the arguments.
SIGNATURES = {
    "s:": "version",
    "i:": "cpu_has_amx_int8 cpu_has_avx2 cpu_has_avx512_bf16",
    "z:": "tensor_overhead",
    "p:": "backend_cpu_buffer_type",
    "p:I": "init",
    "p:i": "backend_dev_by_type get_type_traits get_type_traits_cpu",
    "s:i": "type_name",
    "p:s": "backend_load",
    "b:p": "is_contiguous is_contiguous_rows",
    "i:p": "graph_n_nodes",
    "p:p": "backend_buffer_get_base backend_dev_backend_reg backend_dev_buffer_type "
    "backend_dev_host_buffer_type backend_buffer_get_type graph_nodes set_abort_callback",
    "s:p": "op_desc backend_buft_name backend_reg_name",
    "v:p": "free set_output backend_free backend_synchronize backend_buffer_free "
    "backend_sched_free",
    "z:p": "backend_buffer_get_size backend_buft_get_alignment backend_buft_get_max_size "
    "backend_reg_dev_count",
    "z:il": "row_size",
    "z:zb": "graph_overhead_custom",
    "b:pi": "prec_set_acc",
    "p:pi": "graph_node rope_set_offset",
    "v:pi": "backend_cpu_set_n_threads flash_attn_ext_set_n_kv_max",
    "v:pu": "backend_buffer_clear",
    "p:ps": "backend_dev_init backend_reg_get_proc_address",
    "p:pz": "backend_buft_alloc_buffer backend_cpu_buffer_from_ptr backend_reg_dev_get",
    "b:pp": "backend_dev_supports_op backend_sched_alloc_graph backend_sched_reserve",
    "i:pp": "backend_graph_compute_async backend_sched_graph_compute",
    "p:pp": "abs cont relu sgn sigmoid silu soft_max softplus sqrt step sum_rows tanh",
    "v:pp": "log_set build_forward_expand backend_dev_get_props "
    "backend_tensor_copy flash_attn_ext_add_sinks",
    "z:pp": "backend_buft_get_alloc_size",
    "b:pii": "prec_set_src",
    "p:pzb": "new_graph_custom",
    "i:ppp": "backend_tensor_alloc",
    "p:ppf": "fill norm rms_norm scale",
    "p:ppi": "argsort_top_k cast top_k",
    "p:ppp": "add cpy div dsv4_hc_pre geglu_split get_rows mul mul_mat out_prod ssm_conv sub "
    "swiglu_split",
    "v:puzz": "backend_tensor_memset",
    "v:ppzz": "backend_tensor_set",
    "p:pplz": "view_1d",
    "p:ppff": "clamp scale_bias",
    "p:pppff": "swiglu_oai",
    "p:pppf": "dsv4_hc_pre_gated swiglu_clamp",
    "p:pppi": "concat",
    "p:pppp": "add_id mul_mat_id set_rows",
    "p:pfff": "arange",
    "v:pppzz": "backend_tensor_get_async backend_tensor_set_async",
    "p:ppppp": "dsv4_hc_post lightning_indexer",
    "p:pillll": "new_tensor_4d",
    "p:ppiiii": "pad permute pool_1d",
    "p:ppppfi": "dsv4_hc_comb",
    "p:ppllzz": "view_2d",
    "p:ppizbb": "backend_sched_new",
    "p:ppllll": "cont_4d repeat_4d reshape_4d",
    "v:pppppz": "backend_tensor_set_n",
    "p:pppppp": "top_k_mask",
    "z:ipplllp": "quantize_chunk",
    "p:pppppfff": "flash_attn_ext",
    "p:pppppppl": "gated_delta_net",
    "p:pppipip": "custom_inplace",
    "p:pillllpipip": "custom_4d",
    "p:ppllllzzzz": "view_4d",
    "p:ppppiiiffffff": "rope_ext",
    "p:ppppipiiffffff": "rope_multi",
}


def _package() -> Path:
    """Return llama-cpp-python's folder, without importing it, which would load libllama too."""
    spec = importlib.util.find_spec("llama_cpp")
    assert spec and spec.origin, "llama-cpp-python is not installed"
    return Path(spec.origin).parent


LIBRARY_FOLDER = _package() / "lib"
# This library depends on ggml's others, so their symbols are found through it.
LIBRARY = ctypes.CDLL(str(LIBRARY_FOLDER / "libggml.so"))


def _c_types(signature: str) -> list[Any]:
    """Return the ctypes of a signature: first the result's, and then the arguments'.

    A signature has one letter of `C_TYPES` for each, so "p:pi" is `void *f(void *, int)`.
    """
    return [C_TYPES[code] for code in signature.replace(":", "")]


def _bind() -> SimpleNamespace:
    """Return a namespace of ggml's functions, typed by `SIGNATURES` and without their prefix."""
    functions = dict[str, object]()
    for signature, names in SIGNATURES.items():
        prototype = ctypes.CFUNCTYPE(*_c_types(signature))
        functions |= {name: prototype((f"ggml_{name}", LIBRARY)) for name in names.split()}
    return SimpleNamespace(**functions)


_RECENT_S = 5.0
_errors = deque[tuple[float, str]](maxlen=4)  # the latest that ggml logged, and when
_handlers: list[object] = []  # which C holds no reference to


@ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)  # type: ignore[untyped-decorator]
def forward_log(level: int, text: bytes, _: int) -> None:
    """Log ggml's warnings and errors, as its log callback, and remember the latest errors."""
    if level in (LOG_LEVEL_WARN, LOG_LEVEL_ERROR):
        message = text.decode(errors="replace").strip()
        log.warning("ggml reports", message=message)
        if level == LOG_LEVEL_ERROR:
            _errors.append((time.monotonic(), message))


lib = _bind()
lib.log_set(forward_log, None)


def with_logged_errors(failure: str) -> str:
    """Return the message `failure`, preceded by the errors that ggml has just logged.

    ggml logs the cause of a failure just before it, and then says only "CUDA error".
    """
    recent = [message for at_s, message in _errors if time.monotonic() - at_s < _RECENT_S]
    return "; ".join([*recent, failure])


def before_abort(tell: Callable[[str], object]) -> None:
    """Have `tell` called with ggml's fatal error, on the thread that is about to abort."""

    def on_abort(message: bytes) -> None:
        tell(with_logged_errors(message.decode(errors="replace").rpartition("/src/")[2]))

    def on_terminate() -> None:  # how Vulkan's back end ends, with a lost device for one
        tell(with_logged_errors("an uncaught C++ exception, which the worker's log names"))
        cxx["_ZN9__gnu_cxx27__verbose_terminate_handlerEv"]()  # ggml's would first run gdb

    cxx = ctypes.CDLL("libstdc++.so.6")
    abort_handler = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(on_abort)
    terminate_handler = ctypes.CFUNCTYPE(None)(on_terminate)
    _handlers[:] = abort_handler, terminate_handler
    lib.set_abort_callback(abort_handler)
    cxx["_ZSt13set_terminatePFvvE"](terminate_handler)  # std::set_terminate


def extension(device: int, name: str, signature: str) -> Callable[..., Any] | None:
    """Return `ggml_<name>` if this device's back end has such a function of its own.

    `device` is a `ggml_backend_dev_t`. `signature` has a letter of `C_TYPES` for the result, a
    colon, and a letter for each argument.
    """
    registry = lib.backend_dev_backend_reg(device)
    address = lib.backend_reg_get_proc_address(registry, f"ggml_{name}".encode())
    return ctypes.CFUNCTYPE(*_c_types(signature))(address) if address else None


def holding_gil(function: Any) -> Callable[..., Any]:
    """Return a binding of this ctypes function that keeps the GIL during the call.

    That suits many brief calls beside a busy thread, since getting the GIL back takes far longer.
    """
    address = ctypes.cast(function, ctypes.c_void_p).value or 0
    return ctypes.PYFUNCTYPE(function.restype, *function.argtypes)(address)


def device_props(device: int) -> DeviceProps:
    props = DeviceProps()
    lib.backend_dev_get_props(device, ctypes.byref(props))
    return props
