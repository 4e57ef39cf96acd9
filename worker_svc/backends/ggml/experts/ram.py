"""The RAM tier has a stack of experts for each layer, and a table of what the stacks hold.

An expert that is needed and is not here is read from disk, in place of the one that is worth least.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from worker_svc.backends.disk import Disk
from worker_svc.backends.ggml.device import GgmlDevice
from worker_svc.backends.ggml.experts.policy import ABSENT, Rates
from worker_svc.backends.ggml.experts.ram_policy import RamPlan
from worker_svc.backends.ggml.experts.stored import HostStack, StoredExperts, WholeStacks
from worker_svc.backends.ggml.uploader import Upload
from worker_svc.backends.progress import Progress

# A fill that is at least this large goes on in the background, if RAM is ample.
MIN_BACKGROUND_BYTES = 2**30
_TURN_SHARE = 1 / 16  # of a stack: what one turn may replace, so that a prefill spares the rest
_ACTIVITY = "loading experts into RAM"
_NO_EXPERTS = np.zeros(0, np.intp)

ExpertIds = NDArray[np.intp]
Worth = Callable[[int], Rates]  # gives `ram_policy.worth_in_ram` for a layer


class RamTier:
    """`slot_of` is the table, as [layers, experts], with ABSENT for an expert that is not here.

    A layer that never leaves the card has no stack. `version` rises whenever the table changes.
    """

    def __init__(
        self,
        device: GgmlDevice,
        layers: Sequence[StoredExperts],
        disk: Disk,
        top_k: int,
        kept: WholeStacks,
    ) -> None:
        """Set up an empty cache in RAM for the experts of these `layers`.

        `kept` has whole layers of experts that this worker loaded before the split last moved. The
        tier reuses those where it can, and adds its own.
        """
        self._kept = kept
        self._device = device
        self._layers = layers
        self._disk = disk
        self._top_k = top_k
        self.slot_of = np.full((len(layers), layers[0].count if layers else 0), ABSENT, np.int32)
        self.stacks: dict[int, HostStack] = {}
        self.version = 0
        self.is_pinned = True
        self.is_whole = False  # then each stack has all of its layer's experts, for good
        self._filling = deque[tuple[int, Future[HostStack]]]()
        self._readers: list[tuple[Upload, ExpertIds]] = []

    def fill(self, plan: RamPlan, progress: Progress) -> None:
        """Load the plan's experts into RAM.

        A large load goes on in the background, if the plan holds every expert that could miss and
        reads use the file cache. Meanwhile each layer has a few slots, into which steps read what
        they need from disk.
        """
        self.stacks.clear()
        self.slot_of.fill(ABSENT)
        wanted = {at: np.flatnonzero(held) for at, held in enumerate(plan.held) if held.any()}
        for layer, stored in enumerate(self._layers):
            if layer not in wanted:
                self._kept.pop(stored.identity, None)
            elif plan.is_ample and (stack := self._kept.get(stored.identity)):
                self._install(layer, stack, wanted.pop(layer))
        nbytes = sum(len(ids) * self._layers[layer].expert_bytes for layer, ids in wanted.items())
        if plan.is_ample and self._disk.uses_file_cache and nbytes >= MIN_BACKGROUND_BYTES:
            for layer, experts in wanted.items():
                slots = min(2 * self._top_k, len(experts))
                self._install(layer, HostStack.allocate(self._device, self._layers[layer], slots))
            self._fill_in_background(wanted, Progress().of(_ACTIVITY, nbytes))
            return
        advance = progress.of(_ACTIVITY, nbytes)
        for layer, experts in wanted.items():
            stack = _loaded(self._device, self._layers[layer], experts, self._disk, advance)
            self._install(layer, stack, experts)
        self.is_whole = plan.is_ample

    def admit(self, waits: bool = False) -> None:
        """Start to use the layers whose background load has ended. With `waits`, wait for all.

        No graph may be running.
        """
        while self._filling and (waits or self._filling[0][1].done()):
            layer, filled = self._filling[0]
            stack = filled.result()
            self._filling.popleft()
            self._wait_for_readers()
            self._device.synchronize()
            self._install(layer, stack, np.arange(stack.slots))
            self.is_whole = not self._filling

    def hold(self, numbers: ExpertIds, reader: Upload) -> None:
        """Keep these experts, each `layer * experts + expert`, until `reader` has copied them."""
        self._readers = [each for each in self._readers if not each[0].is_done()]
        self._readers.append((reader, numbers))

    def bring(self, layer: int, experts: ExpertIds, worth: Worth) -> bool:
        """Read from disk any of these distinct experts that RAM lacks, and return True.

        They replace the experts that `worth` scores lowest. If they do not all fit at once, read
        none and return False.
        """
        is_here = self.slot_of[layer, experts] != ABSENT
        if is_here.all():
            return True
        absent = experts[~is_here]
        slots = self._free_slots(layer, len(absent), experts[is_here], worth)
        if len(slots) < len(absent):
            return False
        self._start_reading(layer, absent, slots)()
        return True

    def in_turns(self, layer: int, experts: ExpertIds, worth: Worth) -> Iterator[ExpertIds]:
        """Yield these distinct experts in groups, each of which is in RAM until the next.

        Those already in RAM come first. The disk reads the next group while this one is in use.
        Whatever was queued on the device for one group has ended before the next is yielded.
        """
        is_here = self.slot_of[layer, experts] != ABSENT
        ready = experts[is_here]
        waiting = experts[~is_here]
        while len(waiting):
            max_count = max(int(_TURN_SHARE * self.stacks[layer].slots), self._top_k)
            slots = self._free_slots(layer, min(len(waiting), max_count), ready, worth)
            arriving, waiting = np.split(waiting, [len(slots)])
            finish = self._start_reading(layer, arriving, slots)
            try:
                if len(ready):
                    yield ready
            finally:
                finish()
            self._device.synchronize()
            ready = arriving
        if len(ready):
            yield ready

    def replace(self, layer: int, old: int, new: int, write: Callable[[int], None]) -> None:
        """Give expert `old`'s slot to `new`, which `write` is to put in that slot.

        Nothing happens while an upload is reading `old`.
        """
        if self._is_held(layer)[old]:
            return
        slot = int(self.slot_of[layer, old])
        self._evict(layer, [slot])
        write(slot)
        self.slot_of[layer, new] = slot

    def _free_slots(self, layer: int, count: int, in_use: ExpertIds, worth: Worth) -> ExpertIds:
        """Return up to `count` slots to overwrite: empty ones, then the lowest by `worth`.

        Experts that are `in_use` or being uploaded stay. If none is `in_use`, this waits for
        uploads rather than return no slot.
        """
        slot_of = self.slot_of[layer]
        is_here = slot_of != ABSENT
        is_kept = self._is_held(layer)
        is_kept[in_use] = True
        costs = np.full(self.stacks[layer].slots, -np.inf)
        costs[slot_of[is_here]] = np.where(is_kept, np.inf, worth(layer))[is_here]
        slots = costs.argsort(kind="stable")[:count]
        slots = slots[costs[slots] < np.inf]
        if len(slots) or len(in_use):
            return slots
        self._wait_for_readers()
        return self._free_slots(layer, count, in_use, worth)

    def _start_reading(
        self, layer: int, experts: ExpertIds, slots: ExpertIds
    ) -> Callable[[], None]:
        """Start the reads, and return a function that waits for them and updates the table."""
        self._device.synchronize()  # queued copies may still read these slots
        self._evict(layer, slots.tolist())
        reading = self._disk.start(self.stacks[layer].reads(experts.tolist(), slots.tolist()))

        def finish() -> None:
            reading.finish()
            self.slot_of[layer, experts] = slots

        return finish

    def _evict(self, layer: int, slots: list[int]) -> None:
        """Mark the experts in these RAM slots of a layer as absent."""
        is_evicted = np.zeros(self.stacks[layer].slots + 1, np.bool_)  # the last stands for ABSENT
        is_evicted[slots] = True
        self.slot_of[layer, is_evicted[self.slot_of[layer]]] = ABSENT
        self.version += 1

    def _is_held(self, layer: int) -> NDArray[np.bool_]:
        """Return whether an unfinished upload is reading each of the layer's experts."""
        is_held = np.zeros(self.slot_of.shape, np.bool_)
        for reader, numbers in self._readers:
            if not reader.is_done():
                is_held.flat[numbers] = True
        return np.asarray(is_held[layer])

    def _wait_for_readers(self) -> None:
        """Wait for every upload that is copying experts from RAM to the card."""
        while self._readers:
            self._readers.pop()[0].wait()

    def _install(self, layer: int, stack: HostStack, experts: ExpertIds = _NO_EXPERTS) -> None:
        """Make this the layer's stack, whose first slots hold `experts` in order."""
        self.stacks[layer] = stack
        self.slot_of[layer] = ABSENT
        self.slot_of[layer, experts] = np.arange(len(experts))
        if self._disk.uses_file_cache and len(experts) == stack.stored.count:
            self._kept[stack.stored.identity] = stack
        self.is_pinned = all(each.is_pinned for each in self.stacks.values())
        self.version += 1

    def _fill_in_background(
        self, wanted: dict[int, ExpertIds], advance: Callable[[int], None]
    ) -> None:
        """Load each layer's `wanted` experts on another thread, which tells `advance` the bytes."""
        thread = ThreadPoolExecutor(1, "fill")
        weakref.finalize(self, thread.shutdown, wait=False, cancel_futures=True)
        disk = Disk(uses_file_cache=True)
        for layer, experts in wanted.items():
            task = thread.submit(_loaded, self._device, self._layers[layer], experts, disk, advance)
            self._filling.append((layer, task))


def _loaded(
    device: GgmlDevice,
    stored: StoredExperts,
    experts: ExpertIds,
    disk: Disk,
    advance: Callable[[int], None],
) -> HostStack:
    """Return a new stack with these experts read from disk, and tell `advance` its bytes."""
    stack = HostStack.allocate(device, stored, len(experts))
    disk.read(stack.reads(experts.tolist(), range(len(experts))))
    advance(stack.nbytes)
    return stack
