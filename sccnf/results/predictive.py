"""Posterior predictive draws: each data set's observations simulated again, from its inputs and its kept draws."""

import numpy as np
import torch

from sccnf.backends.batching import sets_at_once, slices
from sccnf.backends.instance import Instance
from sccnf.backends.target import Target
from sccnf.data.binding import Group
from sccnf.data.simulation import simulate_given
from sccnf.files.table import Array
from sccnf.results.answers import Answers


def add_data(answers: Answers, instance: Instance, group: Group) -> None:
    data, numbering = group.data.cpu().numpy(), instance.graph.data
    for name, kept in answers.data.items():
        variable = instance.program.variables[name]
        flat = np.full((len(group.rows), variable.size), np.nan)
        for site in (site for site in numbering.sites if site.name == name):
            flat[:, site.target.positions().ravel()] = data[numbering.slices[site]].T
        if flat.size:
            places = answers.shapes.places(name, variable.shape, group.labels)
            kept[np.ix_(group.rows, *places)] = flat.reshape(-1, *variable.shape)


def add_predictive(answers: Answers, target: Target, group: Group) -> None:
    """Blank observations are predicted too. A recursion reads its own predictions, not the data."""
    instance = target.instance
    answered = np.flatnonzero(np.isin(answers.text["verdict"][group.rows], ["ok", "unchecked"]))
    if not len(answered):
        return
    draws, variables, device = answers.kept_draws, instance.program.variables, group.data.device
    most = sets_at_once(4 * draws * sum(variable.size for variable in variables.values()), device)
    names = {site.name for site in instance.sites if site.role == "latent"}

    def index(rows: Array, name: str) -> tuple[Array, ...]:
        return np.ix_(rows, np.arange(draws), *answers.shapes.places(name, variables[name].shape, group.labels))

    for part in slices(len(answered), most):
        rows, data = group.rows[answered[part]], group.data[:, answered[part]]
        latents = {x: torch.tensor(answers.draws[x][index(rows, x)], device=device).flatten(0, 1) for x in names}
        seeds = target[torch.as_tensor(answered[part], device=device)].fork("predictive").uniforms(1, draws)[0]
        values = simulate_given(instance, data, latents, draws, seeds.T.reshape(1, -1)).values
        for name in (name for name in answers.predictive if variables[name].size):
            answers.predictive[name][index(rows, name)] = values[name].unflatten(0, (-1, draws)).cpu().numpy()
