"""A seeded slice of `python -m benchmarks.audit`: `ok` means right, and nearly every row is `ok`."""

from benchmarks.audit import generator, scoring, truth

# Saturating, periodic, even and product terms, a discrete latent, an unknown noise scale and a hierarchy.
SEEDS = (0, 1, 2, 6, 8, 10, 11, 14, 15, 20)


def test_generated_models_are_answered_and_no_row_is_wrong():
    scores = {}
    for seed in SEEDS:
        problem = generator.generate(seed, rows=40)
        summary, _ = scoring.answer(problem)
        scores[seed] = scoring.judge(summary, truth.compute(problem, truth.Settings()))
    report = "\n".join(f"seed {seed}: {scoring.describe(score)}" for seed, score in scores.items())
    rows = sum(len(score.rows) for score in scores.values())
    assert sum(score.unconverged for score in scores.values()) <= 0.01 * rows
    assert sum(len(score.wrong) for score in scores.values()) == 0, report
    assert sum(len(score.withheld) for score in scores.values()) <= 0.01 * rows, report
