"""Compile a probabilistic program once, train once, and get a checked posterior for every data set."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sccnf.errors import SccnfError, SccnfWarning

if TYPE_CHECKING:
    from sccnf.api import Guide, Limits, Model, compile, compile_source, infer, load, train
    from sccnf.fields import Field, train_field
    from sccnf.results.result import Result

__all__ = [
    "Field",
    "Guide",
    "Limits",
    "Model",
    "Result",
    "SccnfError",
    "SccnfWarning",
    "compile",
    "compile_source",
    "infer",
    "load",
    "train",
    "train_field",
]


def __getattr__(name: str) -> Any:
    # Lazy, so that the compiler and `--help` never pay for importing torch.
    if name in __all__:
        return getattr(import_module("sccnf.fields" if "field" in name.lower() else "sccnf.api"), name)
    raise AttributeError(f"module 'sccnf' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
