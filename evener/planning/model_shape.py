"""A model's shape gives the planner its sizes and arithmetic, and nothing of its family."""

from collections.abc import Iterable
from dataclasses import dataclass

from evener.errors import InputError


@dataclass(frozen=True)
class LayerShape:
    dense_bytes: int  # weights that every token reads
    flops_per_token: float  # weight products of one token, routed experts included
    experts: int = 0
    expert_bytes: int = 0  # one routed expert
    kv_width: int = 0  # key and value elements kept per token; 0 in a recurrent layer
    index_bytes_per_token: int = 0  # a sparse attention's indexer keys
    state_bytes: int = 0  # recurrent state of one slot
    window: int = 0  # a sliding window: the most tokens that it reads and keeps; 0 means all
    # Beyond its window, a layer may read one compressed row for each `compression` tokens.
    compression: int = 0
    compressed_width: int = 0  # elements that it keeps of each such row, with the indexer's key
    picked_rows: int = 0  # the most of them that a query reads; 0 means all
    index_heads: int = 0  # of its own indexer, which scores every row
    index_dim: int = 0
    shares_cache: bool = False  # with the layer before it, so that no stage can start here

    @property
    def is_sparse(self) -> bool:
        """Return whether an indexer picks the keys that each query reads."""
        return self.index_bytes_per_token > 0


@dataclass(frozen=True)
class EncoderShape:
    """These are the sizes of a vision encoder, which runs in its own process beside a stage."""

    weight_bytes: int
    buffer_bytes: int  # for the largest image
    max_tokens: int  # of one grid of embeddings
    min_chunk: int = 0  # tokens that one step must hold, where an image attends to all of itself


@dataclass(frozen=True)
class ModelShape:
    name: str
    layers: tuple[LayerShape, ...]
    hidden: int
    vocabulary: int
    trained_context: int
    embedding_bytes: int
    head_bytes: int
    query_width: int  # query heads x head width
    feed_forward_width: int  # inner width of one expert, or of the dense feed-forward block
    top_k: int = 0
    residual_streams: int = 1
    tied_head: bool = False  # the head is the embedding, so one stage holding both stores it once
    attention_window: int = 0  # the most tokens that one query reads; 0 means all of them
    host_only_bytes: int = 0  # a lookup table that stays memory-mapped, charged to no memory
    draft_bytes: int = 0  # a draft layer, for engines that keep one beside the head
    head_dim: int = 0  # 0 if unknown
    draft_layer: LayerShape | None = None  # the one that Evener drafts with, held whole
    encoder: EncoderShape | None = None
    carried_width: int = 0  # values of each token that pass from layer to layer beside its streams

    @property
    def cuts(self) -> list[int]:
        """Return the layers where a stage after the first may start: those with their own cache."""
        return [index for index, x in enumerate(self.layers) if index and not x.shares_cache]

    def check_cuts(self, split: Iterable[int]) -> None:
        for layer in split:
            if self.layers[layer].shares_cache:
                raise InputError(
                    f"A stage of {self.name} cannot start at layer {layer}, which reads an earlier "
                    f"layer's KV cache. Split at {', '.join(map(str, self.cuts))}, or use "
                    "--layer-split auto."
                )

    @property
    def has_latents(self) -> bool:
        """Return whether attention is latent, so that a token's keys and values are one head."""
        return any(0 < layer.kv_width == self.head_dim for layer in self.layers)
