"""A rendering is one run of a template, whose loops skip the iterations that an earlier run made.

An iteration depends only on the items that it looks at and on the variables that its body names. It
leaves only its output, and what it sets in namespaces. So with the same first items and the same
variables, its earlier output is exact. A template that rewrites earlier turns does so through some
variable, such as the index of the last question, and its loop runs whole whenever that changes.

All this holds only while the template changes no list or dictionary, which its sandbox ensures.
"""

import bisect
import marshal
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from jinja2 import TemplateError, Undefined
from jinja2.runtime import Macro
from jinja2.sandbox import safe_range
from jinja2.utils import Namespace

from gateway.text.chat import Json
from gateway.text.prefix_cache import PrefixCache

MAX_CACHE_BYTES = 2**27
MIN_ITEMS = 32  # a shorter loop is not worth keeping

_MARSHAL_VERSION = 2  # the last in which the bytes do not depend on which objects are shared
_ITERATION_BYTES = 512


def raise_exception(reason: str) -> NoReturn:
    """Fail the rendering. Chat templates call this, as in transformers, to refuse messages."""
    raise TemplateError(reason)


_PURE_FUNCTIONS = (raise_exception, safe_range, dict, Namespace)


class ImpureTemplateError(Exception):
    """The template has done something after which no iteration could safely be skipped."""


class Iteration(NamedTuple):
    item: Any
    output: str
    namespaces: bytes  # their contents after it
    reach: float  # the index of the last item that it, or an earlier iteration, depends on
    total_bytes: int  # that it and the earlier iterations hold


class Rendering:
    """A rendering feeds a rewritten template's loops, and replays the iterations that it knows.

    The caller appends the template's output to `parts`. With a `salt` of None, nothing is reused or
    kept.
    """

    def __init__(self, cache: PrefixCache[Iteration], salt: str | None) -> None:
        """`cache` holds the loop iterations of earlier renderings, and `salt` partitions it.

        With a `salt` of None, nothing is reused or kept.
        """
        self.parts: list[str] = []
        self._cache = cache
        self._salt = salt

    def enter_loop(self, loop_id: int, variables: Json, indexed: Sequence[str]) -> None:
        """Note the inputs of the loop that is about to call `iterate`. A template calls this.

        `variables` holds the value of each name that the loop's body can read, and `indexed` lists
        the names that it only subscripts, as in `messages[i + 1]`.
        """
        self._next_loop = loop_id, variables, indexed

    def iterate(self, given: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
        """Feed a template's loop the items whose iterations cannot be replayed from the cache.

        Yield each as (item, fields of `loop`, *variables that the body only subscripts). If the
        loop's own list is among those variables, it is wrapped, to see how far ahead the body
        looks.
        """
        if isinstance(given, Iterator):  # listing it would use it up
            raise ImpureTemplateError
        loop_id, variables, indexed = self._next_loop
        items = list(given)
        watched = _WatchedItems(items)
        if type(given) is list:
            variables = variables | {name: watched for name in indexed if variables[name] is given}
        shown = [variables[name] for name in indexed]
        is_worth_keeping = self._salt is not None and len(items) >= MIN_ITEMS
        state = _state(variables, given) if is_worth_keeping else None
        if state is None:
            indexes: Iterable[int] = range(len(items))
        else:
            namespaces = [
                _contents(each) for each in variables.values() if isinstance(each, Namespace)
            ]
            indexes = self._resume((self._salt, loop_id, state), watched, namespaces)
        for index in indexes:
            yield items[index], _loop_fields(items, index), *shown

    def _resume(
        self, key: tuple[str | None, int, bytes], watched: "_WatchedItems", namespaces: list[Json]
    ) -> Iterator[int]:
        """Replay a loop's cached iterations, then yield the index of each other one and cache it.

        `key` is the cache salt, the loop's id and its variables' values. `watched` holds its items.
        `namespaces` are the contents of its Jinja namespaces, which a replay overwrites.
        """
        items = watched.items
        found = self._cache.find(key, lambda kept: _count_same(kept, items))
        # An iteration can be replayed only if every item that it looked at is among the same ones.
        replayable = bisect.bisect_left([each.reach for each in found.parts], len(found.parts))
        # With the new objects for equal items, the next turn can compare them by identity.
        pairs = zip(found.parts[:replayable], items, strict=False)
        done = [old if old.item is item else old._replace(item=item) for old, item in pairs]
        if done:
            self.parts += [iteration.output for iteration in done]
            for contents, saved in zip(namespaces, marshal.loads(done[-1].namespaces), strict=True):
                contents.clear()
                contents.update(saved)
            watched.reach = done[-1].reach
        for index in range(len(done), len(items)):
            start = len(self.parts)
            yield index
            watched.reach = max(watched.reach, index + 1)  # `loop.last` depends on the next
            if len(done) == index and watched.reach < math.inf:
                output = "".join(self.parts[start:])
                done += _recorded(items[index], output, namespaces, watched.reach, done)
        if len(done) >= MIN_ITEMS:
            self._cache.keep(key, done, done[-1].total_bytes + len(key[-1]), found)


class _WatchedItems:
    """This stands in for a loop's items where its body indexes them, and notes how far it looks."""

    def __init__(self, items: list[Any]) -> None:
        """Wrap the list that a template loops over. `reach` is the highest index looked at."""
        self.items = items
        self.reach: float = 0

    def __getitem__(self, index: Any) -> Any:
        """Return an item, and raise `reach`, the highest index that the template has looked at.

        A negative index or a slice may depend on the list's length, so it makes `reach` infinite.
        """
        is_from_start = isinstance(index, int) and index >= 0
        self.reach = max(self.reach, index if is_from_start else math.inf)
        if isinstance(index, str):  # which Jinja would go on to look up as an attribute
            raise ImpureTemplateError
        return self.items[index]


def _loop_fields(items: Sequence[Any], index: int) -> Json:
    """Return the fields of Jinja's `loop` variable, for the iteration over this item."""
    is_last = index == len(items) - 1
    fields = {"index0": index, "index": index + 1, "first": index == 0, "last": is_last}
    if index:
        fields["previtem"] = items[index - 1]
    if not is_last:
        fields["nextitem"] = items[index + 1]
    return fields


def _state(variables: Json, items: Any) -> bytes | None:
    """Serialise the variables that a template's loop can read, as a key for its cached iterations.

    Keys are equal only for variables that no template could tell apart. Return None if a variable
    is the loop's own `items`, or cannot be serialised.
    """
    described: Json = {}
    owners: dict[int, str] = {}  # the first name of each namespace
    for name, value in variables.items():
        if value is items:  # they will have grown by the next turn
            return None
        if isinstance(value, Namespace):
            described[name] = "namespace", owners.setdefault(id(value), name), _contents(value)
        elif isinstance(value, Macro):
            described[name] = "macro", value.name
        elif isinstance(value, Undefined | _WatchedItems):
            described[name] = (type(value).__name__,)
        elif any(value is function for function in _PURE_FUNCTIONS):
            described[name] = "function", id(value)
        else:
            described[name] = "value", value
    return _frozen(described)


def _recorded(
    item: Any, output: str, namespaces: list[Json], reach: float, earlier: Sequence[Iteration]
) -> list[Iteration]:
    """Return a list of one record of a loop iteration, or [] if the iteration cannot be cached.

    It cannot if it holds more than plain data, or with the `earlier` ones would fill over half of
    the cache. `reach` is the index of the last item that it, or an earlier one, depends on.
    """
    saved = _frozen(namespaces)
    if saved is None or _frozen(item) is None:
        return []
    total_bytes = _ITERATION_BYTES + _size(item) + sys.getsizeof(output)
    if earlier and saved == earlier[-1].namespaces:
        saved = earlier[-1].namespaces
    else:
        total_bytes += len(saved)
    total_bytes += earlier[-1].total_bytes if earlier else 0
    fits = total_bytes <= MAX_CACHE_BYTES // 2
    return [Iteration(item, output, saved, reach, total_bytes)] if fits else []


def _count_same(kept: Sequence[Iteration], items: Sequence[Any]) -> int:
    """Return how many of the first items are those that the kept iterations ran on."""
    for count, (iteration, item) in enumerate(zip(kept, items, strict=False)):
        if iteration.item is not item and _frozen(iteration.item) != _frozen(item):
            return count
    return min(len(kept), len(items))


def _frozen(value: Any) -> bytes | None:
    """Serialise plain data for comparison, or return None if the value is anything else.

    Unlike `==`, the bytes tell 1 from True, and depend on the order of keys.
    """
    try:
        return marshal.dumps(value, _MARSHAL_VERSION)
    except ValueError:
        return None


def _size(value: Any) -> int:
    """Return the bytes that plain data takes in memory, with all that it holds."""
    inner = [*value, *value.values()] if isinstance(value, dict) else value
    return sys.getsizeof(value) + (sum(map(_size, inner)) if isinstance(inner, list | tuple) else 0)


def _contents(namespace: Namespace) -> Json:
    contents: Json = namespace._Namespace__attrs  # Jinja has no public way to list them
    return contents
