import codecs
import json
from pathlib import Path

import pytest
import yaml

from evener.errors import InputError
from evener.planning.inventory import Device, Host, Inventory, inventory_json, merge_inventories
from evener.planning.inventory_file import parse_inventory, read_inventory
from evener.planning.pastes.nvidia_csv import COMMAND
from testbed.machines import ranked

SAMPLES = Path(__file__).parent / "inventories"
IDLE = (SAMPLES / "idle_x16_and_x1.csv").read_text()


def sample(name: str) -> Inventory:
    return read_inventory(str(SAMPLES / name))


def test_idle_cards_get_their_highest_generation_and_current_width_as_estimates():
    ranking = ranked(sample("idle_x16_and_x1.csv"), devices=("gpu0", "gpu1"))
    wide, narrow = ranking.plans[0].stages
    assert (wide.link_gbps, narrow.link_gbps) == pytest.approx((24, 1.6), rel=0.05)
    assert wide.free_bytes < narrow.free_bytes
    assert "PCIe 4 x16" in ranking.estimates[0]
    assert "PCIe 4 x1," in ranking.estimates[1]
    assert ranking.warnings == ("gpu1 runs on 1 of its 16 PCIe lanes.",)


def test_output_without_a_header_is_refused_with_the_command_to_run():
    with pytest.raises(InputError, match="ambiguous") as refusal:
        sample("no_header.csv")
    assert COMMAND in str(refusal.value)


def test_a_card_without_memory_is_explained_with_an_example_that_works():
    with pytest.raises(InputError, match="shares the host's memory") as refusal:
        sample("unified_memory.csv")
    example = parse_inventory(str(refusal.value).splitlines()[-1])
    (stage,) = ranked(example).plans[0].stages
    assert (stage.link_gbps, stage.hit_rate) == (None, 1)


def test_an_unsupported_link_is_unknown_and_the_assumption_is_stated():
    inventory = sample("not_supported.csv")
    assert (inventory.devices[1].pcie_gen, inventory.devices[1].pcie_width) == (None, None)
    assert "link unknown, assuming PCIe" in ranked(inventory).estimates[1]


def test_failed_cards_are_named_and_left_out_and_the_rest_keep_their_ids():
    inventory = sample("failed_cards.txt")
    assert [device.id for device in inventory.devices] == ["gpu0"]
    lost, faulted = inventory.notes
    assert "0000:42:00.0" in lost
    assert "gpu2 (NVIDIA GeForce RTX 5090)" in faulted
    swapped = (SAMPLES / "failed_cards.txt").read_text().replace("\n0, ", "\n3, ")
    assert [device.id for device in parse_inventory(swapped).devices] == ["gpu3"]


def reverse_columns(text: str) -> str:
    return "\n".join(", ".join(line.split(", ")[::-1]) for line in text.splitlines())


HEADER, ROWS = IDLE.split("\n", 1)
QUERY = HEADER.replace(" [MiB]", "").replace(", ", ",")
SAVED_AS = {
    "bom": codecs.BOM_UTF8 + IDLE.encode(),
    "crlf": IDLE.replace("\n", "\r\n"),
    "semicolons": IDLE.replace(", ", ";"),
    "colour codes": IDLE.replace("NVIDIA", "\x1b[32mNVIDIA"),
    "tabs": IDLE.replace(", ", "\t"),
    "other column order": reverse_columns(IDLE),
    "upper case": HEADER.upper() + "\n" + ROWS.replace("MiB", "MIB"),
    "units in the header": IDLE.replace(" MiB", ""),
    "units in the cells": IDLE.replace(" [MiB]", ""),
    "quoted": "\n".join('"' + line.replace(", ", '","') + '"' for line in IDLE.splitlines()),
    "in a post": f"Hi, my rig:\n```\n$ nvidia-smi --query-gpu={QUERY}\n{IDLE}$\n```\nOK, 2, 3?\n",
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_paste_reads_the_same_however_it_was_saved(form, tmp_path):
    data = SAVED_AS[form]
    (path := tmp_path / "cards").write_bytes(data if isinstance(data, bytes) else data.encode())
    assert read_inventory(str(path)) == parse_inventory(IDLE)


@pytest.mark.parametrize(
    "write",
    [
        json.dumps,
        yaml.safe_dump,
        lambda data: "Here it is:\n" + json.dumps(data, indent=1) + "\nThanks!",
        lambda data: f"Here it is:\n```yaml\n{yaml.safe_dump(data)}```\n",
        lambda data: json.dumps(data).replace("memory_gib", "Memory_GiB"),
    ],
)
def test_json_and_yaml_read_back_what_was_written(write):
    inventory = parse_inventory(IDLE)
    assert parse_inventory(write(json.loads(json.dumps(inventory_json(inventory))))) == inventory


@pytest.mark.parametrize(
    "text",
    [
        "devices:\n  - id: gpu0\n    name: Tesla V100-PCIE-32GB",
        "version: 1\nram_gib: 64\nDevices: [{name: Tesla V100-PCIE-32GB}]",
        'My rig:\n{"devices": [{"name": "Tesla V100-PCIE-32GB"}]}',
        "- name: Tesla V100-PCIE-32GB",
    ],
)
def test_devices_with_no_hosts_above_them_are_one_host_and_a_name_may_tell_the_memory(text):
    (stage,) = ranked(parse_inventory(text)).plans[0].stages
    assert (stage.device, stage.host, stage.free_bytes) == ("gpu0", "local", 32 * 2**30)


def one_card(fields: str) -> str:
    return f"hosts: [{{name: rig, devices: [{{id: a, {fields}}}]}}]"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (one_card("memroy_gib: 24"), r"devices\[0\].memroy_gib .* Did you mean 'memory_gib'"),
        (one_card("h2d_gbps: .nan"), "h2d_gbps should be a valid number"),
        (one_card("free_gib: 22,3"), r"Line 1: '3' stands alone.* 22\.3"),
        (one_card("free_gib:22"), "'free_gib:22' stands alone"),
        ('{"devices": [{"free_gib": 22,3}]}', "'3' stands alone"),
        ("devices:\n- free_gib: 22,3", "free_gib should be a valid number, not '22,3'"),
        (one_card("free_gib: 1:30"), "free_gib should be a valid number"),
        (one_card("free_gib: 8, Free_GiB: 9"), "'free_gib' is given twice"),
        (2 * '{"devices": [{"name": "RTX 3090"}]}\n', "several inventories"),
        (2 * f"```\n{one_card('')}\n```\n", "several inventories"),
        ('{"hosts": [{"ram_gib": NaN, "devices": [{"id": "a"}]}]}', "ram_gib should be .* not nan"),
        (one_card("memory_gib: -24"), "memory_gib should be .* 0.001, not .-24"),
        (one_card("memory_gib: 24576"), "memory_gib should be .* 1024"),
        (one_card("memory_gib: lots"), "memory_gib should be a valid number"),
        (one_card("memory_gib: yes"), "memory_gib cannot be true"),
        (one_card("memory_gib: 8, free_gib: 9"), "free_gib .* more than memory_gib"),
        (one_card("memory_gib: 8, memory_gib: 9"), "'memory_gib' is given twice"),
        (one_card("}, {id: a"), "Duplicate device id 'a'"),
        (one_card("".join(f"}}, {{id: b{i}" for i in range(32))), "1 to 32 devices, not 33"),
        (one_card('name: "a\\e[2J"'), "name holds a control character"),
        ("hosts: &loop [*loop]", "8 levels"),
        ("hosts: " + "[" * 5000, "not valid JSON or YAML"),
        ("version: 2\n" + one_card(""), "version 2"),
        (IDLE.replace("22871 MiB", "NaN"), "Line 2: memory.free"),
        (IDLE.replace("24564 MiB", "-24564 MiB"), "Line 2: memory.total"),
        (IDLE.replace("24079 MiB", "24.079 MiB"), "Line 3: memory.free"),
        (IDLE.replace("\n1, ", "\n0, "), "Lines 2 and 3 show different cards as number 0"),
        (IDLE.replace("name, ", "model, "), "line 1 has no 'name' column"),
        ("index, name\n0, Tesla P40", "line 1 has no 'memory.total' column"),
        (HEADER, "no usable card"),
        (IDLE.replace("memory.free", "memory.fre"), "'memory.fre'.* Did you mean 'memory.free'"),
        (IDLE.replace(", 4, 1, 16", ""), "Line 3 has 8 cells for 11 columns"),
    ],
)
def test_a_wrong_inventory_gets_a_message_that_names_the_field(text, message):
    with pytest.raises(InputError, match=message):
        parse_inventory(text)


def test_a_leading_zero_makes_no_octal_number_and_stays_in_a_name():
    (device,) = parse_inventory("devices: [{id: 010, pcie_width: 016, free_gib: }]").devices
    assert (device.id, device.pcie_width, device.free_gib) == ("010", 16, None)


def test_a_kind_may_be_in_any_letter_case_and_a_name_keeps_its_own():
    (device,) = parse_inventory("devices: [{id: A, name: EPYC, Kind: CPU}]").devices
    assert (device.id, device.name, device.kind) == ("A", "EPYC", "cpu")


def test_a_file_in_another_encoding_is_refused_with_the_cause(tmp_path):
    (path := tmp_path / "saved").write_text(IDLE, "utf-16")
    with pytest.raises(InputError, match="not text in UTF-8"):
        read_inventory(str(path))


def test_an_oversized_file_is_refused_unread(tmp_path):
    (path := tmp_path / "huge").write_text(IDLE * 10_000)
    with pytest.raises(InputError, match="1 MiB"):
        read_inventory(str(path))
    with pytest.raises(InputError, match="64 KiB"):
        parse_inventory(one_card("") + "\n" * 70_000)


def test_workers_of_one_host_merge_into_one_host_in_order():
    reports = [("b", "x"), ("a", "y"), ("b", "z")]
    merged = merge_inventories(Inventory((Host(h, 8, (Device(d),)),)) for h, d in reports)
    assert merged.hosts == (Host("b", 8, (Device("x"), Device("z"))), Host("a", 8, (Device("y"),)))
