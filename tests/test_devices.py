"""No tensor is created on a fixed device, which only a GPU would otherwise show."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "sccnf"
ROOMS = [path.parent.name for path in sorted(PACKAGE.glob("*/__init__.py")) if path.parent.name != "files"]
FACTORIES = {"arange", "as_tensor", "empty", "eye", "full", "linspace", "logspace", "ones", "tensor", "zeros"}
FACTORIES |= {"rand", "randint", "randn", "randperm", "tril_indices", "triu_indices"}


def misplaced(source):
    """Lines that make a tensor without taking its device from somewhere.

    A constructor's tensors move with their module, and a scalar goes with any device. What is read back or
    moved at once may be made anywhere, and `HOST` marks what is meant to stay in main memory.
    """
    tree = ast.parse(source)
    constructors = [x for x in ast.walk(tree) if isinstance(x, ast.FunctionDef) and x.name == "__init__"]
    exempt = {node for x in constructors if "super().__init__" in ast.unparse(x) for node in ast.walk(x)}
    for call in (x for x in ast.walk(tree) if isinstance(x, ast.Call)):
        if ast.unparse(call.func) == "int" or ast.unparse(call.func).endswith((".tolist", ".cpu", ".to")):
            exempt |= set(ast.walk(call)) - {call}
        elif call.args and ast.unparse(call.args[-1]) == "()":
            exempt.add(call)
    for call in (x for x in ast.walk(tree) if isinstance(x, ast.Call) and x not in exempt):
        owner, _, name = ast.unparse(call.func).rpartition(".")
        device = next((x.value for x in call.keywords if x.arg == "device"), None)
        is_unplaced = owner == "torch" and name in FACTORIES and device is None
        if is_unplaced or isinstance(device, ast.Constant) or name == "cuda":
            yield call.lineno


@pytest.mark.parametrize("room", ROOMS)
def test_every_tensor_takes_its_device_from_its_inputs(room):
    paths = sorted((PACKAGE / room).rglob("*.py"))
    assert paths and not [f"{path.name}:{line}" for path in paths for line in misplaced(path.read_text("utf-8"))]


def test_the_search_finds_each_kind_of_fault():
    source = "torch.zeros(3)\nx.cuda()\ntorch.ones(2, device='cpu')\ntorch.ones(2, device=x.device)"
    assert sorted(misplaced(source)) == [1, 2, 3]
