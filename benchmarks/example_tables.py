"""Write the small simulated tables in `models/data` again."""

from pathlib import Path

import numpy as np

from benchmarks import common
from sccnf.files.output import write_arrays, write_columns

FOLDER = Path(__file__).parents[1] / "models"


def write_screen() -> None:
    """The tutorial's table, as a laboratory's spreadsheet would save it, with one well that the reader failed on."""
    values = common.simulated(common.example("dose_response"), "dose_response", 40, seed=1)
    lines = ["Kinase screen (simulated);;;", ";;;", "Compound;Plate;log dose (M);% of control"]
    for k, (doses, wells) in enumerate(zip(values["x"].tolist(), values["y"].tolist(), strict=True)):
        cells = ["NA" if np.isnan(y) else f"{y:.1f}" for y in wells]
        cells[4] = "OVRFLW" if k == 12 else cells[4]
        lines += [f"{k + 1:03};P{1 + k // 16};{x:.2f};{y}".replace(".", ",") for x, y in zip(doses, cells, strict=True)]
    (FOLDER / "data" / "screen.csv").write_text("\n".join(lines) + "\n", encoding="utf-8")


def main() -> None:
    write_screen()
    for path in sorted(FOLDER.glob("*.ppl")):
        name, target = path.stem, FOLDER / "data" / f"{path.stem}.csv"
        if name == "eight_schools":  # its data are real
            continue
        model = common.example(name)
        values = common.simulated(model, name, 40 if name == "radial_velocity" else 10, seed=0)
        if name == "radial_velocity":  # three well observed stars with clear signals
            clear = ((values["K"] > 30) & (values["N"] > 20)).nonzero()[:3, 0]
            values = {key: x[clear] for key, x in values.items()}
        arrays = {key: np.vectorize(lambda x: float(f"{x:.6g}"))(values[key].numpy()) for key in model.data_names}
        if "N" not in values:
            write_arrays(target, arrays)
            continue
        rows, places = np.nonzero(np.arange(int(values["N"].max())) < values["N"].numpy()[:, None])
        write_columns(
            target, {"id": rows} | {key: x[rows, places] if x.ndim == 2 else x[rows] for key, x in arrays.items()}
        )


if __name__ == "__main__":
    main()
