import math

import pytest

from evener.planning.misses import default_pcie_frac


@pytest.mark.parametrize(("gbps", "share"), [(2, 0.055), (20, 0.55), (50, 0.55), (math.inf, 0.55)])
def test_a_link_takes_misses_in_proportion_to_its_speed_until_it_is_wide(gbps, share):
    assert default_pcie_frac(gbps) == pytest.approx(share)
