"""A trained guide in a `.sccnf` file: its model, settings, wiring and weights."""

from dataclasses import asdict
from pathlib import Path

import torch

from sccnf.backends.runtime import Runtime
from sccnf.compiler.driver import Compilation
from sccnf.compiler.errors import Source
from sccnf.compiler.frontend.program import ShapeSignature
from sccnf.devices import HOST, seeded
from sccnf.files.saved import Saved
from sccnf.guide import format_1, wiring
from sccnf.guide.network import GuideNetwork
from sccnf.guide.settings import Settings
from sccnf.guide.training import Trained
from sccnf.training.loop import History

KIND = "guide"


def to_saved(trained: Trained) -> Saved:
    """All that ``from_saved`` needs to rebuild the guide, and nothing of the table that it was trained on."""
    network, settings = trained.network, trained.network.settings
    compilation, mask = network.runtime.compilation, network.runtime.at(network.reference).mask
    random_seed = settings.seed if settings.mask == "random" else None
    wiring_header, tables = wiring.encode(
        network.layout, mask, network.reference, compilation.elimination.widest_refresh, random_seed
    )
    header = {
        "name": Path(compilation.source.name).name,  # the rest of a path is nobody else's business
        "source": compilation.source.text,
        "inverse": mask.inverse.mode,
        "settings": asdict(settings),
        "reference": asdict(_without_labels(network.reference)),
        "has_blanks": network.preparation.has_blanks,
        "wiring": wiring_header,
        "sizes": trained.sizes,
        "history": asdict(trained.history),
        "simulations": trained.simulations,
    }
    tensors = {f"weights/{name}": x for name, x in network.state_dict().items()}
    tensors |= {f"constants/{name}": torch.tensor(x, device=HOST) for name, x in compilation.given.items()}
    tensors |= {f"wiring/{name}": torch.tensor(x, device=HOST) for name, x in tables.items()}
    return Saved(KIND, header, tensors)


def from_saved(saved: Saved, device: torch.device) -> Trained:
    """The guide that a file of any format holds, on ``device``."""
    if saved.format == 1:
        saved = format_1.upgraded(saved)
    header, settings = saved.settings, Settings(**saved.settings["settings"])
    given = {name: x.numpy() for name, x in saved.under("constants/").items()}
    tables = {name: x.numpy() for name, x in saved.under("wiring/").items()}
    reference = ShapeSignature.from_dict(header["reference"])

    elimination = wiring.decode_elimination(header["wiring"], tables, reference)
    compilation = Compilation(Source(header["name"], header["source"]), given, header["inverse"], elimination)
    runtime = Runtime(compilation, device, settings.mask, settings.seed)
    layout = wiring.decode_layout(header["wiring"], tables, runtime.at(reference).program)
    with seeded(0, device):  # loading must not use up the caller's random numbers
        network = GuideNetwork(runtime, reference, settings, header["has_blanks"], layout)
    network.load_state_dict(saved.under("weights/"))

    sizes = {size: (low, high) for size, (low, high) in header["sizes"].items()}
    history = History.from_dict(header["history"])
    return Trained(network.eval().requires_grad_(False), sizes, history, header["simulations"])


def _without_labels(signature: ShapeSignature) -> ShapeSignature:
    """The same sizes, with each grouping replaced by equal blocks of consecutive rows, whose graph is sparse."""
    groups = []
    for name, labels in signature.groups:
        rows, count = len(labels), 1 + max(labels, default=0)
        groups.append((name, tuple(row * count // rows for row in range(rows))))
    return ShapeSignature(signature.sizes, tuple(groups))
