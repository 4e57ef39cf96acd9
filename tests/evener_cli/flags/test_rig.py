import pytest

from evener.errors import InputError
from evener.planning.inventory import Host, Inventory
from evener_cli.flags.rig import RigFlags
from testbed.machines import X16_AND_X1, cpus


@pytest.mark.parametrize(
    ("text", "cards"),
    [
        ("RTX 3090", [("RTX 3090", None, None, None)]),
        ("RTX 3090:x16", [("RTX 3090", None, None, 16)]),
        ("rtx3090 x4", [("rtx3090", None, None, 4)]),
        ("RX 7900 XTX: PCIe 3.0 x4", [("RX 7900 XTX", None, 3, 4)]),
        ("2x3060:gen3x1", [("3060", None, 3, 1)] * 2),
        ("RTX 4060 Ti 16GB:gen5:x16", [("RTX 4060 Ti 16GB", 16, 4, 8)]),  # the card's own limits
        ("Moore Threads S80:16 GiB", [("Moore Threads S80", 16, None, None)]),
    ],
)
def test_a_card_is_read_as_people_write_it(text, cards):
    devices = RigFlags(card=[text]).applied(None).devices
    assert [(d.name, d.memory_gib, d.pcie_gen, d.pcie_width) for d in devices] == cards


def test_a_new_card_gets_an_id_that_nothing_had_and_a_removed_one_takes_its_notes():
    rig = Inventory(X16_AND_X1.hosts, ("gpu1 runs on 1 lane.", "gpu2 (P40) is left out."))
    changed = RigFlags(card=["RTX 3090"], without=["gpu1"], ram=64).applied(rig)
    assert [device.id for device in changed.devices] == ["gpu0", "gpu3"]
    assert (changed.hosts[0].ram_gib, changed.notes) == (64, rig.notes[1:])
    assert RigFlags().applied(rig) == rig


def test_a_card_takes_the_place_of_a_cpu_that_stood_in_for_one():
    changed = RigFlags(card=["RTX 3090"]).applied(cpus(8, ram_gib=32))
    assert changed.hosts == (Host("box", 32, changed.devices),)
    assert [device.id for device in changed.devices] == ["gpu0"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"card": ["RTX 3099"]}, "not in the catalog.* Did you mean 'RTX 3090'"),
        ({"card": ["RTX 4060 Ti"]}, "comes in several sizes"),
        ({"card": ["RTX 3090:fast"]}, "Write the like of"),
        ({"card": ["RTX 3090:x0"]}, "pcie_width should be .* 1, not 0"),
        ({"card": ["40x RTX 3090"]}, "1 to 32 devices"),
        ({"without": ["gpu9"]}, "no 'gpu9' among gpu0, gpu1"),
        ({"without": ["all"]}, "leaves no device"),
        ({"ram": 65536}, "--ram must be from"),
    ],
)
def test_a_wrong_what_if_gets_one_clear_message(flags, message):
    with pytest.raises(InputError, match=message):
        RigFlags(**flags).applied(X16_AND_X1)
