"""Where workers go, and how long they may take. Ray itself runs in `tests/cluster`."""

import math
import sys
from unittest.mock import Mock

import numpy as np
import pytest

from evener.errors import UnavailableError
from evener.planning.fast_paths import FAST_PATHS
from evener_cli.processes.ray_workers import places, ray_workers
from worker_svc.hardware.fast_paths import TIMEOUT_S


def test_each_card_gets_a_worker_and_a_host_without_one_gets_none():
    assert places({"b": 1, "head": 0, "a": 2}, None) == [(host, "gpu") for host in "aab"]


def test_cpu_workers_are_spread_over_the_hosts():
    assert places({"a": 0, "b": 0}, None) == [(host, "cpu") for host in "ab"]
    assert places({"a": 0, "b": 2}, 3) == [(host, "cpu") for host in "aab"]


def stand_in_ray(placed_after_s, started_after_s):
    """A remote call's result is how long it would take, which `get` holds against its timeout."""
    ray = Mock(**{"exceptions.RayError": TimeoutError})
    ray.nodes.return_value = [{"Alive": True, "NodeManagerAddress": "a", "Resources": {"GPU": 1}}]
    actor = Mock()
    actor.is_placed.remote.return_value = placed_after_s
    actor.has_started.remote.return_value = started_after_s
    ray.remote.return_value.return_value.remote.side_effect = [1, actor]  # a port, then its worker

    def get(seconds, timeout=math.inf):
        if np.max(seconds) > timeout:
            raise TimeoutError
        return seconds

    ray.get = get
    return ray


def test_a_worker_has_time_to_try_every_fast_path(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", stand_in_ray(1, len(FAST_PATHS) * TIMEOUT_S))
    with ray_workers("auto", None, [], {}) as workers:
        assert list(workers.values()) == ["gpu"]


def test_a_card_that_ray_never_frees_ends_the_wait(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", stand_in_ray(math.inf, math.inf))
    with pytest.raises(UnavailableError, match="ray status"), ray_workers("auto", None, [], {}):
        pass
