"""The methods by name, and the settings that a saved field keeps of its own."""

import math
from dataclasses import dataclass

from torch import Tensor

from sccnf.errors import SccnfError
from sccnf.fields import paths
from sccnf.fields.denoising import DenoisingFlow, preconditioned
from sccnf.fields.flow import Flow, Network
from sccnf.fields.kernel import Kernel, row_norm
from sccnf.fields.poisson import PoissonFlow, Reach, preconditioned_force

GAUSSIAN_PATHS: dict[str, paths.Path] = {
    "ve": paths.VarianceExploding(),
    "vp": paths.VariancePreserving(),
    "subvp": paths.SubVariancePreserving(),
    "linear": paths.Linear(),
}
METHODS = ("pfgm++", "pfgm", *GAUSSIAN_PATHS)


@dataclass(frozen=True)
class Method:
    """Build one with ``choose_method``.

    Attributes:
        name: One of ``METHODS``.
        extra_dims: D, where None stands for ∞, which JSON cannot hold.
        objective: A key of ``denoising.OBJECTIVES``, or ``force`` for PFGM.
        exponent: PFGM's M.
        least_sigma: PFGM's σ0.
        substitute_below: PFGM's z_sub.
    """

    name: str
    extra_dims: float | None
    objective: str
    exponent: int = 0
    least_sigma: float = 0.0
    substitute_below: float = 0.0

    def __str__(self) -> str:
        if self.name == "pfgm++":
            return f"pfgm++ (D = {self.extra_dims or math.inf:g})"
        return self.name if self.name == "pfgm" else f"{self.name} ({self.objective} matching)"

    @property
    def spare_outputs(self) -> int:
        """How many more channels the network emits than it reads."""
        return int(self.name == "pfgm")

    def flow(self, network: Network, dims: int) -> Flow:
        if self.name == "pfgm":
            reach = Reach(self.exponent, dims, self.least_sigma)
            return PoissonFlow(reach, self.substitute_below, preconditioned_force(network))
        path = paths.LogSigma() if self.name == "pfgm++" else GAUSSIAN_PATHS[self.name]
        return DenoisingFlow(path, Kernel(self.extra_dims or math.inf), self.objective, preconditioned(network))


def choose_method(name: str, extra_dims: float | None, objective: str | None, points: Tensor) -> Method:
    """Check a user's choices and fill in the rest. ``points`` is the data, in model units."""
    if name not in METHODS:
        raise SccnfError(f"unknown method `{name}`: use one of {', '.join(METHODS)}")
    if extra_dims is not None and name != "pfgm++":
        raise SccnfError(f"D can be chosen only for pfgm++, not for {name}")
    if objective is not None and name not in GAUSSIAN_PATHS:
        raise SccnfError(f"the objective can be chosen only for {', '.join(GAUSSIAN_PATHS)}, not for {name}")
    if name == "pfgm":
        # Below z = σ0 the perturbation stops narrowing, and the learned field pulls too hard. The published
        # 0.01 suits images, but left the components of a mixture of vectors a fifth too narrow.
        sigma = 0.01 if points.dim() > 2 else 0.001
        reach = Reach.by_rule_of_thumb(row_norm(points).mean().item(), points[0].numel(), sigma)
        # An eighth is the published ratio for CIFAR-10.
        return Method(name, 1.0, "force", reach.exponent, sigma, substitute_below=reach.z_max / 8)
    if name == "pfgm++":
        extra_dims = 128.0 if extra_dims is None else float(extra_dims)
        if not (0 < extra_dims <= 1e9 or extra_dims == math.inf):
            raise SccnfError(f"D must be above 0 and at most 1e9, or inf, not {extra_dims:g}")
        return Method(name, None if extra_dims == math.inf else extra_dims, "denoiser")
    if objective not in (None, "score", "flow"):
        raise SccnfError(f"unknown objective `{objective}`: use score or flow")
    return Method(name, None, objective or ("flow" if name == "linear" else "score"))
