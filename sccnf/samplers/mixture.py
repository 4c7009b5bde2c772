"""A proposal for each data set: a mixture of Student-t distributions, in several reparameterisations."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sccnf.backends.target import Target
from sccnf.compiler.ir import functions as fn
from sccnf.compiler.ir.arrays import Array, lift
from sccnf.compiler.ir.density import Density
from sccnf.compiler.ir.queries import Arrays
from sccnf.compiler.ir.random import Random, log_rising
from sccnf.compiler.ir.sparse import Factor, Sparsity
from sccnf.laplace.components import MODE, Gaussians, Landmarks, shear, squared_distances
from sccnf.laplace.curvature import sparsity_of
from sccnf.samplers.coverage import in_own_units
from sccnf.samplers.noise import sobol_noise
from sccnf.samplers.reparameterisations import Centred, FlowNoise, Reparameterisation

_FEWEST_DEGREES = 6.0  # one more for each dimension, so that the tails cost about the same in any number of them
_WIDE_DEGREES = 1.5
_FOR_VARIANCES = 0.3


@dataclass(frozen=True)
class Components:
    """Student-t distributions in one reparameterisation, with the centres and scale matrices of some Gaussians.

    Attributes:
        log_shares: (components, sets). Their exponentials add up to 1.
        is_adaptive: Whether EM moves them.
    """

    coordinates: Reparameterisation
    gaussians: Gaussians
    log_shares: Tensor
    degrees: float
    is_adaptive: bool = False

    def __getitem__(self, sets: Tensor) -> "Components":
        coordinates, gaussians = self.coordinates[sets], self.gaussians[sets]
        return replace(self, coordinates=coordinates, gaussians=gaussians, log_shares=self.log_shares[:, sets])

    def first(self, count: int) -> "Components":
        gaussians = self.gaussians.mapped(lambda x: x[..., :count, :])
        return replace(self, gaussians=gaussians, log_shares=self.log_shares[:count].log_softmax(0))

    def arrays(self) -> dict[str, Tensor]:
        return self.gaussians.arrays() | {
            "log_shares": self.log_shares,
            "degrees": self.log_shares.new_tensor([self.degrees]),
        }

    def log_density(self, target: Target, x: Tensor, by_component: bool = False) -> Tensor:
        """In their own coordinates: (draws, sets), or each component's part as (components, draws, sets)."""
        found = target.instance.run(_log_density, {"x": x}, self.arrays(), sparsity_of(target.instance), by_component)
        return found["log_density"]

    def sample(self, target: Target, uniform: Tensor, noise: Tensor, seeds: Tensor) -> Tensor:
        """Latents from a ``uniform`` number that picks the component, and Gaussian ``noise``."""
        cumulative = self.log_shares.exp().cumsum(0).T.contiguous()
        chosen = torch.searchsorted(cumulative, uniform.T.contiguous() * cumulative[:, -1:]).T.clamp(
            max=len(self.log_shares) - 1
        )
        inputs = {"chosen": chosen, "noise": noise, "seed": seeds}
        x = target.instance.run(_sample, inputs, self.arrays(), sparsity_of(target.instance))["x"]
        return self.coordinates.to_latents(x, target)


@dataclass(frozen=True)
class Mixture:
    """``log_shares`` is (parts, sets)."""

    target: Target
    parts: tuple[Components, ...]
    log_shares: Tensor

    @staticmethod
    def of(target: Target, parts: list[tuple[Components, float]]) -> "Mixture":
        """From each part with its share, up to a factor."""
        shares = target.keys.new_tensor([share for _, share in parts]).log().log_softmax(0)
        return Mixture(target, tuple(part for part, _ in parts), shares[:, None].expand(-1, len(target)))

    def __getitem__(self, sets: Tensor) -> "Mixture":
        return Mixture(self.target[sets], tuple(part[sets] for part in self.parts), self.log_shares[:, sets])

    def without_flow(self) -> "Mixture":
        kept = [k for k, part in enumerate(self.parts) if not isinstance(part.coordinates, FlowNoise)]
        return Mixture(self.target, tuple(self.parts[k] for k in kept), self.log_shares[kept].log_softmax(0))

    def draw(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """One Sobol coordinate picks the part and its component, so that each gets just its share of the draws."""
        drawn = sobol_noise(self.target, self.target.nodes, start, stop)
        u = self.transform(drawn["uniform"], drawn["noise"], self.target.uniforms(1, stop - start, start)[0])
        return u, self.log_density(u)

    def transform(self, uniform: Tensor, noise: Tensor, seeds: Tensor) -> Tensor:
        """As ``Components.sample``, with the ``uniform`` number picking the part too."""
        u, left = noise, uniform
        for part, share in zip(self.parts, self.log_shares.exp(), strict=True):
            u = torch.where(left >= 0, part.sample(self.target, (left / share).clamp(0, 1), noise, seeds), u)
            left = left - share
        return u

    def log_density(self, u: Tensor) -> Tensor:
        total = torch.full_like(u[0], -math.inf)
        for part, log_share in zip(self.parts, self.log_shares, strict=True):
            x, log_det = part.coordinates.from_latents(u, self.target)
            total = torch.logaddexp(
                total, (part.log_density(self.target, x) - log_det + log_share).nan_to_num(-math.inf, neginf=-math.inf)
            )
        return total


def degrees_for(target: Target) -> float:
    return _FEWEST_DEGREES + target.nodes


def around(target: Target, centre: Tensor, sd: Tensor) -> Gaussians:
    """Without correlations, from (nodes, components, sets)."""
    slopes = centre.new_zeros(len(centre), sparsity_of(target.instance).width, *centre.shape[1:])
    return Gaussians(centre, sd.square().expand_as(centre), slopes)


def heaviest(target: Target, local: Landmarks, centre: Tensor, spread: Tensor) -> Gaussians:
    """The Gaussian of each data set's heaviest mode, or of its prior if the search found none."""
    best = local.log_mass.masked_fill(local.traced != MODE, -math.inf).argmax(0)
    prior, exists = around(target, centre[:, None], spread[:, None]), local.log_mass[0].isfinite()
    chosen = {
        name: x.take_along_dim(best.expand(*x.shape[:-2], 1, -1), -2) for name, x in Gaussians.arrays(local).items()
    }
    return Gaussians(**{name: torch.where(exists, x, prior.arrays()[name]) for name, x in chosen.items()})


def equally(
    coordinates: Reparameterisation, gaussians: Gaussians, degrees: float, is_adaptive: bool = False
) -> Components:
    log_shares = torch.zeros_like(gaussians.centre[0]).log_softmax(0)
    return Components(coordinates, gaussians, log_shares, degrees, is_adaptive)


def standard(
    target: Target, coordinates: Reparameterisation, sds: list[float], is_adaptive: bool = False
) -> Components:
    """Centred on 0, with each of some standard deviations."""
    centre = target.keys.new_zeros(target.nodes, len(sds), len(target))
    return equally(
        coordinates, around(target, centre, centre.new_tensor(sds)[:, None]), degrees_for(target), is_adaptive
    )


def over_the_prior(target: Target, centre: Tensor, spread: Tensor) -> Components:
    """Wide and heavy-tailed, so that no weight is unbounded. Its ``centre`` and ``spread`` are (nodes, sets)."""
    return equally(Centred(), around(target, centre[:, None], spread[:, None]), _WIDE_DEGREES)


def at_landmarks(target: Target, landmarks: Landmarks) -> Components:
    """From a table of them. Part of each share goes by the square root of its mass, which gives tails and light modes
    their due, and part by how much of some latent's variance it holds."""
    log_mass = landmarks.log_mass.clamp(min=-1e300)
    log_mass = torch.where(landmarks.traced == MODE, log_mass, log_mass - math.log(target.nodes))  # profiles overlap
    mass, values = log_mass.softmax(0), in_own_units(target, landmarks.centre).nan_to_num(0, 0, 0)
    squares = mass * (values - (mass * values).sum(1, keepdim=True)).square()
    of_variance = (squares / squares.sum(1, keepdim=True)).nan_to_num(0).amax(0)
    shares = torch.lerp((0.5 * log_mass).softmax(0), (of_variance / of_variance.sum(0)).nan_to_num(0), _FOR_VARIANCES)
    return Components(Centred(), landmarks, (shares / shares.sum(0)).log(), degrees_for(target))


def log_densities(sparsity: Sparsity, x: Array, given: Arrays) -> Array:
    """In the IR: each component's share times its density, in logs, from the ``Components.arrays``."""
    degrees, size = given["degrees"], sparsity.size
    constant = log_rising(degrees / 2, lift(size / 2)) - size / 2 * fn.log(math.pi * degrees)
    constant = given["log_shares"] + constant - 0.5 * fn.log(given["variances"]).sum(0)
    distances = squared_distances(sparsity, x, given)
    return constant - (degrees + size) / 2 * fn.log1p(distances * (1 / degrees))


def _log_density(_: Density, given: Arrays, sparsity: Sparsity, by_component: bool) -> Arrays:
    terms = log_densities(sparsity, given["x"], given)
    return {"log_density": terms if by_component else fn.logsumexp(terms)}


def _sample(_: Density, given: Arrays, sparsity: Sparsity) -> Arrays:
    centre, sd, slopes = (
        fn.choose(x, given["chosen"]).stored() for x in (given["centre"], fn.sqrt(given["variances"]), given["slopes"])
    )
    half = given["degrees"] / 2
    stretch = fn.exp(0.5 * (fn.log(half) - Random(given["seed"]).log_gamma(half, ())))
    offsets = sparsity.propagate(Factor(fn.square(sd), slopes), sd * given["noise"] * stretch)
    if "bend" in given:
        offsets = offsets + shear(offsets, *(fn.choose(given[x], given["chosen"]).stored() for x in ("bend", "traced")))
    return {"x": centre + offsets}
