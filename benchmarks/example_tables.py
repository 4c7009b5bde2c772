"""Write the small simulated tables in `models/data` again."""

from pathlib import Path

import numpy as np

from benchmarks import common
from sccnf.files.output import write_arrays, write_columns

FOLDER = Path(__file__).parents[1] / "models"


def main() -> None:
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
