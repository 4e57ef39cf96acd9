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
    """Return the text of `HOOKED_FILE` with the hook in it."""
    lines = source.splitlines()
    for function, prologue in _PROLOGUES.items():
        (index,) = (
            n for n, x in enumerate(lines) if x.startswith("static") and f" {function}(" in x
        )
        lines[index] += prologue
    return "\n".join([DOORBELL_SOURCE.read_text(), *lines, ""])
