"""The stages that use nested proposals. Each yields its answers, and returns the ``sets`` that have none."""

import math
from collections.abc import Generator, Iterator

import torch
from torch import Tensor

from sccnf.backends.instance import Instance
from sccnf.backends.target import Target
from sccnf.laplace.components import MODE, Gaussians, Landmarks
from sccnf.laplace.conditional import Conditional, marginal_sds
from sccnf.laplace.roles import above_the_groups, has_linear_groups, has_plate, is_separable, nonlinear_globals
from sccnf.laplace.search import Survey
from sccnf.laplace.tabulated import Tabulated
from sccnf.samplers import mixture
from sccnf.samplers.adaptation import adapt, pilot_draws
from sccnf.samplers.importance import batch_size, first_draws
from sccnf.samplers.nested import NestedLaplace, nested_mixture
from sccnf.samplers.outcomes import Outcome, attempt
from sccnf.samplers.settings import Settings

_ADAPTATIONS, _HIGH_EFFORT = 4, 16  # a second, larger try is still far cheaper and safer than SMC
_MOST_EFFORT = 1024  # times the nodes. What fails a large model is the error of its many Gaussians
_LANDMARKS = 128  # times the effort, for the part of a mixture that is not nested
_TABLES = 8  # times the memory of the draws
_FEWEST_SLOTS = 64  # of a table of landmarks, so that few data sets do not fall into many batches


def by_nested_laplace(
    target: Target, found: Survey, sets: Tensor, settings: Settings
) -> Generator[Outcome, None, Tensor]:
    """For a model with a plate of latents. Where one Gaussian for the globals fails, a mixture is tried."""
    if not settings.nested_budget or not is_separable(target.instance) or not has_plate(target.instance):
        return sets
    failed = [sets[:0]]
    for own, mode, _ in _batches(target, found, sets, settings, first_draws(settings.ess)):
        conditional = Conditional(nonlinear_globals(target.instance), mode.centre[:, 0], found.spread[:, own])
        proposal = NestedLaplace.fitted(target[own].fork("nested"), conditional, mode)
        failed.append((yield from attempt(proposal, found, own, settings, settings.nested_budget, "adapted")))
    return (yield from by_nested_mixtures(target, found, _and_unsearched(failed, found, sets), settings))


def by_nested_mixtures(
    target: Target, found: Survey, sets: Tensor, settings: Settings
) -> Generator[Outcome, None, Tensor]:
    """With an adapted mixture for the nonlinear globals alone."""
    if not settings.nested_budget:
        return sets
    for kind, held, effort in _plans(target.instance):
        failed, budget = [sets[:0]], settings.nested_budget * math.isqrt(effort)
        draws = effort * pilot_draws(0) * (_TABLES if kind is Tabulated else 1)
        for own, mode, local in _batches(target, found, sets, settings, draws):
            stream = target[own].fork("nested mixture", held, effort)
            conditional = kind(held, mode.centre[:, 0], found.spread[:, own])
            sd = marginal_sds(stream, mode).minimum(conditional.spread[:, None] / 2)
            first = nested_mixture(stream, conditional, local, found.centre[:, own], effort * _LANDMARKS)
            for places, fitted in adapt(first, mixture.around(stream, mode.centre, sd), _ADAPTATIONS, effort):
                failed.append((yield from attempt(fitted, found, own[places], settings, budget, "adapted", True)))
        sets = _and_unsearched(failed, found, sets)
    return sets


def _plans(instance: Instance) -> list[tuple[type[Conditional], tuple[int, ...], int]]:
    """The coordinates, the held nodes and the effort of each try. Tables cost more, and fit any group's shape."""
    above, plans = above_the_groups(instance), list[tuple[type[Conditional], tuple[int, ...], int]]()
    if is_separable(instance) and (not above or has_linear_groups(instance)):
        plans.append((Conditional, nonlinear_globals(instance), 1))
    if above:
        plans.append((Tabulated, above, 1))
    if plans and _HIGH_EFFORT * len(instance.mask) <= _MOST_EFFORT:
        plans.append((*plans[-1][:2], _HIGH_EFFORT // 4 if above else _HIGH_EFFORT))
    return plans


def _batches(
    target: Target, found: Survey, sets: Tensor, settings: Settings, draws: int
) -> Iterator[tuple[Tensor, Gaussians, Landmarks]]:
    """Some data sets that have landmarks, with their heaviest modes and a table of the landmarks."""
    searched = sets[torch.isin(sets, found.landmarks.owner)]
    if not len(searched):
        return
    for batch in searched.split(batch_size(target, draws)):
        landmarks = found[batch].landmarks
        landmarks = landmarks[~landmarks.is_held_out | (landmarks.traced != MODE)]
        numbers = 4 * landmarks.slopes.shape[:2].numel() + 4 * target.nodes
        tables = landmarks.tables(len(batch), landmarks.log_mass, settings.most_components, numbers, _FEWEST_SLOTS)
        for places, table in tables:
            own, local = batch[places], landmarks.at(table)
            yield own, mixture.heaviest(target[own], local, found.centre[:, own], found.spread[:, own]), local


def _and_unsearched(failed: list[Tensor], found: Survey, sets: Tensor) -> Tensor:
    return torch.cat([*failed, sets[~torch.isin(sets, found.landmarks.owner)]]).sort().values
