"""The formulas of each distribution, written once for every back end."""

from collections.abc import Callable

from sccnf.compiler.frontend.families import FAMILIES, REAL, WEIGHTS
from sccnf.compiler.frontend.program import Distribution, Expr, Support
from sccnf.compiler.ir import functions as fn
from sccnf.compiler.ir.arrays import Array, lift
from sccnf.compiler.ir.constraints import Constraint
from sccnf.compiler.ir.distributions import continuous, discrete, multivariate, wrappers
from sccnf.compiler.ir.distributions.base import Formulas
from sccnf.compiler.ir.matrices import Algebra

FORMULAS: dict[str, type[Formulas]] = {
    name: member
    for module in (continuous, discrete, multivariate, wrappers)
    for name, member in vars(module).items()
    if isinstance(member, type) and member.__module__ == module.__name__ and not name.startswith("_")
}
_HARMLESS = 1.0  # lies in the domain of every parameter


def constraint_of(support: Support, value_of: Callable[[Expr], Array], algebra: Algebra) -> Constraint:
    low, high = (None if end is None else value_of(end) for end in (support.low, support.high))
    return Constraint(algebra, support.kind, low, high)


def bind(
    distribution: Distribution, value_of: Callable[[Expr], Array], algebra: Algebra, for_sampling: bool = False
) -> tuple[Formulas, Array]:
    """The formulas with their parameters, and for each independent draw whether a parameter is out of range.

    A sampler might never end on such a parameter, so ``for_sampling`` replaces it. A density needs no check on
    a parameter that only has to be finite: it is then not finite either.
    """
    base, faults = None, []
    if distribution.base is not None:
        base, invalid = bind(distribution.base, value_of, algebra, for_sampling)
        faults.append((invalid, len(distribution.base.batch) - len(distribution.batch)))
    parameters = {name: value_of(expr) for name, expr in distribution.arguments.items()}
    domains = FAMILIES[distribution.name].parameters if distribution.name in FAMILIES else {"weights": WEIGHTS}
    if distribution.name == "Uniform":
        faults.append((parameters["low"] >= parameters["high"], 0))
    for name, value in parameters.items():
        domain = domains.get(name)
        if domain is not None and (for_sampling or domain.contains is not REAL.contains):
            is_outside = ~domain.contains(value)
            faults.append((is_outside, domain.axes))
            if for_sampling and domain.axes < 2:
                parameters[name] = fn.where(is_outside, _HARMLESS, value).stored()

    invalid = lift(0)
    for fault, axes in faults:
        invalid = invalid | (fn.any_of(fault, tuple(range(-axes, 0))) if axes and fault.ndim else fault)
    constraint = constraint_of(distribution.support, value_of, algebra)
    return FORMULAS[distribution.name](parameters, constraint, len(distribution.event), base), invalid
