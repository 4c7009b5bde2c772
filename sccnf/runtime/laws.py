"""From a distribution and its computed parameters to a kernel."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from sccnf.compiler.frontend.families import FAMILIES, WEIGHTS
from sccnf.compiler.frontend.program import Constant, Distribution, Expr
from sccnf.runtime import continuous, discrete, multivariate, wrappers
from sccnf.runtime.kernel import KERNELS, Kernel
from sccnf.runtime.supports import Region

__all__ = ["bind", "continuous", "discrete", "multivariate", "wrappers"]  # importing a kernel registers it

_HARMLESS = 1.0  # lies in the domain of every parameter


def bind(
    distribution: Distribution, values: Mapping[Expr, Tensor], for_sampling: bool = False
) -> tuple[Kernel, Tensor | None]:
    """The kernel, and which of its draws have a parameter out of range; ``None`` if none can have.

    A sampler may raise or never return on such a parameter, so ``for_sampling`` replaces it. A density
    needs no check on a parameter that only has to be finite: it is then not finite either.
    """
    batch_axes = 1 + len(distribution.batch)
    base, invalid = bind(distribution.base, values, for_sampling) if distribution.base else (None, None)
    faults = [] if invalid is None else [invalid]
    parameters = {name: values[expr] for name, expr in distribution.arguments.items()}
    domains = FAMILIES[distribution.name].parameters if distribution.name in FAMILIES else {"weights": WEIGHTS}
    for name, expr in distribution.arguments.items():
        domain = domains.get(name)
        if domain and not isinstance(expr, Constant) and (for_sampling or domain.description != "finite"):
            faults.append(~domain.contains(parameters[name]))
            if for_sampling and domain.axes < 2:
                parameters[name] = parameters[name].masked_fill(faults[-1], _HARMLESS)
    if distribution.name == "Uniform" and not all(
        isinstance(expr, Constant) for expr in distribution.arguments.values()
    ):
        faults.append(parameters["low"] >= parameters["high"])

    invalid = None
    for fault in faults:
        fault = fault.flatten(batch_axes, -3).any(-3) if fault.ndim > batch_axes + 2 else fault
        invalid = fault if invalid is None else invalid | fault
    return KERNELS[distribution.name](
        parameters, Region.of(distribution.support, values), len(distribution.event), base
    ), invalid


def undefined_where(invalid: Tensor | None, x: Tensor) -> Tensor:
    """Set to NaN the values, coordinates or densities of the draws that are ``invalid``."""
    if invalid is None or (invalid.is_cpu and not invalid.any()):
        return x
    invalid = invalid.reshape(*invalid.shape[:-2], *[1] * (x.ndim - invalid.ndim), *invalid.shape[-2:])
    return torch.where(invalid, math.nan, x)
