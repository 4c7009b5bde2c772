"""The choices that make one guide differ from another of the same model."""

from dataclasses import dataclass

from sccnf.compiler.analysis.masks import MASKS
from sccnf.errors import SccnfError

FLOWS = ("staged", "ffjord")
OBJECTIVES = ("symmetric", "forward", "backward")
STARTS = ("auto", "anchor", "least-squares", "prior")


@dataclass(frozen=True)
class Settings:
    """What `sccnf train` takes besides its budget.

    Attributes:
        start: The Gaussian that the flow corrects. ``anchor`` is the Laplace approximation, and ``auto`` lets a
            short trial choose between that and least squares.
        width: Hidden channels for each latent, or in all if there is no mask; 0 for the flow's default.
        depth: Hidden layers that read the latents.
        augment: Extra dimensions for each latent of an ``ffjord`` flow.
    """

    flow: str = "staged"
    objective: str = "symmetric"
    mask: str = "faithful"
    start: str = "auto"
    width: int = 0
    depth: int = 2
    augment: int = 0
    seed: int = 0

    def __post_init__(self) -> None:
        for name, known in (("flow", FLOWS), ("objective", OBJECTIVES), ("mask", MASKS), ("start", STARTS)):
            if getattr(self, name) not in known:
                raise SccnfError(f"unknown {name} `{getattr(self, name)}`: use one of {', '.join(known)}")
        for name, least, most in (("width", 0, 1024), ("depth", 1, 16), ("augment", 0, 16)):
            if not least <= getattr(self, name) <= most:
                raise SccnfError(f"{name} must be between {least} and {most}, not {getattr(self, name)}")
        if self.augment and self.flow != "ffjord":
            raise SccnfError("augmenting dimensions need the `ffjord` flow")
        if self.mask == "none" and self.flow != "ffjord":
            raise SccnfError("only the `ffjord` flow can do without a mask: use the `dense` one")
        if self.start == "anchor" and self.mask == "random":
            raise SccnfError("the Laplace start needs every edge of the faithful mask, which a random mask lacks")

    @property
    def channels(self) -> int:
        """The ``width``, or the flow's default for it."""
        if self.width:
            return self.width
        if self.flow == "staged":
            return 32
        return 64 if self.mask == "none" else 16
