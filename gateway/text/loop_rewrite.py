"""Rewrite a template's outermost loops, so that `Rendering` runs them and may skip iterations.

A loop is rewritten only if its source shows all that its iterations can depend on. In effect,

    {% for message in messages %}{{ loop.index }}{{ messages[0] }}{{ ns.count }}{% endfor %}

becomes

    {% do RENDERING.enter_loop(loop_id, {"messages": messages, "ns": ns, ...}, ["messages"]) %}
    {% for message, LOOP, messages in RENDERING.iterate(messages) %}{{ LOOP.index }}...
"""

from collections.abc import Iterable, Iterator

from jinja2 import nodes

RENDERING = "__rendering"

_LOOP = "__loop"
# The others depend on items beyond the next, or have a state.
_LOOP_FIELDS = frozenset({"index", "index0", "first", "last", "previtem", "nextitem"})


def with_resumable_loops(template: nodes.Template) -> nodes.Template:
    """Rewrite a chat template's outermost loops in place, so that they can skip cached iterations.

    The template is left as it is if it has a block, a nested or redefined macro, or a variable with
    one of the names that the rewriting adds.
    """
    macros = list(template.find_all(nodes.Macro))
    outermost = {node.name for node in template.body if isinstance(node, nodes.Macro)}
    has_our_names = not _names([template]).isdisjoint((RENDERING, _LOOP))
    names_identify_macros = len(outermost) == len(macros)
    if names_identify_macros and not has_our_names and not template.find(nodes.Block):
        template.body = list(_rewritten(template.body, _names(macros)))
    return template


def _rewritten(body: Iterable[nodes.Node], names_in_macros: set[str]) -> Iterator[nodes.Node]:
    """Yield the statements, with each loop that may skip cached iterations rewritten in place.

    Such a loop is preceded by a new statement, which announces it. Loops inside an `if` count too.
    `names_in_macros` are the variables that any macro uses, on which a loop may therefore depend.
    """
    for node in body:
        if isinstance(node, nodes.If):
            for branch in (node, *node.elif_):
                branch.body = list(_rewritten(branch.body, names_in_macros))
            node.else_ = list(_rewritten(node.else_, names_in_macros))
        elif isinstance(node, nodes.For) and _is_resumable(node):
            yield _make_resumable(node, names_in_macros)
        yield node


def _is_resumable(loop: nodes.For) -> bool:
    """Return whether a loop's first iterations can be replayed from an earlier rendering.

    It must go forwards over a variable, and use only simple fields of `loop`. One that runs
    backwards would never meet the same first items again.
    """
    items = loop.iter
    if isinstance(items, nodes.Getitem) and isinstance(items.arg, nodes.Slice):
        items = items if items.arg.step else items.node
    is_plain = isinstance(items, nodes.Name) and not (loop.test or loop.else_ or loop.recursive)
    parents = (parent for node in loop.body for parent, _ in _uses_of_loop(node))
    return is_plain and all(
        isinstance(parent, nodes.Getattr) and parent.attr in _LOOP_FIELDS for parent in parents
    )


def _make_resumable(loop: nodes.For, names_in_macros: set[str]) -> nodes.Node:
    """Rewrite a loop in place to take its items from `Rendering.iterate`, which may skip some.

    Return the `enter_loop` statement that must precede it, which passes the variables that its body
    can read. `names_in_macros` are those that the template's macros use.
    """
    for node in loop.body:
        for _, name in _uses_of_loop(node):
            name.name = _LOOP
    names = sorted((_names(loop.body) | names_in_macros) - {_LOOP})
    indexed = sorted(
        _only_indexed(loop.body) - names_in_macros - _names([nodes.Tuple([loop.target], "store")])
    )
    loop.iter = _call("iterate", loop.iter)
    added = (nodes.Name(name, "store") for name in (_LOOP, *indexed))
    loop.target = nodes.Tuple([loop.target, *added], "store")
    variables = nodes.Dict([nodes.Pair(nodes.Const(x), nodes.Name(x, "load")) for x in names])
    call = _call("enter_loop", nodes.Const(id(loop)), variables, nodes.Const(indexed))
    # In a scope of its own, naming the variables cannot change where the rest finds them.
    return nodes.Scope([nodes.ExprStmt(call)]).set_lineno(loop.lineno)


def _call(method: str, *arguments: nodes.Node) -> nodes.Call:
    """Return the Jinja node that calls this method of the template's `Rendering` object."""
    function = nodes.Getattr(nodes.Name(RENDERING, "load"), method, "load")
    return nodes.Call(function, list(arguments), [], None, None)


def _uses_of_loop(node: nodes.Node) -> Iterator[tuple[nodes.Node, nodes.Name]]:
    """Yield (parent, name node) for each use of `loop`, except in the body of an inner loop."""
    for child in node.iter_child_nodes(exclude=("body",) if isinstance(node, nodes.For) else None):
        if isinstance(child, nodes.Name) and child.name == "loop":
            yield node, child
        yield from _uses_of_loop(child)


def _only_indexed(body: list[nodes.Node]) -> set[str]:
    """Return the names that stand nowhere but before a subscript, as in `messages[i + 1]`."""
    bases = {id(each.node) for node in body for each in node.find_all(nodes.Getitem)}
    used_otherwise = {each.name for each in _variables(body) if id(each) not in bases}
    return _names(body) - used_otherwise - {"loop"}


def _names(body: Iterable[nodes.Node]) -> set[str]:
    return {each.name for each in _variables(body)}


def _variables(body: Iterable[nodes.Node]) -> Iterator[nodes.Name | nodes.NSRef]:
    for node in body:
        yield from node.find_all(nodes.Name)
        yield from node.find_all(nodes.NSRef)
