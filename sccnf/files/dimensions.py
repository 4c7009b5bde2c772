"""What a file of draws will hold, which is known before the first draw is."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from sccnf.files.table import Array

Arrays = Mapping[str, Array]


@dataclass(frozen=True)
class Dimension:
    """``labels`` names the groups along the axis, or is its length. ``size`` is its name in the model, such as J."""

    labels: Sequence[str] | int
    size: str | None = None

    @property
    def ticks(self) -> Sequence[str] | range:
        return range(self.labels) if isinstance(self.labels, int) else self.labels


@dataclass(frozen=True)
class DrawsSchema:
    """``axes`` has every name that will be written, with its axes in one draw. Data are ``inputs`` or else observed."""

    sets: int
    draws: int
    axes: Mapping[str, Sequence[Dimension]]
    inputs: Collection[str] = ()

    def stored_name(self, name: str, reserved: Collection[str]) -> str:
        """A name of the model that the format needs for itself gets an underscore."""
        stored = name
        while stored in reserved or (stored != name and stored in self.axes):
            stored += "_"
        return stored


@dataclass(frozen=True)
class DrawsChunk:
    """Consecutive data sets. ``draws`` and ``predictive`` are (sets, draws, ...), the others (sets, ...)."""

    ids: Sequence[str]
    draws: Arrays
    predictive: Arrays
    observed: Arrays
    checks: Arrays
