"""What Evener gives a card stays within budgets, and has no race. docs/counts.md has the rows."""

import pytest

from bench.offload.counts import count

pytestmark = pytest.mark.counts

# Times depend on the machine, so only counts have budgets.
BUDGETS = {
    "prefill_all": {"kernels": 4400, "waits": 70},
    "decode_all": {"kernels": 3300, "waits": 2},
    "prefill_half": {"kernels": 14_000, "waits": 1700},
    "decode_half": {"kernels": 3900, "waits": 120},
    "decode_half_with_breaks": {"kernels": 3900, "waits": 120},
    "read_64": {"kernels": 9000, "waits": 1600},
    "read_600": {"kernels": 11_000, "waits": 1600},
    "gpt_oss_decode": {"kernels": 1300, "waits": 70},
}


@pytest.fixture(scope="module")
def rows():
    return count("evener", BUDGETS)


@pytest.mark.parametrize("name", BUDGETS)
def test_counts_are_within_budget(rows, name):
    for figure, budget in BUDGETS[name].items():
        assert 0 < rows[name][figure] <= budget, figure


@pytest.mark.parametrize("name", BUDGETS)
def test_nothing_races_and_every_id_is_valid(rows, name):
    assert not rows[name]["faults"], "\n".join(rows[name]["faults"])


def test_half_of_the_experts_both_hit_and_miss(rows):
    """Otherwise the rows above would not be counting the path for misses."""
    assert 0.8 < rows["decode_half"]["hit_rate"] < 0.95
    assert rows["prefill_half"]["upload_bytes_0"] > 100 * rows["prefill_all"]["upload_bytes_0"]
