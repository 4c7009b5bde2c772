"""A compiled model that runs at any signature."""

import threading
from collections import OrderedDict
from dataclasses import dataclass, field
from functools import cached_property

import torch

from sccnf.backends.executable import Backend
from sccnf.backends.instance import Instance
from sccnf.compiler.analysis.masks import build_mask
from sccnf.compiler.driver import Compilation
from sccnf.compiler.frontend.program import Program, ShapeSignature

_KEPT_INSTANCES = 256


@dataclass(frozen=True, eq=False)
class Runtime:
    """``mask_kind`` and ``mask_seed`` settle the order of the nodes, which the guide and the density share."""

    compilation: Compilation
    device: torch.device
    mask_kind: str = "faithful"
    mask_seed: int = 0
    backend: Backend = "auto"
    _instances: OrderedDict[ShapeSignature, Instance] = field(default_factory=OrderedDict, init=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False)

    def at(self, signature: ShapeSignature) -> Instance:
        with self._lock:
            if signature not in self._instances:
                mask = build_mask(self.compilation.at(signature), self.mask_kind, self.mask_seed)
                self._instances[signature] = Instance(mask, self.device, self.backend)
                if len(self._instances) > _KEPT_INSTANCES:
                    self._instances.popitem(last=False)
            self._instances.move_to_end(signature)
            return self._instances[signature]

    @cached_property
    def example(self) -> Program:
        """The program at example sizes, from which to read names and roles."""
        return self.at(ShapeSignature()).program
