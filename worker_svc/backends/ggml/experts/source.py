"""A source finds a stage's experts in RAM or on disk, and copies them to the card."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from evener.checkpoint.gguf_file import StoredTensor
from evener.models.ops import ExpertWeights
from worker_svc.backends.disk import Disk
from worker_svc.backends.ggml.device import Copy
from worker_svc.backends.ggml.experts.policy import ABSENT, Arrival
from worker_svc.backends.ggml.experts.ram import ExpertIds, RamTier
from worker_svc.backends.ggml.experts.stored import StoredExperts, WholeStacks, runs
from worker_svc.backends.ggml.tensor import Region
from worker_svc.backends.ggml.uploader import AnyCopy, FileCopy, Upload, Uploader
from worker_svc.backends.progress import Progress
from worker_svc.meter import Meter

_MAX_GUARD_BYTES = 4096


class Stack:
    """A stack has slots for experts of one format, with each part in a region of the card.

    CUDA zeroes a matrix's guard as the matrix is made, so make stacks before their memory is used.
    """

    def __init__(self, stored: StoredExperts, slots: int, regions: Sequence[Region]) -> None:
        """Lay out room for `slots` experts like `stored`, in a region for each matrix or bias."""
        self.slots = slots
        self.regions = regions
        self.weights = stored.parts.like(map(Region.tensor, regions, stored.layouts(slots)))
        self.raw = [region.as_bytes() for region in regions]  # each part, with its guard


class ExpertSource:
    """A source owns the RAM and disk tiers of a stage's experts, and the link to its card."""

    def __init__(
        self,
        stored: Iterable[ExpertWeights[StoredTensor]],
        uploader: Uploader,
        disk: Disk,
        top_k: int,
        meter: Meter,
        progress: Progress,
        kept: WholeStacks,
    ) -> None:
        """`stored` has each layer's experts, and `kept` those left in RAM when the split moved."""
        self.card = card = uploader.card
        self.uploader = uploader
        self.disk = disk
        self.meter = meter
        self.progress = progress
        self.layers = [StoredExperts(each, card) for each in stored]
        self.ram = RamTier(card, self.layers, disk, top_k, kept)
        self._zeros = card.allocate_pinned(_MAX_GUARD_BYTES)
        self._zeros.fill(0)

    def upload(self, copies: Iterable[AnyCopy], numbers: ExpertIds) -> Upload:
        """Start these copies in the background, and keep their experts in RAM until they end.

        Each of `numbers` names one of those experts, as `layer * experts + expert`.
        """
        reads_disk = (self.ram.slot_of.take(numbers) == ABSENT).any()
        disk = self.disk if reads_disk else None
        upload = self.uploader.send(copies, self.ram.is_pinned, self.meter, disk)
        self.ram.hold(numbers, upload)
        return upload

    def copies(self, stack: Stack, placed: Iterable[Arrival]) -> Iterator[AnyCopy]:
        """Yield the copies for each (layer, expert, slot), from RAM if it is there by then."""
        ram_slot_of = self.ram.slot_of.item
        located = ((layer, ram_slot_of(layer, x), x, slot) for layer, x, slot in placed)
        for (layer, is_on_disk), group in itertools.groupby(located, _layer_and_tier):
            stored = self.layers[layer]
            moves = ((expert if is_on_disk else at, slot) for _, at, expert, slot in group)
            kinds: list[Callable[..., AnyCopy]]
            if is_on_disk:
                kinds = [partial(FileCopy, file=part.file) for part in stored.parts]
                starts = [part.offset for part in stored.parts]
            else:
                kinds = [Copy] * len(stack.raw)
                starts = self.ram.stacks[layer].addresses
            parts = list(zip(kinds, stack.raw, starts, stored.part_bytes, strict=True))
            for (index, slot), count in runs(moves):
                for kind, target, start, size in parts:
                    yield kind(target, slot * size, start + index * size, count * size)

    def copies_with_guard(
        self, stack: Stack, layer: int, experts: Sequence[int], first_slot: int = 0
    ) -> Iterator[AnyCopy]:
        """Yield the copies that put these experts in consecutive slots, with zeros after them.

        Kernels read on past the last slot, where another format's bytes could be NaN.
        """
        placed = ((layer, expert, slot) for slot, expert in enumerate(experts, first_slot))
        yield from self.copies(stack, placed)
        end = first_slot + len(experts)
        for target, nbytes in zip(stack.raw, self.layers[layer].part_bytes, strict=True):
            if guard_bytes := target.shape[0] - stack.slots * nbytes:
                yield Copy(target, end * nbytes, self._zeros.ctypes.data, guard_bytes)

    def stacks_in(self, region: Region, slots: Sequence[int]) -> list[Stack]:
        """Return a stack for each layer, with that layer's number of slots, all in one region."""
        by_format = {each.format: (each, n) for each, n in zip(self.layers, slots, strict=True)}
        stacks = {
            key: Stack(stored, count, region.split(stored.footprints(count)))
            for key, (stored, count) in by_format.items()
        }
        return [stacks[stored.format] for stored in self.layers]

    def read_to_ram(self, layer: int, expert: int, ram_slot: int) -> None:
        self.disk.read(self.ram.stacks[layer].reads([expert], [ram_slot]))

    def download(self, stack: Stack, slot: int, layer: int, ram_slot: int) -> None:
        """Queue the copy of an expert from the card back to RAM."""
        rows = self.ram.stacks[layer].rows
        for source, target in zip(stack.raw, (part[ram_slot] for part in rows), strict=True):
            self.card.start_read(source, slot * len(target), target.ctypes.data, len(target))


def _layer_and_tier(located: tuple[int, int, int, int]) -> tuple[int, bool]:
    """Return the layer of a (layer, RAM slot, expert, card slot), and whether it is on disk."""
    layer, ram_slot, _, _ = located
    return layer, ram_slot == ABSENT
