"""A routine as text."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from sccnf.compiler.analysis.inverse import Inverse
from sccnf.compiler.analysis.masks import build_mask
from sccnf.compiler.frontend.primitives import OPERATORS
from sccnf.compiler.ir import queries
from sccnf.compiler.ir.arrays import Buffer
from sccnf.compiler.ir.density import Density
from sccnf.compiler.ir.lowering import Numerics
from sccnf.compiler.ir.matrices import Library
from sccnf.compiler.ir.routine import Access, Block, CallBlock, LoopBlock, Routine, Run, trace
from sccnf.errors import SccnfError

_SYMBOLS = {name: symbol for symbol, name in OPERATORS.items()}


def density_listing(inverse: Inverse) -> str:
    """The log density of a model's nodes `u` and its `data`, with matrix functions as calls."""
    if not inverse.graph.program.has_density:
        raise SccnfError("this model has no density: it uses `noise` or `observe y = ...`")
    density = Density(build_mask(inverse)).using(Numerics(Library()))
    shapes = {"u": (len(density.mask),)}, {"data": (density.data_size,)}
    return as_listing(trace(partial(queries.log_joint, density), *shapes))


def as_listing(routine: Routine) -> str:
    """The loops in the order in which they first run. `table[i]` stands for any list that is read at run time."""
    names = {x.buffer: str(key) for key, x in (routine.fixed_inputs | routine.inputs).items()}
    return "\n".join(_routine(routine, names, "once for each data set", "for each draw"))


def _routine(routine: Routine, names: dict[Buffer, str], first: str, second: str) -> Iterator[str]:
    for title, runs in ((first, routine.setup), (second, routine.runs)):
        if runs:
            yield f"{title}:"
            yield from (f"  {line}" for line in _runs(runs, names))
    for key, x in routine.outputs.items():
        yield f"return {key} = {_name(x.buffer, names)}"


def _runs(runs: list[Run], names: dict[Buffer, str]) -> Iterator[str]:
    waves: dict[Block, int] = {}
    for run in runs:
        waves[run.block] = waves.get(run.block, 0) + 1
    for block, count in waves.items():
        lines = list(_formula(block, names) if isinstance(block, LoopBlock) else _call(block, names))
        if block.count == 1:
            yield from lines
            continue
        note = f"   # a recursion, in {count:,} waves" if count > 1 else ""
        yield f"for i in range({block.count}):{note}"
        yield from (f"  {line}" for line in lines)


def _call(block: CallBlock, names: dict[Buffer, str]) -> Iterator[str]:
    results, operands = (", ".join(_name(x.buffer, names) for x in xs) for xs in (block.results, block.operands))
    yield f"{results} = {block.name}({operands})"
    if block.body is not None:
        body = block.body
        names |= {x.buffer: f"argument{key}" for key, x in (body.inputs | body.fixed_inputs).items()}
        yield from (f"  {line}" for line in _routine(body, names, "once", "while argument0"))


def _formula(block: LoopBlock, names: dict[Buffer, str]) -> Iterator[str]:
    uses = np.bincount([k for line in block.formula for k in line.operands], minlength=len(block.formula))
    texts: list[str] = []
    for number, line in enumerate(block.formula):
        operands = [texts[k] for k in line.operands]
        if line.name in ("set", "add_to"):
            target = _cell(block.accesses[line.slot], operands[1:], names)
            yield f"{target} {'=' if line.name == 'set' else '+='} {operands[0]}"
            continue
        if line.name == "read":
            text = _cell(block.accesses[line.slot], operands, names)
        elif line.name in ("number", "table"):
            text = f"{block.constants[line.slot][0]:.6g}" if line.name == "number" else "table[i]"
        elif line.name in _SYMBOLS:
            text = f"({operands[0]} {_SYMBOLS[line.name]} {operands[1]})"
        else:
            text = f"{line.name}({', '.join(operands)})"
        if uses[number] > 1 and line.operands:
            yield f"t{number} = {text}"
            text = f"t{number}"
        texts.append(text)


def _cell(access: Access, offset: list[str], names: dict[Buffer, str]) -> str:
    name, first = _name(access.buffer, names), int(access.cells[0])
    if access.buffer.size == 1:
        return name
    if (access.cells == first).all():
        index = str(first)
    elif (np.diff(access.cells) == 1).all():
        index = f"i + {first}" if first else "i"
    else:
        index = "table[i]"
    return f"{name}[{' + '.join([index, *offset])}]"


def _name(buffer: Buffer, names: dict[Buffer, str]) -> str:
    return names.setdefault(buffer, buffer.name or f"v{len(names)}")
