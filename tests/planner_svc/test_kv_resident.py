import pytest

from evener.errors import InputError, NoRoomError
from evener.planning.memory import GIB
from testbed.machines import GRANITE, best, cpus, ranked, rig

LONG = {"context": 2**18, "slots": 1, "chunk": 4096}
ROW_BYTES = 12 * 2048  # a token's keys and values in f16, over the sparse layers


def test_a_card_trades_keys_and_values_for_experts_and_ram():
    card = rig({"free_gib": 16})
    plain, paged = (best(card, kv_resident=n, **LONG) for n in (None, 2**15))
    before, after = plain.stages[0], paged.stages[0]
    assert before.memory.kv_bytes - after.memory.kv_bytes == (2**18 - 2**15) * ROW_BYTES
    assert (before.host_kv_bytes, after.host_kv_bytes) == (0, 2**18 * ROW_BYTES)
    assert paged.decode_tps > plain.decode_tps


def test_a_chunks_buffers_hold_one_layers_keys_and_values():
    card = rig({"free_gib": 120})
    plain, paged = (best(card, kv_resident=n, **LONG).stages[0] for n in (None, 2**15))
    assert paged.memory.buffer_bytes - plain.memory.buffer_bytes == 2**18 * 2048


@pytest.mark.parametrize("engine", ["evener", "strata"])
def test_where_every_expert_is_cached_the_copies_only_cost(engine):
    card = rig({"free_gib": 120, "h2d_gbps": 2})
    plain, small, large = (
        best(card, kv_resident=n, engine=engine, **LONG).stages[0] for n in (None, 2**12, 2**16)
    )
    copied_ms = (2**17 + 4096) / 2 * ROW_BYTES / 2e6
    assert large.prompt_ms - plain.prompt_ms == pytest.approx(copied_ms)
    assert plain.decode_ms < large.decode_ms < small.decode_ms


def test_it_changes_nothing_on_a_cpu_or_from_the_context_up():
    assert best(cpus(4), kv_resident=2**15, **LONG) == best(cpus(4), **LONG)
    assert ranked(rig({}), kv_resident=2**18, **LONG) == ranked(rig({}), **LONG)


def test_the_default_pool_spares_the_hosts_ram_and_a_stated_one_must_fit_it():
    sizes = {"context": 2**18, "kv_resident": 2**14, "top": 1}
    roomy, tight = (ranked(rig({}, ram_gib=gib), **sizes) for gib in (256, 22))
    assert roomy.kv_tokens == 4 * 2**18
    assert tight.plans[0].stages[0].host_kv_bytes / GIB == pytest.approx(6 + 0.02 * 16, abs=0.01)
    with pytest.raises(NoRoomError, match=r"needs 24.0 GiB of RAM .* has 22.0 GiB"):
        ranked(rig({}, ram_gib=22), kv_tokens=2**20, **sizes)


def test_a_family_without_sparse_attention_is_refused_with_the_reason():
    with pytest.raises(InputError, match="needs sparse attention, which granite lacks"):
        ranked(rig({}), GRANITE, kv_resident=4096)
