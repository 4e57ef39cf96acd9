"""Read an inventory from a file or a paste, as JSON, YAML or the output of a vendor's tool."""

import contextlib
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from evener.errors import InputError
from evener.planning.inventory import Inventory, inventory_from_json
from evener.planning.pastes import COMMANDS, inventory_from_paste
from evener.records import read_text

MAX_MIB = 1  # `nvidia-smi -q` prints over 10 KiB a card
_MAX_STRUCTURED_CHARACTERS = 2**16

_STRUCTURED = re.compile(
    r"""^[ \t-]*(\{|["']?(hosts?|devices)["']? *:)|^- (id|name):|\A\s*\[\s*\{""", re.I | re.M
)
_COLOUR_CODES = re.compile(r"\x1b\[[\d;]*m")
_FENCED = re.compile(r"^```\w*\s*\n(.*?)^```", re.DOTALL | re.MULTILINE)
_JSON_OPENING = re.compile(r"^\s*\{(?=\s*\"(hosts|devices|version|notes)\")", re.I | re.M)
_SEVERAL = "This holds several inventories. List all their hosts under one `hosts`."


def read_inventory(path: str) -> Inventory:
    """Read a file, or standard input for `-`."""
    return parse_inventory(read_text(None if path == "-" else Path(path), MAX_MIB))


def parse_inventory(text: str) -> Inventory:
    """Read a vendor tool's output, or else JSON or YAML, which may be in a Markdown fence."""
    text = _COLOUR_CODES.sub("", text).replace("\N{NO-BREAK SPACE}", " ")
    text = "\n".join(text.splitlines())
    if not text.strip():
        raise InputError("The inventory is empty.")
    if pasted := inventory_from_paste(text):
        return pasted
    if not _STRUCTURED.search(text[:_MAX_STRUCTURED_CHARACTERS]):
        raise InputError(
            "This is neither a JSON or YAML inventory nor output of nvidia-smi, rocm-smi or "
            "amd-smi that lists a card. Columns without a header row are ambiguous. Run one of:"
            + "".join(f"\n  {command}" for command in COMMANDS.values())
        )
    if len(text) > _MAX_STRUCTURED_CHARACTERS:
        raise InputError("A JSON or YAML inventory may have 64 KiB at most.")
    fenced = [block for block in _FENCED.findall(text) if _STRUCTURED.search(block)]
    if len(fenced) > 1:
        raise InputError(_SEVERAL)
    text = fenced[0] if fenced else text
    try:
        return inventory_from_json(_load(text))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        reason = "it nests too deeply" if isinstance(error, RecursionError) else str(error)
        raise InputError(f"The inventory is not valid JSON or YAML: {reason}") from None


def _load(text: str) -> object:
    """Parse JSON with any text around it, or else YAML, which also forgives a trailing comma."""
    if opening := _JSON_OPENING.search(text):
        decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
        with contextlib.suppress(json.JSONDecodeError):
            data, end = decoder.raw_decode(text, opening.end() - 1)
            if _JSON_OPENING.search(text[end:]):
                raise InputError(_SEVERAL)
            return data
    return yaml.load(text, _Loader)


def _without_repeats(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """Return the pairs as a dict, but refuse a repeated key, which parsers would let pass."""
    for key, count in Counter(key.strip().lower() for key, _ in pairs).items():
        if count > 1:
            raise InputError(f"The field '{key:.60}' is given twice in one place.")
    return dict(pairs)


def _check_has_colon(key: yaml.Node, value: yaml.Node) -> None:
    """Refuse a key with no colon, as YAML reads the 3 of `{free_gib: 22,3}`."""
    if isinstance(key, yaml.ScalarNode) and value.value == "":
        text = key.start_mark.buffer or ""
        if ":" not in text[key.end_mark.pointer : value.start_mark.pointer]:
            raise InputError(
                f"Line {key.start_mark.line + 1}: '{key.value:.60}' stands alone. Write each field "
                "as `name: value`, with a space after the colon, and decimals as in 22.3."
            )


class _Loader(yaml.SafeLoader):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """Leave numbers as text, for their fields to read. To YAML, 016 is 14 and 1:30 is 90."""
        if isinstance(node, yaml.ScalarNode) and node.tag.endswith(("int", "float", "timestamp")):
            return node.value
        return super().construct_object(node, deep)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Build a mapping, but refuse a repeated key or one that has no colon."""
        _without_repeats([(k.value, v) for k, v in node.value if isinstance(k, yaml.ScalarNode)])
        for key, value in node.value:
            _check_has_colon(key, value)
        return super().construct_mapping(node, deep)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Expand YAML's `<<` merge keys, within a limit, since nested merges multiply the keys."""
        super().flatten_mapping(node)
        if len(node.value) > 1000:
            raise InputError("A mapping in the inventory has over 1,000 keys.")
