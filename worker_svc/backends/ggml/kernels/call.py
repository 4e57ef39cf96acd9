"""A graph compiles and launches its Triton kernels through this interface."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol


class Parameter(NamedTuple):
    type: str  # as Triton spells it, such as "*fp32" or "i32"
    is_aligned: bool = False  # to 16 bytes, which lets the compiler use vector loads


class KernelVariant(NamedTuple):
    """A variant holds all that a kernel's machine code depends on."""

    kernel: Any  # a function under `triton.jit`
    parameters: tuple[Parameter, ...]  # its first ones, which get their values at the launch
    constants: tuple[tuple[str, object], ...]  # the others, by name
    warps: int


Grid = tuple[int, int, int]
Launch = Callable[[Grid, Sequence[float], int | None], None]  # takes the values, and a stream


class KernelRunner(Protocol):
    def load(self, variant: KernelVariant) -> Launch:
        """Compile the variant if need be, and return what launches it."""

    def doorbell_callback(self, name: str) -> int:
        """Return the address of a C custom operation by which a CPU graph keeps step with the card.

        "wait" spins until the card sets a flag in pinned memory, and "post" sets the CPU's answer.
        """
