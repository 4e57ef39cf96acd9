"""What a window of four drafts gives a card stays within budgets, and has no race."""

import pytest

from bench.drafts.counts import count

pytestmark = pytest.mark.counts


def test_a_window_and_its_drafting_are_within_budget():
    row = count("half", 4)
    assert not row["faults"], "\n".join(row["faults"])
    assert 0 < row["kernels"] <= 2130
    assert row["waits"] <= 6  # two for the model, and one for each of the draft layer's passes
    assert row["allocated_bytes"] == 0
