"""Text to syntax."""

from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from typing import Any

from lark import Lark, Token, Tree, UnexpectedInput
from lark.lark import PostLex

from sccnf.compiler import limits
from sccnf.compiler.errors import CompileError, Source, Span
from sccnf.compiler.frontend import syntax
from sccnf.compiler.frontend.habits import syntax_error

_OPENING_WORDS = {
    "observe": "OBSERVE",
    "noise": "NOISE",
    "report": "REPORT",
    "const": "_CONST",
    "size": "_SIZE",
    "input": "_INPUT",
}
# What comes with text from a paper, a word processor or an East Asian keyboard. One for one, so that spans stay true.
_AS_TYPED = (
    str.maketrans("−–∼˜×·⋅∗", "--~~****")
    | dict.fromkeys([*range(0x2000, 0x200C), 0x202F, 0x2060, 0x3000, 0xFEFF], ord(" "))
    | {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F) if not chr(code).isalpha()}
)


def parse(source: Source) -> syntax.Module:
    """The syntax tree of a model's text. Names and shapes are not checked yet."""
    if len(source.text) > limits.SOURCE_CHARACTERS:
        raise CompileError(
            f"the model is longer than {limits.SOURCE_CHARACTERS:,} characters",
            Span(source, 0, 1),
            "declare large arrays as `const name` and supply them with --const FILE",
        )
    try:
        tree = build_parser().parse(source.text.translate(_AS_TYPED))
    except UnexpectedInput as error:
        raise syntax_error(error, source) from None
    return syntax.Module(Span(source, 0, len(source.text)), tuple(_children(tree, source, 0)))


@cache
def build_parser(strict: bool = False) -> Lark:
    """The LALR parser of `grammar.lark`. With ``strict``, a conflict in the grammar is an error."""
    grammar = files("sccnf.compiler.frontend").joinpath("grammar.lark").read_text(encoding="utf-8")
    return Lark(grammar, parser="lalr", lexer="basic", postlex=_Lines(), propagate_positions=True, strict=strict)


class _Lines(PostLex):
    """Keep one break between statements and none in brackets or before `{`, and find opening keywords."""

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        held: Token | None = None  # a break or a possible keyword, which the next token decides on
        depth, opens_statement = 0, True
        for token in stream:
            is_break = token.type == "_BREAK"
            if is_break and (depth > 0 or (held is not None and held.type == "_BREAK")):
                continue
            if held is not None and held.type == "NAME" and token.type == "NAME":
                yield held.update(type=_OPENING_WORDS[held])
            elif held is not None and not (held.type == "_BREAK" and token == "{"):
                yield held
            held = token if is_break or (opens_statement and token in _OPENING_WORDS) else None
            if held is None:
                yield token
            depth += (token in ("(", "[")) - (token in (")", "]"))
            opens_statement = is_break or token == "{"
        if held is not None:
            yield held


def _children(tree: Tree[Token], source: Source, depth: int) -> list[Any]:
    return [_build(child, source, depth + 1) if isinstance(child, Tree) else child for child in tree.children]


def _build(tree: Tree[Token], source: Source, depth: int) -> Any:
    span = Span(source, 0, 0) if tree.meta.empty else Span(source, tree.meta.start_pos, tree.meta.end_pos)
    if depth > limits.NESTING and not tree.meta.empty:
        raise CompileError(f"this is nested more than {limits.NESTING} deep", span, "give its parts names of their own")
    parts = _children(tree, source, depth)
    match tree.data:
        case "name":
            return syntax.Name(span, str(parts[0]))
        case "number":
            return syntax.Number(span, float(parts[0]))
        case "array":
            return syntax.Array(span, tuple(parts))
        case "unary":
            return syntax.Unary(span, str(parts[0]), parts[1])
        case "either" | "both" | "comparison" | "sum" | "product" | "power":
            return syntax.Chain(span, tuple(parts[::2]), tuple(map(str, parts[1::2])))
        case "call":
            return _call(span, parts[0], parts[1:])
        case "bound":
            return parts[0] if parts else None
        case "block" | "parameters" | "subscript" | "keyword":
            return tuple(parts)
        case "target":
            return syntax.Target(span, parts[0], tuple(axis for subscript in parts[1:] for axis in subscript))
        case "sample" | "assign":
            return _PLAIN_NODES[tree.data](span, str(parts[0] or ""), *parts[1:])
        case "function" if not isinstance(parts[2], tuple):
            return syntax.Function(span, parts[0], parts[1], (syntax.Return(parts[2].span, parts[2]),))
    return _PLAIN_NODES[tree.data](span, *parts)


_PLAIN_NODES: dict[str, Any] = {
    "assign": syntax.Assign,
    "conditional": syntax.Conditional,
    "const": syntax.Const,
    "function": syntax.Function,
    "index": syntax.Index,
    "input": syntax.Input,
    "labels": syntax.Labels,
    "loop": syntax.Loop,
    "result": syntax.Return,
    "sample": syntax.Sample,
    "size": syntax.Size,
    "slice": syntax.Slice,
}


def _call(span: Span, function: syntax.Name, arguments: list[Any]) -> syntax.Call:
    keywords = [argument for argument in arguments if isinstance(argument, tuple)]
    positional = arguments[: len(arguments) - len(keywords)]
    for argument in arguments[len(positional) :]:
        if not isinstance(argument, tuple):
            raise CompileError("this argument follows a named one", argument.span, "name it too, or move it forward")
    return syntax.Call(span, function, tuple(positional), tuple(keywords))
