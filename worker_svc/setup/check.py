"""Run a card's self-test against the CPU, and note a pass."""

import contextlib

from worker_svc.hardware.child_tests import receipt_path, run_in_child
from worker_svc.hardware.found_card import FoundCard, Route

SELF_TEST = "worker_svc.probe.self_test:self_test"
TIMEOUT_S = 900  # Vulkan compiles each shader at its first use


def has_passed(card: FoundCard, route: Route) -> bool:
    """Return whether the card has passed its self-test with this build of ggml and this driver.

    `route` is the ggml back end through which the card is opened, such as CUDA or Vulkan.
    """
    return receipt_path(card, route).exists()


def run_self_test(card: FoundCard, route: Route) -> None:
    """Test the card in a child process, and record a pass by an empty file in the cache.

    `route` names the ggml back end and the card's index in it, such as `cuda:0`, for the child to
    open. A failure raises EvenerError with the end of the child's output.
    """
    receipt = receipt_path(card, route)
    with contextlib.suppress(OSError):
        receipt.unlink()
    run_in_child(SELF_TEST, route, timeout_s=TIMEOUT_S)
    with contextlib.suppress(OSError):  # a cache may be read-only
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.touch()
