"""A linear block multiplies by a matrix, and may add a bias."""

from collections.abc import Iterable
from dataclasses import dataclass

from evener.models.base import Block, Rearrange, Scope, TensorSpec, unchanged
from evener.models.ops import Ops, Projection, T


@dataclass(frozen=True)
class Linear(Block):
    name: str
    shape: tuple[int, int]  # outputs, inputs
    source: str
    rearrange: Rearrange = unchanged  # of the outputs
    has_bias: bool = False
    overflows_f16: bool = False

    def tensors(self) -> Iterable[TensorSpec]:
        yield TensorSpec(self.name, self.shape, self.source, self.rearrange)
        if self.has_bias:
            name = f"{self.name}.bias"
            source = f"{self.source}.bias"
            yield TensorSpec(name, self.shape[:1], source, self.rearrange)

    def projection(self, w: Scope) -> Projection:
        return Projection(w[self.name], w[f"{self.name}.bias"] if self.has_bias else None)

    def __call__(self, ops: Ops[T], w: Scope, x: T) -> T:
        product = ops.linear(x, w[self.name], self.overflows_f16)
        return product + ops.values(w[f"{self.name}.bias"]) if self.has_bias else product
