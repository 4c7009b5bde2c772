"""How good a guide is after a fixed time, and how fast it then answers."""

from pathlib import Path

import sccnf
from benchmarks import common

LARGE = Path(__file__).parent / "models" / "large"
SECONDS = {
    "gaussian_tree": 15,
    "circuit": 30,
    "diffusion_mri": 30,
    "dose_response": 60,
    "pharmacokinetics": 60,
    "psychometric": 60,
    "radial_velocity": 60,
    **dict.fromkeys(sorted(path.stem for path in LARGE.glob("*.ppl")), 60),
}
COLUMNS = (
    "model",
    "seconds",
    "symmetric KL",
    "-log q",
    "flow's ESS",
    "worst tenth",
    "draws/s",
    "ok",
    "by the flow",
    "ms a data set",
)


def measure(name: str, seconds: float, device: str, rows: int) -> tuple[object, ...]:
    """Train one model's guide for ``seconds``, answer a table with it, and return the figures."""
    is_large = (LARGE / f"{name}.ppl").exists()
    model = sccnf.compile(LARGE / f"{name}.ppl") if is_large else common.example(name)
    rows //= 100 if name == "radial_velocity" else 20 if is_large else 1
    has_designs = common.designs(name, 1, 0) is not None
    guide = sccnf.train(
        model, seconds=seconds, data=common.simulated(model, name, 2000, 0) if has_designs else None, device=device
    )

    table = common.simulated(model, name, rows, seed=1)
    efficiency = guide.infer(table, raw=True, ess=1000, draws=False).summary["ess"].fillna(0) / 1000
    # One shape signature, so that the arrays are rectangular.
    values = model.simulate(20 * rows, seed=2, data=common.designs(name, 1, 2))
    loss = -guide.log_prob(values).mean()
    with common.timed() as drawing:
        guide.sample({key: x[:rows] for key, x in values.items()}, draws=1000)
    with common.timed() as answering:
        summary = guide.infer(table, draws=False).summary
    is_ok = summary["verdict"] == "ok"
    shares = (
        efficiency.median(),
        efficiency.quantile(0.1),
        is_ok.mean(),
        (is_ok & (summary["method"] == "flow")).mean(),
    )
    median, worst, ok, by_flow = (f"{share:.1%}" for share in shares)
    speed = f"{round(rows * 1000 / drawing.seconds, -3):,.0f}"
    return (
        name,
        seconds,
        guide.history.records[-1].score,
        f"{loss:.3f}",
        median,
        worst,
        speed,
        ok,
        by_flow,
        1000 * answering.seconds / rows,
    )


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("names", nargs="*", default=list(SECONDS))
    parser.add_argument("--seconds", type=float, help="in place of each model's own")
    parser.add_argument("--rows", type=int, default=2000, help="held-out data sets; far fewer for the costly models")
    options = parser.parse_args()
    common.begin(options)
    common.print_row(*COLUMNS, is_header=True)
    for name in options.names:
        common.print_row(*measure(name, options.seconds or SECONDS[name], options.device, options.rows))


if __name__ == "__main__":
    main()
