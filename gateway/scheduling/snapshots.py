"""Where to keep recurrent state, which cannot be rewound, for later prompts to start from."""

from evener.pipeline.step import MAX_SNAPSHOTS

SPACING_TOKENS = 2048  # the least between two that are kept only because a chunk ended there


def after_read(kept: tuple[int, ...], end: int, is_landmark: bool) -> tuple[int, ...]:
    """The positions to keep once a chunk has reached `end`.

    Prompts mostly diverge near their end, so older snapshots are thinned to ever wider gaps.
    """
    if not is_landmark and end - max(kept, default=0) < SPACING_TOKENS:
        return kept
    positions = [0, *kept, end]
    if len(kept) >= MAX_SNAPSHOTS:
        # The two newest stay: they are a prompt's last message boundary and its end.
        def gap_for_age(index: int) -> float:
            return (positions[index + 1] - positions[index - 1]) / (end - positions[index])

        del positions[min(range(1, len(positions) - 2), key=gap_for_age)]
    return tuple(positions[1:])
