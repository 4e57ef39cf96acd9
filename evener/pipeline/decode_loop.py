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
    """Split a decode step's flat list of sampled tokens into one list for each sequence.

    A row's input is its last token and then any drafts. It has one sampled token, and one more for
    each leading draft that equals the token just sampled. So the row [a, b, c] takes [b, x] if the
    model accepts b and samples x in place of c. Every row must be one that samples.
    """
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
    """Return whether a multi-step decode gets another iteration after sampling `by_row`.

    It stops as soon as any sequence spends its budget of tokens, samples a stop token or fails, so
    that the gateway can regroup the rest.
    """
    return step.loops and all(
        len(sampled) < row.budget and sampled[-1].token not in row.stop_tokens and not row.failure
        for row, sampled in zip(step.rows, by_row, strict=True)
    )


def runnable(drafts: Sequence[int], budget: int, stop_tokens: Collection[int]) -> Drafts:
    """Return the leading draft tokens that may be fed to the model.

    A reply's last token is sampled but never fed back. So the drafts end before any stop token, and
    number fewer than `budget`, the tokens that may still be sampled.
    """
    return tuple(takewhile(lambda token: token not in stop_tokens, drafts[: max(0, budget - 1)]))


def drafts_of(step: Step) -> tuple[Drafts, ...]:
    """Return each row's draft tokens, in the form of `StepReport.drafts`: () if no row has any."""
    return tuple(tuple(row.tokens[1:]) for row in step.rows) if step.drafts else ()


def next_iteration(step: Step, by_row: Sequence[RowSamples], drafts: Sequence[Drafts]) -> Step:
    """Return the next iteration of a multi-step decode, under the same step id.

    `by_row` holds the tokens just sampled for each row, and `drafts` the draft tokens proposed to
    follow them, if any. The new rows have no grammar masks yet.
    """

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
