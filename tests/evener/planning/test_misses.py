import pytest

from evener.planning.misses import balanced_pcie_frac


@pytest.mark.parametrize(("link_gbps", "cpu_gbps"), [(1.6, 45), (24, 24), (50, 7)])
def test_the_link_and_the_cpu_finish_their_shares_of_misses_together(link_gbps, cpu_gbps):
    share = balanced_pcie_frac(link_gbps, cpu_gbps)
    assert share / link_gbps == pytest.approx((1 - share) / cpu_gbps)
