"""What the samplers aim for, and what each stage may spend."""

from dataclasses import dataclass

from sccnf.laplace.search import ROUNDS, Round
from sccnf.samplers.weights import HIGHEST_K_HAT


@dataclass(frozen=True)
class Settings:
    """A budget is the most draws, as a multiple of what a perfect proposal needs. A stage whose budget is 0 is skipped.

    Attributes:
        ess: The effective sample size that an answer needs.
        rounds: Those of the search for mass.
        nested_budget: For the nested proposals of a model with linear latents or a plate.
        mixture_budget: For the flow together with the search's Gaussians.
        adapted_budget: For that mixture after at most so many ``adaptations`` by EM.
        most_components: Of the search's Gaussians, the heaviest that a mixture takes.
        highest_k_hat: The limit for many draws (Vehtari et al. 2024).
    """

    ess: int = 400
    rounds: tuple[Round, ...] = ROUNDS
    flow_budget: int = 8
    nested_budget: int = 32
    mixture_budget: int = 8
    adapted_budget: int = 64
    adaptations: int = 12
    most_components: int = 16_384
    highest_k_hat: float = HIGHEST_K_HAT
