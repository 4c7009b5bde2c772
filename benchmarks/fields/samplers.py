"""Is the default sampler at 17 evaluations as good as Heun at 35?"""

import math

import numpy as np

from benchmarks.fields.study import Study, run, table
from sccnf.fields import Field, Sampler

_SAMPLERS = {"iPNDM 17": Sampler(), "Heun 35": Sampler("heun"), "Heun 17": Sampler("heun", 9)}


def samplers(study: Study) -> None:
    """From the same latents: Fréchet distance, and mean RMS error against Heun at 199 evaluations."""

    def row(field: Field) -> list[object]:
        n = study.samples // 8
        exact = field.sample(n, sampler=Sampler("heun", 100), execution="plain").values.astype(float)
        cells: list[object] = [field.design.method]
        for sampler in _SAMPLERS.values():
            squares = np.square(field.sample(n, sampler=sampler).values - exact).reshape(n, -1)
            cells += [study.evaluate(field, sampler).frechet_distance, float(np.sqrt(squares.mean(1)).mean())]
        return cells

    fields = [study.field(), study.field(D=math.inf), *map(study.field, ("pfgm", "vp", "linear"))]
    table(["field", *(cell for name in _SAMPLERS for cell in (f"{name}: distance", "error"))], map(row, fields))


if __name__ == "__main__":
    run(samplers)
