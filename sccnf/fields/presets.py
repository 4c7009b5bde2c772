"""Networks and training recipes, sized from the data."""

import math
from dataclasses import dataclass, replace

from sccnf.errors import SccnfError
from sccnf.fields.layers import Architecture

PRESETS = ("tiny", "small", "medium", "cifar10", "ffhq64")


@dataclass(frozen=True)
class Recipe:
    """A network and how to train it. ``augment`` is the chance of each geometric transformation."""

    architecture: Architecture
    batch: int
    learning_rate: float
    warmup_steps: int = 100
    augment: float = 0.0


# The sizes and settings with which EDM and PFGM++ were published.
_PUBLISHED = {
    "cifar10": Recipe(Architecture(128, 4, 0.13, (2, 2, 2), 16), 512, 1e-3, 1000, 0.12),
    "ffhq64": Recipe(Architecture(128, 4, 0.05, (1, 2, 2, 2), 16), 256, 2e-4, 1000, 0.15),
}
_FOR_IMAGES = {
    "tiny": Recipe(Architecture(16, 1, patch=2), 32, 5e-3, warmup_steps=30),
    "small": Recipe(Architecture(32, 1, patch=2), 32, 3e-3),
    "medium": Recipe(Architecture(64, 2, 0.1, attention_size=8), 128, 1e-3),
}
_FOR_VECTORS = {
    "tiny": Recipe(Architecture(32, 2), 256, 1e-2, warmup_steps=30),
    "small": Recipe(Architecture(64, 3), 256, 5e-3),
    "medium": Recipe(Architecture(256, 4), 1024, 2e-3),
}


def choose_recipe(preset: str, shape: tuple[int, ...]) -> Recipe:
    """Fit a preset to rows of ``shape``: ``(columns,)`` or ``(channels, height, width)``."""
    if preset not in PRESETS:
        raise SccnfError(f"unknown preset `{preset}`: use one of {', '.join(PRESETS)}")
    if len(shape) == 1:
        if preset in _PUBLISHED:
            raise SccnfError(f"the preset {preset} is for images: use one of {', '.join(_FOR_VECTORS)}")
        recipe = _FOR_VECTORS[preset]
        growth = min(4, math.ceil(math.sqrt(shape[0] / 8)))
        wider = replace(recipe.architecture, width=recipe.architecture.width * growth)
        return replace(recipe, architecture=wider, learning_rate=recipe.learning_rate / growth)
    if preset in _PUBLISHED:
        return _PUBLISHED[preset]
    recipe, side = _FOR_IMAGES[preset], max(shape[1:])
    patch = (recipe.architecture.patch if side > 16 else 1) * (2 if side > 64 else 1)
    levels = 1 + max(1, math.ceil(math.log2(side / patch / 8)))  # down to 8 pixels a side or fewer
    multipliers = (1, 2, 2, 4, 4, 4, 4)[:levels]
    return replace(recipe, architecture=replace(recipe.architecture, multipliers=multipliers, patch=patch))
