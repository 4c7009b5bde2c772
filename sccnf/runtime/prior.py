"""The latents given the data that their priors read: draws, and the non-centred parameterisation."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from sccnf.backends.instance import Instance, draw_site
from sccnf.compiler.analysis.graph import bounds_of_latent
from sccnf.compiler.analysis.tape import Realise
from sccnf.compiler.frontend.program import Expr, Site
from sccnf.runtime.laws import bind
from sccnf.runtime.machine import join

Choose = Callable[[Realise, Sequence[Tensor]], tuple[Tensor, Tensor]]


def _run(instance: Instance, data: Tensor, choose: Choose) -> Tensor:
    """Set each latent in turn by ``choose``, which gives its coordinates and value. Returns the nodes."""
    latents = instance.graph.latents

    def needs(site: Site) -> tuple[Expr, ...]:
        return () if site.is_data else site.operands()

    tape = instance.store.once("prior", lambda: instance.record(needs, [site.target for site in latents.sites]))
    filled, pieces, steps = data.nan_to_num(1.0)[:, None], [], []

    def realise(step: Realise, operands: Sequence[Tensor]) -> Tensor:
        if step.site.is_data:
            return instance.in_passes(instance.part(filled, step.site), step)
        u, value = choose(step, operands)
        pieces.append(u)
        steps.append(step)
        return value

    instance.run(tape, realise)

    def places() -> Tensor:
        by_pass = [(latents.of(step.site).reshape(step.site.shape[0], -1), step.passes) for step in steps]
        order = np.concatenate([(own if passes is None else own[passes]).ravel() for own, passes in by_pass])
        return instance.store.tensor(np.argsort(order)[instance.mask.latents])

    return join(pieces)[instance.store.once("prior places", places)]


def draw_prior(instance: Instance, data: Tensor, draws: int) -> Tensor:
    def choose(step: Realise, operands: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        u, value = draw_site(
            step.site, instance.distributions[step.site], operands, (*step.shape, draws, data.shape[1])
        )
        assert u is not None
        return u, value

    return _run(instance, data, choose)


def is_hierarchical(instance: Instance) -> bool:
    """Whether non-centring is possible and changes anything."""
    return not instance.inverse.hidden and any(instance.graph.parents[k] for k in instance.inverse.continuous)


def centre(instance: Instance, innovations: Tensor, data: Tensor) -> Tensor:
    """Each node from its distance to its prior's location, in units of its prior's scale."""
    given = instance.coordinates(innovations)

    def choose(step: Realise, operands: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        distribution = instance.distributions[step.site]
        kernel, _ = bind(distribution, dict(zip(distribution.operands(), operands, strict=True)))
        u = kernel.colour(instance.in_passes(instance.part(given, step.site), step))
        return u, kernel.region.constrain(u)

    return _run(instance, data, choose)


def uncentre(instance: Instance, u: Tensor, data: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse of ``centre``, and log |d u / d innovations|."""
    sites = instance.graph.latents.sites
    outputs = [x for site in sites for x in site.operands()]
    tape = instance.store.once("uncentre", lambda: instance.record(bounds_of_latent, outputs))
    given = instance.coordinates(u)
    values, _ = instance.run_given(tape, given, data)
    innovations, log_scales = [], []
    for site in sites:
        whitened, log_scale = bind(instance.distributions[site], values)[0].whiten(instance.part(given, site))
        innovations.append(whitened)
        log_scales.append(log_scale.expand_as(whitened))
    return join(innovations)[instance.nodes], join(log_scales)[instance.nodes].sum(0)
