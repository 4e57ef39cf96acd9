"""The CPU back end's operations: which graph or torch kernel runs for how many tokens."""

from functools import partial

import torch
from torch import Tensor

from evener.checkpoint.header import StoredTensor
from evener.planning.memory import KvFormat
from worker_svc.kernels.cpu import fused
from worker_svc.kernels.cpu.attention import CpuAttention
from worker_svc.kernels.cpu.graph import Runner
from worker_svc.kernels.cpu.mixture import CpuMixture
from worker_svc.kernels.cpu.nodes import Operand
from worker_svc.kernels.cpu.products import Products
from worker_svc.kernels.cpu.tracing import Tracer, whole_runs
from worker_svc.kernels.cpu.weights import Weight, WeightLoader, stored_layout
from worker_svc.kernels.delta import DeltaInputs, step_in_place, try_rows
from worker_svc.kernels.interface import (
    Attend,
    AttentionSpec,
    Batch,
    Gated,
    Layer,
    Mixer,
    Norm,
    Operation,
    Projection,
    Routing,
)
from worker_svc.kernels.kv import KvCache

# ggml's matrix-matrix kernels take rows in fours, so grouping tokens by expert pays from there.
_ROWS_PER_EXPERT_TO_GROUP = 4


class CpuBackend:
    memory = torch.device("cpu")
    replays_decode = False

    def __init__(self, threads: int, repack: bool = True) -> None:
        """Without `repack` all weights stay mapped, so they need not fit in memory."""
        torch.set_num_threads(threads)
        self._run, self._tracer = Runner(threads), Tracer(threads)
        self._products, self._load = Products(self._run), WeightLoader(repack)

    def fuse(self, layers: Layer) -> Layer:
        tracer, key = self._tracer, object()
        return lambda x, batch: tracer.run(key, layers, x, batch=batch)

    def embedding(self, table: StoredTensor) -> Operation:
        run, rows = self._run, self._load.mapped(table, scattered=True)
        return lambda ids: run(fused.gather, rows, ids)[0]

    host_embedding = embedding

    def projection(self, norm: Norm | None, *weights: StoredTensor) -> Projection:
        project, normed = self._products.project, self._norm(norm)
        matrices = [self._load.matrix(weight) for weight in weights]
        return lambda x: project(x, *normed, *matrices)

    def feed_forward(self, norm: Norm | None, gated: Gated) -> Operation:
        multiply, normed, matrices = self._products.gated, self._norm(norm), self._gated(gated)
        return lambda x: multiply(x, *normed, *matrices)

    def routed_experts(
        self, norm: Norm | None, router: StoredTensor, experts: Gated, top_k: int
    ) -> Operation:
        run, stacked, count = self._run, self._gated(experts), router.shape[0]
        products, routing = self._products, self._routing(norm, router, top_k)
        layouts = [weight.layout._replace(shape=weight.layout.shape[1:]) for weight in stacked]
        # Repacking interleaves rows within a matrix, never across them.
        addresses = torch.stack(
            [w.address + w.nbytes // count * torch.arange(count) for w in stacked]
        )

        def operation(x: Tensor) -> Tensor:
            if x.shape[0] * top_k < _ROWS_PER_EXPERT_TO_GROUP * count:
                return run(fused.routed_experts, x, *routing, *stacked)[0]
            mixture = CpuMixture(products, layouts, Routing(*run(fused.route, x, *routing)))
            mixture.add(addresses)
            return mixture.total()

        return operation

    def mixer(self, experts: Gated) -> Mixer:
        """For experts as their file has them, wherever their bytes are."""
        layouts = [stored_layout(part)._replace(shape=part.shape[1:]) for part in experts]
        return partial(CpuMixture, self._products, layouts)

    def attention(self, spec: AttentionSpec) -> Attend:
        return CpuAttention(self._run, self._tracer, spec)

    def kv_cache(self, spec: AttentionSpec, slots: int, capacity: int, kv: KvFormat) -> KvCache:
        # With tokens innermost, weighting the values is a dot product of contiguous rows.
        shape = slots, spec.kv_heads, whole_runs(capacity), spec.width
        return KvCache(shape, kv, transposed_values=kv != "int8", zeroed=True)

    def delta_step(self, memory: Tensor, inputs: DeltaInputs, batch: Batch) -> Tensor:
        spans = enumerate(batch.spans)
        return torch.stack([step_in_place(memory[span.slot], inputs.at(i)) for i, span in spans])

    delta_window = staticmethod(try_rows)

    def _routing(self, norm: Norm | None, router: StoredTensor, top_k: int) -> tuple[Operand, ...]:
        return *self._norm(norm), self._load.matrix(router), top_k

    def _norm(self, norm: Norm | None) -> tuple[Weight | None, float]:
        return (self._load.mapped(norm.weight), norm.eps) if norm else (None, 0)

    def _gated(self, gated: Gated) -> list[Weight]:
        return [self._load.matrix(weight) for weight in gated]
