"""The hook lets ggml's CUDA graphs hold our own kernels. See `kernels/launch.py`."""

from pathlib import Path

DOORBELL_SOURCE = Path(__file__).with_name("doorbell.c")
HOOKED_FILE = "ggml/src/ggml-cuda/ggml-cuda.cu"

# Each of these functions gets these first statements.
_PROLOGUES = {
    "ggml_backend_cuda_device_supports_op": """
    if (op->op == GGML_OP_CUSTOM) {
        return true;
    }""",
    "ggml_cuda_compute_forward": """
    if (dst->op == GGML_OP_CUSTOM) {
        ggml_custom_op_params custom;
        memcpy(&custom, dst->op_params, sizeof(custom));
        custom.fun(dst, 0, 1, ctx.stream());
        return true;
    }""",
    "ggml_backend_cuda_reg_get_proc_address": """
    if (strcmp(name, "ggml_doorbell_wait") == 0) {
        return (void *) ggml_doorbell_wait;
    }
    if (strcmp(name, "ggml_doorbell_post") == 0) {
        return (void *) ggml_doorbell_post;
    }""",
}


def with_hook(source: str) -> str:
    """Patch the text of ggml-cuda.cu, so that ggml's CUDA graphs can run Evener's own kernels.

    Each function in `_PROLOGUES` gets new first statements, and the text of doorbell.c goes on top.
    """
    lines = source.splitlines()
    for function, prologue in _PROLOGUES.items():
        (index,) = (
            number
            for number, line in enumerate(lines)
            if line.startswith("static") and f" {function}(" in line
        )
        lines[index] += prologue
    return "\n".join([DOORBELL_SOURCE.read_text(), *lines, ""])
