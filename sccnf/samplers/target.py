"""The posteriors of a batch of data sets, as the rungs of the ladder see them."""

from dataclasses import dataclass

from torch import Tensor

from sccnf.backends.instance import Instance
from sccnf.compiler.ir import queries
from sccnf.guide.flow import Context
from sccnf.guide.network import GuideNetwork


@dataclass(frozen=True)
class Target:
    """``keys`` holds a number for each data set, from its id, that selects its random numbers."""

    posterior: GuideNetwork
    context: Context
    data: Tensor
    keys: Tensor

    def __len__(self) -> int:
        return self.data.shape[1]

    def __getitem__(self, sets: Tensor | slice) -> "Target":
        return Target(self.posterior, self.context[sets], self.data[:, sets], self.keys[sets])

    @property
    def instance(self) -> Instance:
        return self.context.indices.instance

    @property
    def nodes(self) -> int:
        return len(self.context.indices)

    def log_joint(self, u: Tensor) -> Tensor:
        return self.instance.log_joint(u, self.data)

    def results(self, u: Tensor) -> dict[str, Tensor]:
        return self.instance.results(u, self.data)

    def from_noise(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        return self.posterior.from_noise(noise, self.context)

    def to_noise(self, u: Tensor) -> tuple[Tensor, Tensor]:
        return self.posterior.to_noise(u, self.context)


def draw_prior(instance: Instance, data: Tensor, draws: int) -> Tensor:
    return instance.run(queries.draw_prior, {"seed": instance.seeds(draws, data.shape[1])}, {"data": data})["u"]


def is_hierarchical(instance: Instance) -> bool:
    """Whether non-centring is possible and changes anything."""
    return not instance.inverse.hidden and any(instance.graph.parents[k] for k in instance.inverse.continuous)
