"""Linear algebra on the last two axes, in two forms: as loops for native code, or as calls of torch's library.

A matrix without a factor or an inverse gives NaN.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from sccnf.compiler.frontend.program import Shape
from sccnf.compiler.ir import functions as fn
from sccnf.compiler.ir.arrays import Array, Const, Operand, Read, apply, zeros
from sccnf.compiler.ir.repeat import repeat

_ASYMMETRY = 1e-6  # of a correlation; more than rounding can explain


class TooLargeForLoops(Exception):
    """A library would do this product or factorisation faster than loops over index tables."""


class Algebra(ABC):
    """The leading axes of the operands broadcast."""

    @abstractmethod
    def matmul(self, left: Array, right: Array) -> Array: ...

    @abstractmethod
    def solve_lower(self, factor: Array, right: Array) -> Array:
        """X with L X = B. Only the lower triangle of L is read."""

    @abstractmethod
    def inv(self, matrix: Array) -> Array: ...

    @abstractmethod
    def det(self, matrix: Array) -> Array: ...

    @abstractmethod
    def expm(self, matrix: Array) -> Array: ...

    @abstractmethod
    def argsort(self, x: Array) -> Array:
        """The order of the last axis, with NaN last."""

    @abstractmethod
    def scan(self, function: Callable[[Array, Array], Array], x: Array) -> Array:
        """The running results of an associative function along the last axis."""

    @abstractmethod
    def _cholesky(self, matrix: Array) -> Array:
        """From the lower triangle. Where it is not positive definite, some diagonal entry is not positive."""

    def cholesky(self, matrix: Array) -> Array:
        """The lower factor; NaN throughout unless the matrix is symmetric and positive definite."""
        matrix = matrix.stored()
        if isinstance(matrix, Const) and (np.linalg.eigvalsh(np.nan_to_num(matrix.value)) > 0).all():
            factor: Array = Const(np.linalg.cholesky(np.nan_to_num(matrix.value)))
        else:
            factor = self._cholesky(matrix)
        spread = fn.sqrt(abs(diagonal(matrix)))
        is_skewed = abs(matrix - matrix.transposed()) > _ASYMMETRY * spread[..., None] * spread[..., None, :]
        exists = fn.all_of(diagonal(factor) > 0) & ~fn.any_of(is_skewed, (-2, -1))
        return fn.where(exists[..., None, None], factor, math.nan).stored()

    def sort(self, x: Array) -> Array:
        return fn.choose(x[..., None, :], self.argsort(x))


def diagonal(matrix: Array) -> Array:
    return matrix.rearranged(lambda x: x.diagonal(0, -2, -1))


def _batch(*matrices: Array) -> Shape:
    return np.broadcast_shapes(*(x.shape[:-2] for x in matrices))


@dataclass(frozen=True)
class Loops(Algebra):
    """Written out, for matrices so small that a library's overhead would be most of the cost.

    Attributes:
        most_products: The most multiplications in one operation, counted over its whole batch.
        free_side: Matrices with no longer side are written out however many there are.
    """

    most_products: int = 1 << 17
    free_side: int = 4

    def check_size(self, batch: Shape, *sides: int) -> None:
        """Refuse an operation that takes this many multiplications."""
        if math.prod((*batch, *sides)) > self.most_products and sorted(sides)[1] > self.free_side:
            raise TooLargeForLoops

    def matmul(self, left: Array, right: Array) -> Array:
        batch = _batch(left, right)
        self.check_size(batch, *left.shape[-2:], right.shape[-1])
        # With the summed axis first, consecutive products go to different cells and need not wait for each other.
        left, right = (x.broadcast_to(batch + x.shape[-2:]) for x in (left, right))
        return (left.moveaxis(-1, 0)[..., None] * right.moveaxis(-2, 0)[..., None, :]).sum(0)

    def solve_lower(self, factor: Array, right: Array) -> Array:
        batch, size = _batch(factor, right), factor.shape[-1]
        self.check_size(batch, size, size // 2, right.shape[-1])
        solution, taken = zeros(batch + right.shape[-2:]), zeros(batch + right.shape[-2:])
        rows, columns = np.tril_indices(size, -1)
        taken[..., rows, :].add(factor[..., rows, columns, None] * solution[..., columns, :])
        solution.add((right - taken) * (1 / diagonal(factor))[..., None])
        return solution

    def _cholesky(self, matrix: Array) -> Array:
        size = matrix.shape[-1]
        self.check_size(matrix.shape[:-2], size // 2, size // 3, size)
        factor, taken, own = zeros(matrix.shape), zeros(matrix.shape), np.arange(size)
        rows, columns, inner = np.nonzero((own[:, None, None] >= own[:, None]) & (own[:, None] > own))
        taken[..., rows, columns].add(factor[..., rows, inner] * factor[..., columns, inner])
        pivots = fn.sqrt(diagonal(matrix) - diagonal(taken)).stored()
        factor[..., own, own].add(pivots)
        rows, columns = np.tril_indices(size, -1)
        below = matrix[..., rows, columns] - taken[..., rows, columns]
        factor[..., rows, columns].add(below * (1 / pivots)[..., columns])
        return factor

    def inv(self, matrix: Array) -> Array:
        size = matrix.shape[-1]
        identity = Const(np.eye(size).reshape(*[1] * (matrix.ndim - 2), size, size))
        inverse, pivots = self._eliminate(fn.concatenate([matrix, identity]))
        return fn.where(fn.any_of(pivots.equals(0))[..., None, None], math.nan, inverse)

    def det(self, matrix: Array) -> Array:
        return fn.fold(Array.__mul__, self._eliminate(matrix)[1])

    def _eliminate(self, work: Array) -> tuple[Array, Array]:
        """Gauss-Jordan with partial pivoting. Returns the columns beside the square, and the signed pivots."""
        size, pivots = work.shape[-2], []
        self.check_size(work.shape[:-2], size, size, work.shape[-1])
        rows = Const(np.arange(size, dtype=float))
        for k in range(size):
            chosen = k + fn.argmax(abs(work[..., k:, 0]))
            is_chosen = rows.equals(chosen[..., None])[..., None]
            pivot_row = fn.where(is_chosen, work, 0).sum(-2)
            pivot = fn.where(fn.isfinite(chosen), pivot_row[..., 0], math.nan)
            pivots.append(fn.where(chosen.equals(k), pivot, -pivot))
            scaled = (pivot_row[..., 1:] / fn.where(pivot.equals(0), 1, pivot)[..., None])[..., None, :]
            work = fn.where(is_chosen, work[..., k : k + 1, :], work)
            work = fn.where(rows.equals(k)[:, None], scaled, work[..., 1:] - work[..., :1] * scaled)
        return work, fn.stack(pivots, -1)

    def expm(self, matrix: Array) -> Array:
        """Scaling and squaring. At a norm of 1/2, Taylor's series to the 15th power is exact to rounding."""
        norm = fn.stop_gradient(fn.amax(abs(matrix).sum()))
        halvings = fn.finite_or(fn.maximum(fn.ceil(apply("log2", norm)) + 1, 0), 0).stored()
        powers = [Const(np.eye(matrix.shape[-1])), (matrix * apply("exp2", -halvings)[..., None, None]).stored()]
        for _ in range(3):
            powers.append(self.matmul(powers[-1], powers[1]))
        series: Array | None = None
        for start in (12, 8, 4, 0):  # Paterson and Stockmeyer's scheme, four terms at a time
            terms = sum(powers[k] * (1 / math.factorial(start + k)) for k in range(1, 4))
            terms = powers[0] * (1 / math.factorial(start)) + terms
            series = terms if series is None else terms + self.matmul(series, powers[4])
        assert series is not None

        def square(state: Sequence[Array], _: Sequence[Array]) -> list[Operand]:
            return [state[0] - 1, self.matmul(state[1], state[1])]

        return repeat(square, [halvings, series], smooth=1, items=matrix.shape[:-2])[1]

    def argsort(self, x: Array) -> Array:
        """Odd-even transposition, which needs no index table of pairs and ends at once if the order is right."""
        size = x.shape[-1]

        def exchange(state: Sequence[Array], _: Sequence[Array]) -> list[Operand]:
            _going, keys, order = state
            for first in (0, 1):
                partner = np.arange(size)
                partner[first : size - 1 : 2] += 1
                partner[first + 1 :: 2] -= 1
                is_swapped = fn.where(partner > np.arange(size), keys > keys[partner], keys < keys[partner]).stored()
                keys, order = (fn.where(is_swapped, own[partner], own) for own in (keys, order))
            return [fn.any_of(keys[1:] < keys[:-1]), keys, order]

        keys = fn.where(fn.isnan(x), math.inf, x)
        state: list[Operand] = [
            fn.any_of(keys[..., 1:] < keys[..., :-1]),
            keys,
            np.broadcast_to(np.arange(size), x.shape),
        ]
        return repeat(exchange, state, items=x.shape[:-1])[2]

    def scan(self, function: Callable[[Array, Array], Array], x: Array) -> Array:
        return fn.scan(function, x)


@dataclass(eq=False)
class Call:
    """A library's function of matrices, for each item along the first axis of its arrays."""

    name: str
    operands: list[Read]
    result: Read

    def reads(self) -> list[Read]:
        return self.operands

    def targets(self) -> list[Read]:
        return [self.result]


@dataclass(frozen=True)
class Library(Algebra):
    """Calls that only the torch back end can make."""

    def _call(self, name: str, operands: Sequence[Array], shape: Shape) -> Array:
        batch = _batch(*operands)
        count = math.prod(batch)
        if not math.prod(batch + shape) or not all(x.size for x in operands):
            return Const(np.zeros(batch + shape))
        by_item = [x.as_read().broadcast_to(batch + x.shape[-2:]).reshape(count, *x.shape[-2:]) for x in operands]
        step = Call(name, [x.as_read() for x in by_item], zeros((count, *shape)))
        step.result.buffer.writers.append(step)
        return step.result.reshape(*batch, *shape)

    def matmul(self, left: Array, right: Array) -> Array:
        return self._call("matmul", [left, right], (left.shape[-2], right.shape[-1]))

    def solve_lower(self, factor: Array, right: Array) -> Array:
        return self._call("solve_lower", [factor, right], right.shape[-2:])

    def _cholesky(self, matrix: Array) -> Array:
        return self._call("cholesky", [matrix], matrix.shape[-2:])

    def inv(self, matrix: Array) -> Array:
        return self._call("inv", [matrix], matrix.shape[-2:])

    def det(self, matrix: Array) -> Array:
        return self._call("det", [matrix], (1, 1))[..., 0, 0]

    def expm(self, matrix: Array) -> Array:
        return self._call("expm", [matrix], matrix.shape[-2:])

    def argsort(self, x: Array) -> Array:
        return self._call("argsort", [fn.stop_gradient(x)[..., None, :]], (1, x.shape[-1]))[..., 0, :]

    def scan(self, function: Callable[[Array, Array], Array], x: Array) -> Array:
        """In steps that double, so that a long axis takes few operations."""
        step = 1
        while step < x.shape[-1]:
            x = fn.concatenate([x[..., :step], function(x[..., :-step], x[..., step:])])
            step *= 2
        return x
