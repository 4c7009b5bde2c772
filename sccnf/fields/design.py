"""All that a saved field holds besides its weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sccnf.fields import augment
from sccnf.fields.classes import Classes
from sccnf.fields.data import Reading
from sccnf.fields.flow import Flow, Network
from sccnf.fields.layers import Architecture
from sccnf.fields.methods import Method
from sccnf.fields.mlp import MLP
from sccnf.fields.unet import UNet
from sccnf.fields.units import Units


@dataclass(frozen=True)
class Design:
    """A field's method and architecture, and how its data were read, scaled and labelled."""

    method: Method
    architecture: Architecture
    units: Units
    classes: Classes
    reading: Reading
    augmented: bool

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "Design":
        """The inverse of ``dataclasses.asdict``."""
        return cls(
            Method(**saved["method"]),
            Architecture(**saved["architecture"]),
            Units(**saved["units"]),
            Classes(**saved["classes"]),
            Reading(**saved["reading"]),
            saved["augmented"],
        )

    @property
    def conditions(self) -> int:
        return len(self.classes) + augment.PARAMETERS * self.augmented

    def build_network(self, device: torch.device) -> MLP | UNet:
        shape = self.units.model_shape
        outputs = shape[0] + self.method.spare_outputs
        if not self.units.is_image:
            return MLP(shape[0], outputs, self.conditions, self.architecture).to(device)
        network = UNet(shape, outputs, self.conditions, self.architecture)
        return network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def flow(self, network: Network) -> Flow:
        return self.method.flow(network, self.units.dims)

    def condition(self, classes: Tensor, augmentation: Tensor | None = None) -> Tensor:
        """The network's conditioning for these class indices: one-hot, then how each image was augmented."""
        one_hot = self.classes.one_hot(classes)
        if augmentation is None:
            augmentation = one_hot.new_zeros(len(classes), self.conditions - len(self.classes))
        return torch.cat([one_hot, augmentation], 1)
