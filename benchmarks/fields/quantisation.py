"""Does a small D tolerate rounded weights better?"""

from benchmarks.fields.study import EXTRA_DIMS, Study, run, table

BITS = (9, 8, 7, 6, 5, 4, 3)  # the published experiment stops at 5


def quantisation(study: Study) -> None:
    """Fréchet distance after quantising the weights."""

    def row(D: float) -> list[object]:
        field = study.field(D=D)
        return [D, *(study.evaluate(each).frechet_distance for each in [field, *map(field.quantised, BITS)])]

    table(["D", "float32", *(f"{bits} bits" for bits in BITS)], map(row, EXTRA_DIMS))


if __name__ == "__main__":
    run(quantisation)
