"""Prepare the input of a model's own draft layer (multi-token prediction, MTP)."""

from collections.abc import Iterable
from dataclasses import dataclass

from evener.models.base import Block, C, DraftLayer, Layer, Rearrange, Scope, TensorSpec
from evener.models.config import Config
from evener.models.layers.norm import RmsNorm
from evener.models.ops import Lookup, Ops, T
from evener.models.roles import EMBEDDING


@dataclass(frozen=True)
class DraftInput(Block):
    """This block joins the model's last state at a position with the next token's embedding.

    A draft layer's batch holds those next tokens. Each residual stream is joined apart.
    """

    config: Config
    sources: tuple[str, ...]  # of the two norms, and of the projection or its two halves
    rearrange: Rearrange

    def tensors(self) -> Iterable[TensorSpec]:
        """Yield the two norms and the projection, which a checkpoint may store as two halves."""
        hidden = self.config.hidden
        projection, *second_half = self.sources[2:]
        for norm in self._norms:
            yield from norm.tensors()
        yield TensorSpec("nextn.eh_proj", (hidden, 2 * hidden), projection, beside=(*second_half,))

    def __call__(self, ops: Ops[T], w: Scope, x: T) -> T:
        """Project the model's hidden states `x`, joined with the next tokens' embeddings."""
        embedding_norm, state_norm = self._norms
        embedding = embedding_norm(ops, w, ops.embedding(w.tensors[EMBEDDING], Lookup()))
        if self.config.streams > 1:
            embedding = ops.expand(embedding.reshape(x.shape[0], 1, -1), *x.shape)
        return ops.linear(ops.concat(embedding, state_norm(ops, w, x)), w["nextn.eh_proj"])

    @property
    def _norms(self) -> tuple[RmsNorm, RmsNorm]:
        """Return the norms of the token's embedding and of the model's hidden state."""
        config = self.config
        width = self.config.hidden
        return (
            RmsNorm(config, "nextn.enorm", self.sources[0], width, self.rearrange),
            RmsNorm(config, "nextn.hnorm", self.sources[1], width, self.rearrange, config.streams),
        )


def attending(config: C) -> C:
    """Return a hybrid model's config with attention in every layer, to build its draft layer."""
    return config.model_copy(update={"recurrent_layers": (False,) * (config.layers + 1)})


def qwen_draft(layer: Layer, join: DraftInput, final_norm: Block, reads_normed: bool) -> DraftLayer:
    """Return a draft (MTP) layer under the names that Qwen's checkpoints give it.

    `join` combines a hidden state with the next token's embedding. `reads_normed` says that the
    state is taken after the model's final norm, and not before it.
    """
    return DraftLayer(join, layer, final_norm, reads_normed, "mtp.", "mtp.layers.0.")
