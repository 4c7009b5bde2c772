"""How close samples are to data: a Fréchet distance and a classifier score."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sccnf.fields.features import FeatureNetwork
from sccnf.fields.results import Samples
from sccnf.files.arrays import Array


@dataclass(frozen=True)
class Evaluation:
    """Figures are comparable only between runs with the same features, data and number of samples.

    Attributes:
        features: The network that judged.
        frechet_distance: Between Gaussians fitted to the features of samples and data; lower is better.
        classifier_score: exp of the information that a sample gives about its class: from 1 up to the
            number of classes, for samples that are each clear and together varied. None without logits.
        data_classifier_score: The same for the data, to compare with.
        label_agreement: The share of samples that were classified as the class they were drawn for.
    """

    features: str
    is_inception: bool
    samples: int
    evaluations: int
    frechet_distance: float
    classifier_score: float | None
    data_classifier_score: float | None
    label_agreement: float | None

    def __str__(self) -> str:
        distance, score = ("FID", "Inception score") if self.is_inception else ("Fréchet distance", "classifier score")
        lines = [
            f"features: {self.features}",
            f"samples: {self.samples}, at {self.evaluations} network evaluations each",
            f"{distance}: {self.frechet_distance:.4g}",
        ]
        if self.classifier_score is not None:
            lines.append(f"{score}: {self.classifier_score:.3f} (the data's own: {self.data_classifier_score:.3f})")
        if self.label_agreement is not None:
            lines.append(f"classified as their own label: {self.label_agreement:.1%}")
        return "\n".join(lines)


def compare(samples: Samples, data: Array, network: FeatureNetwork) -> Evaluation:
    """The Fréchet distance between samples and data in a network's features, and its classifier scores."""
    (features, logits), (data_features, data_logits) = _run(network, samples.values), _run(network, data)
    agreement = None
    if network.classes and logits is not None and samples.labels is not None:
        agreement = float(np.mean(np.array(network.classes)[logits.argmax(1).numpy()] == samples.labels.astype(str)))
    return Evaluation(
        network.description,
        network.is_inception,
        len(samples),
        samples.evaluations,
        frechet_distance(features, data_features),
        None if logits is None else classifier_score(logits),
        None if data_logits is None else classifier_score(data_logits),
        agreement,
    )


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """|m₁ - m₂|² + tr(C₁ + C₂ - 2 (C₁C₂)^½) for rows of features.

    With Cᵢ = RᵢᵀRᵢ the last trace is the sum of the singular values of R₁R₂ᵀ, which needs no matrix square
    root and holds for singular covariances.
    """
    a, b = first.double(), second.double()
    root_a, root_b = (torch.linalg.qr(x - x.mean(0), mode="r").R / math.sqrt(len(x) - 1) for x in (a, b))
    spread = root_a.square().sum() + root_b.square().sum() - 2 * torch.linalg.svdvals(root_a @ root_b.T).sum()
    return max(0.0, ((a.mean(0) - b.mean(0)).square().sum() + spread).item())


def classifier_score(logits: Tensor) -> float:
    """exp E KL(p(class | x) ‖ p(class))."""
    chances = logits.double().softmax(1)
    return math.exp(torch.special.entr(chances.mean(0)).sum() - torch.special.entr(chances).sum(1).mean())


@torch.no_grad()
def _run(network: FeatureNetwork, values: Array) -> tuple[Tensor, Tensor | None]:
    size = 64 if values.ndim > 2 else 4096
    outputs = [network.run(values[start : start + size]) for start in range(0, len(values), size)]
    features = torch.cat([torch.as_tensor(part).flatten(1).cpu() for part, _ in outputs])
    logits = [torch.as_tensor(part).cpu() for _, part in outputs if part is not None]
    return features, torch.cat(logits) if logits else None
