"""Paths x = α(t) y + σ(t) n from data to noise."""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Coefficients(NamedTuple):
    """α and σ, and their derivatives in t."""

    alpha: Tensor
    sigma: Tensor
    alpha_rate: Tensor
    sigma_rate: Tensor


class Path(Protocol):
    """Time runs from ``start``, at the data, to ``end``, where x is taken to be noise of ``prior_scale``."""

    start: float
    end: float = 1.0
    prior_scale: float = 1.0

    def at(self, t: Tensor) -> Coefficients: ...

    def time_of(self, level: Tensor) -> Tensor:
        """The t at which σ/α is ``level``."""

    def training_times(self, like: Tensor) -> Tensor:
        return torch.empty_like(like).uniform_(1e-5, 1)


class LogSigma(Path):
    """σ = exp(t): the path of EDM (Karras et al. 2022) and PFGM++ (Xu et al. 2023)."""

    start, end, prior_scale = math.log(0.002), math.log(80), 80.0

    def at(self, t: Tensor) -> Coefficients:
        return Coefficients(torch.ones_like(t), t.exp(), torch.zeros_like(t), t.exp())

    def time_of(self, level: Tensor) -> Tensor:
        return level.log()

    def training_times(self, like: Tensor) -> Tensor:
        return torch.empty_like(like).normal_(-1.2, 1.2)


class VarianceExploding(Path):
    """σ = 0.01 · 5000^t (Song et al. 2021, as are the next two)."""

    start, prior_scale = 1e-5, 50.0
    _LEAST, _GROWTH = 0.01, math.log(5000)

    def at(self, t: Tensor) -> Coefficients:
        sigma = self._LEAST * (self._GROWTH * t).exp()
        return Coefficients(torch.ones_like(t), sigma, torch.zeros_like(t), self._GROWTH * sigma)

    def time_of(self, level: Tensor) -> Tensor:
        return (level / self._LEAST).log() / self._GROWTH


class VariancePreserving(Path):
    """α = exp(-B/2) and σ² = 1 - α², where B is the integral of β = 0.1 + 19.9 t."""

    start = 1e-3

    def at(self, t: Tensor) -> Coefficients:
        beta, alpha, lost = _decay(t)
        sigma = lost.sqrt()
        return Coefficients(alpha, sigma, -beta * alpha / 2, beta * alpha**2 / (2 * sigma))

    def time_of(self, level: Tensor) -> Tensor:
        return _time_of_integral(level.square().log1p())


class SubVariancePreserving(Path):
    """The same α, with σ = 1 - α²."""

    start = 1e-3

    def at(self, t: Tensor) -> Coefficients:
        beta, alpha, lost = _decay(t)
        return Coefficients(alpha, lost, -beta * alpha / 2, beta * alpha**2)

    def time_of(self, level: Tensor) -> Tensor:
        return _time_of_integral(2 * (level / 2).asinh())


class Linear(Path):
    """α = 1 - t and σ = t (Lipman et al. 2023)."""

    start = 0.0

    def at(self, t: Tensor) -> Coefficients:
        return Coefficients(1 - t, t, -torch.ones_like(t), torch.ones_like(t))

    def time_of(self, level: Tensor) -> Tensor:
        return level / (1 + level)


_BETA_START, _BETA_SLOPE = 0.1, 19.9


def _decay(t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """β, α and 1 - α²."""
    integral = _BETA_START * t + _BETA_SLOPE / 2 * t**2
    return _BETA_START + _BETA_SLOPE * t, (-integral / 2).exp(), -(-integral).expm1()


def _time_of_integral(integral: Tensor) -> Tensor:
    """The root of B(t) = ``integral``, in the form that does not cancel near 0."""
    return 2 * integral / (_BETA_START + (_BETA_START**2 + 2 * _BETA_SLOPE * integral).sqrt())
