"""The compiler's passes, in order."""

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from sccnf.compiler import limits, syntax
from sccnf.compiler.checker import check
from sccnf.compiler.errors import CompileError, Source
from sccnf.compiler.graph import build_graph
from sccnf.compiler.inverse import MODES, Inverse, invert
from sccnf.compiler.parser import parse
from sccnf.compiler.program import Extent, Floats, Program
from sccnf.errors import SccnfError

_TELLING_SIZE = 12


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
        with _without_collecting():
            return invert(build_graph(self.check(extent)), self._mode_for_all_sizes)

    @cached_property
    def _mode_for_all_sizes(self) -> str:
        """One set of weights must fit every extent, so `auto` is settled once, where plates are not tiny."""
        example = self.check(Extent()) if self.mode == "auto" else None
        if example is None or not example.sizes.keys() - self.given.keys():
            return self.mode
        for sizes in (tuple((size, max(value, _TELLING_SIZE)) for size, value in example.sizes.items()), ()):
            with suppress(CompileError):
                return invert(build_graph(self.check(Extent(sizes)))).mode
        return self.mode


@contextmanager
def _without_collecting() -> Iterator[None]:
    """The passes make many small objects and no garbage cycles. Looking for some would triple their time."""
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
