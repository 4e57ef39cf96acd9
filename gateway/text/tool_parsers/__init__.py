"""The formats in which models write tool calls.

To add one, implement `base.ToolParser` and list it in `TOOL_PARSERS`.
"""

from gateway.text.tool_parsers.base import ToolParser
from gateway.text.tool_parsers.json_calls import GraniteParser, QwenJsonParser
from gateway.text.tool_parsers.xml_calls import QwenXmlParser

# The first that matches a model's chat template is used.
TOOL_PARSERS: tuple[ToolParser, ...] = (QwenXmlParser(), QwenJsonParser(), GraniteParser())


def find_tool_parser(template: str) -> ToolParser | None:
    return next((parser for parser in TOOL_PARSERS if parser.matches(template)), None)
