"""Places in a model file, and the one renderer of complaints about them."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass

from sccnf.errors import SccnfError

_EXCERPT_WIDTH = 120


@dataclass(frozen=True, slots=True)
class Source:
    name: str
    text: str


@dataclass(frozen=True, slots=True)
class Span:
    """The characters ``start`` up to ``end`` of a source."""

    source: Source
    start: int
    end: int

    @property
    def text(self) -> str:
        return " ".join(self.source.text[self.start : self.end].split())

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        return self.start - self.source.text.rfind("\n", 0, self.start)

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}"


class CompileError(SccnfError):
    """A wrong program: where, what, and what to try."""

    def __init__(self, message: str, span: Span, hint: str) -> None:
        super().__init__(message, span, hint)
        self.message, self.span, self.hint = message, span, hint

    def __str__(self) -> str:
        span = self.span
        line = span.source.text.split("\n")[span.line - 1]
        skipped = max(0, span.column - 1 - _EXCERPT_WIDTH * 2 // 3) if len(line) > _EXCERPT_WIDTH else 0
        excerpt = "".join(c if c.isprintable() else " " for c in line[skipped : skipped + _EXCERPT_WIDTH])
        indent = span.column - 1 - skipped
        carets = "^" * max(1, min(span.end - span.start, len(excerpt) - indent))
        return (
            f"{span}: error: {self.message}\n"
            f"  {span.line} | {excerpt.rstrip()}\n"
            f"  {' ' * len(str(span.line))} | {' ' * indent}{carets}\n"
            f"hint: {self.hint}"
        )

    def report(self) -> str:
        return str(self)


def did_you_mean(name: str, known: Iterable[str], otherwise: str) -> str:
    by_lower_case = {candidate.lower(): candidate for candidate in sorted(known)}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.7)
    return f"did you mean `{by_lower_case[close[0]]}`?" if close else otherwise
