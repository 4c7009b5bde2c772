"""Seven posteriors with published answers (Magnusson et al., posteriordb), answered with default settings.

A posterior passes if every mean is within 0.1 sd and every sd within 10%.
"""

from pathlib import Path

import pandas as pd

import sccnf
from benchmarks import common

MODELS = Path(__file__).parent / "models" / "posteriordb"


def errors(summary: pd.DataFrame, answers: Path) -> tuple[float, float]:
    """The worst error of a mean, in sds, and the worst relative error of an sd."""
    truth = pd.read_csv(answers, index_col="variable")
    mean, sd = (summary.loc[0, [f"{name}.{x}" for name in truth.index]].to_numpy(float) for x in ("mean", "sd"))
    return float(((mean - truth["mean"]) / truth["sd"]).abs().max()), float((sd / truth["sd"] - 1).abs().max())


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("names", nargs="*", default=sorted(path.stem for path in MODELS.glob("*.ppl")))
    options = parser.parse_args()
    common.begin(options)
    common.print_row(
        "posterior", "verdict", "method", "worst mean, sds", "worst sd", "passes", "seconds", is_header=True
    )
    for name in options.names:
        folder = options.reference / "posteriordb" / name
        with common.timed() as clock:
            model = sccnf.compile(MODELS / f"{name}.ppl")
            summary = sccnf.infer(model, folder / "data.json", ess=4000, device=options.device).summary
        mean, sd = errors(summary, folder / "posterior.csv")
        passes = "yes" if mean < 0.1 and sd < 0.1 else "no"
        common.print_row(name, summary["verdict"][0], summary["method"][0], mean, f"{sd:.1%}", passes, clock.seconds)


if __name__ == "__main__":
    main()
