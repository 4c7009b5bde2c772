"""Pictures and held-out likelihood, with and without classes."""

import numpy as np

from benchmarks.fields.study import Study, run, table
from sccnf.files.images import write_grid


def digits(study: Study) -> None:
    """PFGM++ at D = 128. The picture has two unconditional rows, two by class, and two interpolations."""
    held_out, plain, conditional = study.part(held_out=True), study.field(), study.field(conditional=True)
    rows = np.linspace(0, len(held_out.values) - 1, min(len(held_out.values), study.samples // 8), dtype=int)
    lines = []
    for name, field in [("unconditional", plain), ("by class", conditional)]:
        result, bits = study.evaluate(field), field.likelihood(held_out, rows=rows.tolist()).bits_per_dim
        agreement = "" if result.label_agreement is None else f"{result.label_agreement:.1%}"
        spread = f"{bits.mean():.2f} ± {bits.std(ddof=1) / len(bits) ** 0.5:.2f}"
        lines.append(
            [name, round(field.history.seconds), result.frechet_distance, result.classifier_score, agreement, spread]
        )
    table(["field", "training, s", "Fréchet distance", "classifier score", "as labelled", "held-out bits/dim"], lines)
    print(f"\nJudged by {result.features}; the data's own score is {result.data_classifier_score:.2f}.")

    parts = [
        plain.sample(20, seed=study.seed),
        conditional.sample(20, np.resize(conditional.classes, 20), seed=study.seed + 1),
        plain.interpolate(held_out, rows=[0, 1, 2], frames=10),
    ]
    pictures = plain.design.units.to_pictures(np.concatenate([part.values for part in parts]))
    write_grid(study.out / "field-digits.png", pictures, columns=10)


if __name__ == "__main__":
    run(digits)
