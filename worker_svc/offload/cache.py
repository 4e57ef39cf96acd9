"""The expert cache: the pools behind the policy's slots, and the table that graphs look up."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from evener.ggml import Type, lib
from evener.models.ops import ExpertWeights
from worker_svc.backends.ggml.device import GgmlDevice
from worker_svc.backends.ggml.graph import Node
from worker_svc.backends.ggml.tensor import PlacedTensor, floats
from worker_svc.backends.interface import OutOfMemoryError
from worker_svc.meter import Meter
from worker_svc.offload.host_experts import HostExperts
from worker_svc.offload.policy import ABSENT, CachePolicy, PoolPlan, Swap
from worker_svc.offload.uploader import Part, Upload, Uploader, Urgency

Stack = ExpertWeights[PlacedTensor]

_STEPS_PER_REVIEW = 8  # looking over every pair takes a millisecond


class _Arrival(NamedTuple):
    """One review's swaps in one pool. Each upload costs the host a switch of threads."""

    pool: int
    swaps: list[Swap]
    upload: Upload


class ExpertCache:
    def __init__(
        self,
        device: GgmlDevice,
        uploader: Uploader,
        layers: Sequence[HostExperts],
        plans: Sequence[PoolPlan],
        policy: CachePolicy,
        meter: Meter,
    ) -> None:
        self._device, self._uploader, self._layers = device, uploader, layers
        self._plans, self._policy, self._meter = plans, policy, meter
        self._pool_of = {layer: pool for pool, plan in enumerate(plans) for layer in plan.layers}
        self._stacks = {pool: self._allocate(pool) for pool in range(len(plans))}
        self._arriving: list[_Arrival] = []
        self.slot_of = np.full_like(policy.slot_of, ABSENT)  # of the pairs that have arrived
        (self._table,) = device.allocate_tensors([floats(*self.slot_of.shape, 1)])

        for pool in self._stacks:
            for swap in policy.fill(pool):
                for target, offset, data, _ in self._parts(swap):
                    lib.backend_tensor_set(target.pointer, data.ctypes.data, offset, len(data))
                self.slot_of[swap.layer, swap.expert] = swap.slot
        self._publish()
        self._is_refilling, self._steps = False, 0  # since the last review

    @property
    def is_lending(self) -> bool:
        return len(self._stacks) < len(self._plans)

    def stack(self, layer: int) -> Stack | None:
        return self._stacks.get(self._pool_of.get(layer, ABSENT))

    def look_up(self, layer: int, topk_ids: Node) -> Node:
        """The slots of contiguous [tokens, top_k] ids. A miss gets a slot whose result is junk."""
        graph, top_k = topk_ids.graph, topk_ids.shape[1]
        if not self._plans[self._pool_of[layer]].spare_slots:
            return topk_ids
        table = graph.lift(self._table).narrow(0, layer, 1)
        slots = graph.op("get_rows", table, topk_ids.reshape(-1)).reshape(*topk_ids.shape)
        # max(slot, k) for the k-th choice, in f32 because CUDA has no integer arithmetic.
        spare = graph.constant(np.arange(top_k, dtype=np.float32))
        return (graph.op("relu", graph.op("sub", slots, spare)) + spare).cast(Type.I32)

    def fits(self, budget_bytes: int) -> bool:
        """Whether `fit` would change nothing."""
        return self._pools_within(budget_bytes) == self._stacks.keys()

    def fit(self, budget_bytes: int) -> None:
        """Lend pools, or take them back empty. No kept graph may refer to one."""
        wanted = self._pools_within(budget_bytes)
        for arrival in self._arriving:
            if arrival.pool not in wanted:
                arrival.upload.abandon()
        self._arriving = [each for each in self._arriving if each.pool in wanted]
        for pool in self._stacks.keys() - wanted:
            del self._stacks[pool]
            self._policy.empty(pool)
            self.slot_of[list(self._plans[pool].layers)] = ABSENT
        try:
            for pool in wanted - self._stacks.keys():
                self._stacks[pool] = self._allocate(pool)
        except OutOfMemoryError:
            pass  # a smaller cache is only slower, and the next step asks again
        self._is_refilling = True
        self._publish()

    def adapt(self, swaps_per_step: int) -> None:
        """After a step: now and then, start the best swaps. The device must be idle."""
        self._steps += 1
        if self._steps < _STEPS_PER_REVIEW and not self._is_refilling:
            return
        limit, self._steps = self._steps * swaps_per_step, 0
        self._is_refilling = any(map(self._policy.has_room, self._stacks))
        if (limit := limit - sum(len(each.swaps) for each in self._arriving)) <= 0:
            return
        on_their_way, by_pool = self._policy.slot_of != self.slot_of, defaultdict(list)
        for swap in self._policy.swaps(limit, list(self._stacks), on_their_way):
            if swap.evicted:
                self.slot_of[swap.evicted] = ABSENT
            by_pool[self._pool_of[swap.layer]].append(swap)
        for pool, swaps in by_pool.items():
            parts = (part for swap in swaps for part in self._parts(swap))
            is_pinned = all(self._layers[swap.layer].is_pinned for swap in swaps)
            upload = self._uploader.send(parts, Urgency.SWAP, is_pinned)
            self._arriving.append(_Arrival(pool, swaps, upload))
        if by_pool:
            self._publish()

    def admit(self) -> None:
        """Begin to serve the pairs that have arrived."""
        arrived = [each for each in self._arriving if each.upload.done()]
        for arrival in arrived:
            self._arriving.remove(arrival)
            sent = arrival.upload.wait()
            self._meter.add(link_bytes=sent.nbytes, link_busy_ms=sent.busy_ms)
            for swap in arrival.swaps:
                self.slot_of[swap.layer, swap.expert] = swap.slot
        if arrived:
            self._publish()

    def close(self) -> None:
        for arrival in self._arriving:
            arrival.upload.abandon()

    def _pools_within(self, budget_bytes: int) -> set[int]:
        pools, excess = set(range(len(self._plans))), -budget_bytes
        excess += sum(plan.nbytes for plan in self._plans)
        for pool, plan in enumerate(self._plans):
            if excess > 0 and plan.is_lendable:
                pools.remove(pool)
                excess -= plan.nbytes
        return pools

    def _allocate(self, pool: int) -> Stack:
        """Zeroed, as is the guard after each matrix: kernels read past a slot into the next."""
        plan = self._plans[pool]
        host = self._layers[plan.layers[0]]
        return host.stack.like(self._device.allocate_tensors(host.layouts(plan.slots)))

    def _parts(self, swap: Swap) -> list[Part]:
        matrices = zip(
            self._stacks[self._pool_of[swap.layer]], self._layers[swap.layer].rows, strict=True
        )
        return [Part(into, swap.slot * rows.shape[1], rows[swap.expert]) for into, rows in matrices]

    def _publish(self) -> None:
        # By layer: each expert is there, in the slot of its own number, so none is looked up.
        self.is_whole: list[bool] = (
            (self.slot_of == np.arange(self.slot_of.shape[1])).all(1).tolist()
        )
        self._device.write(self._table, self.slot_of.astype(np.float32))
