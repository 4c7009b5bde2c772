"""A trained guide in a `.sccnf` file."""

import re
from dataclasses import asdict
from pathlib import Path

import torch

from sccnf.backends.runtime import Runtime
from sccnf.compiler.driver import Compilation
from sccnf.compiler.errors import Source
from sccnf.compiler.frontend.program import ShapeSignature
from sccnf.devices import HOST, seeded
from sccnf.files.saved import Saved
from sccnf.guide.network import GuideNetwork
from sccnf.guide.settings import Settings
from sccnf.guide.training import Trained
from sccnf.training.loop import History

KIND = "guide"


def to_saved(trained: Trained) -> Saved:
    posterior = trained.posterior
    compilation = posterior.runtime.compilation
    settings = {
        "name": Path(compilation.source.name).name,  # the rest of a path is nobody else's business
        "source": compilation.source.text,
        "inverse": posterior.runtime.at(posterior.reference).inverse.mode,
        "settings": asdict(posterior.settings),
        "reference": asdict(posterior.reference),
        "has_blanks": posterior.preparation.has_blanks,
        "layout": posterior.layout.version,
        "sizes": trained.sizes,
        "history": asdict(trained.history),
        "simulations": trained.simulations,
    }
    tensors = {f"weights/{name}": tensor for name, tensor in posterior.state_dict().items()}
    return Saved(
        KIND,
        settings,
        tensors | {f"constants/{name}": torch.tensor(x, device=HOST) for name, x in compilation.given.items()},
    )


def from_saved(saved: Saved, device: torch.device) -> Trained:
    def tensors(folder: str) -> dict[str, torch.Tensor]:
        return {name.removeprefix(folder): x for name, x in saved.tensors.items() if name.startswith(folder)}

    header, given = saved.settings, {name: x.numpy() for name, x in tensors("constants/").items()}
    settings = Settings(**header["settings"])
    compilation = Compilation(Source(header["name"], header["source"]), given, header["inverse"])
    reference = ShapeSignature.from_dict(header["reference"])
    with seeded(0, device):  # loading must not use up the caller's random numbers
        posterior = GuideNetwork(
            Runtime(compilation, device, settings.mask, settings.seed),
            reference,
            settings,
            header["has_blanks"],
            header.get("layout", 1),
        )
    posterior.load_state_dict({re.sub(r"^drive\.", "conditioning.", n): x for n, x in tensors("weights/").items()})
    sizes = {size: (low, high) for size, (low, high) in header["sizes"].items()}
    return Trained(
        posterior.eval().requires_grad_(False), sizes, History.from_dict(header["history"]), header["simulations"]
    )
