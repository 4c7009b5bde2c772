"""From batches of rows to chunks that each hold all the rows of so many data sets."""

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
from sccnf.files.table import Array, Limits

_LINK = struct.Struct("qq")  # where a chunk's previous part starts in the spill, and the length of this one

Part = tuple[int, pa.Table]  # some rows, and the number of their chunk
Numbered = tuple[pa.Table, Array]  # some rows, and the number of each one's data set


def _joined(batches: Iterable[pa.Table]) -> pa.Table:
    return pa.concat_tables(batches, promote_options="permissive")


def by_count(batches: Iterable[pa.Table], size: int) -> Iterator[pa.Table]:
    """Return chunks of ``size`` rows."""

    def numbered() -> Iterator[Numbered]:
        start = 0
        for batch in batches:
            yield batch, np.arange(start, start + len(batch))
            start += len(batch)

    return _in_order(numbered(), size)


def by_id(batches: Callable[[], Iterable[pa.Table]], id_column: str, size: int, limits: Limits) -> Iterator[pa.Table]:
    """Return chunks with all the rows of ``size`` ids. Ids that share a hash share a chunk, but stay two data sets."""
    last = 0
    for _, owners in _numbered(batches(), id_column):
        if (np.diff(owners // size, prepend=last) < 0).any():
            return _through_spill(_numbered(by_count(batches(), limits.sorted_rows), id_column), size, limits)
        last = owners[-1] // size
    return _in_order(_numbered(batches(), id_column), size)


def _numbered(batches: Iterable[pa.Table], id_column: str) -> Iterator[Numbered]:
    index = IdIndex()
    for batch in batches:
        ids, codes = distinct(batch[id_column])
        yield batch, index.number(ids)[codes]


def _parts(batch: pa.Table, chunks: Array) -> Iterator[Part]:
    for start, stop in pairwise([0, *(np.flatnonzero(np.diff(chunks)) + 1).tolist(), len(chunks)]):
        yield int(chunks[start]), batch[start:stop]


def _in_order(numbered: Iterable[Numbered], size: int) -> Iterator[pa.Table]:
    parts = (part for batch, owners in numbered for part in _parts(batch, owners // size))
    for _, own in groupby(parts, lambda part: part[0]):
        yield _joined(rows for _, rows in own)


def _through_spill(numbered: Iterable[Numbered], size: int, limits: Limits) -> Iterator[pa.Table]:
    """The parts of each chunk form a linked list in one nameless file, which even a kill does not leave behind."""
    latest: dict[int, int] = {}
    try:
        with tempfile.SpooledTemporaryFile(limits.spill_bytes) as spill:
            for batch, owners in numbered:
                chunks = owners // size
                order = np.argsort(chunks, kind="stable")
                for chunk, rows in _parts(batch.take(from_numpy(order)), chunks[order]):
                    sink = pa.BufferOutputStream()
                    with pa.ipc.new_stream(sink, rows.schema) as writer:
                        writer.write_table(rows)
                    data, previous = sink.getvalue(), latest.get(chunk, -1)
                    latest[chunk] = spill.tell()
                    spill.writelines([_LINK.pack(previous, len(data)), data])
            for chunk in range(len(latest)):
                start, parts = latest[chunk], []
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
