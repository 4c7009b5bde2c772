"""Derive the coefficients of the native back end's elementary functions.

    python -m benchmarks.fit_coefficients > sccnf/backends/native/coefficients.py

Each is a polynomial or a ratio of two, fitted for relative error by least squares at Chebyshev points. A ratio is
fitted by the iteration of Sanathanan and Koerner (1963). The degree rises until the tolerance is met.
"""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from mpmath import mp

Real = Any
_POINTS = 90


@dataclass(frozen=True)
class Fit:
    """``function`` from ``low`` to ``high``, which may be infinite. ``degree`` is the first to try."""

    name: str
    meaning: str
    function: Callable[[Real], Real]
    low: float
    high: float
    degree: int
    is_ratio: bool = False
    tolerance: float = 4e-17

    def points(self) -> list[Real]:
        unit = [mp.sin(mp.pi * (k + 0.5) / (2 * _POINTS)) ** 2 for k in range(_POINTS)]
        if mp.isinf(self.high):
            return [self.low + 3 * u / (1 - u) for u in unit]
        if self.is_ratio:  # closer together at the lower end, which is nearer to the singularities
            unit = [u / (3 - 2 * u) for u in unit]
        return [self.low + (self.high - self.low) * u for u in unit]

    def solve(self) -> tuple[list[Real], list[Real], Real]:
        """The numerator and the denominator, lowest power first, and the largest relative error at the points."""
        xs = self.points()
        ys = [self.function(x) for x in xs]
        for degree in count(self.degree):
            lower_degree = 0
            if self.is_ratio:
                lower_degree = degree + int(mp.isinf(self.high))
            above, below = _least_squares(xs, ys, degree, lower_degree)
            error = max(abs(_at(above, x) / _at(below, x) / y - 1) for x, y in zip(xs, ys, strict=True))
            if error < self.tolerance:
                break
        return above, below, error


def _at(coefficients: Sequence[Real], x: Real) -> Real:
    return mp.polyval(coefficients[::-1], x)


def _least_squares(xs: list[Real], ys: list[Real], degree: int, lower_degree: int) -> tuple[list[Real], list[Real]]:
    below = [mp.one]
    for _ in range(4 if lower_degree else 1):
        weights = [1 / _at(below, x) for x in xs]
        columns = [[w * x**k / y for x, y, w in zip(xs, ys, weights, strict=True)] for k in range(degree + 1)]
        columns += [[-w * x**k for x, w in zip(xs, weights, strict=True)] for k in range(1, lower_degree + 1)]
        gram = mp.matrix([[mp.fdot(a, b) for b in columns] for a in columns])
        solution = list(mp.lu_solve(gram, mp.matrix([mp.fdot(a, weights) for a in columns])))
        above, below = solution[: degree + 1], [mp.one, *solution[degree + 1 :]]
    return above, below


def _of_square(function: Callable[[Real], Real]) -> Callable[[Real], Real]:
    return lambda z: function(mp.sqrt(z))


def _exp(r: Real) -> Real:
    return (mp.expm1(r) - r) / r**2


@_of_square
def _atanh(s: Real) -> Real:
    return 2 * (mp.atanh(s) - s) / s**3


@_of_square
def _atanh_beyond_cube(s: Real) -> Real:
    return 2 * (mp.atanh(s) - s - s**3 / 3) / s**5


def _quantile_centre(w: Real) -> Real:
    y = mp.sqrt(0.75 - w)
    return mp.erfinv(y) / y


def _quantile_tail(t: Real) -> Real:
    r = t + 1.5
    return mp.findroot(lambda x: mp.log(mp.erfc(x) / 2) + r * r, r, tol=1e-80)


def _stirling(x: Real) -> Real:
    return x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)


def _bessel_fits(order: int) -> list[Fit]:
    def near(x: Real) -> Real:
        return mp.besseli(order, x) / x**order

    def far(u: Real) -> Real:
        return mp.besseli(order, 1 / u) * mp.exp(-1 / u) / mp.sqrt(u)

    return [
        Fit(f"I{order}_NEAR", f"I{order}(x) / x^{order} in x²", _of_square(near), 0, 100, 14),
        Fit(f"I{order}_FAR", f"I{order}(x) exp(-x) √x in 1 / x", far, 0, 0.1, 14),
    ]


def _fits(digamma_root: Real) -> list[Fit]:
    sin = _of_square(lambda r: (mp.sin(r) - r) / r**3)
    cos = _of_square(lambda r: (mp.cos(r) - 1) / r**2)
    arctan = _of_square(lambda t: (mp.atan(t) - t) / t**3)
    digamma_far = _of_square(lambda u: (-mp.log(u) - u / 2 - mp.digamma(1 / u)) / u**2)
    return [
        Fit("EXP", "(exp(r) - 1 - r) / r²", _exp, -0.3466, 0.3466, 8, tolerance=3e-16),
        Fit("EXP_SINGLE", "The same, for floats", _exp, -0.3466, 0.3466, 3, tolerance=3e-7),
        Fit("LOG", "2 (atanh(s) - s) / s³ in s²", _atanh, 0, 0.02944, 5, tolerance=2e-15),
        Fit("LOG_SINGLE", "The same, for floats", _atanh, 0, 0.02944, 1, tolerance=1e-6),
        Fit("LOG_TO_TWO", "The same, up to s = 1/3", _atanh, 0, 0.11112, 8, tolerance=1e-15),
        Fit("LOG_EXTENDED", "2 (atanh(s) - s - s³/3) / s⁵ in s²", _atanh_beyond_cube, 0, 0.02944, 6, tolerance=6e-16),
        Fit("SIN", "(sin(r) - r) / r³ in r²", sin, 0, 0.62, 4, tolerance=2e-16),
        Fit("COS", "(cos(r) - 1) / r² in r²", cos, 0, 0.62, 5),
        Fit("ARCTAN", "(arctan(t) - t) / t³ in t²", arctan, 0, 0.1716, 9, tolerance=3e-16),
        Fit("ERF", "erf(x) / x in x²", _of_square(lambda x: mp.erf(x) / x), 0, 1, 10),
        Fit("ERFCX", "erfc(x) exp(x²)", lambda x: mp.erfc(x) * mp.exp(x * x), 0, mp.inf, 9, True),
        Fit("ERFINV_CENTRE", "erfinv(y) / y in 3/4 - y²", _quantile_centre, 0, 0.75, 7, True),
        Fit("ERFINV_TAIL", "erfinv(1 - 2 p) in √(-log p) - 3/2", _quantile_tail, 0, 26, 10, True),
        Fit("GAMMALN", "log Γ(1 + t) / (t (t - 1))", lambda t: mp.loggamma(1 + t) / (t * (t - 1)), 0, 7, 7, True),
        Fit(
            "STIRLING",
            "x times the error of Stirling's formula for log Γ(x), in 1 / x²",
            _of_square(lambda u: _stirling(1 / u)),
            0,
            1 / 64,
            4,
            tolerance=2e-14,
        ),
        Fit(
            "DIGAMMA", "ψ(1 + t) / (1 + t - root)", lambda t: mp.digamma(1 + t) / (1 + t - digamma_root), 0, 7, 6, True
        ),
        Fit("DIGAMMA_FAR", "x² (log x - 1 / (2 x) - ψ(x)) in 1 / x²", digamma_far, 0, 1 / 64, 4, tolerance=4e-14),
        Fit("TRIGAMMA", "x ψ′(x) in 1 / x", lambda u: mp.psi(1, 1 / u) / u, 0, 1, 7, True),
        *_bessel_fits(0),
        *_bessel_fits(1),
    ]


def _pieces(number: Real, how_many: int) -> list[float]:
    """Doubles that add up to the number."""
    pieces: list[float] = []
    for _ in range(how_many):
        pieces.append(float(number - mp.fsum(pieces)))
    return pieces


def _show(name: str, numbers: Sequence[Real]) -> None:
    text = ", ".join(repr(float(number)) for number in numbers)
    print(f"{name} = (", textwrap.indent(textwrap.fill(text + ",", 116), "    "), ")", sep="\n")


def main() -> None:
    mp.dps = 120
    print('"""Written by ``python -m benchmarks.fit_coefficients``. Polynomials start with their lowest power."""')
    print("\n# fmt: off")
    root = mp.findroot(mp.digamma, 1.46)
    for fit in _fits(root):
        above, below, error = fit.solve()
        print(f"# {fit.meaning}, from {fit.low:g} to {float(fit.high):g}. Relative error {float(error):.0e}.")
        _show(fit.name, above)
        if fit.is_ratio:
            _show(f"{fit.name}_BELOW", below)
    print("# Constants as sums of doubles.")
    _show("LOG_OF_2", _pieces(mp.log(2), 2))
    _show("LOG10_OF_E", _pieces(1 / mp.log(10), 2))
    _show("TWO_THIRDS", _pieces(mp.mpf(2) / 3, 2))
    _show("HALF_PI", _pieces(mp.pi / 2, 3))
    _show("DIGAMMA_ROOT_LESS_ONE", _pieces(root - 1, 2))
    print("# The digits of 2 / π in base 2⁵³.")
    with mp.workprec(1400):
        _show("TWO_OVER_PI", [int(mp.ldexp(2 / mp.pi, 53 * place)) % 2**53 for place in range(1, 23)])


if __name__ == "__main__":
    main()
