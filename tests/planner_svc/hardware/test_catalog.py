import pytest

from planner_svc.hardware.catalog import find_card, slot_pcie_gen


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        ("NVIDIA GeForce RTX 3090", "RTX 3090"),
        ("rtx3090ti", "RTX 3090 Ti"),
        ("NVIDIA GeForce RTX 4090 D", "RTX 4090 D"),
        ("RTX 4070 Ti SUPER 16GB", "RTX 4070 Ti Super"),
        ("Tesla V100-PCIE-32GB", "V100"),
        ("NVIDIA A100-SXM4-80GB", "A100 80GB"),
        ("Tesla P40", "P40"),
        ("NVIDIA RTX A6000", "RTX A6000"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX 6000 Ada"),
        ("NVIDIA RTX PRO 6000 Blac...", "RTX PRO 6000 Blackwell"),
        ("Quadro RTX 6000", "Quadro RTX 6000"),
        ("NVIDIA TITAN V", "Titan V"),
        ("AMD Radeon RX 7900 XTX", "RX 7900 XTX"),
        ("Radeon AI PRO R9700", "R9700"),
        ("Intel(R) Arc(TM) A770 Graphics", "Arc A770"),
    ],
)
def test_cards_are_found_as_drivers_and_people_name_them(name, entry):
    assert find_card(name).name == entry


@pytest.mark.parametrize("name", ["RTX 4090 Laptop GPU", "RTX 3050 Ti", "Quadro RTX 3000", ""])
def test_a_similar_name_is_not_taken_for_a_listed_card(name):
    assert find_card(name) is None


def test_only_older_processors_hold_their_slots_to_pcie_3():
    old = ["Xeon E5-2680 v4", "Core i5-8400", "Core i9-10900K", "Ryzen 7 2700X"]
    new = ["Core i9-14900KF", "Core i5-11400", "Ryzen 9 5950X", None]
    assert [slot_pcie_gen(cpu) for cpu in old + new] == [3] * 4 + [None] * 4
