"""The answers to a whole table, which are read from their store only as they are needed."""

import io
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sccnf.batch.answerer import Request
from sccnf.errors import SccnfError
from sccnf.files.atomic import check_outputs
from sccnf.files.dimensions import DrawsSchema
from sccnf.files.output import writing_table
from sccnf.files.table import Array
from sccnf.process_group import current_group
from sccnf.results import display
from sccnf.results.answers import Answers
from sccnf.results.shapes import Shapes
from sccnf.results.store import CheckpointStore

if TYPE_CHECKING:
    import pandas as pd

_CHECKS = ("verdict", "method", "ess", "k_hat", "log_evidence")


@dataclass(frozen=True)
class Origin:
    """The ``files`` that a result must not be written over, and the ``guides`` on the store that are its own."""

    files: list[str] = field(default_factory=list)
    guides: list[str] = field(default_factory=list)


class Result:
    """The posteriors of a table. A data set that is `unreliable` or `invalid` has NaN for every estimate."""

    def __init__(
        self, store: CheckpointStore, names: Sequence[str], sets: int, shapes: Shapes, request: Request, origin: Origin
    ) -> None:
        """``names`` are those of the answers on the store."""
        self._origin = origin
        self._store = store
        self._names = names
        self._sets = sets
        self._shapes = shapes
        self._request = request

    @cached_property
    def summary(self) -> "pd.DataFrame":
        """One row for each data set, in the order of the input."""
        return display.as_frame([shard.columns() for shard in self._shards("estimates")])

    @cached_property
    def draws(self) -> Mapping[str, Array]:
        """Equally weighted draws: for each latent and report, an array shaped (data set, draw, ...)."""
        self._need_draws()
        return self._whole("draws")

    @cached_property
    def predictive(self) -> Mapping[str, Array]:
        """For each observed array, a simulation from each of the ``draws``."""
        if not self._request.predictive:
            raise SccnfError("no predictions were made: call `infer` with predictive=True")
        return self._whole("predictive")

    @property
    def labels(self) -> Mapping[str, tuple[str, ...]]:
        """For each size that counts groups, their labels along that axis of ``draws``."""
        return self._shapes.labels

    @property
    def verdicts(self) -> dict[str, int]:
        """How many data sets got each verdict."""
        return dict(sorted(self.tally.verdicts.items()))

    @cached_property
    def tally(self) -> display.Tally:
        return display.Tally.of(self._shards())

    def save(self, path: str | Path | None) -> None:
        """Write the summary as CSV, TSV or Parquet; with ``None``, to standard output."""
        check_outputs([path], self._origin.files)
        with writing_table(path) as write:
            for shard in self._shards("estimates"):
                write(shard.columns())

    def save_draws(self, path: str | Path) -> None:
        """Write the draws and any predictions as npz, Parquet or netCDF."""
        from sccnf.files.draws import writing_draws

        self._need_draws()
        check_outputs([path], self._origin.files)
        inputs = set(self._shapes.data) - set(self._shapes.observed)
        with writing_draws(path, DrawsSchema(self._sets, self._request.kept_draws, self._shapes.axes, inputs)) as write:
            for shard in self._shards("draws", "predictive", "data"):
                checks = {name: x for name, x in (shard.text | shard.numbers).items() if name in _CHECKS}
                write(shard.ids, shard.draws, shard.predictive, shard.data, checks)

    def to_arviz(self) -> Any:
        """What the installed ArviZ makes of the netCDF file: one chain, and a dimension `id` for the data sets."""
        try:
            import arviz
        except ImportError as error:
            raise SccnfError("`to_arviz` needs ArviZ: pip install arviz") from error
        with tempfile.TemporaryDirectory() as folder:
            self.save_draws(path := Path(folder, "draws.nc"))
            return arviz.from_netcdf(io.BytesIO(path.read_bytes()), engine="h5netcdf")

    def discard(self) -> None:
        """Delete this run's checkpoint, once all that is wanted has been read or saved."""
        current_group().wait()  # another member may still be reading the same folder
        self._store.remove([*self._names, *self._origin.guides])
        self._store.close()
        self._names = ()
        current_group().wait()  # so that none uses the folder again while another is removing it

    def __repr__(self) -> str:
        return f"{self.table()}\n{self.tally}" if self._names else "<Result, discarded>"

    def table(self) -> str:
        """The start of the summary, short enough for a terminal."""
        return display.as_text(self._head(), self._sets)

    def _repr_html_(self) -> str | None:
        return f"{display.as_html(self._head(), self._sets)}<p>{self.tally}</p>" if self._names else None

    def _head(self) -> "pd.DataFrame":
        return display.as_frame([next(self._shards("estimates")).columns()])

    def _need_draws(self) -> None:
        if not self._request.keep_draws:
            raise SccnfError("no draws were kept: call `infer` with draws=True")

    def _shards(self, *parts: str) -> Iterator[Answers]:
        if not self._names:
            raise SccnfError("this result has been discarded")
        entries = (self._store.get(name, "numbers", *parts) for name in self._names)
        return (Answers.from_entry(entry, self._shapes) for entry in entries)

    def _whole(self, part: str) -> dict[str, Array]:
        whole: dict[str, Array] = {}
        start = 0
        for shard in self._shards(part):
            for name, x in getattr(shard, part).items():
                if name not in whole:
                    whole[name] = np.empty((self._sets, *x.shape[1:]))
                whole[name][start : start + len(x)] = x
            start += len(shard.ids)
        return whole
