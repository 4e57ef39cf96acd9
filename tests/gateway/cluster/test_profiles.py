"""Stored profiles. Those in `RELEASED` were written by the gateway of commit 3f03dff."""

import json
import shutil
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from evener.checkpoint import read_shape
from evener.planning.inventory import Device, Host, Inventory
from evener.planning.profile import MeanStep, Profile, StageTiming
from gateway.cluster.profiles import ProfileStore

RELEASED = Path(__file__).parents[2] / "promises" / "3f03dff"
MODEL = str(RELEASED / "small-mixtral")
INVENTORY = Inventory((Host("box", 8, (Device("gpu0", "A card", uuid="GPU-1"),)),))


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EVENER_CACHE_DIR", str(tmp_path))


@pytest.fixture
def shape():
    return read_shape(MODEL, "none")


@pytest.mark.parametrize("quantize", ["none", "q4_k"])
def test_a_version_1_profile_keeps_its_routing_counts_and_its_timings_go_unused(tmp_path, quantize):
    """The file's name holds a digest of the model's sizes, so this also holds those still."""
    shutil.copytree(RELEASED / "profiles", tmp_path / "profiles")
    shape, counts = read_shape(MODEL, quantize), tuple(range(1, 33))
    with capture_logs() as logs:
        store = ProfileStore(shape)
    assert not logs
    stored = json.loads(store.path.read_text())
    assert stored["version"] == 1 and "GPU-1" in stored["timings"]
    assert store.profile(INVENTORY) == Profile(timings=(), routing_counts=counts)

    # It has fewer kinds of step than the old timing, and so would not have replaced that.
    timing = StageTiming("gpu0", 0, 4, 2, 4096, "f16", 12, MeanStep(), MeanStep(9, 1, 5, 3, 2, 1))
    store.add_timings(INVENTORY, [timing])
    store.save()
    assert json.loads(store.path.read_text())["version"] == 2
    assert ProfileStore(shape).profile(INVENTORY) == Profile((timing,), counts)


def test_a_short_reply_does_not_replace_the_timing_of_a_long_one(shape):
    def timing(decodes):
        chunks = MeanStep(4, 512, 900, 300, 200, 100)
        decode = MeanStep(decodes, 1, 2000, 3, 2, 1)
        return StageTiming("gpu0", 0, 4, 2, 4096, "f16", 12, chunks, decode)

    store = ProfileStore(shape)
    for decodes, kept in [(9, 9), (20, 20), (400, 400), (20, 400), (130, 130)]:
        store.add_timings(INVENTORY, [timing(decodes)])
        assert store.profile(INVENTORY).timings == (timing(kept),)


def test_a_version_1_profile_is_still_held_to_its_checksum(tmp_path, shape):
    shutil.copytree(RELEASED / "profiles", tmp_path / "profiles")
    path = ProfileStore(shape).path
    path.write_text(path.read_text().replace("32.0", "33.0"))
    assert ProfileStore(shape).profile(INVENTORY) == Profile()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text[:20],
        lambda text: "[" * 10**5,
        lambda text: "{}",
        lambda text: text.replace('"version": 2', '"version": "one"'),
        lambda text: text.replace("5.0", "6.0", 1),
        lambda text: text.replace("5.0,", "", 1),
    ],
)
def test_a_damaged_profile_is_rebuilt(shape, spoil):
    store = ProfileStore(shape)
    store.add_routing(range(1, 2), [5] * 8)
    store.save()
    assert json.loads(store.path.read_text())["version"] == 2
    assert ProfileStore(shape).routing_counts(range(2)) == (0,) * 8 + (5,) * 8
    store.path.write_text(spoil(store.path.read_text()))
    store = ProfileStore(shape)
    assert store.routing_counts(range(4)) == ()
    store.add_routing(range(1), [3] * 8)
    store.save()
    assert ProfileStore(shape).routing_counts(range(1)) == (3,) * 8


def test_a_newer_eveners_profile_is_left_as_it_is(shape):
    newer = ProfileStore(shape).path
    newer.parent.mkdir()
    newer.write_text('{"version": 3}')
    store = ProfileStore(shape)
    store.add_routing(range(1), [3] * 8)
    store.save()
    assert newer.read_text() == '{"version": 3}'
    assert ProfileStore(shape).routing_counts(range(1)) == (3,) * 8
