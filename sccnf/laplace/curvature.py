"""A model's curvature on tensors: the sparse Gaussians that it gives, and what follows from them."""

from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from sccnf.backends.instance import Instance
from sccnf.compiler.analysis.masks import Mask
from sccnf.compiler.ir import sparse
from sccnf.compiler.ir.arrays import zeros
from sccnf.compiler.ir.density import Density
from sccnf.compiler.ir.information import Information
from sccnf.compiler.ir.lowering import Numerics
from sccnf.compiler.ir.matrices import Library
from sccnf.compiler.ir.queries import Arrays


@dataclass(frozen=True)
class Factor:
    """A Gaussian as each node's variance given its parents, (nodes, sets), and the slopes of its mean on them."""

    variances: Tensor
    slopes: Tensor


_INFORMATION = WeakKeyDictionary[Mask, dict[bool, Information]]()
_SUMS_FOR_A_NODE = 8  # with fewer independent ones, the outer product of their scores is a poor estimate


def information_of(density: Density, for_search: bool = False) -> Information:
    """Made once for each shape signature. A guide's start must stay as it was trained, but a search takes the best."""
    enumeration, made = density.enumeration, _INFORMATION.setdefault(density.mask, {})
    by_states = for_search and enumeration is not None and enumeration.trees < _SUMS_FOR_A_NODE * len(density.mask)
    if by_states not in made:
        made[by_states] = Information(density, by_states)
    return made[by_states]


def sparsity_of(instance: Instance) -> sparse.Sparsity:
    """That of the model's curvature, or a diagonal if its cliques are too large to have one."""
    if Curvature.is_affordable(instance):
        return information_of(instance.density).sparsity
    return instance.once("diagonal", lambda: sparse.Sparsity(((),) * len(instance.mask)))


class Curvature:
    """Use ``of``, which makes one for each instance.

    Attributes:
        parents: Each node's parents in the factor, padded with the number of nodes.
        levels: Consecutive nodes that read only earlier levels. ``parents_by_level`` has theirs.
    """

    def __init__(self, instance: Instance) -> None:
        self.instance, self.information = instance, information_of(instance.density)
        self.sparsity, mask = self.information.sparsity, instance.mask
        self.levels = mask.levels if mask.listed_data is None else tuple(slice(k, k + 1) for k in range(len(mask)))
        self.parents = instance.tensor(self.sparsity.parents)
        counts = (self.sparsity.parents < len(mask)).sum(1)
        self.parents_by_level = [self.parents[nodes, : counts[nodes].max()] for nodes in self.levels]

    @staticmethod
    def of(instance: Instance) -> "Curvature":
        return instance.once(Curvature, lambda: Curvature(instance))

    @staticmethod
    def is_affordable(instance: Instance) -> bool:
        return instance.once("has curvature", lambda: Information.is_affordable(instance.density))

    @cached_property
    def has_scales(self) -> bool:
        """Whether the scale of some latent's prior is itself latent, as in a funnel."""
        density, nodes = self.instance.density.using(Numerics(Library())), (self.sparsity.size,)
        if not any(self.instance.graph.parents[latent] for latent in self.instance.inverse.continuous):
            return False
        return bool(self.information.at(density, zeros(nodes), zeros((density.data_size,)), zeros(nodes)).spreads)

    def marginal_variances(self, factor: Factor) -> Tensor:
        """Shaped (nodes, sets)."""
        fixed = {"variances": factor.variances, "slopes": factor.slopes}
        return self.instance.run(_marginal_variances, {}, fixed, self.sparsity)["variances"][:, 0]

    def propagate(self, factor: Factor, innovations: Tensor) -> Tensor:
        """Add to each node what its parents pass on to it. Shapes are (nodes, draws, sets)."""
        return self.instance.run(_propagate, {"x": innovations}, {"slopes": factor.slopes}, self.sparsity)["x"]

    def axes(self, factor: Factor) -> Tensor:
        """The columns of a root of the covariance, shaped (nodes, nodes, sets)."""
        identity = torch.eye(self.sparsity.size, dtype=torch.float64, device=factor.variances.device)
        return self.propagate(factor, identity[..., None] * factor.variances.sqrt()[:, None])


def _marginal_variances(_: Density, given: Arrays, sparsity: sparse.Sparsity) -> Arrays:
    covariance = sparsity.covariance(sparse.Factor(given["variances"], given["slopes"]))
    return {"variances": sparsity.rows(covariance)[:, 0]}


def _propagate(_: Density, given: Arrays, sparsity: sparse.Sparsity) -> Arrays:
    return {"x": sparsity.propagate(sparse.Factor(zeros(given["x"].shape), given["slopes"]), given["x"])}
