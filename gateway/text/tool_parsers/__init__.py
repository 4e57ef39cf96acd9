"""The formats in which models write tool calls."""

from gateway.text.tool_parsers.base import CallFormat
from gateway.text.tool_parsers.json_calls import Granite, QwenJson
from gateway.text.tool_parsers.xml_calls import QwenXml


def detect_format(template: str) -> CallFormat | None:
    """The format that a chat template's source teaches its model."""
    if "<tool_call>" in template and "<parameter=" in template:
        return QwenXml()
    if "<tool_call>" in template and '"arguments' in template:
        return QwenJson()
    return Granite() if "<|tool_call|>" in template else None
