"""Imports point down the list of rooms and never up."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FLOORS = [
    ["cli"],
    ["api"],
    ["diagnostics", "interop"],
    ["batch", "results"],
    ["samplers"],
    ["guide", "fields"],
    ["laplace", "data"],
    ["backends"],
    ["cnf", "training", "files"],
    ["compiler"],
]
FLOOR_OF = {room: floor for floor, rooms in enumerate(FLOORS) for room in rooms}


def sources(room):
    if room == "api":
        return [ROOT / "sccnf/api.py"]
    return sorted((ROOT / ("compiler" if room == "compiler" else f"sccnf/{room}")).rglob("*.py"))


def imports(room):
    for path in sources(room):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def rooms_used_by(room):
    return {name.split(".")[1] for name in imports(room) if name.startswith("sccnf.")} & FLOOR_OF.keys()


@pytest.mark.parametrize("room", FLOOR_OF)
def test_a_room_imports_only_from_below(room):
    assert sources(room) and not [other for other in rooms_used_by(room) if FLOOR_OF[other] < FLOOR_OF[room]]


def test_guides_and_fields_are_unaware_of_each_other():
    assert "fields" not in rooms_used_by("guide") and "guide" not in rooms_used_by("fields")


def test_the_compiler_never_imports_torch():
    assert {name.split(".")[0] for name in imports("compiler")}.isdisjoint({"torch", "pyro", "torchdiffeq"})
