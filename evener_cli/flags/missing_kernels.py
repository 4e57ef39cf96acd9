"""Say, before a plan is made, where one of this host's cards has no kernel for the model."""

from pathlib import Path

from evener.checkpoint.gguf_file import read_header
from evener.checkpoint.locate import locate
from evener.planning.model_shape import ModelShape
from worker_svc.hardware.discovery import find_cards
from worker_svc.hardware.host import available_ram_bytes
from worker_svc.hardware.modules import BACKEND_NAMES, Backend, is_installed

# These were read from each back end's `supports_op` in the pinned llama.cpp.
_MISSING_FORMATS: dict[Backend, set[str]] = {
    "cuda": {"TQ1_0", "TQ2_0"},
    "hip": {"TQ1_0", "TQ2_0"},
    "vulkan": {"F8_E4M3"},
}
_ARCHS_WITHOUT_F16 = "50", "52", "61"  # Vulkan's indexer needs f16 arithmetic


def missing_kernel_notes(model: str, shape: ModelShape) -> list[str]:
    """Return a warning for each card that would leave work to the CPU in every token."""
    formats = _formats(locate(model, weights=False))
    has_indexer = any(layer.is_sparse for layer in shape.layers)
    notes = []
    for card in find_cards(available_ram_bytes()).cards:
        route = next((x for x in card.routes if is_installed(x.module)), card.routes[0])
        cuda = card.route("cuda")
        if missing := sorted(formats & _MISSING_FORMATS[route.backend]):
            lacks = f"{' or '.join(missing)} weights"
            remedy = "Use another quantisation, such as Q8_0 or Q4_K_M."
        elif has_indexer and cuda and route != cuda and cuda.module.arch in _ARCHS_WITHOUT_F16:
            lacks = "this model's indexer"
            remedy = "`evener setup --backend cuda` builds a back end that has one."
        else:
            continue
        notes.append(
            f"{card} has no {BACKEND_NAMES[route.backend]} kernel for {lacks}. The CPU does that "
            f"work in every token, so it is slower than the plan says. {remedy}"
        )
    return notes


def _formats(path: Path) -> set[str]:
    """Return the formats of a GGUF's tensors, such as Q4_K.

    A safetensors folder gives none, since it is quantised into formats that every back end has.
    """
    tensors = read_header(path).tensors.values() if path.is_file() else ()
    return {tensor.format.name for tensor in tensors}
