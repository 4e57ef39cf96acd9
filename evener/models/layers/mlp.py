"""A feed-forward block is a gated MLP, or a mixture of them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Annotated, Any

from pydantic import Field

from evener.models.base import Block, Rearrange, Scope, StoredFacts, TensorSpec, unchanged
from evener.models.config import Config, Count, Keys, Sizes
from evener.models.ops import ExpertWeights, Ops, Part, Projection, Routing, Scoring, T
from evener.models.roles import TensorTable

# How a router scores experts, by GGUF's numbers.
SOFTMAX = 1
SIGMOID = 2
SOFTMAX_OF_CHOSEN = 3
SQRT_SOFTPLUS = 4
_SCORING: dict[int, Scoring] = {
    SOFTMAX: "softmax",
    SIGMOID: "sigmoid",
    SOFTMAX_OF_CHOSEN: "softmax",
    SQRT_SOFTPLUS: "sqrt_softplus",
}


class MlpSettings(Config):
    feed_forward: Annotated[Count, Keys("feed_forward_length", "intermediate_size")] = 0


class MoeSettings(MlpSettings):
    expert_width: Annotated[Count, Keys("expert_feed_forward_length", "moe_intermediate_size")] = (
        Field(default_factory=lambda known: known.get("feed_forward", 0))
    )
    shared_width: Annotated[
        Count, Keys("expert_shared_feed_forward_length", "shared_expert_intermediate_size")
    ] = 0
    shared_experts: Annotated[Count, Keys("expert_shared_count", "n_shared_experts")] = 0
    dense_layers: Sizes = ()  # those of a MoE that have a plain MLP
    fused_gate_up: bool = False  # each expert's two matrices are stored as one

    gating: Annotated[int | None, Keys("expert_gating_func")] = None
    selection_bias: bool = False  # added to the scores that choose experts, and not to weights
    norm_topk: Annotated[bool, Keys("expert_weights_norm", "norm_topk_prob")] = True
    routed_scale: Annotated[
        float, Field(ge=0), Keys("expert_weights_scale", "routed_scaling_factor")
    ] = 1.0
    expert_groups: Annotated[Count, Keys("expert_group_count", "n_group")] = 0
    top_groups: Annotated[Count, Keys("expert_group_used_count", "topk_group")] = 0

    def contradictions(self) -> Iterator[str]:
        yield from super().contradictions()
        if self.gating not in (None, *_SCORING):
            yield f"expert_gating_func is {self.gating}, and Evener has 1 to {max(_SCORING)}"
        if (groups := self.expert_groups) > 1 and (
            self.experts % groups
            or self.experts < 2 * groups
            or not self.top_k <= self.top_groups * self.experts // groups <= self.experts
        ):
            yield f"cannot route within {self.top_groups} of {groups} groups of its experts"

    @classmethod
    def from_tensors(cls, table: TensorTable) -> dict[str, Any]:
        """Add the config fields that a GGUF shows only by which feed-forward tensors it has."""
        routed = table.layers_with("ffn_gate_inp.weight")
        dense = [layer for layer in table.layers_with("ffn_down.weight") if layer not in routed]
        return super().from_tensors(table) | {
            "dense_layers": dense,
            "fused_gate_up": bool(table.layers_with("ffn_gate_up_exps.weight")),
            "selection_bias": bool(table.layers_with("exp_probs_b.bias")),
        }


@dataclass(frozen=True)
class Mlp(Block):
    config: Config
    width: int
    name: str = "ffn_{}"
    source: str = "mlp"
    matrices: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")

    def tensors(self) -> Iterable[TensorSpec]:
        shapes = matrix_shapes(self.config.hidden, self.width).items()
        for (part, shape), matrix in zip(shapes, self.matrices, strict=True):
            yield TensorSpec(self.name.format(part), shape, f"{self.source}.{matrix}")

    def __call__(self, ops: Ops[T], w: Scope, x: T) -> T:
        gate, up, down = (w[self.name.format(part)] for part in ("gate", "up", "down"))
        if x.shape[0] == 1:  # cards then fuse both products with the activation
            halves = [ops.linear(x, gate), ops.linear(x, up)]
        else:
            halves = ops.project(x, [Projection(gate), Projection(up)])
        inner = ops.glu(halves[0], halves[1], self.config.activation)
        return ops.linear(inner, down, self.config.overflows_f16)


def ungated_shared_experts(config: MoeSettings) -> Mlp | None:
    """Return DeepSeek's or GLM's shared experts, which together are one wider MLP."""
    width = config.shared_experts * config.expert_width
    return Mlp(config, width, "ffn_{}_shexp", "mlp.shared_experts") if width else None


@dataclass(frozen=True)
class Moe(Block):
    config: MoeSettings
    shared: Block | None = None
    source: str = "mlp"
    matrices: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    stacks: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")
    router: str = "gate"
    selection_bias: str = "gate.e_score_correction_bias"

    def tensors(self) -> Iterable[TensorSpec]:
        config = self.config
        source = self.source
        yield TensorSpec("ffn_gate_inp", (config.experts, config.hidden), f"{source}.{self.router}")
        if config.selection_bias:
            bias = f"{source}.{self.selection_bias}"
            yield TensorSpec("exp_probs_b.bias", (config.experts,), bias)
        yield from self.expert_tensors(f"{source}.")
        if self.shared:
            yield from self.shared.tensors()

    def expert_tensors(self, prefix: str) -> Iterable[TensorSpec]:
        """Yield the routed experts' matrices. `prefix` starts their names in transformers.

        transformers stores experts one by one, or stacked with gate and up fused.
        """
        config = self.config
        width = self.config.expert_width
        gate_up, down = (prefix + stack for stack in self.stacks)
        if config.fused_gate_up:
            experts = config.experts
            hidden = config.hidden
            yield TensorSpec("ffn_gate_up_exps", (experts, 2 * width, hidden), gate_up)
            yield TensorSpec("ffn_down_exps", (experts, hidden, width), down)
            return
        stacked: list[tuple[str, Rearrange]] = [
            (gate_up, lambda both: both[:, :width]),
            (gate_up, lambda both: both[:, width:]),
            (down, unchanged),
        ]
        shapes = matrix_shapes(config.hidden, width).items()
        for (part, shape), matrix, (stack, cut) in zip(shapes, self.matrices, stacked, strict=True):
            spec = partial(TensorSpec, f"ffn_{part}_exps", (config.experts, *shape))
            yield spec(f"{prefix}experts.{{}}.{matrix}", otherwise=spec(stack, cut))

    def __call__(self, ops: Ops[T], w: Scope, x: T) -> T:
        """Return the sum of the routed and shared experts' outputs.

        The shared one is recorded while the routed ones are under way, so that the two can overlap.
        """
        routed = self.start(ops, w, x, ops.linear(x, w["ffn_gate_inp"]))
        if not self.shared:
            return routed()
        shared = self.shared(ops, w, x)
        return routed() + shared

    def start(self, ops: Ops[T], w: Scope, x: T, router_logits: T) -> Callable[[], T]:
        """Start the routed experts on `x`, and return a function that gives their weighted sum.

        Whatever is computed before that call may run while missed experts are fetched.
        """
        config = self.config
        # Files from before the key say nothing, and all with a selection bias use the sigmoid.
        gating = config.gating or (SIGMOID if config.selection_bias else SOFTMAX)
        routing = Routing(
            top_k=config.top_k,
            scoring=_SCORING[gating],
            selection_bias=w["exp_probs_b.bias"] if config.selection_bias else None,
            renormalise=config.norm_topk or config.gating == SOFTMAX_OF_CHOSEN,
            scale=config.routed_scale or 1.0,
            groups=config.expert_groups or 1,
            top_groups=config.top_groups or 1,
        )
        assert w.layer is not None
        return ops.moe(x, router_logits, stored_experts(config, w.tensors, w.layer), routing)


class GatedSharedMoe(Moe):
    """Qwen's shared expert is an MLP that every token runs, behind a sigmoid gate."""

    def tensors(self) -> Iterable[TensorSpec]:
        yield from super().tensors()
        yield from self._shared_mlp.tensors()
        yield TensorSpec("ffn_gate_inp_shexp", (1, self.config.hidden), "mlp.shared_expert_gate")

    def __call__(self, ops: Ops[T], w: Scope, x: T) -> T:
        """Return the routed experts' output, plus the shared expert's times a sigmoid gate.

        `start` begins the routed experts, and returns the function that gives their output.
        """
        gates = [Projection(w["ffn_gate_inp"]), Projection(w["ffn_gate_inp_shexp"])]
        router_logits, shared_logit = ops.project(x, gates)
        routed = self.start(ops, w, x, router_logits)
        shared = self._shared_mlp(ops, w, x)
        return ops.fused(add_shared_expert)(ops, routed, shared, shared_logit)

    @property
    def _shared_mlp(self) -> Mlp:
        return Mlp(self.config, self.config.shared_width, "ffn_{}_shexp", "mlp.shared_expert")


def add_shared_expert(ops: Ops[T], routed: Callable[[], T], shared: T, logit: T) -> T:
    """Return the routed experts' sum plus sigmoid(logit) * the `shared` expert's output.

    `routed` is the function from `ops.moe` that gives that sum.
    """
    one_stream = routed().reshape(shared.shape[0], 1, -1)
    return ops.add_to_streams(one_stream, shared, logit, scale=1.0).reshape(*shared.shape)


def sigmoid_routing(values: Mapping[str, Any], stored: StoredFacts | None) -> dict[str, Any]:
    """Return the settings that transformers assumes for routing like DeepSeek V3's.

    `values` is the model's config.json. `stored` is unused: this is a `Family.derive` hook.
    """
    renormalises = values.get("norm_topk_prob", True)
    return {"gating": SIGMOID, "selection_bias": True, "norm_topk_prob": renormalises}


def unless_dense(config: MoeSettings, layer: int, experts: Moe) -> Block:
    """Return `experts`, or a plain MLP if this is one of the model's dense layers."""
    return Mlp(config, config.feed_forward) if layer in config.dense_layers else experts


def stored_experts(config: Config, tensors: Mapping[str, Part], layer: int) -> ExpertWeights[Part]:
    """Collect a layer's routed experts from the model's tensors."""
    roles = product(("gate", "up", "gate_up", "down"), ("weight", "scale", "bias"))
    names = {f"{part}.{kind}": f"blk.{layer}.ffn_{part}_exps.{kind}" for part, kind in roles}
    parts = {role: tensors[name] for role, name in names.items() if name in tensors}
    return ExpertWeights(parts, config.activation, config.experts_overflow_f16)


def matrix_shapes(hidden: int, width: int) -> dict[str, tuple[int, int]]:
    """Return the [outputs, inputs] of a gated MLP's three matrices. `width` is its inner size."""
    return {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
