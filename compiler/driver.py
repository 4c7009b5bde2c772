"""The compiler's passes, in order."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from sccnf.compiler import limits, syntax
from sccnf.compiler.checker import check
from sccnf.compiler.errors import Source
from sccnf.compiler.graph import build_graph
from sccnf.compiler.inverse import MODES, Inverse, invert
from sccnf.compiler.parser import parse
from sccnf.compiler.program import Extent, Floats, Program
from sccnf.errors import SccnfError


@dataclass(frozen=True, eq=False)
class Compilation:
    """A model's text with its given constants, which compiles at any extent."""

    source: Source
    given: Mapping[str, Floats] = field(default_factory=dict)
    mode: str = "auto"

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise SccnfError(f"unknown inverse `{self.mode}`: use one of {', '.join(MODES)}")

    @cached_property
    def module(self) -> syntax.Module:
        return parse(self.source)

    def check(self, extent: Extent) -> Program:
        return check(self.module, self.given, extent)

    def at(self, extent: Extent) -> Inverse:
        """The inverse, which holds the graph, which holds the program."""
        return invert(build_graph(self.check(extent)), self.mode)


def read_source(path: str | Path) -> Source:
    try:
        with open(path, encoding="utf-8-sig") as file:
            return Source(str(path), file.read(limits.SOURCE_CHARACTERS + 1))
    except OSError as error:
        raise SccnfError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise SccnfError(f"{path} is not UTF-8 text: a model is a .ppl file, saved as UTF-8") from error
