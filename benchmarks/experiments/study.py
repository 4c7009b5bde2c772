"""What the experiments share: their options, timed runs that are stored as they finish, and tables."""

import argparse
import json
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import sccnf
from benchmarks import common
from sccnf.files.atomic import replacing

Run = dict[str, Any]
Size = TypeVar("Size")


def parser(description: str | None) -> argparse.ArgumentParser:
    """The options that every experiment takes."""
    options = common.parser(description)
    options.add_argument("--quick", action="store_true", help="a few seconds, to show that the command works")
    options.add_argument("--seeds", type=int, help="runs of each kind (default 3, or 1 if quick)")
    options.add_argument("--out", type=Path, default=Path("out/experiments"), help="for tables, figures and raw runs")
    options.add_argument("--reuse", action="store_true", help="keep the raw runs that are there, and add the rest")
    return options


@dataclass
class Study:
    """One experiment: its options, its stored runs and its tables."""

    name: str
    options: argparse.Namespace
    _runs: dict[str, Run] = field(default_factory=dict)
    _tables: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        common.begin(self.options)
        self.options.out.mkdir(parents=True, exist_ok=True)
        if self.options.reuse and self.path(".json").exists():
            self._runs = json.loads(self.path(".json").read_text())
        # Imports and first uses must not count against whichever run comes first.
        sccnf.train(common.example("circle"), steps=1, flow="ffjord", start="prior", device=self.options.device)

    def path(self, ending: str) -> Path:
        return self.options.out / f"experiment-{self.name}{ending}"

    def sized(self, full: Size, quick: Size) -> Size:
        return quick if self.options.quick else full

    @property
    def seeds(self) -> range:
        return range(self.options.seeds or self.sized(3, 1))

    def once(self, key: object, run: Callable[[], Run]) -> Run:
        """The stored result of ``run``, which ``key`` must tell from all others."""
        text = json.dumps([key, self.options.quick], sort_keys=True)
        if text not in self._runs:
            self._runs[text] = run()
            self._write(".json", json.dumps(self._runs))
        return self._runs[text]

    def trained(
        self, name: str, model: sccnf.Model, measure: Callable[[sccnf.Guide], Run], data: Any = None, **settings: Any
    ) -> Run:
        """Train one guide. Returns its cost, and what ``measure`` finds."""

        def run() -> Run:
            with common.timed() as clock:
                guide = sccnf.train(model, data=data, device=self.options.device, **settings)
            history = guide.history
            cost = {"seconds": clock.seconds, "steps": history.steps, "simulations": guide.simulations}
            return cost | {"ms a step": 1000 * history.seconds / max(1, history.steps)} | measure(guide)

        return self.once([name, settings], run)

    def over_seeds(
        self, name: str, model: sccnf.Model, measure: Callable[[sccnf.Guide], Run], data: Any = None, **settings: Any
    ) -> list[Run]:
        return [self.trained(name, model, measure, data, seed=seed, **settings) for seed in self.seeds]

    def table(self, title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """Print Markdown, and add it to this experiment's file."""
        lines = ["| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows]]
        self._tables.append("\n".join([title, "", *lines, ""]))
        print(self._tables[-1], flush=True)
        self._write(".md", "\n".join(self._tables))

    def _write(self, ending: str, text: str) -> None:
        with replacing(self.path(ending)) as file:
            file.write(text.encode())


def command(main: Callable[[], None]) -> None:
    """Run an experiment, and show a user's mistake as a message."""
    try:
        main()
    except sccnf.SccnfError as error:
        raise SystemExit(error.report()) from error


def median(runs: Sequence[Run], name: str) -> float:
    """The median of one measure over runs."""
    return statistics.median(run[name] for run in runs)


def number(value: float) -> str:
    """A figure for a table, with two or three significant digits, or whole from 100 up."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e8 else f"{value:.3g}" if abs(value) >= 1 else f"{value:.2g}"


def spread(runs: Sequence[Run], name: str) -> str:
    """The median over seeds, with the least and the most."""
    middle, values = number(median(runs, name)), [run[name] for run in runs]
    low, high = number(min(values)), number(max(values))
    return middle if low == high else f"{middle} ({low} to {high})"


def cells(runs: Sequence[Run], names: Sequence[str], with_spread: Sequence[str]) -> list[str]:
    """The median of each measure, with its spread for those in ``with_spread``."""
    return [spread(runs, name) if name in with_spread else number(median(runs, name)) for name in names]
