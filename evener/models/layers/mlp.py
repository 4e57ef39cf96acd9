"""Feed-forward blocks: a SwiGLU MLP, and a mixture of them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from evener.models.base import Block, Rearrange, Scope, TensorSpec, unchanged
from evener.models.config import Config
from evener.models.ops import MlpWeights, Ops, Routing, T


@dataclass(frozen=True)
class Mlp(Block):
    config: Config
    width: int
    name: str = "ffn_{}"
    source: str = "mlp"

    def tensors(self) -> Iterable[TensorSpec]:
        for part, shape in _shapes(self.config.hidden, self.width).items():
            yield TensorSpec(self.name.format(part), shape, f"{self.source}.{part}_proj")

    def __call__(self, ops: Ops[T], w: Scope, x: T) -> T:
        gate, up, down = (w[self.name.format(part)] for part in MlpWeights._fields)
        return ops.linear(ops.swiglu(ops.linear(x, gate), ops.linear(x, up)), down)


@dataclass(frozen=True)
class SharedExpert(Block):
    """Qwen's: an MLP that every token runs, behind a sigmoid gate."""

    config: Config

    def tensors(self) -> Iterable[TensorSpec]:
        yield from self._mlp.tensors()
        yield TensorSpec("ffn_gate_inp_shexp", (1, self.config.hidden), "mlp.shared_expert_gate")

    def __call__(self, ops: Ops[T], w: Scope, x: T) -> T:
        return self._mlp(ops, w, x) * ops.sigmoid(ops.linear(x, w["ffn_gate_inp_shexp"]))

    @property
    def _mlp(self) -> Mlp:
        return Mlp(self.config, self.config.shared_width, "ffn_{}_shexp", "mlp.shared_expert")


@dataclass(frozen=True)
class Moe(Block):
    """Routed experts, which transformers stores one by one, or stacked with gate and up fused."""

    config: Config
    shared: Block | None = None
    source: str = "mlp"
    matrices: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    stacks: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")
    router: str = "gate"

    def tensors(self) -> Iterable[TensorSpec]:
        config, source, width = self.config, self.source, self.config.expert_width
        stacked: list[tuple[str, Rearrange]] = [
            (self.stacks[0], lambda both: both[:, :width]),
            (self.stacks[0], lambda both: both[:, width:]),
            (self.stacks[1], unchanged),
        ]
        yield TensorSpec("ffn_gate_inp", (config.experts, config.hidden), f"{source}.{self.router}")
        parts = zip(_shapes(config.hidden, width).items(), self.matrices, stacked, strict=True)
        for (part, shape), matrix, (stack, cut) in parts:
            spec = partial(TensorSpec, f"ffn_{part}_exps", (config.experts, *shape))
            yield spec(f"{source}.experts.{{}}.{matrix}", otherwise=spec(f"{source}.{stack}", cut))
        if self.shared:
            yield from self.shared.tensors()

    def __call__(self, ops: Ops[T], w: Scope, x: T) -> T:
        experts = MlpWeights(*(w[f"ffn_{part}_exps"] for part in MlpWeights._fields))
        shared = partial(self.shared, ops, w, x) if self.shared else None
        return ops.moe(x, w["ffn_gate_inp"], experts, Routing(self.config.top_k), shared)


def _shapes(hidden: int, width: int) -> dict[str, tuple[int, int]]:
    return {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
