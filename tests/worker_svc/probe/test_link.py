import itertools

import pytest

from worker_svc.probe.link import link_gbps


@pytest.mark.parametrize("stalled_run", range(20))
def test_one_stall_does_not_change_a_links_reading(stalled_run):
    runs = itertools.count()

    def seconds_for(nbytes):
        return 1e-4 + nbytes / 24e9 + (0.06 if next(runs) == stalled_run else 0)

    assert link_gbps(seconds_for) == pytest.approx(24, rel=0.01)
