import pytest

from evener.errors import InputError, NoRoomError
from evener.planning.memory import GIB, KV_PADDING
from evener.planning.plan import parse_reserves
from tests.support.machines import BIG, GRANITE, X16_AND_X1, best, ranked, rig

BOTH = ("gpu0", "gpu1")


@pytest.mark.parametrize("engine", ["evener", "llama.cpp", "strata"])
def test_the_longest_context_fits_and_the_next_does_not(engine):
    cards, options = rig({"free_gib": 9}, {"free_gib": 6}), {"engine": engine, "slots": 4}
    context = ranked(cards, max_context=True, top=1, **options).context
    assert 8192 < context < BIG.trained_context
    with pytest.raises(NoRoomError):
        ranked(cards, context=context + KV_PADDING, **options)


def test_the_longest_context_stops_at_the_trained_one_and_yields_to_a_stated_one():
    assert ranked(rig({}), GRANITE, slots=1, max_context=True).context == GRANITE.trained_context
    assert ranked(rig({}), GRANITE, max_context=True, context=1000).context == 1000


def test_where_no_context_fits_the_shortfall_is_given():
    with pytest.raises(NoRoomError, match="smaller quantisation"):
        ranked(rig({"free_gib": 3}), max_context=True)


@pytest.mark.parametrize(
    ("flag", "used_gib"), [("2", [22, 22]), ("gpu1=3", [24, 21]), ("1, gpu0=0", [24, 23])]
)
def test_a_reserve_stays_free(flag, used_gib):
    plan = best(X16_AND_X1, devices=BOTH, split=(24,), reserve_gib=parse_reserves(flag))
    assert [s.memory.total_bytes / GIB for s in plan.stages] == pytest.approx(used_gib, abs=0.01)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("gpu7=1", "no card 'gpu7' among gpu0, gpu1"),
        ("1,5", "two sizes for one card"),
        ("2048", "from 0 to 1,024"),
        ("nan", "from 0 to 1,024"),
        ("lots", "as in gpu0=2"),
    ],
)
def test_a_wrong_reserve_gets_one_clear_message(flag, message):
    with pytest.raises(InputError, match=message):
        ranked(X16_AND_X1, reserve_gib=parse_reserves(flag))
