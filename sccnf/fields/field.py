"""A trained field, in the user's units."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sccnf.cnf.velocity import Divergence
from sccnf.devices import choose_device, seeded
from sccnf.errors import SccnfError
from sccnf.fields import latents as latent_space
from sccnf.fields import sampling
from sccnf.fields.data import Data, Dataset, Labels, label_text, load_dataset
from sccnf.fields.design import Design
from sccnf.fields.evaluation import Evaluation, compare
from sccnf.fields.execution import Recorded, accelerated, convolutions, enough_memory
from sccnf.fields.features import FeatureNetwork, choose_features
from sccnf.fields.flow import Flow
from sccnf.fields.mlp import MLP
from sccnf.fields.quantise import quantise
from sccnf.fields.results import Likelihood, Samples
from sccnf.fields.sampling import Sampler
from sccnf.fields.task import dequantised
from sccnf.fields.unet import UNet
from sccnf.files.arrays import Array
from sccnf.files.saved import Saved, read_saved, write_saved
from sccnf.progress import progress_bar
from sccnf.training.loop import History

_MOST_DIMS_FOR_EXACT_TRACE = 16


class Field:
    """A generative model of vectors or images. Get one from ``train_field`` or ``Field.load``.

    Wherever a method takes ``data`` and ``labels``, they are given as to ``train_field``.
    """

    def __init__(self, design: Design, network: MLP | UNet, history: History | None = None) -> None:
        self.design, self.history = design, history or History()
        self.network = network.requires_grad_(False).eval()
        self.device = next(network.parameters()).device
        self._flows: dict[str, Flow] = {}

    def __repr__(self) -> str:
        weights = sum(weight.numel() for weight in self.network.parameters())
        classes = f"{len(self.classes)} classes" if self.classes else "unconditional"
        network = f"{type(self.network).__name__} of {weights:,} weights"
        return f"Field({self.design.method}, shape {tuple(self.design.units.shape)}, {classes}, {network})"

    @property
    def classes(self) -> list[str]:
        return list(self.design.classes.names)

    @classmethod
    def load(cls, path: str | Path, device: str | torch.device = "cpu") -> "Field":
        return cls.from_saved(read_saved(path, "field"), device)

    @classmethod
    def from_saved(cls, saved: Saved, device: str | torch.device = "cpu") -> "Field":
        design, device = Design.from_dict(saved.settings["design"]), choose_device(device)
        with seeded(0, device):  # initial weights would draw on the caller's random numbers
            network = design.build_network(device)
        network.load_state_dict(saved.tensors)
        return cls(design, network, History.from_dict(saved.settings["history"]))

    def save(self, path: str | Path) -> None:
        settings = {"design": asdict(self.design), "history": asdict(self.history)}
        write_saved(path, Saved("field", settings, self.network.state_dict()))

    def quantised(self, bits: int) -> "Field":
        """A copy whose inner weights each take at most 2^bits values."""
        if not 1 <= bits <= 24:
            raise SccnfError(f"weights can be quantised to between 1 and 24 bits, not {bits}")
        network = copy.deepcopy(self.network)
        for weight in network.inner_weights():
            weight.copy_(quantise(weight, bits))
        return Field(self.design, network, self.history)

    def sample(
        self,
        n: int = 64,
        labels: Any = None,
        *,
        sampler: str | Sampler = "ipndm",
        seed: int | None = 0,
        execution: str = "fast",
        progress: bool = False,
    ) -> Samples:
        """Draw ``n`` rows. One seed gives the same latents to every sampler.

        Args:
            labels: A class, or several, which share the rows equally and in order. By default classes are
                drawn as often as they came in training.
            execution: ``fast``, ``plain`` or ``compiled``.
        """
        sampler = Sampler(sampler) if isinstance(sampler, str) else sampler
        if n < 1:
            raise SccnfError(f"the number of samples must be 1 or more, not {n}")
        with seeded(seed, self.device):
            like = torch.empty(n, *self.design.units.model_shape, device=self.device)
            latents = sampling.draw_latents(self._flow("plain"), like, sampler)
            classes = self._classes_for(n, labels)
            samples = self._decode(latents, self.design.condition(classes), sampler, execution, progress)
        groups = 1 if labels is None else len(label_text(labels))
        return replace(samples, per_line=n // groups) if 1 < groups < n and n % groups == 0 else samples

    def encode(self, data: Data, labels: Labels = None, *, tolerance: float = 1e-5) -> Array:
        """The latent of each row: where the flow carries it. ``decode`` is the way back."""
        return self._encode(*self._labelled(self._read(data, labels)), tolerance).cpu().numpy()

    def decode(
        self, latents: Array | Tensor, labels: Any = None, *, sampler: str | Sampler = "rk45", seed: int | None = 0
    ) -> Samples:
        """The rows of ``latents``; ``labels`` is as in ``sample``."""
        start = torch.as_tensor(latents, dtype=torch.float32, device=self.device)
        if start.shape[1:] != self.design.units.model_shape or not len(start):
            raise SccnfError(
                f"each latent must have shape {self.design.units.model_shape}, not {tuple(start.shape[1:])}"
            )
        with seeded(seed, self.device):
            condition = self.design.condition(self._classes_for(len(start), labels))
            return self._decode(start, condition, Sampler(sampler) if isinstance(sampler, str) else sampler)

    def interpolate(
        self, data: Data, labels: Labels = None, *, rows: Sequence[int] = (0, 1), frames: int = 8
    ) -> Samples:
        """Pass through the latent space from each of ``rows`` to the next, in ``frames`` with both ends.

        Between rows of different classes the label is blended too.
        """
        if len(rows) < 2 or frames < 2:
            raise SccnfError("an interpolation needs at least 2 rows and 2 frames")
        points, conditions = self._labelled(self._read(data, labels, rows))
        ends, shares = (self._encode(points, conditions, 1e-5), torch.linspace(0, 1, frames, device=self.device))
        latents = torch.cat([latent_space.between(*pair, shares) for pair in pairwise(ends)])
        blend = torch.cat([torch.lerp(first, last, shares[:, None]) for first, last in pairwise(conditions)])
        return replace(self._decode(latents, blend, Sampler("rk45", tolerance=1e-5)), per_line=frames)

    def likelihood(
        self,
        data: Data,
        labels: Labels = None,
        *,
        rows: Sequence[int] | None = None,
        tolerance: float = 1e-5,
        divergence: Divergence | None = None,
        seed: int = 0,
        progress: bool = False,
    ) -> Likelihood:
        """The density of each row (or of ``rows``): given its label if it has one, else over all classes.

        Args:
            divergence: By default ``exact`` in up to 16 dimensions, and beyond that ``hutchinson``, which
                is unbiased in the log density but adds noise to each row's.
        """
        dataset, units = self._read(data, labels, rows), self.design.units
        if divergence not in (None, "exact", "hutchinson"):
            raise SccnfError(f"unknown divergence `{divergence}`: use exact or hutchinson")
        divergence = divergence or ("exact" if units.dims <= _MOST_DIMS_FOR_EXACT_TRACE else "hutchinson")
        points, flow = units.to_model(dataset).to(self.device), self._flow("plain")
        cases = [(self._classes_of(dataset), 0.0)]
        if self.classes and dataset.labels is None:
            cases = [(cases[0][0] + k, math.log(share)) for k, share in enumerate(self.design.classes.shares)]
        terms, evaluations = points.new_empty(len(cases), len(points), dtype=torch.float64), 0
        for term, (classes, log_share) in zip(terms, cases, strict=True):
            most = 0
            # Seeded afresh, so that every class sees the same dequantisation and probes.
            with seeded(seed, self.device), torch.no_grad(), convolutions(exact=True):
                for part in self._batches(len(points), "likelihood", progress, memory=4):
                    x = dequantised(points[part], units.cell_width(self.device))
                    encoded = latent_space.encode(flow, x, self.design.condition(classes[part]), tolerance, divergence)
                    term[part] = latent_space.log_density(flow, encoded) + log_share
                    most = max(most, encoded.evaluations)
            evaluations += most
        log_prob = terms.logsumexp(0).cpu().numpy() - units.log_volume
        return Likelihood(np.where(units.impossible(dataset), -np.inf, log_prob), units.dims, evaluations)

    def log_prob(self, data: Data, labels: Labels = None) -> Array:
        """Short for ``likelihood(data, labels).log_prob``."""
        return self.likelihood(data, labels).log_prob

    def evaluate(
        self,
        data: Data,
        labels: Labels = None,
        *,
        n: int | None = None,
        features: str | FeatureNetwork = "classifier",
        sampler: str | Sampler = "ipndm",
        seed: int = 0,
        execution: str = "fast",
        progress: bool = False,
    ) -> Evaluation:
        """Compare ``n`` samples with ``data``; by default as many as it has rows, up to 10,000.

        Args:
            features: ``classifier`` (a small one, trained here on ``data``), ``raw``, ``timm:NAME`` or
                a ``FeatureNetwork``.
        """
        dataset = self._read(data, labels)
        if min(len(dataset.values), 2 if n is None else n) < 2:
            raise SccnfError("an evaluation needs at least 2 rows of data and 2 samples")
        if isinstance(features, str):
            features = choose_features(features, dataset, self.design.units, self.device)
        n = min(len(dataset.values), 10_000) if n is None else n
        samples = self.sample(n, sampler=sampler, seed=seed, execution=execution, progress=progress)
        return compare(samples, dataset.values, features)

    def _flow(self, execution: str) -> Flow:
        if execution not in self._flows:
            network = accelerated(self.network, execution)
            recorded = self.device.type == "cuda" and execution != "plain"
            self._flows[execution] = self.design.flow(Recorded(network) if recorded else network)
        return self._flows[execution]

    @torch.no_grad()
    def _decode(
        self, latents: Tensor, condition: Tensor, sampler: Sampler, execution: str = "fast", progress: bool = False
    ) -> Samples:
        adaptive = sampler.name == "rk45"  # rounding errors would pass for a rough field, and shrink its steps
        flow, parts, evaluations = self._flow("plain" if adaptive else execution), [], 0
        with convolutions(exact=adaptive), enough_memory("--device cpu, or free the GPU of other work"):
            for part in self._batches(len(latents), "sampling", progress):
                x, count = sampling.decode(flow, latents[part], condition[part], sampler)
                if not x.isfinite().all():
                    raise SccnfError("some samples are not finite: use more steps, a larger D or a lower temperature")
                parts.append(self.design.units.to_user(x))
                evaluations = max(evaluations, count)
        classes = self.design.classes
        labels = classes.labels(condition[:, : len(classes)].argmax(1)) if classes else None
        return Samples(np.concatenate(parts), labels, evaluations, self.design)

    @torch.no_grad()
    def _encode(self, points: Tensor, condition: Tensor, tolerance: float) -> Tensor:
        flow, parts = self._flow("plain"), self._batches(len(points), "encoding", progress=False)
        with convolutions(exact=True):
            return torch.cat([latent_space.encode(flow, points[k], condition[k], tolerance).z for k in parts])

    def _batches(self, rows: int, name: str, progress: bool, memory: int = 1) -> Iterator[slice]:
        """Even batches, sized to a CPU's cache or to fill a GPU; ``memory`` is the work's relative need."""
        values = 2**21 // memory if self.device.type == "cuda" else 2**16
        largest = max(1, values // max(self.design.units.dims, 32))
        size = math.ceil(rows / math.ceil(rows / largest))
        with progress_bar(name, progress, total=rows, unit=" rows", delay=2) as bar:
            for start in range(0, rows, size):
                yield slice(start, start + size)
                bar.update(min(size, rows - start))

    def _read(self, data: Data, labels: Labels, rows: Sequence[int] | None = None) -> Dataset:
        dataset = load_dataset(data, labels, self.design.reading)
        if rows is None:
            return dataset
        count, chosen = len(dataset.values), list(rows)
        if not chosen or not -count <= min(chosen) <= max(chosen) < count:
            raise SccnfError(f"{dataset.source} has {count} rows: choose among 0 to {count - 1}")
        return replace(
            dataset, values=dataset.values[chosen], labels=None if dataset.labels is None else dataset.labels[chosen]
        )

    def _labelled(self, dataset: Dataset) -> tuple[Tensor, Tensor]:
        """The points and their conditions, for work that cannot do without the labels."""
        if self.classes and dataset.labels is None:
            raise SccnfError(f"the field is conditional, so the rows of {dataset.source} need --labels")
        return self.design.units.to_model(dataset).to(self.device), self.design.condition(self._classes_of(dataset))

    def _classes_of(self, dataset: Dataset) -> Tensor:
        if self.classes and dataset.labels is not None:
            return self.design.classes.indices(dataset.labels).to(self.device)
        return torch.zeros(len(dataset.values), dtype=torch.int64, device=self.device)

    def _classes_for(self, n: int, labels: Any) -> Tensor:
        if labels is None:
            shares = torch.tensor(self.design.classes.shares or [1.0], device=self.device)
            return torch.multinomial(shares, n, replacement=True)
        chosen = self.design.classes.indices(label_text(labels)).to(self.device)
        if not 1 <= len(chosen) <= n:
            raise SccnfError(f"cannot share {n} samples among {len(chosen)} labels")
        return chosen[torch.arange(n, device=self.device) * len(chosen) // n]
