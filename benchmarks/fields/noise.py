"""Does a small D tolerate noise during sampling better?"""

from benchmarks.fields.study import EXTRA_DIMS, Study, run, table
from sccnf.fields import Sampler

STRENGTHS = (0.0, 0.1, 0.2)


def noise_injection(study: Study) -> None:
    """Fréchet distance with noise of α σ injected before each of 18 Heun steps."""

    def row(D: float) -> list[object]:
        field = study.field(D=D)
        return [D, *(study.evaluate(field, Sampler("heun", noise=alpha)).frechet_distance for alpha in STRENGTHS)]

    table(["D", *(f"α = {alpha:g}" for alpha in STRENGTHS)], map(row, EXTRA_DIMS))


if __name__ == "__main__":
    run(noise_injection)
