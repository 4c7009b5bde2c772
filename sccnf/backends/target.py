"""The posteriors of a batch of data sets, as searches and samplers see them. This interface knows no guide."""

import hashlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sccnf.backends.batching import select
from sccnf.backends.executable import Query
from sccnf.backends.instance import Instance
from sccnf.backends.torch_functions import uniform
from sccnf.compiler.ir import functions as fn
from sccnf.compiler.ir import queries
from sccnf.compiler.ir.arrays import apply
from sccnf.compiler.ir.density import Density
from sccnf.compiler.ir.queries import Arrays


def keys_of(seed: int, ids: Sequence[str], device: torch.device) -> Tensor:
    """A number for each data set that selects its random numbers, and depends only on the seed and its id."""
    digests = [hashlib.blake2b(f"{seed} {text}".encode(errors="replace"), digest_size=6).digest() for text in ids]
    return torch.tensor([int.from_bytes(digest) for digest in digests], dtype=torch.float64, device=device)


@dataclass(frozen=True)
class Target:
    """The data sets may differ in their sizes, but have the same latents and the same graph between them.

    Attributes:
        which: Each data set's place among the ``instances``. Runs of the same one are evaluated together.
        data: (elements of the longest, sets).
        keys: As from ``keys_of``. All randomness follows from these, so no answer depends on its batch.
    """

    instances: tuple[Instance, ...]
    which: Tensor
    data: Tensor
    keys: Tensor

    @staticmethod
    def of(parts: Sequence[tuple[Instance, Tensor]], keys: Tensor) -> "Target":
        """From each instance with its data."""
        longest = max(len(data) for _, data in parts)
        data = torch.cat([torch.nn.functional.pad(data, (0, 0, 0, longest - len(data))) for _, data in parts], 1)
        counts = torch.tensor([data.shape[1] for _, data in parts], device=data.device)
        return Target(tuple(instance for instance, _ in parts), torch.repeat_interleave(counts), data, keys)

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, sets: Tensor | slice) -> "Target":
        data = self.data[:, sets] if isinstance(sets, slice) else select(self.data, sets)
        return Target(self.instances, self.which[sets], data, self.keys[sets])

    @property
    def instance(self) -> Instance:
        """One of them, for whatever depends on the latents alone."""
        return self.instances[0]

    @property
    def nodes(self) -> int:
        return len(self.instance.mask)

    @property
    def device(self) -> torch.device:
        return self.keys.device

    @property
    def rough(self) -> "Target":
        return replace(self, instances=tuple(instance.rough for instance in self.instances))

    def everyone(self) -> Tensor:
        return torch.arange(len(self), device=self.device)

    def work(self) -> Tensor:
        """Each data set's ``Instance.work``."""
        return self.keys.new_tensor([instance.work for instance in self.instances])[self.which]

    def fork(self, *names: object) -> "Target":
        """The same posteriors with other random numbers, which depend on the ``names``."""
        return replace(self, keys=uniform(self.keys, keys_of(0, [repr(names)], self.device)))

    @cached_property
    def _runs(self) -> list[tuple[Instance, slice]]:
        if len(self.instances) == 1 or not len(self):
            return [(self.instance, slice(0, len(self)))]
        places, counts = self.which.unique_consecutive(return_counts=True)
        ends = counts.cumsum(0).tolist()
        return [(self.instances[k], slice(*span)) for k, *span in zip(places.tolist(), [0, *ends], ends, strict=False)]

    def by_instance(self) -> Iterator[tuple[Instance, slice, Tensor]]:
        """Each run of data sets of one shape signature, with its data."""
        return ((instance, sets, self.data[: instance.density.data_size, sets]) for instance, sets in self._runs)

    def alone(self, sets: Tensor | slice) -> "Target":
        """Some data sets that have one instance, with that as the only one."""
        own = self[sets]
        instance = self.instances[int(own.which[0])]
        return Target((instance,), torch.zeros_like(own.which), own.data[: instance.density.data_size], own.keys)

    def run(
        self, query: Query, inputs: Mapping[Any, Tensor], fixed: Mapping[Any, Tensor], *settings: Hashable
    ) -> dict[Any, Tensor]:
        """``Instance.run``, with `data` among the fixed inputs. The results' shapes must not depend on the sizes."""
        found = []
        for instance, sets, data in self.by_instance():
            own, own_fixed = (
                {k: x if x.shape[-1] == 1 else x[..., sets] for k, x in xs.items()} for xs in (inputs, fixed)
            )
            found.append(instance.run(query, own, {"data": data, **own_fixed}, *settings))
        return found[0] if len(found) == 1 else {key: torch.cat([x[key] for x in found], -1) for key in found[0]}

    def log_joint(self, u: Tensor) -> Tensor:
        """log p(u, data), from (nodes, draws, sets) to (draws, sets). NaN means that it could not be computed."""
        return self.run(queries.log_joint, {"u": u}, {})["log_prob"]

    def draw_prior(self, draws: int) -> Tensor:
        return self.run(queries.draw_prior, {"seed": self.uniforms(1, draws)[0]}, {})["u"]

    def uniforms(self, rows: int, draws: int, first_draw: int = 0) -> Tensor:
        """Independent numbers between 0 and 1, shaped (rows, draws, sets). The same call gives the same ones."""
        return self._random(rows, draws, first_draw, is_normal=False)

    def normals(self, rows: int, draws: int) -> Tensor:
        return self._random(rows, draws, 0, is_normal=True)

    def _random(self, rows: int, draws: int, first_draw: int, is_normal: bool) -> Tensor:
        numbers = torch.arange(first_draw, first_draw + draws, dtype=torch.float64, device=self.device)[:, None]
        return self.instance.run(_random, {"draw": numbers}, {"key": self.keys}, rows, is_normal)["values"]


def _random(_: Density, given: Arrays, rows: int, is_normal: bool) -> Arrays:
    values = apply("uniform", apply("uniform", given["key"], given["draw"]), np.arange(rows))
    return {"values": fn.ndtri(values) if is_normal else values}
