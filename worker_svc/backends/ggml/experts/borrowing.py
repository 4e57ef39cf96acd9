"""A card's prefills borrow their buffers from the expert cache."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from evener.pipeline.step import Lane
from evener.planning import memory
from worker_svc.backends.batch import Batch
from worker_svc.backends.ggml.device import GgmlDevice
from worker_svc.backends.ggml.experts.arena import ExpertBudget
from worker_svc.backends.ggml.experts.cache import ExpertCache
from worker_svc.backends.ggml.tensor import PlacedTensor, Region, TensorLayout
from worker_svc.backends.ggml.workspace import Workspace


class BorrowedWorkspace(Workspace):
    """This workspace borrows a prefill's memory from the expert cache, as little as will do."""

    def __init__(self, card: GgmlDevice, cache: ExpertCache, budget: ExpertBudget) -> None:
        """Set up scratch memory whose prefill buffers are borrowed from the expert `cache`.

        `budget` has the model's sizes, from which each prefill's needs are worked out.
        """
        super().__init__(card)
        self._cache = cache
        self._budget = budget
        # A lane is a priority. A long prompt's chunk can be paused for a medium prompt, so each has
        # its own buffer for the residual stream. A short prompt's is too small to need one.
        loans = cache.loans
        self._free_residuals = {Lane.LONG: loans.residual, Lane.MEDIUM: loans.overtaking_residual}
        self.prefills = 0  # that are under way

    @contextmanager
    def prefilling(
        self, tiles: Sequence[Batch], residuals: Sequence[TensorLayout]
    ) -> Iterator[list[PlacedTensor]]:
        """Provide scratch memory for a prefill of these tiles, and yield its residual tensors.

        A tile is the tokens of one graph, and `residuals` are the tiles' layouts. One small tile
        fits in the card's spare memory. Anything larger borrows memory from the expert cache, which
        evicts any experts that lie there.
        """
        lane = tiles[0].lane
        kv_end = max(span.kv_end for tile in tiles for span in tile.spans)
        kv_tokens = min(2 ** (kv_end - 1).bit_length(), self._budget.capacity)  # so it seldom grows
        workspace_bytes = self._budget.workspace_bytes(tiles[0].tokens, kv_tokens)
        residual_bytes = memory.residual_bytes(self._budget.shape, tiles[0].tokens)
        loan = None
        if len(tiles) > 1 or workspace_bytes + residual_bytes > self._budget.spare_bytes:
            whole = self._cache.loans.workspace
            region = whole.part(0, min(self.device.aligned(workspace_bytes), whole.nbytes))
            if region.nbytes > self.prefill.borrowed_bytes:
                self._cache.lend(region)
                self.prefill.release(region)
            loan = self._free_residuals.pop(lane, None)
        self.prefills += 1
        try:
            yield self.tensors(loan, residuals)
        finally:
            self.prefills -= 1
            if loan:
                self._free_residuals[lane] = loan

    def tensors(self, loan: Region | None, layouts: Sequence[TensorLayout]) -> list[PlacedTensor]:
        """Return tensors in `loan`, a region of the expert cache, or else in new memory."""
        sizes = [self.device.aligned(layout.nbytes) for layout in layouts]
        if loan is None or sum(sizes) > loan.nbytes:
            return self.device.allocate_tensors(layouts)
        self._cache.lend(loan.part(0, sum(sizes)))
        return list(map(Region.tensor, loan.split(sizes), layouts))

    def reclaim(self) -> None:
        """Return all borrowed memory to the expert cache. No prefill may be under way."""
        self.prefill.release()
        self._cache.reclaim()
