"""The compiler's passes, in order."""

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import cast

from sccnf.compiler import limits
from sccnf.compiler.analysis.graph import build_graph
from sccnf.compiler.analysis.inverse import MODES, Elimination, Inverse, Mode, invert, invert_as_stored
from sccnf.compiler.errors import CompileError, Source
from sccnf.compiler.frontend import syntax
from sccnf.compiler.frontend.checker import check
from sccnf.compiler.frontend.parser import parse
from sccnf.compiler.frontend.program import Floats, Program, ShapeSignature
from sccnf.errors import SccnfError

_TELLING_SIZE = 12


@dataclass(frozen=True, eq=False)
class Compilation:
    """A model's text with its given constants, which compiles at any signature."""

    source: Source
    given: Mapping[str, Floats] = field(default_factory=dict)
    mode: str = "auto"
    elimination: Elimination = field(default_factory=Elimination)

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise SccnfError(f"unknown inverse `{self.mode}`: use one of {', '.join(MODES)}")

    @cached_property
    def module(self) -> syntax.Module:
        return parse(self.source)

    def check(self, signature: ShapeSignature) -> Program:
        return check(self.module, self.given, signature)

    def at(self, signature: ShapeSignature) -> Inverse:
        """The inverse, which holds the graph, which holds the program."""
        with without_collecting():
            graph = build_graph(self.check(signature))
            if signature == self.elimination.signature:
                return invert_as_stored(graph, cast(Mode, self.mode), self.elimination)
            return invert(graph, self._mode_for_all_sizes, self.elimination.widest_refresh)

    @cached_property
    def _mode_for_all_sizes(self) -> str:
        """One set of weights must fit every signature, so `auto` is settled once, where plates are not tiny."""
        example = self.check(ShapeSignature()) if self.mode == "auto" else None
        if example is None or not example.sizes.keys() - self.given.keys():
            return self.mode
        for sizes in (tuple((size, max(value, _TELLING_SIZE)) for size, value in example.sizes.items()), ()):
            with suppress(CompileError):
                return invert(build_graph(self.check(ShapeSignature(sizes)))).mode
        return self.mode


@contextmanager
def without_collecting() -> Iterator[None]:
    """A pass makes many small objects. Looking among them for garbage before it ends could triple its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def read_source(path: str | Path) -> Source:
    try:
        with open(path, encoding="utf-8-sig") as file:
            return Source(str(path), file.read(limits.SOURCE_CHARACTERS + 1))
    except OSError as error:
        raise SccnfError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise SccnfError(f"{path} is not UTF-8 text: a model is a .ppl file, saved as UTF-8") from error
