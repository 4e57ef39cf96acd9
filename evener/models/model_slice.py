"""A model slice is the part of a model that one stage holds."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any, Generic, TypeVar

from evener.models.base import DraftLayer, Family, Layer, Scope, TensorSpec, Values
from evener.models.cache_spec import CacheKey
from evener.models.config import Config
from evener.models.layers.mlp import stored_experts
from evener.models.ops import Lookup, Ops, T, Weight
from evener.models.roles import EMBEDDING, HEAD, is_expert

W = TypeVar("W", bound=Weight)


class ModelSlice(Generic[W]):
    """A slice runs a range of layers. The first has the embedding too, and the last the head."""

    def __init__(
        self,
        family: Family[Any],
        config: Config,
        tensors: Mapping[str, W],
        layers: range,
        feeds: DraftLayer | None = None,
    ) -> None:
        """Build the blocks of these `layers`, over the checkpoint's `tensors` by GGUF name.

        `feeds` is the draft (MTP) layer that reads this slice's output, if there is one. The slice
        then returns its last hidden states as well as logits, and `unpack` separates them.
        """
        self.config = config
        self.layers = layers
        self.is_first = layers.start == 0
        self.is_last = layers.stop >= config.layers
        self._feeds = feeds
        self._layers = {index: self._layer(family, index) for index in layers}
        self._final_norm = family.final_norm(config)
        held = {spec.name: _folded(tensors[spec.name], spec) for spec in self._specs()}
        self.tensors: Mapping[str, W] = {**tensors, **held}
        self._final_scope = Scope(self.tensors)
        self.head = tensors.get(HEAD) or tensors[EMBEDDING]
        # This layer's feed-forward block runs only on the tokens that need logits.
        self.cropped_layer = None if feeds else config.layers - 1
        self.caches = {
            CacheKey(index, name): spec
            for index, layer in self._layers.items()
            for name, spec in layer.caches().items()
        }

        self.dense_weights = [weight for name, weight in held.items() if not is_expert(name)]
        if self.is_last:
            self.dense_weights.append(self.head)
        # The routed experts' weights, by the index of each layer that has any.
        self.experts = {
            index: stored_experts(config, tensors, index)
            for index in layers
            if f"blk.{index}.ffn_down_exps.weight" in tensors
        }

    def residual_shape(self, tokens: int) -> tuple[int, ...]:
        """Return the shape of the activations that pass between stages.

        A model with hyper-connections has several residual streams. If its layers also pass on
        other values (`config.carried`), a token's streams and those values make one flat row.
        """
        streams = self.config.streams
        hidden = self.config.hidden
        if carried := sum(self.config.carried.values()):
            return tokens, streams * hidden + carried
        return (tokens, streams, hidden) if streams > 1 else (tokens, hidden)

    def forward(self, ops: Ops[T], x: T | None, layers: range) -> T | None:
        """Run `layers` on the residual stream `x`, or on the tokens' embeddings if `x` is None.

        After the model's last layer the result is logits, or None if the step asks for none. A
        slice that feeds a draft (MTP) layer puts its hidden states before them, in one flat row.
        """
        x = self._embed(ops) if x is None else self._from_hand_off(ops, x)
        for index in layers:
            scope = Scope(self.tensors, index)
            *mixers, feed_forward = self._layers[index].blocks
            for block in mixers:
                x = block(ops, scope, x)
            # Every cache is written by now, so the rest may be needed only for the logits.
            if index == self.cropped_layer and (x := _cropped(ops, x)) is None:
                return None
            x = feed_forward(ops, scope, x)
        return self._norm_and_head(ops, x) if layers.stop >= self.config.layers else x

    def hand_off(self, ops: Ops[T], x: T) -> T:
        """Pack the residual `x` and `ops.carried` into one tensor, for another graph or stage.

        `ops.carried` has the other values that layers pass on, and any not yet set go as zeros. The
        result has `residual_shape`.
        """
        if not (widths := self.config.carried):
            return x
        tokens = x.shape[0]
        carried = [
            ops.carried[name]
            if name in ops.carried
            else ops.expand(ops.constant(0, 1), tokens, width)
            for name, width in widths.items()
        ]
        return ops.concat(x.reshape(tokens, -1), ops.concat(*carried))

    def _from_hand_off(self, ops: Ops[T], x: T) -> T:
        """Return the residual streams in a stage's input, and put the rest in `ops.carried`."""
        config = self.config
        widths = config.carried
        if not widths or x.shape != self.residual_shape(x.shape[0]):
            return x
        streams, *carried = ops.split(x, config.streams * config.hidden, *widths.values())
        ops.carried.update(zip(widths, carried, strict=True))
        return streams.reshape(x.shape[0], config.streams, config.hidden)

    def unpack(self, result: Values, tokens: int) -> tuple[Values, Values]:
        """Split a step's flat `result` into the last hidden states of its `tokens`, and logits.

        Only a slice that feeds a draft (MTP) layer returns both.
        """
        shape = self.residual_shape(tokens)
        if self._feeds and self._feeds.reads_normed:
            shape = tokens, self.config.hidden
        values = result.reshape(-1)
        states = values[: math.prod(shape)]
        logits = values[math.prod(shape) :]
        return states.reshape(shape), logits.reshape(-1, self.config.vocabulary)

    def _layer(self, family: Family[Any], index: int) -> Layer:
        return family.layer(self.config, index)

    def _specs(self) -> Iterable[TensorSpec]:
        """Yield the tensors of the slice's layers, and those of the final norm if it is last."""
        for index, layer in self._layers.items():
            yield from (spec.placed(f"blk.{index}.", "") for spec in layer.tensors())
        if self.is_last:
            yield from (spec.placed("", "") for spec in self._final_norm.tensors())

    def _norm_and_head(self, ops: Ops[T], x: T) -> T:
        """Apply the final norm and the output head to the residual `x`, and return the logits.

        If the slice feeds a draft layer, the result is one flat row: the hidden states for that
        layer, and then any logits.
        """
        normed = self._final_norm(ops, self._final_scope, x)
        if not self._feeds:
            return self._logits(ops, normed)
        states = (normed if self._feeds.reads_normed else x).reshape(1, -1)
        rows = ops.logit_rows(normed) if self.cropped_layer is None else normed
        if rows is None:
            return states
        return ops.concat(states, self._logits(ops, rows).reshape(1, -1))

    def _logits(self, ops: Ops[T], x: T) -> T:
        logits = ops.linear(x, self.head) * (1 / self.config.logit_divisor)
        if cap := self.config.logit_cap:
            return ops.tanh(logits * (1 / cap)) * cap
        return logits

    def _embed(self, ops: Ops[T]) -> T:
        """Return the embeddings of the step's tokens, repeated for each residual stream."""
        lookup = Lookup(scale=self.config.embedding_scale, takes_embeddings=True)
        x = ops.embedding(self.tensors[EMBEDDING], lookup)
        if self.config.streams == 1:
            return x
        tokens = x.shape[0]
        return ops.expand(x.reshape(tokens, 1, -1), tokens, self.config.streams, self.config.hidden)


class DraftSlice(ModelSlice[W]):
    """A draft layer runs as a model of its own, which starts from the main one's last states."""

    def __init__(self, family: Family[Any], config: Config, tensors: Mapping[str, W]) -> None:
        """Build the family's draft (MTP) layer, which is numbered after the model's last layer."""
        assert family.draft
        self._draft = family.draft(config)
        index = config.layers
        if self._draft.reads_normed:  # the final norm has mixed any streams into one
            config = config.model_copy(update={"streams": 1})
        super().__init__(family, config, tensors, range(index, index + 1), feeds=self._draft)
        self._final_norm = self._draft.final_norm
        self._final_scope = Scope(self.tensors, index)
        self.cropped_layer = index

    def _layer(self, family: Family[Any], index: int) -> Layer:
        """Return the draft layer, behind the block that joins hidden states with embeddings."""
        return Layer(self._draft.join, *self._draft.layer.blocks)

    def _specs(self) -> Iterable[TensorSpec]:
        """Return the specs of the draft layer's weights, numbered after the model's last layer."""
        return self._draft.tensors(self.config.layers)


def _cropped(ops: Ops[T], x: T) -> T | None:
    """Return the rows of `x` whose tokens need logits, or None if no token does.

    The values that layers pass on in `ops.carried` are cut down to the same rows, in place.
    """
    for name, values in ops.carried.items():
        if (rows := ops.logit_rows(values)) is not None:
            ops.carried[name] = rows
    return ops.logit_rows(x)


def _folded(weight: W, spec: TensorSpec) -> W:
    """Return a copy of the weight whose `scale` includes the spec's constant `folded_scale`."""
    return dataclasses.replace(weight, scale=weight.scale * spec.folded_scale)
