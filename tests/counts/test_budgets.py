"""What Evener gives a card stays within budgets, and has no race. docs/counts.md has the rows."""

import pytest

from bench.offload.counts import count

pytestmark = pytest.mark.counts

# Times depend on the machine, so only counts have budgets. Decode's are tight, since a fusion
# that ggml no longer makes costs one kernel a layer and shows nowhere else.
BUDGETS = {
    "prefill_all": {"kernels": 4400, "waits": 60},
    "prefill_half": {"kernels": 4400, "waits": 60},
    "decode_all": {"kernels": 1490, "waits": 2},
    "decode_half": {"kernels": 1590, "waits": 3},
    "decode_half_with_breaks": {"kernels": 2470, "waits": 50},
    "read_64": {"kernels": 5700, "waits": 110},
    "read_600": {"kernels": 4400, "waits": 60},
    "gpt_oss_prefill": {"kernels": 2350, "waits": 45},
    "gpt_oss_decode": {"kernels": 810, "waits": 3},
    "glm_prefill": {"kernels": 2500, "waits": 60},
    "glm_decode": {"kernels": 1165, "waits": 3},
}
ROWS = [*BUDGETS, "overtaking_half", "overtaking_with_breaks", "overtaking_tight"]
# The last layer routes a single token, whose experts run in scratch of their own. That grows to
# 266 kB for GLM-4.5-Air as more of them happen to share a batch. A workspace is hundreds of MB.
MAX_STEADY_BYTES = 2**19


@pytest.fixture(scope="module")
def rows():
    return count("evener", ROWS)


@pytest.mark.parametrize("name", BUDGETS)
def test_counts_are_within_budget(rows, name):
    for figure, budget in BUDGETS[name].items():
        assert 0 < rows[name][figure] <= budget, figure


@pytest.mark.parametrize("name", [name for name in BUDGETS if not name.startswith("read")])
def test_a_steady_step_fits_the_planned_workspace(rows, name):
    assert rows[name]["allocated_bytes"] <= (MAX_STEADY_BYTES if "prefill" in name else 0)


@pytest.mark.parametrize("name", ROWS)
def test_nothing_races_and_every_id_is_valid(rows, name):
    assert not rows[name]["faults"], "\n".join(rows[name]["faults"])


def test_half_of_the_experts_both_hit_and_miss(rows):
    """Otherwise the rows above would not be counting the path for misses."""
    assert 0.8 < rows["decode_half"]["hit_rate"] < 0.95
    assert rows["prefill_half"]["upload_bytes_0"] > 100 * rows["prefill_all"]["upload_bytes_0"]
