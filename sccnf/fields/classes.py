"""The classes of a conditional field."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sccnf.errors import SccnfError
from sccnf.fields.data import Dataset
from sccnf.files.arrays import Array

MAX_CLASSES = 1000


@dataclass(frozen=True)
class Classes:
    """The classes' names in order, and their shares of the training data. An unconditional field has none."""

    names: Sequence[str] = ()
    shares: Sequence[float] = ()

    @classmethod
    def of(cls, dataset: Dataset) -> "Classes":
        if dataset.labels is None:
            return cls()
        names, counts = (part.tolist() for part in np.unique(dataset.labels, return_counts=True))
        if len(names) > MAX_CLASSES:
            raise SccnfError(
                f"{dataset.source} has {len(names)} different labels, but the limit is {MAX_CLASSES} classes"
            )
        order = sorted(range(len(names)), key=lambda k: names[k].zfill(20) if names[k].isdecimal() else names[k])
        return cls([names[k] for k in order], [counts[k] / len(dataset.labels) for k in order])

    def __len__(self) -> int:
        return len(self.names)

    def indices(self, labels: Array) -> Tensor:
        places = {name: k for k, name in enumerate(self.names)}
        if unknown := [label for label in np.unique(labels) if label not in places]:
            known = f"its classes are {', '.join(self.names[:20])}" if self else "it is unconditional"
            raise SccnfError(f"the field has no class `{unknown[0]}`: {known}")
        return torch.from_numpy(np.array([places[label] for label in labels], np.int64))

    def labels(self, indices: Tensor) -> Array:
        """The names of ``indices``: as integers if every class is one, else as text."""
        numbered = all(name.isdecimal() and len(name) < 19 and str(int(name)) == name for name in self.names)
        return np.array(self.names, dtype=str).astype(int if numbered else str)[indices.cpu().numpy()]

    def one_hot(self, indices: Tensor) -> Tensor:
        """Shape ``(rows, classes)``, which has no columns if there are no classes."""
        return (indices[:, None] == torch.arange(len(self), device=indices.device)).float()
