"""Bringing a guide of file format 1 up to date.

That format stored no wiring, so it is found again here by the rules that were then in force. They must never
change: the files in tests/guide/stored/format_1 pin them.
"""

import sys
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from sccnf.compiler.analysis.inverse import Elimination
from sccnf.compiler.analysis.masks import build_mask
from sccnf.compiler.analysis.plates import LayoutRules, plan_layout
from sccnf.compiler.driver import Compilation
from sccnf.compiler.errors import Source
from sccnf.compiler.frontend.program import ShapeSignature
from sccnf.compiler.sizes import at_other_sizes
from sccnf.files.saved import Saved
from sccnf.guide import wiring
from sccnf.guide.settings import Settings

_WIDEST_REFRESH = 64
_LAYOUT_2 = LayoutRules(
    few_nodes=16,
    few_parents=8,
    small_grid=512,
    most_columns=8,
    most_parents=64,
    most_direct=1024,
    most_direct_slots=32_768,
    most_row_features=32,
    most_globals=16,
    pools_grouped_rows=False,
)
# The first layout took a small grid for a plate, and read an image in full.
_LAYOUTS = {1: replace(_LAYOUT_2, small_grid=0, most_direct_slots=sys.maxsize), 2: _LAYOUT_2}
_MODULES = {"drive": "conditioning", "preparation.anchored": "preparation.features"}  # then and now


def upgraded(saved: Saved) -> Saved:
    """The same guide in format 2."""
    header: dict[str, Any] = dict(saved.settings)
    header["settings"] = header["settings"] | {"network": "shared"}
    rules = _LAYOUTS[header.pop("layout", 1)]
    kind, seed = header["settings"]["mask"], header["settings"]["seed"]
    given = {name: x.numpy() for name, x in saved.under("constants/").items()}
    source = Source(header["name"], header["source"])
    compilation = Compilation(source, given, header["inverse"], Elimination(_WIDEST_REFRESH))
    reference = ShapeSignature.from_dict(header["reference"])

    mask = build_mask(compilation.at(reference), kind, seed)
    layout = plan_layout(mask, at_other_sizes(compilation, mask.inverse.graph.program), rules)
    random_seed = seed if kind == "random" else None
    header["wiring"], tables = wiring.encode(layout, mask, reference, _WIDEST_REFRESH, random_seed)

    tensors = {f"constants/{name}": x for name, x in saved.under("constants/").items()}
    tensors |= {f"weights/{name}": x for name, x in renamed_weights(saved.under("weights/")).items()}
    tensors |= {f"wiring/{name}": torch.from_numpy(x) for name, x in tables.items()}
    return Saved(saved.kind, header, tensors, format=2)


def resumed(settings: Settings) -> tuple[Settings, dict[str, Any]]:
    """The settings with which to go on from a training checkpoint, and the same as that checkpoint lists them."""
    settings = replace(settings, network="shared", depth=settings.depth or 2)
    return settings, {name: value for name, value in asdict(settings).items() if name != "network"}


def renamed_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The weights of a guide or of its training checkpoint, under their present names."""
    renamed = {}
    for name, tensor in weights.items():
        module, dot, rest = name.rpartition(".")
        renamed[_MODULES.get(module, module) + dot + rest] = tensor
    return renamed
