"""The CUDA back end's operations. Under Triton's interpreter they run on an emulated card too."""

from collections.abc import Sequence
from functools import partial

import structlog
import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from evener.checkpoint.header import StoredTensor
from evener.planning.memory import KvFormat
from worker_svc.devices.interface import Card
from worker_svc.kernels.cuda import attention, delta
from worker_svc.kernels.cuda.products import Encoding, can_multiply, pair_up
from worker_svc.kernels.delta import DeltaInputs
from worker_svc.kernels.interface import (
    AddLayer,
    Attend,
    AttentionSpec,
    Backend,
    Batch,
    Gated,
    Layer,
    Norm,
    Operation,
    Projection,
    Routing,
)
from worker_svc.kernels.kv import KvCache
from worker_svc.storage import read_bytes

log = structlog.get_logger()


class CudaBackend:
    replays_decode = True

    def __init__(self, card: Card, host: Backend, add_layer: AddLayer) -> None:
        """`host` multiplies the weights that no kernel here can."""
        self._card, self._host, self._add_layer = card, host, add_layer
        self.memory = card.memory
        self._uploaded: dict[str, Tensor] = {}  # a tied head is the embedding
        self._formats_on_host: set[str] = set()

    def fuse(self, layers: Layer) -> Layer:
        return layers  # the card replays them

    def embedding(self, table: StoredTensor) -> Operation:
        if not self._can_multiply(table):
            return self.host_embedding(table)
        return partial(Encoding.of(table, self.memory).rows, self._upload(table))

    def host_embedding(self, table: StoredTensor) -> Operation:
        return self._on_host(self._host.embedding(table), table.shape[1])

    def projection(self, norm: Norm | None, *weights: StoredTensor) -> Projection:
        normalise, products = self._normaliser(norm), [self._product(each) for each in weights]

        def project(x: Tensor) -> list[Tensor]:
            x = normalise(x)
            return [product(x) for product in products]

        return project

    def feed_forward(self, norm: Norm | None, gated: Gated) -> Operation:
        widen, narrow = self.projection(norm, gated.gate, gated.up), self._product(gated.down)

        def run(x: Tensor) -> Tensor:
            gate, up = widen(x)
            return narrow(silu(gate, inplace=True).mul_(up))

        return run

    def routed_experts(
        self, norm: Norm | None, router: StoredTensor, experts: Gated, top_k: int
    ) -> Operation:
        normalise, score = self._normaliser(norm), self._product(router)

        def route(x: Tensor) -> Routing:
            x = normalise(x)
            scores, chosen = score(x).topk(top_k, sorted=False)
            return Routing(x, chosen, scores.softmax(-1))

        if not all(map(self._can_multiply, experts)):
            return self._add_layer(route, None, experts, top_k)
        encodings = [Encoding.of(part, self._card.memory) for part in experts]
        return self._add_layer(route, partial(_Mixture, encodings), experts, top_k)

    def attention(self, spec: AttentionSpec) -> Attend:
        return partial(attention.attend, spec, spec.turns.to(self._card.memory))

    def kv_cache(self, spec: AttentionSpec, slots: int, capacity: int, kv: KvFormat) -> KvCache:
        return KvCache((slots, spec.kv_heads, capacity, spec.width), kv, self._card.memory)

    def delta_step(self, memory: Tensor, inputs: DeltaInputs, batch: Batch) -> Tensor:
        return delta.delta_step(memory, inputs, batch)

    delta_window = staticmethod(delta.delta_window)

    def _product(self, weight: StoredTensor) -> Operation:
        card = self._card
        if self._can_multiply(weight):
            return partial(Encoding.of(weight, card.memory).multiply, weights=self._upload(weight))
        project = self._host.projection(None, weight)
        return self._on_host(lambda x: project(x)[0], weight.shape[0])

    def _on_host(self, operation: Operation, width: int) -> Operation:
        card = self._card

        def on_host(x: Tensor) -> Tensor:
            out = torch.zeros(len(x), width, device=x.device)

            def compute() -> None:
                out.copy_(card.upload(operation(*card.download(x))))

            card.interlude(compute)
            return out

        return on_host

    def _normaliser(self, norm: Norm | None) -> Operation:
        if norm is None:
            return torch.Tensor.contiguous
        weight = self._upload(norm.weight).view(torch.float32)
        return lambda x: rms_norm(x, weight.shape, weight, norm.eps)

    def _upload(self, tensor: StoredTensor) -> Tensor:
        if tensor.name not in self._uploaded:
            stored = torch.from_numpy(read_bytes(tensor))
            self._uploaded[tensor.name] = stored.to(self._card.memory, copy=True)
        return self._uploaded[tensor.name]

    def _can_multiply(self, tensor: StoredTensor) -> bool:
        if can_multiply(tensor):
            return True
        if tensor.format.name not in self._formats_on_host:
            self._formats_on_host.add(tensor.format.name)
            log.warning(
                "no CUDA kernel fits these weights, so the host's CPU multiplies them, slowly",
                format=tensor.format.name,
                first=tensor.name,
            )
        return False


class _Mixture:
    """Each pair has a row of its own, so the sum does not depend on when its expert came."""

    def __init__(self, encodings: Sequence[Encoding], routing: Routing) -> None:
        self._gate, self._up, self._down = encodings
        self._routing = routing
        self._pairs = pair_up(routing.chosen, self._gate.experts)
        self._inner = routing.x.new_empty(routing.chosen.numel(), self._gate.outputs)
        self._outputs = routing.x.new_zeros(routing.chosen.numel(), self._down.outputs)

    def add(self, addresses: Tensor) -> None:
        gate, up, down = addresses
        self._gate.multiply(self._routing.x, gate, self._inner, self._pairs)
        self._up.multiply(self._routing.x, up, self._inner, self._pairs, gated=True)
        self._down.multiply(self._inner, down, self._outputs, self._pairs)

    def total(self) -> Tensor:
        shares = self._routing.shares
        return self._outputs.view(*shares.shape, -1).mul_(shares[..., None]).sum(1)
