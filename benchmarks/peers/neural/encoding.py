"""Latents and data as the neural peers get them: unconstrained, transformed and standardised."""

from typing import Any

import numpy as np
import torch

from benchmarks.common import Arrays
from benchmarks.peers.neural.problems import Problem


class Encoding:
    """Shapes, means and spreads are those of the training simulations."""

    def __init__(self, problem: Problem, simulations: Arrays) -> None:
        self._problem, self._data_names = problem, problem.compile().data_names
        self._shapes = {name: simulations[name].shape[1:] for name in problem.latents}
        u = self._unscaled(simulations)[0]
        self._centre, self._scale = u.mean(0), u.std(0)
        features = self._features(simulations)
        features = features.reshape(-1, features.shape[-1])
        self._mean, spread = np.nanmean(features, 0), np.nanstd(features, 0)
        self._spread = np.where(spread > 0, spread, 1)

    def conditions(self, values: Arrays) -> Any:
        """Shaped (data sets, features), or for a set (data sets, rows, features) with rows of NaN as padding."""
        scaled = ((self._features(values) - self._mean) / self._spread).astype(np.float32)
        return scaled if self._problem.is_set else np.nan_to_num(scaled)

    def unconstrain(self, values: Arrays) -> tuple[Any, Any]:
        """The coordinates u, shaped (data sets, coordinates), and log |d latents / du|."""
        u, log_jacobian = self._unscaled(values)
        return ((u - self._centre) / self._scale).astype(np.float32), log_jacobian + np.log(self._scale).sum()

    def constrain(self, u: Any) -> Arrays:
        latents: Arrays = {}
        parts = torch.tensor(self._centre + self._scale * u).split([int(np.prod(x)) for x in self._shapes.values()], 1)
        for (name, bijection), part in zip(self._problem.latents.items(), parts, strict=True):
            latents[name] = bijection(part.reshape(-1, *self._shapes[name]))
        return {name: x.numpy() for name, x in latents.items()}

    def _unscaled(self, values: Arrays) -> tuple[Any, Any]:
        latents = {name: torch.as_tensor(values[name]) for name in self._shapes}
        coordinates, stretches = [], []
        for name, bijection in self._problem.latents.items():
            u = bijection.inv(latents[name])
            coordinates.append(u.reshape(len(u), -1))
            stretches.append(bijection.log_abs_det_jacobian(u, latents[name]).reshape(len(u), -1))
        return torch.cat(coordinates, 1).numpy(), torch.cat(stretches, 1).sum(1).numpy()

    def _features(self, values: Arrays) -> Any:
        arrays = self._problem.features(**{name: values[name] for name in self._data_names})
        columns = [np.reshape(x, (len(x), -1)).astype(float) for x in arrays]
        if not self._problem.is_set:
            return np.concatenate(columns, 1)
        rows = np.stack(np.broadcast_arrays(*columns), -1)
        return np.where(np.isnan(rows).any(-1, keepdims=True), np.nan, rows)
