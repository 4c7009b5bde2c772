"""A million diffusion voxels on a GPU from CSV to CSV, start-up and training included, beside NUTS on that GPU."""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

import pandas as pd
import torch

from benchmarks import common
from benchmarks.streaming import write_table
from sccnf.devices import prefers_native_code

MODEL, ESS = "diffusion_mri", 400


def time_infer(table: Path, rows: int, folder: Path) -> None:
    """First with no compiled code on the disk, neither ours nor the driver's, and then with what that run left."""
    summary, cache = folder / "summary.csv", folder / "cache"
    environment = os.environ | {"SCCNF_CACHE": str(cache / "sccnf"), "CUDA_CACHE_PATH": str(cache / "driver")}
    command = common.command("infer", common.model_path(MODEL), table, "-o", summary, "--device", "cuda", "--ess", ESS)
    backend = "native code" if prefers_native_code(torch.device("cuda")) else "torch"
    for name in (f"sccnf with {backend}, first run", f"sccnf with {backend}, code cached"):
        with common.timed() as clock:
            run = subprocess.run(command, env=environment, capture_output=True, text=True)
        if run.returncode:
            raise SystemExit(run.stderr)
        is_ok = pd.read_csv(summary, usecols=["verdict"], engine="pyarrow")["verdict"] == "ok"
        common.print_row(name, f"{clock.seconds:.1f}", f"{int(is_ok.sum()):,} of {rows:,} ok")


def time_nuts(table: Path, rows: int, options: argparse.Namespace) -> None:
    """One batch of chains is timed, and stands for the whole table."""
    from benchmarks import gpu_nuts  # only now, since JAX takes most of the GPU's memory

    signals = pd.read_csv(table, nrows=options.chains).drop(columns="id").to_numpy()
    for mass in options.mass:
        for depth in options.depth:
            cost = gpu_nuts.cost(signals, ESS, options.warm_up, depth, mass == "dense")
            common.print_row(
                f"NUTS, {mass} mass, trees of depth {depth}",
                f"{cost.compile_seconds + rows * cost.seconds_a_voxel:.1f}",
                f"{cost.compile_seconds:.1f} s compiling, {cost.draws:.0f} draws a chain, from {len(signals):,} chains",
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--tools", nargs="+", choices=("sccnf", "nuts"), default=["sccnf", "nuts"])
    parser.add_argument("--table", type=Path, help="where to keep the simulated CSV; it is used if it exists")
    parser.add_argument("--chains", type=int, default=2**17, help="that NUTS runs at once")
    parser.add_argument("--warm-up", type=int, default=300, help="steps of NUTS, a multiple of 50")
    parser.add_argument("--depth", type=int, nargs="+", default=[4], help="of the deepest tree")
    parser.add_argument("--mass", nargs="+", choices=("dense", "diagonal"), default=["dense"])
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    print(f"torch {torch.__version__}, {torch.cuda.get_device_name()}, {os.cpu_count()} cores\n")
    with tempfile.TemporaryDirectory() as folder:
        table = options.table or Path(folder, "table.csv")
        if not table.exists():
            write_table(MODEL, options.rows, table)
        common.print_row("", "seconds", "", is_header=True)
        if "sccnf" in options.tools:
            time_infer(table, options.rows, Path(folder))
        if "nuts" in options.tools:
            time_nuts(table, options.rows, options)


if __name__ == "__main__":
    main()
