"""Imports point down the list of rooms and never up."""

import ast
from importlib.resources import files
from pathlib import Path

import pytest

FLOORS = [["cli"], ["api"], ["inference"], ["guide", "fields"], ["runtime"], ["cnf", "training", "files"], ["compiler"]]
FLOOR_OF = {room: floor for floor, rooms in enumerate(FLOORS) for room in rooms}
PACKAGE = Path(str(files("sccnf")))


def imports(room):
    folder = Path(str(files(f"sccnf.{room}"))) if room != "api" else None
    for path in folder.glob("*.py") if folder else [PACKAGE / "api.py"]:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("room", FLOOR_OF)
def test_a_room_imports_only_from_below(room):
    used = {name.split(".")[1] for name in imports(room) if name.startswith("sccnf.")} & FLOOR_OF.keys()
    assert all(FLOOR_OF[other] >= FLOOR_OF[room] for other in used), used
    assert room not in ("guide", "fields") or not {"guide", "fields"} - {room} & used


def test_the_compiler_never_imports_torch():
    assert {name.split(".")[0] for name in imports("compiler")}.isdisjoint({"torch", "pyro", "torchdiffeq"})
