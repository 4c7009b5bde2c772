"""Fitting a field, as a task for the training loop."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sccnf.devices import seeded
from sccnf.fields.augment import augment
from sccnf.fields.design import Design
from sccnf.fields.flow import Batch, Flow
from sccnf.fields.presets import Recipe

_MOST_HELD_OUT = 1000
_FEWEST_TO_SPARE = 100  # with fewer rows, all are trained on and the score is a training loss


@dataclass(frozen=True)
class Rows:
    """Data in model units with its class indices (0 if it has none), held on the device."""

    points: Tensor
    classes: Tensor

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, chosen: Tensor) -> "Rows":
        return Rows(self.points[chosen], self.classes[chosen])

    def draw(self, count: int) -> "Rows":
        return self[torch.randint(len(self), (count,), device=self.points.device)]

    def split(self) -> tuple["Rows", "Rows"]:
        """Rows to train on, and about a tenth of each class to hold out."""
        if len(self) < _FEWEST_TO_SPARE:
            return self, self
        order = torch.randperm(len(self), device=self.points.device)
        order = order[self.classes[order].argsort(stable=True)]
        held = torch.zeros_like(order, dtype=torch.bool)
        held[order[:: max(10, len(self) // _MOST_HELD_OUT)]] = True
        held &= self.classes.bincount()[self.classes] > 1
        return self[~held], self[held] if held.any() else self


def dequantised(points: Tensor, cell_width: Tensor) -> Tensor:
    """Spread each point uniformly over the cell of ``cell_width`` that it was rounded from."""
    return points + cell_width * (torch.rand_like(points) - 0.5)


class FieldTask:
    """The loss of the ``learning`` flow on fresh batches, and of the ``averaged`` one on held-out rows."""

    score_name = "held-out loss"

    def __init__(
        self, design: Design, recipe: Recipe, references: int, rows: Rows, learning: Flow, averaged: Flow
    ) -> None:
        self._design, self._recipe, self._references = design, recipe, references
        self._learning, self._averaged = learning, averaged
        self._training, self._held_out = rows.split()
        self._cell_width = design.units.cell_width(rows.points.device)

    def loss(self, done: float) -> Tensor:
        return self._learning.loss(self._batch(self._training, self._recipe.augment))

    def score(self) -> float:
        """With the same rows and noise every time, so that small gains show."""
        batches = 8 if self._design.units.is_image else 32
        with seeded(0, self._cell_width.device):
            losses = [self._averaged.loss(self._batch(self._held_out, 0.0)) for _ in range(batches)]
        return torch.stack(losses).mean().item()

    def _batch(self, rows: Rows, augment_chance: float) -> Batch:
        size, with_references = self._recipe.batch, self._references > 1
        drawn = rows.draw(max(size, self._references))
        points, augmentation = dequantised(drawn.points, self._cell_width), None
        # A reference must share a row's whole condition, or the target would be biased.
        alike = drawn.classes[:size, None] == drawn.classes if with_references and self._design.conditions else None
        if augment_chance:
            points, changes = augment(points, augment_chance)
            augmentation = changes[:size]
            if alike is not None:
                alike &= (augmentation[:, None] == changes).all(2)
        return Batch(points, self._design.condition(drawn.classes[:size], augmentation), alike, with_references)
