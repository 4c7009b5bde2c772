"""How much faster than plain float32 are the other execution modes?"""

import time

import torch

from benchmarks.fields.study import Study, run, table
from sccnf.fields import Field, train_field
from sccnf.fields.execution import MODES
from sccnf.fields.presets import choose_recipe


def speed(study: Study) -> None:
    """Rows a second after warm-up. `plain` is eager float32 with torch's default TF32 convolutions."""
    device = torch.cuda.get_device_name() if study.device != "cpu" else f"{torch.get_num_threads()} CPU threads"
    print(f"{device}, torch {torch.__version__}, preset {study.preset}\n")

    def row(mode: str) -> list[object]:
        started = time.perf_counter()
        field = train_field(
            study.images, preset=study.preset, steps=100, device=study.device, execution=mode, progress=False
        )
        start_up = time.perf_counter() - started - field.history.seconds
        first, last = field.history.records[0], field.history.records[-1]
        batch = choose_recipe(study.preset, field.design.units.model_shape).batch
        training = batch * (last.step - first.step) / (last.seconds - first.seconds)
        return [mode, start_up, training, *(_sampling(field, study.samples, name, mode) for name in ("heun", "ipndm"))]

    table(["execution", "start-up, s", "training", "sampling by Heun", "sampling by default"], map(row, MODES))


def _sampling(field: Field, n: int, sampler: str, mode: str) -> float:
    field.sample(n, execution=mode)
    started = time.perf_counter()
    field.sample(n, sampler=sampler, execution=mode)  # returns to the host, so the GPU has finished
    return n / (time.perf_counter() - started)


if __name__ == "__main__":
    run(speed)
