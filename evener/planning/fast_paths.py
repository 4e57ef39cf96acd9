"""Name the fast paths, which are ways of running a model that need our own kernels on the card."""

from collections.abc import Collection

from evener.errors import InputError
from evener.records import did_you_mean

FUSED_KERNELS = "fused_kernels"
FUSED_PREFILL = "fused_prefill"
ONE_GRAPH = "one_graph"
# They are tested in this order. The last test needs the most memory, and so may not run.
FAST_PATHS = FUSED_KERNELS, ONE_GRAPH, FUSED_PREFILL

MIN_TRITON_ARCH = 75  # Triton compiles for no NVIDIA card older than Turing


def format_fast_paths(paths: Collection[str]) -> str:
    return ",".join(path for path in FAST_PATHS if path in paths) or "none"


def parse_fast_paths(text: str) -> frozenset[str] | None:
    """Return the paths that `--fast-paths` names, or None if the self-test is to choose them."""
    names = frozenset(text.lower().replace("-", "_").replace(",", " ").split())
    if names == {"auto"}:
        return None
    if names == {"none"}:
        return frozenset()
    if names == {"all"}:
        return frozenset(FAST_PATHS)
    unknown = sorted(names.difference(FAST_PATHS))
    if unknown or not names:
        hint = did_you_mean(unknown[0], FAST_PATHS) if unknown else ""
        raise InputError(
            f"--fast-paths is '{text:.60}'. Give auto, none or all, or some of "
            f"{', '.join(FAST_PATHS)}.{hint}"
        )
    return names
