"""A trained guide as Pyro sees it: one auxiliary site of noise, and the latents that follow from it."""

from typing import Any

import pyro
import pyro.distributions
import torch
from torch import Tensor

from sccnf.cnf.solve import SolverError
from sccnf.data.binding import Binder, Group, site_values
from sccnf.data.named import Bound
from sccnf.errors import SccnfError
from sccnf.files.data import Data
from sccnf.files.table import Headings
from sccnf.guide.flow import Context
from sccnf.guide.named import in_own_units
from sccnf.guide.network import GuideNetwork, log_normal
from sccnf.interop.pyro_model import Exported, as_draws, batched


class _Drawn(pyro.distributions.Delta):  # type: ignore[misc]
    """A Delta that tolerates NaN among the elements that are not latent."""

    def log_prob(self, value: Tensor) -> Tensor:
        return self.log_density


class PyroGuide(Exported):
    """The sites' densities add up to log q(latents | data), or with augmenting dimensions a to log q(z, a) / r(a)."""

    def __init__(self, network: GuideNetwork, binder: Binder, data: "Data | None", columns: Headings | None) -> None:
        super().__init__(binder, data, columns)
        self._network = network
        self._latest: tuple[object, Context] | None = None

    @torch.no_grad()
    def __call__(self, data: "Data | None" = None, /, **arrays: Any) -> dict[str, Tensor]:
        group, network = self._data_set(data, arrays), self._network
        context = self._context(group)
        instance, nodes = context.indices.instance, len(context.indices)
        standard = pyro.distributions.Normal(group.data.new_zeros(nodes * network.flow.copies), 1.0).to_event(1)
        noise = pyro.sample("flow.noise", standard, infer={"is_auxiliary": True})
        batch, noise = noise.shape[:-1], as_draws(noise)
        try:
            u, log_q = network.transport(noise, context)
        except SolverError as error:
            raise SccnfError(f"the flow cannot be integrated for this data set: {error}") from error
        results = batched(instance, instance.results(u[:nodes], group.data), batch)

        sites = [site for site in instance.graph.latents.sites if site.role == "latent"]
        latents = {site: site_values(site, results[site.name].reshape(batch.numel(), -1)) for site in sites}
        bound = Bound(group.signature, instance, group.data.expand(-1, batch.numel()), latents)
        # A draw that the model rules out must get the weight 0, which takes any finite density here.
        rest = (in_own_units(log_q[:, 0], bound, bound.score()) - log_normal(noise)[:, 0]).nan_to_num(0, 0, 0)
        values = {}
        for name in dict.fromkeys(site.name for site in sites):
            distribution = _Drawn(
                results[name], rest.reshape(batch), results[name].ndim - len(batch), validate_args=False
            )
            values[name], rest = pyro.sample(name, distribution), torch.zeros_like(rest)
        return values

    def _context(self, group: Group) -> Context:
        """Pyro may call once for each draw, and the Laplace start is the costly part."""
        if not group.is_observed:
            raise SccnfError("a guide needs the data set's observations")
        key = (group.signature, group.data.cpu().numpy().tobytes())
        if self._latest is None or self._latest[0] != key:
            self._latest = key, self._network.condition(self._network.prepare(group.signature, group.data))
        return self._latest[1]
