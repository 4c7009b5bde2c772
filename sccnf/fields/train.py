"""Training a field on a user's data."""

import hashlib
import math
import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import torch

from sccnf.devices import choose_device, seeded
from sccnf.errors import SccnfError
from sccnf.fields.classes import Classes
from sccnf.fields.data import Data, Dataset, Labels, Reading, load_dataset
from sccnf.fields.design import Design
from sccnf.fields.execution import accelerated, convolutions, enough_memory
from sccnf.fields.field import Field
from sccnf.fields.methods import choose_method
from sccnf.fields.presets import Recipe, choose_recipe
from sccnf.fields.task import FieldTask, Rows
from sccnf.fields.units import Units
from sccnf.files.atomic import check_outputs
from sccnf.files.locks import claimed
from sccnf.files.saved import check_replaceable
from sccnf.training.average import Average
from sccnf.training.checkpoint import Checkpoint
from sccnf.training.loop import fit
from sccnf.training.schedule import Plateau, Schedule

_AVERAGE_HALF_LIFE = 500_000  # rows, as in EDM


def train_field(
    data: Data,
    labels: Labels = None,
    *,
    method: str = "pfgm++",
    D: float | None = None,
    objective: str | None = None,
    references: int | None = None,
    preset: str | Recipe | None = None,
    batch: int | None = None,
    learning_rate: float | None = None,
    augment: float | None = None,
    seconds: float | None = None,
    steps: int | None = None,
    columns: Sequence[str] | None = None,
    resize: int | None = None,
    conditional: bool = True,
    output: str | Path | None = None,
    resume: bool = False,
    seed: int = 0,
    device: str | torch.device = "cpu",
    execution: str = "fast",
    progress: bool = True,
) -> Field:
    """Learn the distribution of ``data``: for ``seconds``, for ``steps``, or for as long as it pays.

    Args:
        data: An array, tensor or DataFrame, or the path of a NumPy, CSV or IDX file or a folder of images.
        labels: Classes: one for each row, a file of them, or the name of a column. A folder's subfolders
            are its classes already. ``conditional=False`` ignores them.
        method: ``pfgm++``, ``pfgm``, or a Gaussian path: ``ve``, ``vp``, ``subvp`` or ``linear``.
        D: The extra dimensions of ``pfgm++``: 128 by default, and ``math.inf`` for EDM.
        objective: On a Gaussian path, ``score`` or ``flow`` matching. Only ``linear`` defaults to ``flow``.
        references: The size of the reference batch (Stable Target Field), which contains the training
            batch. 1 turns it off, which is the default for all but ``pfgm``.
        preset: The size of the network; by default ``small`` on a CPU and ``medium`` on a GPU.
            ``batch``, ``learning_rate`` and ``augment`` override its settings.
        columns: The columns of a table to use.
        resize: Crop and scale a folder's images to this many pixels a side.
        output: Save the field here, and meanwhile keep a checkpoint beside it for ``resume``.
        execution: ``fast``, ``plain`` or ``compiled``.
    """
    device = choose_device(device)
    if output is None and resume:
        raise SccnfError("to resume, give the `output` of the unfinished run")
    if output is not None:
        inputs = [str(source) for source in (data, labels) if isinstance(source, str | os.PathLike)]
        check_outputs([output, Checkpoint.beside(output)], inputs)
        check_replaceable(output)
    with claimed(output):
        dataset = _training_data(data, labels, Reading(columns, resize=resize), conditional)
        units, classes = Units.of(dataset), Classes.of(dataset)
        points = units.to_model(dataset)
        indices = points.new_zeros(len(points)).long() if dataset.labels is None else classes.indices(dataset.labels)
        if not isinstance(preset, Recipe):
            preset = choose_recipe(preset or ("medium" if device.type == "cuda" else "small"), units.model_shape)
        recipe = _override(preset, units, batch=batch, learning_rate=learning_rate, augment=augment)
        if references is None:
            references = max(512, recipe.batch) if method == "pfgm" else 1
        if references != 1 and references < recipe.batch:
            raise SccnfError(f"the references include the batch: use 1, or at least {recipe.batch}, not {references}")
        chosen = choose_method(method, D, objective, points)
        if D is not None and D <= 4:
            warnings.warn(f"at D = {D:g} the loss has heavy tails: prefer a larger D, or pfgm for D = 1", stacklevel=2)
        design = Design(chosen, recipe.architecture, units, classes, dataset.reading, recipe.augment > 0)
        schedule = Schedule(seconds, steps, _plateau(units, len(points)), max(recipe.warmup_steps, (steps or 0) // 20))

        with seeded(seed, device), convolutions(tuned=True), enough_memory("a smaller --batch or --preset"):
            network = design.build_network(device)
            average = Average(network, _AVERAGE_HALF_LIFE / recipe.batch)
            learning, averaged = design.flow(accelerated(network, execution)), design.flow(average.model)
            task = FieldTask(
                design, recipe, references, Rows(points.to(device), indices.to(device)), learning, averaged
            )
            checkpoint = None
            if output is not None:
                identity = {
                    "data": hashlib.sha256(points.numpy().data).hexdigest(),
                    "labels": hashlib.sha256(indices.numpy().data).hexdigest(),
                    "method": asdict(chosen),
                    "references": references,
                    "seed": seed,
                    **asdict(recipe),
                }
                checkpoint = Checkpoint(Checkpoint.beside(output), {"network": network}, identity, resume)
            field = Field(design, average.model)
            if progress:
                print(f"{dataset.source}: {len(points)} rows. Training {field}", file=sys.stderr)
            field.history = fit(
                task,
                torch.optim.Adam(network.parameters(), recipe.learning_rate, betas=(0.9, 0.99), fused=True),
                schedule,
                max_gradient_norm=1.0,
                progress=progress,
                average=average,
                checkpoint=checkpoint,
                capture=execution != "plain",
            )
        if output is not None and checkpoint is not None:
            field.save(output)
            checkpoint.discard()
    return field


def _training_data(data: Data, labels: Labels, reading: Reading, conditional: bool) -> Dataset:
    dataset = load_dataset(data, labels, reading)
    if reading.columns is not None and dataset.reading.columns is None:
        raise SccnfError(f"columns cannot be chosen: {dataset.source} is not a table with those names")
    if reading.resize is not None and dataset.reading.resize is None:
        raise SccnfError(f"only a folder of images can be resized, and {dataset.source} is none")
    return dataset if conditional else replace(dataset, labels=None)


def _override(recipe: Recipe, units: Units, **settings: float | None) -> Recipe:
    recipe = replace(recipe, **{name: value for name, value in settings.items() if value is not None})  # type: ignore[arg-type]
    if recipe.batch < 1 or not 0 < recipe.learning_rate < math.inf:
        raise SccnfError("the batch and the learning rate must be positive")
    if not 0 <= recipe.augment <= 1 or (recipe.augment and not units.is_image):
        raise SccnfError("augment is a chance between 0 and 1, and only for images")
    return recipe


def _plateau(units: Units, rows: int) -> Plateau:
    """Most of the loss is noise that no network removes, so small gains count. Few rows are soon learned.

    PFGM's loss has almost no such floor in few dimensions; there the absolute ``gain`` ends training.
    """
    relative_gain = 0.05 if units.is_image else 0.002
    return Plateau(gain=2e-6, relative_gain=relative_gain, min_steps=min(max(rows, 300), 2000))
