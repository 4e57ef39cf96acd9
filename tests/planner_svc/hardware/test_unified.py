from evener.planning.inventory import Device, Host, Inventory
from testbed.machines import GRANITE, best


def test_a_card_that_offers_all_of_the_hosts_ram_leaves_room_for_conversations():
    card = Device("gpu0", "integrated", memory_gib=16, free_gib=16, unified=True)
    (stage,) = best(Inventory((Host("a", ram_gib=16, devices=(card,)),)), GRANITE).stages
    assert 0 < stage.conversation_bytes <= 16 * 2**30 - stage.free_bytes
