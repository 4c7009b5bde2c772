"""Stochastic deconvolution of patches of digits, against the exact Gaussian posterior."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.distributions import MultivariateNormal
from torch.nn.functional import conv2d

import sccnf
from benchmarks import common
from benchmarks.experiments import figures
from benchmarks.experiments.digits import load_digits
from benchmarks.experiments.divergences import HELD_OUT_SEED, Reference
from benchmarks.experiments.study import Run, Study, cells, command, parser
from sccnf.devices import seeded

CONSTANTS = {"centre": 0.3, "contrast": 0.4, "error": 0.05}
GUIDES: dict[str, dict[str, Any]] = {
    "staged, faithful": {"start": "prior"},
    "staged, dense": {"start": "prior", "mask": "dense"},
    "ffjord, faithful": {"start": "prior", "flow": "ffjord"},
    "default": {},
}
_SIDE, _PICTURED, _DRAWS = 9, 8, 200
_COLUMNS = ("steps", "forward KL", "backward KL", "symmetric KL", "ESS", "error of the mean", "output error")


def blurred(patches: Tensor) -> Tensor:
    """The model's filter, by torch's own convolution."""
    taps = patches.new_tensor([1, 2, 1]) / 4
    outputs = conv2d(patches.reshape(-1, 1, _SIDE, _SIDE), taps.outer(taps)[None, None], stride=2)
    return outputs.view(*patches.shape[:-2], *outputs.shape[2:])


@dataclass
class Exact:
    """The posterior of some outputs, by linear algebra."""

    outputs: Tensor

    @cached_property
    def _matrix(self) -> Tensor:
        return blurred(torch.eye(_SIDE**2, dtype=torch.float64).view(-1, _SIDE, _SIDE)).flatten(1).T

    @cached_property
    def evidence(self) -> MultivariateNormal:
        noise = CONSTANTS["error"] ** 2 * torch.eye(len(self._matrix), dtype=torch.float64)
        covariance = CONSTANTS["contrast"] ** 2 * self._matrix @ self._matrix.T + noise
        return MultivariateNormal(CONSTANTS["centre"] * self._matrix.sum(1), covariance)

    @cached_property
    def posterior(self) -> MultivariateNormal:
        variance = CONSTANTS["contrast"] ** 2
        gain = variance * self._matrix.T @ self.evidence.precision_matrix
        mean = CONSTANTS["centre"] + (self.outputs.flatten(1) - self.evidence.mean) @ gain.T
        return MultivariateNormal(mean, variance * (torch.eye(_SIDE**2, dtype=torch.float64) - gain @ self._matrix))

    def reference(self, draws: int) -> Reference:
        patches = self.posterior.sample((draws,)).transpose(0, 1).unflatten(2, (_SIDE, _SIDE))
        return Reference({"output": self.outputs}, self.evidence.log_prob(self.outputs.flatten(1)), {"patch": patches})


def draw(model: sccnf.Model, patches: Tensor, exact: Exact, run: Run) -> Figure:
    """The figure: the inverse graph, and some patches with their posteriors."""
    figure = Figure(figsize=(11.5, 5.2), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(1, 1))
    figures.draw_inverse(left, model.graph())

    def enlarged(outputs: Tensor) -> Tensor:
        return torch.nn.functional.interpolate(outputs[:, None], 4 * _SIDE)[:, 0]

    draws = torch.tensor(run["draws"])
    rows = {
        "true patch": patches,
        "observed output": exact.outputs,
        "a draw": draws[:, 0],
        "its output": blurred(draws[:, 0]),
        "another draw": draws[:, 1],
        "its output ": blurred(draws[:, 1]),
        f"mean of {_DRAWS} draws": torch.tensor(run["mean"]),
        "exact mean": exact.posterior.mean.view_as(patches),
    }
    figures.picture_rows(right, {name: enlarged(x[:_PICTURED]) for name, x in rows.items()}, vmin=-0.3, vmax=1.2)
    right.set_title("Draws of the staged flow, trained from the prior")
    return figure


def main(arguments: Sequence[str] | None = None) -> None:
    study = Study("deconvolution", parser(__doc__).parse_args(arguments))
    model, digits = common.example("deconvolution", **CONSTANTS), load_digits(study)[1]
    patches = digits[:: study.sized(25, 2), 8 : 8 + _SIDE, 10 : 10 + _SIDE]
    with seeded(HELD_OUT_SEED, torch.device("cpu")):
        outputs = blurred(patches)
        exact = Exact(outputs + CONSTANTS["error"] * torch.randn_like(outputs))
        reference = exact.reference(study.sized(10, 2))

    def measure(guide: sccnf.Guide) -> Run:
        shown = exact.outputs[:_PICTURED]
        draws = guide.sample({"output": shown}, study.sized(_DRAWS, 4), seed=0)["patch"].cpu()
        errors = (draws.mean(1).flatten(1) - exact.posterior.mean[:_PICTURED]) / exact.posterior.stddev[:_PICTURED]
        return reference.compare(guide, study.sized(20, 2)) | {
            "error of the mean": float(errors.square().mean().sqrt()),
            "output error": float((blurred(draws) - shown[:, None]).square().mean().sqrt()),
            "draws": draws[:, :2].tolist(),
            "mean": draws.mean(1).tolist(),
        }

    seconds = study.sized(12, 0.05)
    runs = {name: study.over_seeds("patches", model, measure, seconds=seconds, **x) for name, x in GUIDES.items()}
    rows = [[name, *cells(runs[name], _COLUMNS, with_spread=["symmetric KL", "ESS"])] for name in GUIDES]
    study.table(f"{len(patches)} patches, after {seconds} s of training.", ["guide", *_COLUMNS], rows)
    figures.save(draw(model, patches, exact, runs["staged, faithful"][0]), study.path(".png"))


if __name__ == "__main__":
    command(main)
