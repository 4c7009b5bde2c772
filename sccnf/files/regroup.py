"""From batches of rows to pieces that each hold all the rows of so many data sets."""

import struct
import tempfile
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, pairwise

import numpy as np
import pyarrow as pa

from sccnf.errors import SccnfError
from sccnf.files.arrow import from_numpy
from sccnf.files.ids import IdIndex
from sccnf.files.parsing import distinct
from sccnf.files.table import Array

_SPILL_IN_MEMORY = 2**22  # bytes
_ROWS_TO_SORT = 2**16
_LINK = struct.Struct("qq")  # where a piece's previous part starts in the spill, and the length of this one

Part = tuple[int, pa.Table]  # some rows, and the number of their piece
Owned = tuple[pa.Table, Array]  # some rows, and the number of each one's data set


def _joined(batches: Iterable[pa.Table]) -> pa.Table:
    return pa.concat_tables(batches, promote_options="permissive")


def by_count(batches: Iterable[pa.Table], size: int) -> Iterator[pa.Table]:
    """For a wide table."""

    def owned() -> Iterator[Owned]:
        start = 0
        for batch in batches:
            yield batch, np.arange(start, start := start + len(batch))

    return _in_order(owned(), size)


def by_id(batches: Callable[[], Iterable[pa.Table]], id_column: str, size: int) -> Iterator[pa.Table]:
    """For a long table. Ids that share a hash would share a piece, but still be two data sets."""
    last = 0
    for _, owners in _owned(batches(), id_column):
        if (np.diff(owners // size, prepend=last) < 0).any():
            return _through_spill(_owned(by_count(batches(), _ROWS_TO_SORT), id_column), size)
        last = owners[-1] // size
    return _in_order(_owned(batches(), id_column), size)


def _owned(batches: Iterable[pa.Table], id_column: str) -> Iterator[Owned]:
    register = IdIndex()
    for batch in batches:
        ids, codes = distinct(batch[id_column].combine_chunks())
        yield batch, register.number(ids)[codes]


def _parts(batch: pa.Table, pieces: Array) -> Iterator[Part]:
    for start, stop in pairwise([0, *(np.flatnonzero(np.diff(pieces)) + 1).tolist(), len(pieces)]):
        yield int(pieces[start]), batch[start:stop]


def _in_order(owned: Iterable[Owned], size: int) -> Iterator[pa.Table]:
    parts = (part for batch, owners in owned for part in _parts(batch, owners // size))
    for _, own in groupby(parts, lambda part: part[0]):
        yield _joined(rows for _, rows in own)


def _through_spill(owned: Iterable[Owned], size: int) -> Iterator[pa.Table]:
    """The parts of each piece form a linked list in one nameless file, which even a kill does not leave behind."""
    latest: dict[int, int] = {}
    try:
        with tempfile.SpooledTemporaryFile(_SPILL_IN_MEMORY) as spill:
            for batch, owners in owned:
                order = np.argsort(pieces := owners // size, kind="stable")
                for piece, rows in _parts(batch.take(from_numpy(order)), pieces[order]):
                    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), rows.schema) as writer:
                        writer.write_table(rows)
                    data, previous, latest[piece] = sink.getvalue(), latest.get(piece, -1), spill.tell()
                    spill.writelines([_LINK.pack(previous, len(data)), data])
            for piece in range(len(latest)):
                start, parts = latest[piece], []
                while start >= 0:
                    spill.seek(start)
                    start, length = _LINK.unpack(spill.read(_LINK.size))
                    parts.append(pa.ipc.open_stream(spill.read(length)).read_all())
                yield _joined(reversed(parts))
    except OSError as error:
        raise SccnfError(
            f"cannot gather the scattered rows of each id in {tempfile.gettempdir()}: {error.strerror or error}; "
            "set TMPDIR to a folder with room, or sort the table by id"
        ) from error
