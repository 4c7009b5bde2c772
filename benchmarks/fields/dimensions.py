"""Does the number of extra dimensions matter to quality?"""

from benchmarks.fields.study import EXTRA_DIMS, Study, run, table


def quality_against_d(study: Study) -> None:
    """Quality against D. The last row repeats D = 128 from another seed, to show what chance alone does."""

    def row(name: str, **options: float) -> list[object]:
        result = study.evaluate(study.field("pfgm++", **options))
        return [name, result.frechet_distance, result.classifier_score]

    rows = [row(str(D), D=D) for D in EXTRA_DIMS]
    table(["D", "Fréchet distance", "classifier score"], [*rows, row("128 again", seed=study.seed + 1)])


if __name__ == "__main__":
    run(quality_against_d)
