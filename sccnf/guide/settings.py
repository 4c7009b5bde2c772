"""The choices that make one guide differ from another of the same model."""

from dataclasses import dataclass, replace

from sccnf.compiler.analysis.masks import MASKS
from sccnf.errors import SccnfError

FLOWS = ("staged", "ffjord")
OBJECTIVES = ("symmetric", "forward", "backward")
STARTS = ("auto", "anchor", "least-squares", "prior")
NETWORKS = ("auto", "shared", "generated")

_MOST_GENERATED_PARENTS = 16  # with more, the layer that writes the weights outgrows a shared network


@dataclass(frozen=True)
class Settings:
    """What `sccnf train` takes besides its budget.

    Attributes:
        start: The Gaussian that the flow corrects. ``anchor`` is the Laplace approximation, and ``auto`` lets a
            short trial choose between that and least squares.
        width: Hidden channels for each latent, or in all if there is no mask; 0 for the flow's default.
        depth: Hidden layers that read the latents; 0 for the default.
        network: Whose weights a ``staged`` flow uses for each draw: the same for all data sets, or a few that the
            encoder generates for each. See ``resolved`` for ``auto``.
        augment: Extra dimensions for each latent of an ``ffjord`` flow.
    """

    flow: str = "staged"
    objective: str = "symmetric"
    mask: str = "faithful"
    start: str = "auto"
    width: int = 0
    depth: int = 0
    augment: int = 0
    seed: int = 0
    network: str = "auto"

    def __post_init__(self) -> None:
        choices = {"flow": FLOWS, "objective": OBJECTIVES, "mask": MASKS, "start": STARTS, "network": NETWORKS}
        for name, known in choices.items():
            if getattr(self, name) not in known:
                raise SccnfError(f"unknown {name} `{getattr(self, name)}`: use one of {', '.join(known)}")
        for name, least, most in (("width", 0, 1024), ("depth", 0, 16), ("augment", 0, 16)):
            if not least <= getattr(self, name) <= most:
                raise SccnfError(f"{name} must be between {least} and {most}, not {getattr(self, name)}")
        if self.augment and self.flow != "ffjord":
            raise SccnfError("augmenting dimensions need the `ffjord` flow")
        if self.mask == "none" and self.flow != "ffjord":
            raise SccnfError("only the `ffjord` flow can do without a mask: use the `dense` one")
        if self.start == "anchor" and self.mask == "random":
            raise SccnfError("the Laplace start needs every edge of the faithful mask, which a random mask lacks")
        if self.network == "generated" and (self.flow != "staged" or self.depth > 1):
            raise SccnfError("a generated network needs the `staged` flow, and has a depth of 1")

    def resolved(self, parents: int) -> "Settings":
        """With the network and its depth decided, for nodes that have at most so many ``parents``.

        The Laplace start leaves a flow little to correct, which a tiny generated network does as well as a large shared
        one. From any other start the flow must make the whole shape, modes and all. A width or a depth that is given
        is that of a shared network.
        """
        network = self.network
        if network == "auto":
            is_light = self.flow == "staged" and self.start == "anchor" and parents <= _MOST_GENERATED_PARENTS
            network = "generated" if is_light and not self.width and not self.depth else "shared"
        return replace(self, network=network, depth=self.depth or (1 if network == "generated" else 2))

    @property
    def kind(self) -> str:
        """``ffjord``, or the ``network`` of a staged flow."""
        return self.network if self.flow == "staged" else self.flow

    @property
    def channels(self) -> int:
        """The ``width``, or the flow's default for it."""
        if self.width:
            return self.width
        if self.flow == "staged":
            return 8 if self.network == "generated" else 32
        return 64 if self.mask == "none" else 16
