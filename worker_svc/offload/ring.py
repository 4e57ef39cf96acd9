"""Device memory that missed experts pass through: one bay is multiplied while the next arrive."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from evener.ggml import Type
from worker_svc.backends.ggml.device import GgmlDevice
from worker_svc.backends.ggml.tensor import PlacedTensor, TensorLayout
from worker_svc.meter import Meter
from worker_svc.offload.cache import Stack
from worker_svc.offload.host_experts import MOST_GUARD_BYTES, HostExperts
from worker_svc.offload.uploader import Upload, Uploader, Urgency


class Load(NamedTuple):
    """What one bay holds: some of one layer's experts, stacked in this order."""

    layer: int
    experts: tuple[int, ...]


class Ring:
    def __init__(
        self,
        device: GgmlDevice,
        uploader: Uploader,
        layers: Sequence[HostExperts],
        *,
        nbytes: int,
        bays: int,
        urgency: Urgency,
        meter: Meter,
    ) -> None:
        self._device, self._uploader, self._layers = device, uploader, layers
        self._urgency, self._meter, self.bays = urgency, meter, bays
        largest = max(layer.expert_bytes for layer in layers)
        self._bay_bytes = min(max(nbytes // bays, largest), largest * layers[0].count)
        bay = TensorLayout(Type.I8, (self._bay_bytes + MOST_GUARD_BYTES,))
        self._free = device.allocate_tensors([bay] * bays)
        self._filling: dict[Load, tuple[PlacedTensor, Upload]] = {}
        self._taken: list[PlacedTensor] = []

    def loads(self, layer: int, experts: Sequence[int]) -> Iterator[Load]:
        size = self._bay_bytes // self._layers[layer].expert_bytes
        return (Load(layer, tuple(experts[at : at + size])) for at in range(0, len(experts), size))

    def loads_under_way(self, layer: int) -> list[Load]:
        return [load for load in self._filling if load.layer == layer]

    def want(self, loads: Sequence[Load]) -> None:
        """Fetch as many of `loads` as there are bays, in order, and forget all others."""
        if self._taken:
            self._device.synchronize()
        self._refill(loads, still_read=0)

    def stacks(self, loads: list[Load], ahead: list[Load]) -> Iterator[Stack]:
        """Each of `loads` once it has arrived, while the later ones and then `ahead` are fetched.

        Before it asks for the next, the caller launches the one graph that reads this one, having
        waited for all earlier graphs. So the device computes while the host records.
        """
        self.want(loads + ahead)
        for turn, load in enumerate(loads):
            bay, upload = self._filling[load]
            if not upload.done():  # the link is behind, so it gets every bay
                self.want(loads[turn:] + ahead)
            self._finish(upload)
            del self._filling[load]
            self._taken.append(bay)
            yield self._layers[load.layer].stack_in(bay, len(load.experts))
            self._refill(loads[turn + 1 :] + ahead, still_read=1)
        if ahead:
            self.want(ahead)

    def close(self) -> None:
        for _, upload in self._filling.values():
            upload.abandon()

    def _refill(self, loads: Sequence[Load], still_read: int) -> None:
        """A running graph may read the last `still_read` bays that were taken, and no others."""
        while len(self._taken) > still_read:
            self._free.append(self._taken.pop(0))
        window = dict.fromkeys(loads[: self.bays - still_read])
        for load in self._filling.keys() - window.keys():
            bay, upload = self._filling.pop(load)
            self._finish(upload, abandon=True)
            self._free.append(bay)
        for load in window:
            if load not in self._filling:
                bay, host = self._free.pop(), self._layers[load.layer]
                parts = host.parts(bay, load.experts)
                self._filling[load] = bay, self._uploader.send(parts, self._urgency, host.is_pinned)

    def _finish(self, upload: Upload, abandon: bool = False) -> None:
        end = upload.abandon if abandon else upload.wait
        if upload.done():
            sent = end()
        else:
            self._device.synchronize()  # a wait that the device's own work covers costs nothing
            with self._meter.timing("link_wait_ms"):
                sent = end()
        self._meter.add(link_bytes=sent.nbytes, link_busy_ms=sent.busy_ms)
