import contextlib
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evener.errors import InputError
from evener.planning.inventory_file import parse_inventory

SAMPLES = Path(__file__).parent / "inventories"
# Each card's id, name, total and free GiB, and link generation and width.
CARDS = {
    "nvidia_table.txt": [
        ("gpu0", "NVIDIA GeForce RTX 4070 ...", 15.992, 15.0, None, None),
        ("gpu1", "Tesla P40", 24, 24, None, None),
    ],
    "nvidia_list.txt": [
        ("gpu0", "NVIDIA GeForce RTX 4070 Ti SUPER", None, None, None, None),
        ("gpu1", "Tesla P40", None, None, None, None),
    ],
    "nvidia_query.txt": [
        ("gpu0", "NVIDIA GeForce RTX 3090", 24, 23.5, 4, 16),
        ("gpu1", "NVIDIA GeForce RTX 3060", 12, 11.5, 3, 4),
    ],
    "rocm_table.txt": [
        ("gpu0", "AMD Radeon RX 7900 GRE", 16, 15.2, None, None),
        ("gpu1", "AMD Radeon AI PRO R9700", 32, 32, None, None),
    ],
    "rocm_listing.txt": [("gpu0", "AMD Radeon RX 7900 XTX", 24, 23, None, None)],
    "amd_table.txt": [
        ("gpu0", "AMD Radeon AI PRO R9700", 32, 31, None, None),
        ("gpu1", "AMD Radeon RX 9070 XT", 16, 16, None, None),
    ],
    "amd_listings.txt": [("gpu0", "AMD Radeon RX 7900 XTX", 24, 23, None, 4)],
}
RETYPED = {
    "as printed": lambda text: text,
    "in a loop": lambda text: text * 3,
    "unindented": lambda text: "\n".join(" ".join(line.split()) for line in text.splitlines()),
    "quoted": lambda text: "My devices:\r\n" + "".join(f"> {x}\r\n\r\n" for x in text.splitlines()),
}


def paste(*names):
    return "".join((SAMPLES / name).read_text() for name in names)


def cards(text):
    return [
        (d.id, d.name, d.memory_gib, d.free_gib, d.pcie_gen, d.pcie_width)
        for d in parse_inventory(text).devices
    ]


@pytest.mark.parametrize("form", RETYPED)
@pytest.mark.parametrize("name", CARDS)
def test_each_tools_output_lists_each_card_once(name, form):
    assert cards(RETYPED[form](paste(name))) == CARDS[name]


def test_the_table_names_its_faulted_card_and_asks_for_a_name_that_it_cut():
    cut, faulted = parse_inventory(paste("nvidia_table.txt")).notes
    assert "gpu0's name short. Paste `nvidia-smi -L`" in cut
    assert faulted == "gpu2 (NVIDIA GeForce RTX 3060) reports ERR!, and is left out."
    both = parse_inventory(paste("nvidia_table.txt", "nvidia_list.txt"))
    assert (both.devices[0].name, both.devices[0].free_gib) == (CARDS["nvidia_list.txt"][0][1], 15)
    assert both.notes == (faulted,)


def test_rocms_table_says_what_it_cannot_tell_and_the_command_that_it_names_settles_that():
    doubt, integrated = parse_inventory(paste("rocm_table.txt")).notes
    assert "RX 7900 XTX (24 GiB)" in doubt and "--showproductname --showmeminfo vram" in doubt
    assert integrated == "gpu2 has no memory of its own, and is left out."
    assert cards(paste("rocm_table.txt", "rocm_listing.txt"))[:1] == CARDS["rocm_listing.txt"]
    with pytest.raises(InputError, match=r"neither the name nor the memory of gpu0(.|\n)*rocm-smi"):
        parse_inventory("0  31.0c  8.0W  930Mhz  350Mhz  14.5%  auto  225.0W  0%  0%")


ROCM = {
    "VRAM Total Memory (B)": str(24 * 2**30),
    "VRAM Total Used Memory (B)": str(2**30),
    "Card Series": "Radeon RX 7900 XTX",
}
STATIC = {"gpu": 0, "asic": {"market_name": "Radeon RX 7900 XTX"}}
STATIC["vram"] = {"size": {"value": 24576, "unit": "MB"}}
METRIC = {"gpu": 0, "mem_usage": {"used_vram": {"value": 1024, "unit": "MB"}}}


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"card0": ROCM, "system": {"Driver version": "6.8"}}),
        f"device,{','.join(ROCM)}\ncard0,{','.join(ROCM.values())}",
        f"{';'.join(ROCM)}; Device\n{';'.join(ROCM.values())}; card0",
        json.dumps([STATIC], indent=4) + "\n" + json.dumps({"gpu_data": [METRIC]}),
    ],
)
def test_amds_json_and_csv_read_as_its_listings_do(text):
    assert cards(text) == CARDS["rocm_listing.txt"]


def test_two_vendors_cards_get_the_probes_ids_and_keep_their_own_indexes():
    devices = parse_inventory(paste("amd_table.txt", "nvidia_query.txt")).devices
    assert [(d.id, d.index) for d in devices] == [
        ("gpu0", 0),
        ("gpu1", 1),
        ("gpu2", 1),
        ("gpu3", 0),
    ]


def test_two_hosts_output_is_not_joined():
    with pytest.raises(InputError, match="different cards as number 0"):
        parse_inventory(paste("nvidia_query.txt", "nvidia_table.txt"))


TWINS = "{0}Tesla P40, 24576 MiB\n{1}Tesla P40, 24576 MiB\n"
COLUMNS = "name, memory.total [MiB]\n"


@pytest.mark.parametrize(
    "text",
    [
        "index, " + COLUMNS + TWINS.format("0, ", "1, ") * 3,
        "uuid, " + COLUMNS + TWINS.format("GPU-a, ", "GPU-b, ") * 3,
        (COLUMNS + TWINS.format("", "")) * 3,
        f"timestamp, {COLUMNS}"
        + "".join(
            TWINS.format(f"2026/03/02 09:14:0{s}.998, ", f"2026/03/02 09:14:0{s + 1}.003, ")
            for s in range(3)
        ),
    ],
)
def test_a_looped_csv_lists_equal_cards_once_each(text):
    assert [card[:3] for card in cards(text)] == [(f"gpu{n}", "Tesla P40", 24) for n in (0, 1)]


def test_a_loop_whose_cards_cannot_be_told_apart_is_refused():
    command = "$ nvidia-smi --query-gpu=name,memory.total --format=csv -l 1\n"
    with pytest.raises(InputError, match="no index or uuid column"):
        parse_inventory(command + COLUMNS + TWINS.format("", ""))


def test_a_card_that_is_mostly_in_use_is_pointed_out():
    busy = paste("amd_table.txt").replace(" 1024/", "30720/")
    assert parse_inventory(busy).notes[0].startswith("gpu0 has only 2.0 of its 32.0 GiB free.")


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.sampled_from(list(CARDS)), st.floats(0, 1), st.integers(0, 300), st.text(max_size=4))
def test_a_damaged_paste_is_read_or_refused_and_never_crashes(name, where, lost, typed):
    text = paste(name)
    at = int(where * len(text))
    with contextlib.suppress(InputError):
        assert len(cards(text[:at] + typed + text[at + lost :])) <= 3
