"""Track a prompt's images, and hold each one's embeddings only until it has been prefilled."""

from collections.abc import Iterator, Sequence

import numpy as np

from evener.pipeline.images import Embeddings, PromptImage, is_image

# A prefill starts once the images within this many tokens have been encoded.
ENCODE_AHEAD_TOKENS = 8192


class PromptImages:
    def __init__(self, prompt: Sequence[int], images: Sequence[PromptImage]) -> None:
        """Find where each image's embeddings go in `prompt`. `images` are in the prompt's order."""
        positions = np.flatnonzero(is_image(prompt if images else ()))
        ends = np.cumsum([image.embedding_count for image in images], dtype=np.intp)
        # Each image, with the positions of its embeddings.
        self._placed = list(zip(images, np.split(positions, ends), strict=False))
        self._embeddings: dict[PromptImage, Embeddings] = {}

    def wanted(self, position: int) -> list[PromptImage]:
        """Return the images that must be encoded before a prefill goes on from `position`."""
        horizon = position + ENCODE_AHEAD_TOKENS
        return [image for image, start in self._missing(position) if start < horizon]

    def ready_until(self, position: int, end: int) -> int:
        """Return how far a prefill from `position` to `end` gets with the embeddings at hand."""
        return min([end, *(start for _, start in self._missing(position))])

    def supply(self, image: PromptImage, embeddings: Embeddings) -> None:
        """Keep the vision encoder's embeddings of this image, for the prefill that needs them."""
        self._embeddings[image] = embeddings

    def take(self, start: int, end: int) -> Embeddings | None:
        """Return the embeddings of the image tokens from `start` to `end`, or None if it has none.

        Those of images that have no token from `end` on are then released.
        """
        parts = [
            self._embeddings[image][slice(*positions.searchsorted([start, end]))]
            for image, positions in self._placed
            if positions[0] < end and start <= positions[-1]
        ]
        ahead = {image for image, positions in self._placed if positions[-1] >= end}
        self._embeddings = {key: held for key, held in self._embeddings.items() if key in ahead}
        return np.concatenate(parts) if parts else None

    def _missing(self, position: int) -> Iterator[tuple[PromptImage, int]]:
        """Yield each image from `position` on that lacks embeddings, and where it needs them."""
        for image, positions in self._placed:
            if positions[-1] >= position and image not in self._embeddings:
                yield image, max(position, int(positions[0]))
