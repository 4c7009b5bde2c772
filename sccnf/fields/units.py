"""The map between a user's data and the centred, evenly scaled tensors that a network sees."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from sccnf.errors import SccnfError
from sccnf.fields.data import Dataset
from sccnf.fields.flow import DATA_SCALE
from sccnf.files.arrays import Array
from sccnf.files.images import MAX_SIDE

_CHUNK = 2**22  # values converted to float64 at a time


@dataclass(frozen=True)
class Units:
    """An affine map for each channel, where the columns of a table count as channels.

    A constant channel is left out of the model and put back in samples. A channel of whole numbers is
    spread over ±½ to have a density, and rounded in samples.

    Attributes:
        shape: Of one row, as the user has it.
        channels_last: Whether that shape is (height, width, channels).
    """

    shape: Sequence[int]
    channels_last: bool
    dtype: str
    centre: Sequence[float]
    scale: Sequence[float]
    low: Sequence[float]
    high: Sequence[float]
    whole: Sequence[bool]

    @classmethod
    def of(cls, dataset: Dataset) -> "Units":
        shape = dataset.values.shape[1:]
        channels_last = len(shape) == 3 and shape[2] < shape[0]
        values = _channels_first(dataset.values, channels_last)
        if max(values.shape[2:], default=0) > MAX_SIDE:
            raise SccnfError(f"{dataset.source} has images of shape {shape}, but the limit is {MAX_SIDE} a side")
        if (values == values[0]).all():
            raise SccnfError(f"{dataset.source} has no two rows that differ, so there is nothing to learn")
        others = (0, *range(2, values.ndim))
        low, high = (extreme(values, others, keepdims=True).astype(float) for extreme in (np.min, np.max))
        span = np.where(high > low, high - low, 1)  # moments within the range can neither overflow nor cancel
        count = values.size / values.shape[1]
        mean = sum(((part - low) / span).sum(others, keepdims=True) for part in _chunks(values)) / count
        variance = sum(np.square((part - low) / span - mean).sum(others) for part in _chunks(values)) / count
        whole = _whole_channels(values)
        scale = np.hypot(span.ravel() * np.sqrt(variance), whole / math.sqrt(12)) / DATA_SCALE
        per_channel = (part.ravel().tolist() for part in (low + span * mean, scale, low, high, whole))
        return cls(shape, channels_last, values.dtype.name, *per_channel)

    @property
    def is_image(self) -> bool:
        return len(self.shape) > 1

    @cached_property
    def model_shape(self) -> tuple[int, ...]:
        """``(columns,)`` or ``(channels, height, width)``, without the constant ones."""
        sides = self.shape[:2] if self.channels_last else self.shape[-2:]
        return (int(self._varies.sum()), *(sides if self.is_image else ()))

    @property
    def dims(self) -> int:
        return math.prod(self.model_shape)

    @property
    def log_volume(self) -> float:
        """How much lower a log density is in the user's units than in the model's."""
        return float(np.log(self._of_model(self.scale)).sum()) * math.prod(self.model_shape[1:])

    def cell_width(self, device: torch.device) -> Tensor:
        """The distance between whole numbers in model units, or 0 for a continuous channel."""
        return torch.tensor(self._of_model(self.whole) / self._of_model(self.scale), device=device).float()

    def to_model(self, dataset: Dataset) -> Tensor:
        """Float32 on the CPU, shape ``(rows, *model_shape)``."""
        values, centre, scale = (self._arranged(dataset), self._of_model(self.centre), self._of_model(self.scale))
        points, start = np.empty((len(values), *self.model_shape), np.float32), 0
        for part in _chunks(values):
            points[start : start + len(part)] = (part[:, self._varies] - centre) / scale
            start += len(part)
        return torch.from_numpy(points)

    def to_user(self, x: Tensor) -> Array:
        """Back to the user's shape and dtype. Pixels and whole numbers keep to their range in the data."""
        moved = x.cpu().double().numpy() * self._of_model(self.scale) + self._of_model(self.centre)
        whole = self._of_model(self.whole).astype(bool)
        clipped = moved.clip(self._of_model(self.low), self._of_model(self.high))
        values = np.empty((len(x), len(self.low), *self.model_shape[1:]), self.dtype)
        values[:] = self._per_channel(self.low)
        values[:, self._varies] = np.where(whole, clipped.round(), clipped if self.is_image else moved)
        return (np.moveaxis(values, 1, -1) if self.channels_last else values).reshape(len(x), *self.shape)

    def impossible(self, dataset: Dataset) -> Array:
        """Which rows the field cannot produce: off a constant, or not whole where the data was."""
        values, low, whole = (self._arranged(dataset), self._per_channel(self.low), self._per_channel(self.whole))
        constant = low == self._per_channel(self.high)
        wrong = (np.where(constant, part != low, (whole > 0) & (part != part.round())) for part in _chunks(values))
        return np.concatenate([part.reshape(len(part), -1).any(1) for part in wrong])

    def to_pictures(self, values: Array) -> Array:
        """Images in the user's units as 8-bit ``(images, height, width, channels)``."""
        pixels = np.moveaxis(_channels_first(values, self.channels_last), 1, -1)
        if self.dtype == "uint8":
            return pixels
        low, high = min(self.low), max(self.high)
        return (255 * (pixels.astype(float) - low) / (high - low)).round().clip(0, 255).astype(np.uint8)

    @cached_property
    def _varies(self) -> Array:
        return np.less(self.low, self.high)

    def _per_channel(self, values: Sequence[float]) -> Array:
        return np.array(values, float).reshape((-1, 1, 1) if self.is_image else -1)

    def _of_model(self, values: Sequence[float]) -> Array:
        return self._per_channel(values)[self._varies]

    def _arranged(self, dataset: Dataset) -> Array:
        shape = dataset.values.shape[1:]
        if [side for side in shape if side > 1] != [side for side in self.shape if side > 1]:
            raise SccnfError(
                f"the rows of {dataset.source} have shape {shape}, but the field was trained on {tuple(self.shape)}"
            )
        return _channels_first(dataset.values.reshape(-1, *self.shape), self.channels_last)


def _channels_first(values: Array, channels_last: bool) -> Array:
    if channels_last:
        return np.moveaxis(values, -1, 1)
    return values[:, None] if values.ndim in (1, 3) else values


def _chunks(values: Array) -> Iterator[Array]:
    rows = max(1, _CHUNK // values[0].size)
    return (values[start : start + rows].astype(float) for start in range(0, len(values), rows))


def _whole_channels(values: Array) -> Array:
    if values.dtype.kind != "f":
        return np.ones(values.shape[1], bool)
    others = (0, *range(2, values.ndim))
    return np.all([(part == part.round()).all(others) for part in _chunks(values)], axis=0)
