"""Does each method recover a Gaussian mixture?"""

import numpy as np
from scipy.special import logsumexp
from scipy.stats import norm

from benchmarks.fields.study import Study, run, table
from sccnf.fields import train_field

MEANS, WEIGHTS, SPREAD = np.array([[-2.0, 0.0], [2.0, 0.0], [0.0, 3.0]]), np.array([0.5, 0.3, 0.2]), 0.3
CASES: list[tuple[str, str | None]] = [
    ("pfgm++", None),
    ("pfgm", None),
    *((path, objective) for path in ("ve", "vp", "subvp", "linear") for objective in ("score", "flow")),
]


def draw(rows: int, seed: int) -> np.ndarray:
    """Draws from the mixture, (rows, 2)."""
    random = np.random.default_rng(seed)
    return MEANS[random.choice(len(MEANS), rows, p=WEIGHTS)] + SPREAD * random.normal(size=(rows, 2))


def log_density(x: np.ndarray) -> np.ndarray:
    """The mixture's exact log density at points of shape (rows, 2)."""
    return logsumexp(norm.logpdf(x[:, None], MEANS, SPREAD).sum(2), axis=1, b=WEIGHTS)


def weights_and_spreads(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each component's share of the rows, and their RMS distance from its true mean along an axis."""
    squares = np.square(x[:, None] - MEANS).mean(2)
    nearest = squares.argmin(1)
    counts = np.bincount(nearest, minlength=len(MEANS))
    return counts / len(x), np.sqrt(np.bincount(nearest, squares.min(1)) / counts)


def mixture(study: Study) -> None:
    """Weights 0.5, 0.3, 0.2 and spread 0.3, from 20,000 rows, with default settings and no budget."""
    data, fresh = draw(20_000, study.seed), draw(2000, study.seed + 1)

    def row(method: str, objective: str | None) -> list[object]:
        field = train_field(
            data, method=method, objective=objective, seed=study.seed, device=study.device, progress=False
        )
        weights, spreads = weights_and_spreads(field.sample(20_000).values)
        solved = weights_and_spreads(field.sample(20_000, sampler="rk45").values)[1]
        figures = (", ".join(f"{value:.3f}" for value in values) for values in (weights, spreads, solved))
        kl = (log_density(fresh) - field.log_prob(fresh)).mean()
        return [field.design.method, round(field.history.seconds), *figures, f"{kl:.3f}"]

    table(
        ["method", "training, s", "weights", "spreads", "spreads by RK45", "KL, nats"], (row(*case) for case in CASES)
    )


if __name__ == "__main__":
    run(mixture)
