"""Time and memory as a plate, a chain and a hierarchy grow tenfold. Each size runs in a process of its own."""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

import torch

import sccnf
from benchmarks import common

MODELS = {
    "rows": (
        (10_000, 100_000),
        "size N; a ~ Normal(0, 1); b ~ Normal(0, 1); s ~ LogNormal(0, 0.5)\n"
        "for i in range(N) { input x[i] ~ Normal(0, 1); observe y[i] ~ Normal(a + b * x[i], s) }",
    ),
    "steps": (
        (200, 2000),
        "size N; s ~ LogNormal(-1, 0.3)\n"
        "for t in range(N) { z[t] ~ Normal(0.9 * z[t - 1] if t else 0, s); observe y[t] ~ Normal(z[t], 0.5) }",
    ),
    "groups": (
        (100, 1000),
        "size N; m ~ Normal(0, 1); s ~ LogNormal(0, 0.3)\n"
        "for j in range(N) { a[j] ~ Normal(m, s); observe y[j] ~ Normal(a[j] * ones(5), 1) }",
    ),
}
STEPS, DRAWS = 64, 1000


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(source: str, size: int, threads: int) -> tuple[float, ...]:
    """The times and the peak memory of one model at one size."""
    torch.set_num_threads(threads)
    sccnf.train(sccnf.compile_source(source, {"N": 20}), steps=2)  # so that imports and first uses are not counted
    before = _peak_megabytes()
    compiling = []
    for _ in range(3):  # the best of three, as one full garbage collection takes longer than the compiler
        with common.timed() as clock:
            model = sccnf.compile_source(source, {"N": size})
        compiling.append(clock.seconds)
    guide = sccnf.train(model, steps=STEPS)
    values = model.simulate(1, seed=0)
    with common.timed() as drawing:
        guide.sample(values, draws=DRAWS)
    return (
        min(compiling),
        1000 * guide.history.seconds / STEPS,
        1000 * drawing.seconds / DRAWS,
        _peak_megabytes() - before,
    )


def main() -> None:
    options = common.parser(__doc__).parse_args()
    common.begin(options)
    common.print_row("size", "compile, s", "training step, ms", "draw, ms", "added memory, MB", is_header=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for unit, (sizes, source) in MODELS.items():
            small, large = (pool.submit(measure, source, size, options.threads).result() for size in sizes)
            common.print_row(f"{sizes[0]:,} {unit}", *small)
            common.print_row(
                f"{sizes[1]:,} {unit}",
                *(f"{b:.4g} ({b / max(a, 1e-9):.1f}×)" for a, b in zip(small, large, strict=True)),
            )


if __name__ == "__main__":
    main()
