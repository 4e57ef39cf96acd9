"""In multi-step decode, the last stage resubmits a step to the first, without the gateway.

The gateway grants each row a budget of tokens. It follows the iterations from their reports, with
the same functions that the last stage makes them with.
"""

import dataclasses
from collections.abc import Collection, Sequence
from itertools import takewhile

from evener.pipeline.step import Row, Sampled, Step

RowSamples = Sequence[Sampled]  # one for each draft that was accepted, and one more
Drafts = tuple[int, ...]


def sampled_by_row(step: Step, sampled: Sequence[Sampled]) -> list[RowSamples]:
    """Split a decode step's sampled tokens by row. Every one of its rows must sample."""
    rows = list[RowSamples]()
    start = 0
    for row in step.rows:
        end = start + 1
        while end - start < len(row.tokens) and sampled[end - 1].token == row.tokens[end - start]:
            end += 1
        rows.append(sampled[start:end])
        start = end
    return rows


def may_continue(step: Step, by_row: Sequence[RowSamples]) -> bool:
    """Return whether the step gets another iteration.

    It stops as soon as any of its rows ends, so that the gateway can regroup the rest.
    """
    return step.loops and all(
        len(sampled) < row.budget and sampled[-1].token not in row.stop_tokens and not row.failure
        for row, sampled in zip(step.rows, by_row, strict=True)
    )


def runnable(drafts: Sequence[int], budget: int, stop_tokens: Collection[int]) -> Drafts:
    """Return the drafts that cannot take a reply past its end, whose last token is never run."""
    return tuple(takewhile(lambda token: token not in stop_tokens, drafts[: max(0, budget - 1)]))


def drafts_of(step: Step) -> tuple[Drafts, ...]:
    """Return each row's drafts, as the report of the iteration before gives them."""
    return tuple(tuple(row.tokens[1:]) for row in step.rows) if step.drafts else ()


def next_iteration(step: Step, by_row: Sequence[RowSamples], drafts: Sequence[Drafts]) -> Step:
    """Return the next iteration, under the same step id. Its rows have no masks yet."""

    def advanced(row: Row, sampled: RowSamples, proposed: Drafts) -> Row:
        budget = row.budget - len(sampled)
        tokens = [sampled[-1].token, *runnable(proposed, budget, row.stop_tokens)]
        position = row.position + len(sampled)
        return dataclasses.replace(
            row,
            position=position,
            tokens=tokens,
            budget=budget,
            mask=b"",
            draft_masks=(),
            grammar="",
        )

    rows = map(advanced, step.rows, by_row, drafts or [()] * len(by_row))
    return Step(step.id, step.lane, tuple(rows), is_alone=step.is_alone)
