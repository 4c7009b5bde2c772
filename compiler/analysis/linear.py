"""The latents that enter a model linearly once the others are given, as amplitudes and baselines do.

Their conditional posterior has one mode and is nearly Gaussian, however wild the joint posterior is. So they can be
solved for, as in separable least squares (Golub and Pereyra 1973).
"""

from sccnf.compiler.frontend.program import Assign, Constant, Distribution, Elements, Expr, Program, Take, Variable

_NONLINEAR = 2  # stands for every degree above 1
_SUMS = ("add", "subtract", "negative", "sum", "mean", "cumsum")
_LOCATIONS = ("loc", "logits")


def linear_latents(program: Program) -> set[Variable]:
    """Continuous latents that only locations read, and those as affine functions of all of them together.

    Of two factors of a product only one can be chosen. The larger array is preferred, and then the later one.
    """
    latents = [site for site in program.body.sites if site.role == "latent"]
    unsuited = {x.target.variable for x in program.body.sites if x.role != "latent" or x.is_discrete}
    chosen: set[Variable] = set()
    for variable in sorted(dict.fromkeys(x.target.variable for x in reversed(latents)), key=lambda x: -x.size):
        if variable not in unsuited and _Degrees(program, chosen | {variable}).is_linear():
            chosen.add(variable)
    return chosen


class _Degrees:
    """The polynomial degree of each expression in some variables."""

    def __init__(self, program: Program, variables: set[Variable]) -> None:
        self._body, self._of_variables = program.body, dict.fromkeys(variables, 1)
        self._known: dict[Expr, int] = {}
        while self._raise_degrees():  # a recursion reads what a later statement writes
            self._known.clear()

    def is_linear(self) -> bool:
        return all(self._reads_linearly(x.distribution) for x in self._body.sites if x.distribution is not None)

    def _raise_degrees(self) -> bool:
        before = dict(self._of_variables)
        for statement in self._body.statements:
            if isinstance(statement, Assign):
                variable = statement.target.variable
                self._of_variables[variable] = max(self._of_variables.get(variable, 0), self._of(statement.value))
        return before != self._of_variables

    def _reads_linearly(self, distribution: Distribution) -> bool:
        if distribution.name == "Mixture":  # its components' locations can swap
            return not any(map(self._of, distribution.operands()))
        return (
            all(self._of(x) <= (name in _LOCATIONS) for name, x in distribution.arguments.items())
            and not any(map(self._of, distribution.bounds()))
            and (distribution.base is None or self._reads_linearly(distribution.base))
        )

    def _of(self, expr: Expr) -> int:
        if isinstance(expr, Constant):
            return 0
        if isinstance(expr, Elements):
            return self._of_variables.get(expr.variable, 0)
        if expr not in self._known:
            function = "add" if isinstance(expr, Take) else expr.function
            self._known[expr] = min(_NONLINEAR, _degree(function, [self._of(x) for x in expr.operands]))
        return self._known[expr]


def _degree(function: str, operands: list[int]) -> int:
    if function in _SUMS:
        return max(operands)
    if function in ("multiply", "matmul"):
        return sum(operands)
    if function in ("divide", "choose") and not operands[1]:
        return operands[0]
    if function == "where" and not operands[0]:
        return max(operands)
    return _NONLINEAR if any(operands) else 0
