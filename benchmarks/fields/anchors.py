"""Does PFGM need fewer evaluations with log z as its clock than with z?"""

import numpy as np

from benchmarks.fields.study import Study, run, table
from sccnf.fields import Sampler


def anchors(study: Study) -> None:
    """Evaluations of RK45 for PFGM on 64 latents, and the RMS error in data units against tolerance 1e-6."""
    field = study.field("pfgm")
    exact = field.sample(64, sampler=Sampler("rk45", tolerance=1e-6)).values.astype(float)

    def row(tolerance: float) -> list[object]:
        cells: list[object] = [tolerance]
        for anchor in ("time", "level"):
            samples = field.sample(64, sampler=Sampler("rk45", tolerance=tolerance, anchor=anchor))
            cells += [samples.evaluations, float(np.sqrt(np.square(samples.values - exact).mean()))]
        return cells

    table(["tolerance", "log z: evaluations", "error", "z: evaluations", "error"], map(row, (1e-3, 1e-4, 1e-5)))


if __name__ == "__main__":
    run(anchors)
