"""A user's data, from any source, as one checked array with optional classes."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from sccnf.errors import SccnfError
from sccnf.files.arrays import Array, read_idx, read_numpy
from sccnf.files.images import MAX_SIDE, read_image_folder
from sccnf.files.numeric import NumericTable
from sccnf.files.objects import texts_of
from sccnf.files.paths import format_of, input_file

Data = Any  # a path, an array, a tensor, a DataFrame or a `Dataset`
Labels = Any  # a column's name, a path, or one label for each row
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat")


@dataclass(frozen=True)
class Reading:
    """How data was read, which a field remembers so that it reads later files alike.

    Attributes:
        columns: The columns of a table to use, in order; None for all but the labels.
        label_column: The column that holds the classes.
        resize: The side to which a folder's images are cropped and scaled.
    """

    columns: Sequence[str] | None = None
    label_column: str | None = None
    resize: int | None = None


@dataclass(frozen=True)
class Dataset:
    """Finite ``values`` with the row on the first axis, as the user laid them out, and ``labels`` as text."""

    source: str
    values: Array
    labels: Array | None = None
    reading: Reading = Reading()


def load_dataset(data: Data, labels: Labels = None, reading: Reading = Reading()) -> Dataset:
    """Read and check ``data``. Text given as ``labels`` names a file if there is one, and else a column."""
    if isinstance(labels, str) and not os.path.isfile(labels):
        column, labels = labels, None
        reading = replace(reading, label_column=column)
    else:
        column = None
    try:
        dataset = _read(data, reading)
        _check_values(dataset)
        if labels is not None:
            dataset = replace(dataset, labels=label_text(_read_labels(labels, len(dataset.values))))
    except OSError as error:
        raise SccnfError(f"cannot read {error.filename}: {error.strerror or error}") from error
    if column is not None and dataset.reading.label_column is None:
        raise SccnfError(f"cannot find the labels `{column}`: that is neither a file nor a column of {dataset.source}")
    if dataset.labels is not None and len(dataset.labels) != len(dataset.values):
        raise SccnfError(f"{dataset.source} has {len(dataset.values)} rows, but there are {len(dataset.labels)} labels")
    return dataset


def label_text(labels: Any) -> Array:
    """Labels as text, so that 3, 3.0 and "3" are one class, as are two spellings of one accent."""
    array = _as_array(labels, "the labels")
    if array.ndim > 2 or (array.ndim == 2 and array.shape[1] != 1):
        raise SccnfError(f"the labels have shape {array.shape}: give one class for each row")
    texts = []
    for row, text in enumerate(texts_of(array.ravel())):
        if text in ("", "nan"):
            raise SccnfError(f"the label of row {row} is missing")
        texts.append(text.removesuffix(".0") if text.removesuffix(".0").lstrip("-").isdecimal() else text)
    return np.array(texts, dtype=str)


def _read(data: Data, reading: Reading) -> Dataset:
    if isinstance(data, Dataset):
        return data
    if hasattr(data, "iloc") and data.ndim == 2:
        return _from_frame(data, reading)
    if not isinstance(data, str | os.PathLike):
        return Dataset("the data", _as_array(data, "the data"))
    path = Path(data)
    if path.is_dir():
        if reading.resize is not None and not 1 <= reading.resize <= MAX_SIDE:
            raise SccnfError(f"images can be resized to at most {MAX_SIDE} pixels a side, not {reading.resize}")
        images, classes = read_image_folder(path, reading.resize)
        labels = None if classes is None else label_text(classes)
        return Dataset(str(path), images, labels, Reading(resize=reading.resize))
    if _is_text(path):
        return _from_text(path, reading)
    arrays = _read_arrays(path)
    labels = label_text(arrays.pop("labels")) if len(arrays) > 1 and "labels" in arrays else None
    if len(arrays) != 1:
        raise SccnfError(f"{path} holds {', '.join(arrays) or 'nothing'}: keep one array, and `labels` if you like")
    return Dataset(str(path), arrays.popitem()[1], labels)


def _is_text(path: Path) -> bool:
    return format_of(path) in _TEXT_SUFFIXES or str(path) == "-"


def _read_arrays(path: Path) -> dict[str, Array]:
    return read_numpy(path) if path.suffix.lower() in (".npy", ".npz") else {"values": read_idx(path)}


def _read_labels(labels: Labels, rows: int) -> Any:
    if not isinstance(labels, str | os.PathLike):
        return labels
    if not _is_text(Path(labels)):
        arrays = _read_arrays(Path(labels))
        if len(arrays) != 1 and "labels" not in arrays:
            raise SccnfError(f"{labels} holds no array named `labels`")
        return arrays["labels"] if "labels" in arrays else arrays.popitem()[1]
    with input_file(Path(labels)) as file:
        table = NumericTable(file)
        if len(table.headings) != 1:
            raise SccnfError(f"{labels} has {len(table.headings)} columns, but a file of labels has one")
        _, texts = table.read([], label=0)
    # Above labels that are words, a header shows only by being one too many and unlike all the others.
    has_header = not table.is_named and len(texts) == rows + 1 and texts[0] not in texts[1:]
    return texts[1:] if has_header else texts


def _from_text(path: Path, reading: Reading) -> Dataset:
    names = [*(reading.columns or ()), reading.label_column]
    with input_file(path) as file:
        table = NumericTable(file, expected=[name for name in names if name and name[0].isalpha()])
        if not table.is_named and set(names).isdisjoint(table.headings):  # nothing to go by but position
            return Dataset(file.name, table.read(range(len(table.headings)))[0])
        chosen, label, found = _bind(file.name, table.headings, reading)
        values, labels = table.read(chosen, label)
    return Dataset(file.name, values, None if label is None else label_text(labels), found)


def _from_frame(frame: Any, reading: Reading) -> Dataset:
    chosen, label, found = _bind("the table", [str(name) for name in frame.columns], reading)
    columns = []
    for k in chosen:
        if frame.dtypes.iloc[k].kind not in "biuf":
            raise SccnfError(
                f"column `{frame.columns[k]}` of the table is not numeric: name it as `labels`, or choose `columns`"
            )
        columns.append(frame.iloc[:, k].to_numpy(dtype=float, na_value=np.nan))
    return Dataset(
        "the table", np.stack(columns, 1), None if label is None else label_text(frame.iloc[:, label]), found
    )


def _bind(source: str, names: Sequence[str], reading: Reading) -> tuple[list[int], int | None, Reading]:
    """Find the columns of values and of labels. Letter case matters only where it tells two apart."""

    def find(name: str) -> int | None:
        places = [k for k, other in enumerate(names) if other == name]
        places = places or [k for k, other in enumerate(names) if other.casefold() == name.casefold()]
        if len(places) > 1:
            raise SccnfError(f"{source} has {len(places)} columns named `{name}`")
        return places[0] if places else None

    label = None if reading.label_column is None else find(reading.label_column)
    chosen = []
    for name in reading.columns or names:
        if (place := find(name)) is None:
            raise SccnfError(f"{source} has no column `{name}`: it has {', '.join(names[:20])}")
        if place != label and place not in chosen:
            chosen.append(place)
    if not chosen:
        raise SccnfError(f"{source} has no columns besides its labels")
    return chosen, label, Reading([names[k] for k in chosen], None if label is None else names[label])


def _as_array(values: Any, what: str) -> Array:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.float() if values.is_floating_point() and values.itemsize < 4 else values).numpy()
    try:
        return np.asarray(values)
    except ValueError as error:
        raise SccnfError(f"the rows of {what} differ in shape") from error


def _check_values(dataset: Dataset) -> None:
    source, values, names = dataset.source, dataset.values, dataset.reading.columns
    if values.dtype.kind not in "biuf":
        raise SccnfError(f"{source} holds {values.dtype.name} values, but real numbers are needed")
    if not 1 <= values.ndim <= 4 or values.size == 0:
        raise SccnfError(
            f"{source} has shape {values.shape}: give (rows, columns), (images, height, width), "
            "or images with a channel axis"
        )
    if values.dtype.kind == "f" and not (math.isfinite(values.min()) and math.isfinite(values.max())):
        row, *rest = place = np.unravel_index(np.isfinite(values).argmin(), values.shape)
        where = f"row {row}, column `{names[int(rest[0])]}`" if names else f"index [{', '.join(map(str, place))}]"
        raise SccnfError(f"{source}, {where}: the value is {values[place]}: fill it in or remove the row")
