import dataclasses

import pytest

from evener.errors import InputError
from evener.planning.memory import GIB
from evener.planning.model_shape import EncoderShape
from testbed.machines import BIG, GRANITE, cpus, ranked, rig

ENCODER = EncoderShape(weight_bytes=GIB, buffer_bytes=GIB // 2, max_tokens=1120)


def seeing(shape, **changes):
    return dataclasses.replace(shape, encoder=dataclasses.replace(ENCODER, **changes))


def test_the_encoder_takes_its_memory_from_a_cards_experts_where_that_costs_little():
    cards = rig({"free_gib": 40}, ram_gib=192)
    sizes = {"context": 8192, "slots": 1, "top": 1}
    blind = ranked(cards, BIG, **sizes)
    ranking = ranked(cards, seeing(BIG), **sizes)
    assert not blind.encoder
    assert (ranking.encoder.device, ranking.encoder.is_on_card) == ("gpu0", True)
    assert ranking.encoder.memory_bytes > 1.5 * GIB
    given_up = blind.plans[0].stages[0].cache_bytes - ranking.plans[0].stages[0].cache_bytes
    assert given_up == pytest.approx(ranking.encoder.memory_bytes, rel=0.02)


def test_the_encoder_runs_on_the_cpu_where_a_card_has_no_room():
    ranking = ranked(rig({"free_gib": 3}, ram_gib=32), seeing(GRANITE), context=4096, slots=1)
    assert (ranking.encoder.is_on_card, ranking.encoder.memory_bytes) == (False, 1.5 * GIB)
    assert ranking.plans[0].stages[0].hit_rate == 1


def test_on_a_cpu_it_takes_the_hosts_ram():
    ranking = ranked(cpus(8, ram_gib=16), seeing(GRANITE), context=4096)
    assert ranking.plans[0].stages[0].free_bytes == 14.5 * GIB


def test_a_chunk_holds_an_image_that_attends_to_all_of_itself():
    shape = seeing(GRANITE, min_chunk=1120)
    assert ranked(cpus(8), shape).plans[0].chunk >= 1120 > ranked(cpus(8), GRANITE).plans[0].chunk
    with pytest.raises(InputError, match="--chunk 512 cannot hold an image of 1120"):
        ranked(cpus(8), shape, chunk=512)
