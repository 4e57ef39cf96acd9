"""Chat templates run in these Jinja environments."""

import json
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import SandboxedEnvironment, modifies_known_mutable
from jinja2.utils import Namespace, missing

from gateway.text.rendering import ImpureTemplateError

_DICT_ATTRIBUTES = frozenset(dir(dict))


class Sandbox(SandboxedEnvironment):
    """Any template runs here. Unlike in Jinja's immutable sandbox, it may grow its own lists."""

    intercepted_binops = frozenset("+")

    def __init__(self) -> None:
        extensions = [jinja2.ext.loopcontrols, _Generation]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self.filters["tojson"] = _to_json

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        """Add two values. Templates add a schema's values to text, so those become JSON first."""
        if (
            type(right) is not str
            and isinstance(left, str)
            and isinstance(right, int | float | list | dict | None)
        ):
            right = _to_json(right)
        return left + right

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Look up `obj.attribute` for a template, and skip Jinja's slow checks where safe."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        is_own = type(obj) is Namespace and not attribute.startswith("_")
        is_of_loop = type(obj) is LoopContext and attribute in ("index", "index0", "first", "last")
        if is_own or is_of_loop:
            value = getattr(obj, attribute, missing)
            return self.undefined(obj=obj, name=attribute) if value is missing else value
        return super().getattr(obj, attribute)


class PureSandbox(Sandbox):
    """Here a template may not change its input, or depend on more than its input's values."""

    def __init__(self) -> None:
        """Make `random`, and `sameas` on objects, raise, since their results cannot be cached."""
        super().__init__()
        self.filters["random"] = _raise_impure
        self.tests["sameas"] = _is_same_constant

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Make Jinja's check, but raise on a method that changes its object, such as `append`.

        The template is then rendered again, on copies of its input and with no cache.
        """
        if modifies_known_mutable(obj, attr):
            raise ImpureTemplateError
        return super().is_safe_attribute(obj, attr, value)


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks what to train on, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        """Parse a `{% generation %}` block, which only marks what to train on, as its body."""
        next(parser.stream)
        return jinja2.nodes.Scope(
            parser.parse_statements(("name:endgeneration",), drop_needle=True)
        )


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Write JSON as models were trained on it. Jinja's own filter would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _is_same_constant(value: Any, other: Any) -> bool:
    """Stand in for Jinja's test `sameas`, but stop the template unless `other` is a bool or None.

    With anything else the result depends on which objects are shared, which the cache cannot see.
    """
    return value is other if isinstance(other, bool | None) else _raise_impure()


def _raise_impure(*arguments: Any) -> NoReturn:
    """Raise in place of a template operation whose result may vary, and so cannot be reused."""
    raise ImpureTemplateError
