"""The networks through whose eyes samples are compared with data."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sccnf.devices import seeded
from sccnf.errors import SccnfError
from sccnf.fields.classes import Classes
from sccnf.fields.data import Dataset
from sccnf.fields.task import Rows
from sccnf.fields.units import Units
from sccnf.files.arrays import Array
from sccnf.training.loop import fit
from sccnf.training.schedule import Schedule

_WIDTH, _CLUSTERS, _MOST_RAW_DIMS = 64, 10, 4096


@dataclass(frozen=True)
class FeatureNetwork:
    """Any network can judge samples.

    Attributes:
        description: What it is, to be reported beside its figures.
        run: Maps a batch in the data's own shape and units to features ``(rows, ...)``, and to class logits
            ``(rows, classes)`` or None.
        classes: The labels of those logits, if they are the data's own.
        is_inception: Only Inception-v3's figures are called FID and Inception score.
    """

    description: str
    run: Callable[[Array], tuple[Tensor, Tensor | None]]
    classes: Sequence[str] = ()
    is_inception: bool = False


def choose_features(name: str, dataset: Dataset, units: Units, device: torch.device) -> FeatureNetwork:
    """``classifier``, ``raw`` or ``timm:NAME``."""
    if name == "classifier":
        return train_classifier(dataset, units, device)
    if name.startswith("timm:"):
        return _pretrained(name.removeprefix("timm:"), units, device)
    if name != "raw":
        raise SccnfError(f"unknown features `{name}`: use classifier, raw or timm:NAME")
    if units.dims > _MOST_RAW_DIMS:
        raise SccnfError(f"raw features are limited to {_MOST_RAW_DIMS} dimensions, and this data has {units.dims}")
    return FeatureNetwork("the standardised values", lambda values: (_points(values, units), None))


def train_classifier(dataset: Dataset, units: Units, device: torch.device) -> FeatureNetwork:
    """Fit a small classifier to the data's labels, or to k-means clusters if it has none.

    It depends on the data alone, not on the field, so it judges all fields of that data alike.
    """
    own, classes = Units.of(dataset), Classes.of(dataset)
    units.to_model(Dataset(dataset.source, dataset.values[:1]))  # refuses data of another shape, before the work
    points = own.to_model(dataset).to(device)
    with seeded(0, device), torch.enable_grad():
        if dataset.labels is not None and len(classes) > 1:
            rows, target = Rows(points, classes.indices(dataset.labels).to(device)), f"{len(classes)} classes"
        else:
            rows, classes = Rows(points, _clusters(points.flatten(1))), Classes()
            target = f"{len(rows.classes.unique())} k-means clusters"
        task = _Classification(rows)
        optimizer = torch.optim.Adam(task.network.parameters(), 3e-3, fused=True)
        history = fit(task, optimizer, Schedule(steps=600), max_gradient_norm=5.0, progress=False)

    def run(values: Array) -> tuple[Tensor, Tensor]:
        features = task.network[0](_points(values, own).to(device))
        return features, task.network[1](features)

    accuracy = 1 - history.records[-1].score
    return FeatureNetwork(f"a small classifier of the data's {target} (accuracy {accuracy:.3f})", run, classes.names)


class _Classification:
    score_name = "error rate"

    def __init__(self, rows: Rows) -> None:
        channels, *sides = rows.points.shape[1:]
        layers: list[nn.Module] = [] if sides else [nn.Linear(channels, _WIDTH), nn.ReLU()]
        for level in range(max(1, math.ceil(math.log2(max(sides) / 4))) if sides else 0):
            layers += [nn.Conv2d(channels, channels := min(16 * 2**level, 64), 3, stride=2, padding=1), nn.ReLU()]
        front = nn.Sequential(*layers, nn.Flatten())
        body = nn.Sequential(front, nn.Linear(front(rows.points[:1].cpu()).shape[1], _WIDTH), nn.ReLU())
        self.network = nn.Sequential(body, nn.Linear(_WIDTH, int(rows.classes.max()) + 1)).to(rows.points.device)
        self._training, self._held_out = rows.split()

    def loss(self, done: float) -> Tensor:
        batch = self._training.draw(64)
        return F.cross_entropy(self.network(batch.points), batch.classes)

    def score(self) -> float:
        return (self.network(self._held_out.points).argmax(1) != self._held_out.classes).float().mean().item()


def _clusters(points: Tensor) -> Tensor:
    """Twenty rounds of Lloyd's algorithm from random rows."""
    centres = points[torch.randperm(len(points), device=points.device)[:_CLUSTERS]]
    for _ in range(20):
        members = F.one_hot(torch.cdist(points, centres).argmin(1), len(centres)).to(points.dtype)
        centres = members.T @ points / members.sum(0).clamp(min=1)[:, None]
    return members.argmax(1)


def _pretrained(name: str, units: Units, device: torch.device) -> FeatureNetwork:
    if not units.is_image or len(units.low) > 4:
        raise SccnfError("a timm network can judge only grey or colour images")
    try:
        timm = import_module("timm")
        model = timm.create_model(name, pretrained=True).eval().to(device)
    except ImportError as error:
        raise SccnfError("these features need the timm package: pip install timm") from error
    except Exception as error:  # timm and its hub client have many kinds
        raise SccnfError(f"cannot load the timm network `{name}`: {error}") from error
    config = timm.data.resolve_model_data_config(model)
    mean, sd = (torch.tensor(config[key], device=device).view(3, 1, 1) for key in ("mean", "std"))

    def run(values: Array) -> tuple[Tensor, Tensor | None]:
        pixels = torch.from_numpy(np.array(units.to_pictures(values))).to(device).permute(0, 3, 1, 2) / 255
        colour = pixels[:, :3] if pixels.shape[1] > 2 else pixels[:, :1].expand(-1, 3, -1, -1)
        resized = F.interpolate(colour, config["input_size"][1:], mode="bilinear", antialias=True)
        hidden = model.forward_features((resized - mean) / sd)
        return model.forward_head(hidden, pre_logits=True), model.forward_head(hidden) if model.num_classes else None

    return FeatureNetwork(f"timm's {name}", run, is_inception=name.partition(".")[0] == "inception_v3")


def _points(values: Array, units: Units) -> Tensor:
    return units.to_model(Dataset("the data", values))
