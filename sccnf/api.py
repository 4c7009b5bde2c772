"""The Python interface."""

import importlib
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sccnf.backends.runtime import Runtime
from sccnf.batch.answerer import Request
from sccnf.batch.limits import DEFAULT_LIMITS
from sccnf.batch.limits import Limits as Limits
from sccnf.batch.study import Study
from sccnf.compiler.analysis.describe import as_json, as_text
from sccnf.compiler.driver import Compilation, read_source
from sccnf.compiler.errors import Source
from sccnf.compiler.frontend.program import ShapeSignature
from sccnf.data.binding import Binder, DataSets
from sccnf.data.designs import Designs
from sccnf.data.named import bind_values
from sccnf.data.samples import SETS_READ_AT_ONCE, sample_of
from sccnf.data.simulation import Simulated, simulate
from sccnf.devices import choose_device, seeded
from sccnf.errors import SccnfError
from sccnf.files.atomic import check_outputs
from sccnf.files.data import Data, as_constants
from sccnf.files.locks import claimed
from sccnf.files.saved import check_replaceable, read_saved, write_saved
from sccnf.files.table import Headings, PlainHeadings, with_by_column
from sccnf.guide import named, storage, training
from sccnf.guide.settings import Settings
from sccnf.results.result import Result
from sccnf.training.checkpoint import Checkpoint
from sccnf.training.loop import History

if TYPE_CHECKING:
    from sccnf.diagnostics.report import Report
    from sccnf.fields import Field
    from sccnf.interop.pyro_guide import PyroGuide
    from sccnf.interop.pyro_model import PyroModel

Device = str | torch.device


class Model:
    """A compiled model. Values are float64 tensors with the data set on the first axis."""

    def __init__(self, compilation: Compilation) -> None:
        self._compilation = compilation
        self._binders: dict[object, Binder] = {}
        self._inverse = self._binder("cpu").runtime.at(ShapeSignature()).inverse

    @property
    def data_names(self) -> tuple[str, ...]:
        """The inputs and observations."""
        return self._binder("cpu").schema("input", "observed").required

    @property
    def result_names(self) -> tuple[str, ...]:
        """The latents and reports."""
        return self._inverse.graph.program.results

    def simulate(
        self,
        n: int,
        *,
        seed: int | None = None,
        data: "Data | None" = None,
        columns: Headings | None = None,
        by_column: PlainHeadings | None = None,
        device: Device = "cpu",
    ) -> dict[str, Tensor]:
        """Draw latents, reports and data. Sizes, inputs and blanks that the model leaves open come from ``data``."""
        return self._simulated(n, seed, data, with_by_column(columns, by_column), device).arrays

    def log_prob(self, values: Mapping[str, Any]) -> Tensor:
        """log p(latents, observed | inputs) for each data set, on the values' device; -inf outside the support."""
        if not self._inverse.graph.program.has_density:
            raise SccnfError("this model has no density: it uses `noise` or `observe y = ...`")
        device = next((x.device for x in values.values() if isinstance(x, Tensor)), "cpu")
        return bind_values(self._binder(device), values, with_latents=True).score().log_prob

    def graph(self) -> dict[str, Any]:
        """What `sccnf compile --json` prints."""
        return as_json(self._inverse)

    def to_pyro(
        self,
        data: "Data | None" = None,
        *,
        columns: Headings | None = None,
        unconstrained: bool = False,
        device: Device = "cpu",
    ) -> "PyroModel":
        """A Pyro model of one data set, given here or with each call, that has a site for each array.

        With ``unconstrained`` it has one site for NUTS instead, with discrete latents summed out.
        """
        from sccnf.interop.pyro_model import PyroModel

        return PyroModel(self._binder(device), data, columns, unconstrained)

    def __repr__(self) -> str:
        return as_text(self._inverse)

    def _simulated(
        self, n: int, seed: int | None, data: "Data | None", columns: Headings | None, device: Device
    ) -> Simulated:
        binder = self._binder(device)
        designs = Designs(binder.runtime, None if data is None else binder.bind(data, True, columns))
        with seeded(seed, binder.runtime.device):
            return simulate(binder, designs, n)

    def _binder(self, device: Device, mask: str = "faithful", seed: int = 0) -> Binder:
        key = (choose_device(device), mask, seed if mask == "random" else 0)
        if key not in self._binders:
            self._binders[key] = Binder(Runtime(self._compilation, *key))
        return self._binders[key]


class Guide:
    """A trained approximation to the posterior, for every data set of its model."""

    def __init__(self, trained: training.Trained) -> None:
        self._trained, self._network = trained, trained.network
        self._binder = Binder(trained.network.runtime)

    @cached_property
    def model(self) -> Model:
        return Model(self._network.runtime.compilation)

    @property
    def settings(self) -> Settings:
        return self._network.settings

    @property
    def simulations(self) -> int:
        """How many simulated data sets training used."""
        return self._trained.simulations

    @property
    def solver_evaluations(self) -> int:
        """Of the velocity, in the latest solve for draws or densities; 0 for a flow with a closed form."""
        return self._network.flow.evaluations

    @property
    def parameter_count(self) -> int:
        return sum(weight.numel() for weight in self._network.parameters())

    @property
    def history(self) -> History:
        """Steps, seconds, skipped batches, and the held-out score on the way."""
        return self._trained.history

    def infer(
        self,
        data: "Data",
        *,
        ess: int = 400,
        raw: bool = False,
        draws: bool = True,
        predictive: bool = False,
        columns: Headings | None = None,
        by_column: PlainHeadings | None = None,
        checkpoint: str | Path | None = None,
        resume: bool = False,
        seed: int = 0,
        limits: Limits = DEFAULT_LIMITS,
        progress: bool = False,
    ) -> Result:
        """Checked posteriors for every data set in a file, DataFrame, dict or list of dicts.

        Args:
            ess: The effective sample size that an answer needs, and the number of draws kept.
            raw: Give the flow's own draws, uncorrected, as `unchecked`.
            draws: Keep draws besides the summary. They take 8 × ``ess`` bytes for each estimate.
            predictive: Also simulate the observations again from each draw.
            columns: What the table calls the model's names.
            by_column: For a vector of the model, the headings of columns that each hold it for one data set.
            checkpoint: A folder that holds the results in place of memory, until ``Result.discard``. The
                same call goes on from whatever it finds finished there.
            resume: Fail if that folder holds only another run's work, rather than start again.
            limits: The sizes of shards, and the most threads and memory.
        """
        request = Request(ess, raw, draws, seed, predictive)
        study = Study(self._binder, request, limits, checkpoint, resume, progress)
        return study.answer(data, with_by_column(columns, by_column), lambda: self._trained)

    def sample(self, values: Mapping[str, Any], draws: int = 400, *, seed: int | None = None) -> dict[str, Tensor]:
        """The flow's uncorrected draws of latents and reports, shaped (data set, draw, ...)."""
        if draws < 1:
            raise SccnfError(f"draws must be at least 1, not {draws}")
        with seeded(seed, self._network.runtime.device):
            return named.sample(self._network, bind_values(self._binder, values, with_latents=False), draws)

    def log_prob(self, values: Mapping[str, Any]) -> Tensor:
        """log q(latents | data) for each data set, in the latents' own units."""
        return named.log_prob(self._network, bind_values(self._binder, values, with_latents=True))

    def check(
        self,
        data: "Data | None" = None,
        *,
        columns: Headings | None = None,
        by_column: PlainHeadings | None = None,
        simulations: int | None = None,
        seed: int = 0,
        progress: bool = False,
    ) -> "Report":
        """Test the guide on fresh simulations, and compare a sample of ``data`` with them."""
        from sccnf.diagnostics.run import check

        return check(self._trained, self._binder, data, with_by_column(columns, by_column), simulations, seed, progress)

    def to_pyro(self, data: "Data | None" = None, *, columns: Headings | None = None) -> "PyroGuide":
        """The flow as a Pyro guide for ``model.to_pyro()``, of one data set that is given here or with each call."""
        from sccnf.interop.pyro_guide import PyroGuide

        return PyroGuide(self._network, self._binder, data, columns)

    def save(self, path: str | Path) -> None:
        """Write the guide and its model to a `.sccnf` file, which ``sccnf.load`` opens."""
        write_saved(path, storage.to_saved(self._trained))

    def __repr__(self) -> str:
        history, name = self.history, self._network.runtime.compilation.source.name
        measure = "symmetric KL" if self._network.runtime.example.has_density else "-log q"
        score = f", {measure} {history.records[-1].score:.3g}" if history.records else ""
        return (
            f"<Guide for {name}: {self.settings.flow} flow, {history.steps:,} steps in {history.seconds:.1f} s{score}>"
        )


def compile(path: str | Path, consts: Mapping[str, Any] | None = None, *, inverse: str = "auto") -> Model:
    """Compile a model file. ``consts`` supplies or overrides constants, and fixes sizes and inputs."""
    return Model(Compilation(read_source(path), as_constants(consts or {}, "consts"), inverse))


def compile_source(
    text: str, consts: Mapping[str, Any] | None = None, *, inverse: str = "auto", name: str = "<source>"
) -> Model:
    """Compile the text of a model, which errors call by ``name``. The other options are those of ``compile``."""
    return Model(Compilation(Source(name, text.removeprefix("\ufeff")), as_constants(consts or {}, "consts"), inverse))


def train(
    model: Model,
    *,
    data: "Data | None" = None,
    columns: Headings | None = None,
    by_column: PlainHeadings | None = None,
    seconds: float | None = None,
    steps: int | None = None,
    output: str | Path | None = None,
    resume: bool = False,
    device: Device = "cpu",
    progress: bool = False,
    **settings: Any,
) -> Guide:
    """Train a guide, by default for as long as that pays.

    Args:
        data: A table whose sizes, inputs, blanks and data sets training should cover.
        output: Save the guide here, and meanwhile keep a checkpoint beside it for ``resume``.
        settings: ``flow``, ``objective``, ``mask``, ``start``, ``network``, ``width``, ``depth``, ``augment`` and
            ``seed``.
    """
    binder, chosen = _set_up(model, device, settings)
    checkpoint = None if output is None else Checkpoint.beside(output)
    check_outputs([output, checkpoint], [data if isinstance(data, str | Path) else None])
    check_replaceable(output)
    if resume and output is None:
        raise SccnfError("resuming needs the `output` of the unfinished run")
    with claimed(output):
        designs = Designs(binder.runtime, _sample(binder, data, with_by_column(columns, by_column)))
        guide = Guide(training.train(designs, chosen, training.Budget(seconds, steps), progress, checkpoint, resume))
        if output is not None and checkpoint is not None:
            guide.save(output)
            checkpoint.unlink(missing_ok=True)
    return guide


def infer(
    model: Model,
    data: "Data",
    *,
    ess: int = 400,
    raw: bool = False,
    draws: bool = True,
    predictive: bool = False,
    columns: Headings | None = None,
    by_column: PlainHeadings | None = None,
    checkpoint: str | Path | None = None,
    resume: bool = False,
    seconds: float | None = None,
    steps: int | None = None,
    save: str | Path | None = None,
    limits: Limits = DEFAULT_LIMITS,
    device: Device = "cpu",
    progress: bool = False,
    **settings: Any,
) -> Result:
    """The whole job: train for this table as long as that pays, and answer it. ``save`` keeps the guide.

    The other options are those of ``train`` and ``Guide.infer``. A ``checkpoint`` covers the training too.
    """
    binder, chosen = _set_up(model, device, settings)
    request = Request(ess, raw, draws, chosen.seed, predictive)
    check_outputs([save], [data if isinstance(data, str | Path) else None])
    check_replaceable(save)
    study = Study(binder, request, limits, checkpoint, resume, progress)

    def trained() -> training.Trained:
        # Uncorrected draws are only as good as the guide, and a saved one will meet other tables.
        found = study.train(chosen, training.Budget(seconds, steps), for_this_table=not raw and save is None)
        if save is not None:
            Guide(found).save(save)
        return found

    return study.answer(data, with_by_column(columns, by_column), trained)


def _set_up(model: Model, device: Device, settings: Mapping[str, Any]) -> tuple[Binder, Settings]:
    if not isinstance(model, Model):
        advice = "call its own `infer`" if isinstance(model, Guide) else "make one with `sccnf.compile`"
        raise SccnfError(f"this needs a model, not a {type(model).__name__}: {advice}")
    known = vars(Settings())
    if unknown := sorted(settings.keys() - known.keys()):
        raise SccnfError(f"unknown option `{unknown[0]}`; the guide's settings are {', '.join(known)}")
    chosen = Settings(**settings)
    return model._binder(device, chosen.mask, chosen.seed), chosen


def _sample(binder: Binder, data: "Data | None", columns: Headings | None) -> DataSets | None:
    """A table that stands for others, of which a sample is enough."""
    return None if data is None else sample_of(binder.pieces(data, SETS_READ_AT_ONCE, True, columns))


def load(path: str | Path, *, device: Device = "cpu") -> "Guide | Field":
    """Open a `.sccnf` file. No code in it is run."""
    saved, chosen = read_saved(path), choose_device(device)
    if saved.kind == "field":
        return importlib.import_module("sccnf.fields").Field.from_saved(saved, chosen)
    if saved.kind != storage.KIND:
        raise SccnfError(f"{path} holds a {saved.kind}, not a trained guide or field")
    return Guide(storage.from_saved(saved, chosen))
