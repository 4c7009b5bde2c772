"""Which sizes may be rounded up, with blank observations in the added rows, and leave every posterior as it was.

That holds if the size only counts the passes of outermost loops that observe, and no pass sees another.
It is judged from the text, so it may miss such a size but never invents one.
"""

from collections.abc import Iterator
from dataclasses import fields

from sccnf.compiler.frontend import syntax
from sccnf.compiler.frontend.syntax import Name, Node


def can_be_padded(module: syntax.Module, size: str) -> bool:
    plates = [x for x in module.body if isinstance(x, syntax.Loop) and _counts(x.over, size)]
    inside = [node for plate in plates for node in _walk(plate)]
    if not plates or not all(map(_adds_no_result, inside)):
        return False
    declared = [x.target for x in module.body if isinstance(x, syntax.Input) and _starts_with(x.target, size)]
    arrays = {x.name.text for x in (*inside, *declared) if isinstance(x, syntax.Target) and x.axes}

    allowed = {id(x.name) for x in module.body if isinstance(x, syntax.Size)}
    allowed |= {id(node) for x in (*declared, *(plate.over for plate in plates)) for node in _first_two_names(x)}
    for plate in plates:
        own_rows = (x for x in _walk(plate) if _starts_with(x, plate.counter.text))
        allowed |= {id(x.name if isinstance(x, syntax.Target) else x.base) for x in own_rows}  # type: ignore[attr-defined]
    for statement in module.body:
        hidden = {x.text for x in statement.parameters} if isinstance(statement, syntax.Function) else set()
        watched = {size, *arrays} - hidden
        if any(isinstance(x, Name) and x.text in watched and id(x) not in allowed for x in _walk(statement)):
            return False
    return True


def _counts(over: Node, size: str) -> bool:
    """Whether this is ``range(size)``."""
    if not isinstance(over, syntax.Call) or over.function.text != "range":
        return False
    return len(over.arguments) == 1 and _is_name(over.arguments[0], size)


def _is_name(node: Node, text: str) -> bool:
    return isinstance(node, Name) and node.text == text


def _starts_with(node: Node, index: str) -> bool:
    return isinstance(node, syntax.Target | syntax.Index) and bool(node.axes) and _is_name(node.axes[0], index)


def _first_two_names(node: Node) -> list[Name]:
    return [x for x in _walk(node) if isinstance(x, Name)][:2]


def _adds_no_result(node: Node) -> bool:
    if isinstance(node, syntax.Sample):
        return node.keyword == "observe"
    return not isinstance(node, syntax.Labels) and not (isinstance(node, syntax.Assign) and node.keyword)


def _walk(root: Node) -> Iterator[Node]:
    """Every node, in the order of the text."""
    waiting: list[object] = [root]
    while waiting:
        if isinstance(item := waiting.pop(), Node):
            yield item
            waiting += [getattr(item, field.name) for field in reversed(fields(item))]
        elif isinstance(item, tuple):
            waiting += reversed(item)
