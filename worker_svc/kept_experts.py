"""Keep a stage's experts in RAM while the split moves, for the stage that follows it."""

import asyncio

from evener.planning.inventory import Inventory
from worker_svc.backends.ggml.experts.stored import WholeStacks
from worker_svc.compute_thread import ComputeThread
from worker_svc.hardware.devices import with_device

_WAIT_S = 15  # for the next stage, which a worker that the new plan leaves out never gets


class KeptExperts:
    """Only the compute thread changes `stacks`, and only the event loop calls the methods."""

    def __init__(self, compute: ComputeThread) -> None:
        """Start empty. Experts are kept in RAM across a change of split, to spare a reload."""
        self.stacks = WholeStacks()  # each entry holds all of one layer's experts, in RAM
        self._compute = compute
        self._expects_move = False
        self._waiting: asyncio.TimerHandle | None = None  # frees them if no stage follows
        self._ram_gib: float | None = None  # the host's, when nothing was kept

    def expect_move(self) -> None:
        """Note that the split is about to move, so the experts should outlast the current stage."""
        self._expects_move = True

    def begin_stage(self) -> None:
        """Cancel any pending release of the experts in RAM, since the new stage may reuse them."""
        self._expects_move = False
        if self._waiting:
            self._waiting.cancel()

    def end_stage(self) -> None:
        """Free the experts in RAM, after a wait for the next stage if the split is moving."""
        if self._expects_move:
            self._waiting = asyncio.get_running_loop().call_later(_WAIT_S, self._release)
        else:
            self._release()

    def with_own_ram(self, inventory: Inventory) -> Inventory:
        """Return the inventory, with the RAM that kept experts take counted as free.

        To that end, this remembers the host's RAM while no experts are kept, and reports that
        figure while some are.
        """
        if self.stacks and self._ram_gib:
            return with_device(inventory, inventory.devices[0], ram_gib=self._ram_gib)
        self._ram_gib = inventory.hosts[0].ram_gib
        return inventory

    def _release(self) -> None:
        """Free the experts that were kept in the host's RAM for this worker's next stage."""
        self._compute.run_later(self.stacks.clear)
