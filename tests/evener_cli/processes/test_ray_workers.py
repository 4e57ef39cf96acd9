"""Where workers go. Ray itself runs in `tests/cluster`."""

from evener_cli.processes.ray_workers import places


def test_each_card_gets_a_worker_and_a_host_without_one_gets_none():
    assert places({"b": 1, "head": 0, "a": 2}, None) == [(host, "gpu") for host in "aab"]


def test_cpu_workers_are_spread_over_the_hosts():
    assert places({"a": 0, "b": 0}, None) == [(host, "cpu") for host in "ab"]
    assert places({"a": 0, "b": 2}, 3) == [(host, "cpu") for host in "aab"]
