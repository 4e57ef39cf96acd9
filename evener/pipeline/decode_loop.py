"""Decode without the gateway: the last stage hands a step back to the first, pass after pass.

The gateway grants each row a budget of tokens. It follows the passes from their reports, with the
same functions that the last stage makes them with.
"""

import dataclasses
from collections.abc import Collection, Sequence
from itertools import takewhile

from evener.pipeline.step import Row, Sampled, Step

Draws = Sequence[Sampled]  # of one row: one for each draft that was right, and one more
Drafts = tuple[int, ...]


def draws_by_row(step: Step, sampled: Sequence[Sampled]) -> list[Draws]:
    """Splits the report of a decode step, all of whose rows sample."""
    rows = list[Draws]()
    start = 0
    for row in step.rows:
        end = start + 1
        while end - start < len(row.tokens) and sampled[end - 1].token == row.tokens[end - start]:
            end += 1
        rows.append(sampled[start:end])
        start = end
    return rows


def may_continue(step: Step, draws: Sequence[Draws]) -> bool:
    """A loop ends as soon as any of its rows does, so that the gateway can regroup the rest."""
    return step.loops and all(
        len(drawn) < row.budget and drawn[-1].token not in row.stop_tokens and not row.failure
        for row, drawn in zip(step.rows, draws, strict=True)
    )


def runnable(drafts: Sequence[int], budget: int, stop_tokens: Collection[int]) -> Drafts:
    """Those that cannot take a reply past its end, whose last token is never run."""
    return tuple(takewhile(lambda token: token not in stop_tokens, drafts[: max(0, budget - 1)]))


def drafts_of(step: Step) -> tuple[Drafts, ...]:
    """Return each row's drafts, as the report of the pass before gives them."""
    return tuple(tuple(row.tokens[1:]) for row in step.rows) if step.drafts else ()


def next_pass(step: Step, draws: Sequence[Draws], drafts: Sequence[Drafts]) -> Step:
    """Return the next pass, under the same id, which is free again. Its rows have no masks yet."""

    def advanced(row: Row, drawn: Draws, guessed: Drafts) -> Row:
        budget = row.budget - len(drawn)
        tokens = [drawn[-1].token, *runnable(guessed, budget, row.stop_tokens)]
        position = row.position + len(drawn)
        return dataclasses.replace(
            row,
            position=position,
            tokens=tokens,
            budget=budget,
            mask=b"",
            draft_masks=(),
            grammar="",
        )

    rows = map(advanced, step.rows, draws, drafts or [()] * len(draws))
    return Step(step.id, step.lane, tuple(rows), is_alone=step.is_alone)
