"""Finding the times at which the right-hand side of an ODE jumps. A solver would step over a short dose."""

from enum import IntEnum

from sccnf.compiler.errors import CompileError, Span
from sccnf.compiler.frontend.program import Apply, Assign, Body, Constant, Derivative, Elements, Expr, Variable

_COMPARISONS = ("less", "less_equal", "greater", "greater_equal")
_OTHER_JUMPS = ("equal", "not_equal", "floor", "ceil", "round", "mod", "sign")


class _Reads(IntEnum):
    NEITHER = 0
    TIME_LINEARLY = 1
    TIME = 2
    STATE = 3  # a jump in the state has lasting effects, which error control sees


def with_switches(body: Body, result: Expr, span: Span) -> Derivative:
    """An ODE's right-hand side, with the comparisons in it that are linear in time and so mark its jumps."""
    time, state = (site.target.variable for site in body.sites[:2])
    of_variable: dict[Variable, _Reads] = {time: _Reads.TIME_LINEARLY, state: _Reads.STATE}
    switches: dict[Apply, None] = {}

    def reads(expr: Expr) -> _Reads:
        if isinstance(expr, Constant):
            return _Reads.NEITHER
        if isinstance(expr, Elements):
            return of_variable.get(expr.variable, _Reads.NEITHER)
        parts = [reads(operand) for operand in expr.operands]
        if not isinstance(expr, Apply) or max(parts) in (_Reads.NEITHER, _Reads.STATE):
            return max(parts)
        if expr.function in _COMPARISONS and max(parts) == _Reads.TIME_LINEARLY:
            switches[expr] = None
        elif expr.function in _COMPARISONS + _OTHER_JUMPS:
            raise CompileError(
                "the function of this `ode` jumps at times that cannot be worked out",
                span,
                "compare t with the times themselves, as in `rate * sum(starts < t < starts + length)`",
            )
        is_scaled = (expr.function == "multiply" and not min(parts)) or (expr.function == "divide" and not parts[1])
        return max(parts) if is_scaled or expr.function in ("add", "subtract", "negative") else _Reads.TIME

    for statement in body.statements:
        if isinstance(statement, Assign):
            variable = statement.target.variable
            of_variable[variable] = max(reads(statement.value), of_variable.get(variable, _Reads.NEITHER))
    reads(result)
    return Derivative(body, result, tuple((switch.operands[0], switch.operands[1]) for switch in switches))
