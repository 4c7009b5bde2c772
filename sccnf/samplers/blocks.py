"""Splitting a posterior into the blocks that its graph shows to be independent, and joining their answers.

Thirty independent problems with two modes each have a billion modes together, but only sixty apart.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sccnf.backends.instance import Instance
from sccnf.backends.target import Target
from sccnf.compiler.analysis.masks import Mask
from sccnf.compiler.frontend.program import Ints
from sccnf.compiler.ir import functions as fn
from sccnf.compiler.ir.arrays import Array, lift
from sccnf.compiler.ir.density import Density, Joint, batch_shape
from sccnf.samplers.importance import Sample
from sccnf.samplers.weights import Weights, equally_weighted


def independent_blocks(instance: Instance) -> list[Ints]:
    """The nodes of each connected part of the inverse graph. With discrete latents to sum out, there is one."""
    mask = instance.mask
    if instance.inverse.hidden or mask.listed_data is not None:
        return [np.arange(len(mask))]
    roots = np.arange(len(mask))
    for node, parents in enumerate(mask.parents):
        if parents:
            roots[node] = roots[parents[0]]
    order = np.argsort(roots, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(roots[order])) + 1)


def of_block(target: Target, number: int) -> Target:
    """The posterior of one block's nodes. The first block also has the factors that read no latent."""

    def restrict(instance: Instance) -> Instance:
        mask, nodes = instance.mask, independent_blocks(instance)[number].tolist()
        place = {node: k for k, node in enumerate(nodes)}
        parents = tuple(tuple(place[parent] for parent in mask.parents[node]) for node in nodes)
        own = Mask(mask.inverse, mask.latents[nodes], tuple(slice(k, k + 1) for k in range(len(nodes))), parents)
        block = Instance(own, instance.device, instance.backend)
        block.density = _BlockDensity(own, is_first=number == 0)
        return block

    instances = tuple(x.once(("block", number), lambda x=x: restrict(x)) for x in target.instances)  # type: ignore[misc]
    return replace(target, instances=instances).fork("block", number)


class _BlockDensity(Density):
    """Latents outside the mask already count as barren. This leaves out the observations that read them."""

    def __init__(self, mask: Mask, is_first: bool) -> None:
        super().__init__(mask)
        self._is_first = is_first

    def given_discrete(self, u: Array, data: Array, discrete: Array | None) -> Joint:
        joint, labelling, labels = super().given_discrete(u, data, discrete), self.labelling, self.labels_of(data)
        for site, term in joint.terms.items():
            if not site.is_data:
                continue
            flags = [
                self.mask.node_of[min(scope)] >= 0 if scope else self._is_first for scope in self.graph.scopes(site)
            ]
            by_factor = np.broadcast_to(flags, site.factors)
            inside = lift(by_factor)
            if labelling is not None and labels is not None and site in labelling.rows:
                inside = fn.choose(lift(by_factor[labelling.twins[site]]), labels[labelling.rows[site]])
            inside = inside.reshape(1, *batch_shape(site))
            joint.terms[site] = replace(
                term, log_prob=fn.where(inside, term.log_prob, 0), counted=term.counted & inside
            )
        return joint


def joined(target: Target, answers: Sequence[Sequence[Sample]], draws: int) -> Sample:
    """One sample of so many equally weighted ``draws``, from the samples that cover all data sets for each block."""
    sets = len(target)
    u, marginal_u, marginal_weights = target.keys.new_zeros(3, target.nodes, draws, sets)
    ess, k_hat = target.keys.new_full((sets,), draws), target.keys.new_full((sets,), -torch.inf)
    log_evidence, passed = torch.zeros_like(ess), torch.ones_like(ess, dtype=torch.bool)
    unsolved = ~passed
    for number, (nodes, samples) in enumerate(zip(independent_blocks(target.instance), answers, strict=True)):
        rows: Tensor = target.instance.tensor(nodes)[:, None]
        for sample in samples:
            own, weights = sample.sets, sample.weights
            stream, flatter = target[own].fork("joined", number), weights.normalised.sqrt()
            for joint, chances in ((u, weights.normalised), (marginal_u, flatter)):
                chosen = equally_weighted(stream, chances, draws)
                joint.transpose(1, 2)[rows, own] = sample.u.take_along_dim(chosen[None], 1).transpose(1, 2)
            left = flatter.gather(0, chosen)
            marginal_weights.transpose(1, 2)[rows, own] = (left / left.sum(0)).T
            ess[own], k_hat[own] = torch.minimum(ess[own], weights.ess), torch.maximum(k_hat[own], weights.k_hat)
            log_evidence[own] += weights.log_evidence
            passed[own] &= sample.passed
            unsolved[own] |= sample.unsolved
    weights = Weights(torch.full_like(u[0], 1 / draws), ess, k_hat, log_evidence)
    return Sample(target.everyone(), u, weights, passed, unsolved, (marginal_u, marginal_weights))
