"""The part of a model that one stage holds."""

from collections.abc import Mapping
from typing import Generic, TypeVar

from evener.models.base import EMBEDDING, HEAD, Family, Scope
from evener.models.cache_spec import CacheKey
from evener.models.config import Config
from evener.models.layers.mlp import stored_experts
from evener.models.ops import Lookup, Ops, T, Weight

W = TypeVar("W", bound=Weight)


class ModelSlice(Generic[W]):
    """A range of layers, with the embedding if it starts the model and the head if it ends it."""

    def __init__(
        self, family: Family, config: Config, tensors: Mapping[str, W], layers: range
    ) -> None:
        self.config, self.layers, self.tensors = config, layers, tensors
        self.is_first, self.is_last = layers.start == 0, layers.stop == config.layers
        self._layers = {index: family.layer(config, index) for index in layers}
        self._final_norm = family.final_norm(config)
        self._head = tensors.get(HEAD) or tensors[EMBEDDING]
        self.caches = {
            CacheKey(index, name): spec
            for index, layer in self._layers.items()
            for name, spec in layer.caches().items()
        }

        held = [
            tensors[spec.placed(f"blk.{index}.", "").name]
            for index, layer in self._layers.items()
            for spec in layer.tensors()
        ]
        if self.is_last:
            held += [tensors[spec.placed("", "").name] for spec in self._final_norm.tensors()]
            held.append(self._head)
        self.dense_weights = [weight for weight in held if "_exps." not in weight.name]
        self.experts = {
            index: stored_experts(config, tensors, index)
            for index in layers
            if f"blk.{index}.ffn_down_exps.weight" in tensors
        }

    def residual_shape(self, tokens: int) -> tuple[int, ...]:
        streams, hidden = self.config.streams, self.config.hidden
        return (tokens, streams, hidden) if streams > 1 else (tokens, hidden)

    def forward(self, ops: Ops[T], x: T | None, layers: range) -> T | None:
        """Run some of the layers on the residual stream `x`, which layer 0 makes itself.

        After the model's last layer the result is logits, or None if the step asks for none.
        """
        x = self._embed(ops) if x is None else x
        for index in layers:
            scope = Scope(self.tensors, index)
            *mixers, feed_forward = self._layers[index].blocks
            for block in mixers:
                x = block(ops, scope, x)
            if index == self.config.layers - 1:
                # Every cache is written by now, so the rest is needed only for the logits.
                if (x := ops.logit_rows(x)) is None:
                    return None
                x = self._final_norm(ops, Scope(self.tensors), feed_forward(ops, scope, x))
                return self._logits(ops, x)
            x = feed_forward(ops, scope, x)
        return x

    def _logits(self, ops: Ops[T], x: T) -> T:
        logits = ops.linear(x, self._head) * (1 / self.config.logit_divisor)
        if cap := self.config.logit_cap:
            return ops.tanh(logits * (1 / cap)) * cap
        return logits

    def _embed(self, ops: Ops[T]) -> T:
        x = ops.embedding(self.tensors[EMBEDDING], Lookup()) * self.config.embedding_scale
        if self.config.streams == 1:
            return x
        tokens = x.shape[0]
        return ops.expand(x.reshape(tokens, 1, -1), *self.residual_shape(tokens))
