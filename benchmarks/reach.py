"""How narrow an isolated mode can be before the search misses it.

The latents have a standard Normal prior, and the likelihood is flat but for one Gaussian spike, which holds half of
the posterior. Each data set has its spike at another place, two prior sds from the centre. An `ok` row has lost the
spike if its log evidence, which is log 2 with it and 0 without, is nearer to 0.
"""

import numpy as np

import sccnf
from benchmarks import common

# A Normal's log density at 0 is -log(scale) - log √(2π), so this likelihood is 1 + height × spike.
SOURCE = """const D = 1
input centre[D]
input width
input height
z ~ Normal(zeros(D), 1)
spike = exp(-0.5 * sum(((z - centre) / width) ** 2))
observe y ~ Normal(0, 1 / (sqrt(2 * pi) * (1 + height * spike)))"""
WIDTHS = (0.3, 0.1, 0.03, 0.01, 0.003, 0.001)
_DISTANCE = 2.0


def table(dimensions: int, width: float, rows: int) -> common.Arrays:
    directions = np.random.default_rng(0).normal(size=(rows, dimensions))
    centres = _DISTANCE * directions / np.linalg.norm(directions, axis=1, keepdims=True)
    variance = 1 + width**2
    mean_of_spike = (width**2 / variance) ** (dimensions / 2) * np.exp(-(_DISTANCE**2) / (2 * variance))
    inputs = {"width": width, "height": 1 / mean_of_spike, "y": 0.0}
    return {"centre": centres} | {name: np.full(rows, value) for name, value in inputs.items()}


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--rows", type=int, default=200)
    options = parser.parse_args()
    common.begin(options)
    common.print_row("latents", *(f"sd {width:g}" for width in WIDTHS), is_header=True)
    for dimensions in (1, 2, 3, 5):
        model, cells = sccnf.compile_source(SOURCE, {"D": dimensions}), []
        for width in WIDTHS:
            data = table(dimensions, width, options.rows)
            summary = sccnf.infer(model, data, draws=False, device=options.device).summary
            is_lost = (summary["verdict"] == "ok") & (summary["log_evidence"] < np.log(2) / 2)
            cells.append(f"{is_lost.mean():.0%}")
        common.print_row(dimensions, *cells)


if __name__ == "__main__":
    main()
