"""Answering a table with some stages of the samplers switched off."""

from types import SimpleNamespace

from sccnf.batch.answerer import Answerer, Request
from sccnf.results import display
from sccnf.results.shapes import Shapes
from sccnf.samplers.settings import Settings

#: No importance weights pass, so tempered SMC answers.
ONLY_SMC = Settings(flow_budget=0, nested_budget=0, mixture_budget=0, adapted_budget=0)
#: The same from a reference that knows only the prior.
BLIND_SMC = Settings(rounds=(), flow_budget=0, nested_budget=0, mixture_budget=0, adapted_budget=0, adaptations=0)


def infer_with(settings, guide, data, ess=400):
    """The `summary` and `draws` of ``guide.infer``."""
    table = guide._binder.bind(data)
    shapes = Shapes.of(guide._binder, table.groups)
    answers = Answerer(guide._trained, shapes, Request(ess, keep_draws=True), settings)(table)
    return SimpleNamespace(summary=display.as_frame([answers.columns()]), draws=answers.draws)
