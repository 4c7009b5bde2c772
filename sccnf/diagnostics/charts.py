"""The page's small charts, as inline SVG that the style sheet colours."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

_LEFT = 56
_RIGHT = 20
_TOP = 8
_BOTTOM = 38
_DECADES_FOR_LOG = 1.5
_FARTHEST = 5  # interquartile ranges
_WIDTH_OF_A_DIGIT = 9

Numbers = Sequence[float]


@dataclass(frozen=True)
class Axis:
    """The range and label of one axis of a chart."""

    low: float
    high: float
    label: str
    is_log: bool = False
    is_percent: bool = False

    @staticmethod
    def around(values: Numbers, label: str) -> "Axis":
        """Logarithmic if the values are positive and span decades."""
        low, high = min(values), max(values)
        if low > 0 and math.log10(high) - math.log10(low) > _DECADES_FOR_LOG:
            return Axis(low / 1.2, high * 1.2, label, is_log=True)
        margin = 0.05 * (high - low) or 0.5 * max(1.0, abs(low))
        return Axis(low - margin, high + margin, label)

    def share(self, value: float) -> float:
        """How far along the axis a value lies. What is beyond an end is put on it."""
        scale = math.log if self.is_log else float
        value = min(max(value, self.low), self.high)
        return (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))

    def ticks(self) -> list[tuple[float, str]]:
        if self.is_log:
            powers = MaxNLocator(4, integer=True).tick_values(math.log10(self.low), math.log10(self.high))
            values = [10.0 ** float(power) for power in powers if abs(power) < 308]
        else:
            values = list(map(float, MaxNLocator(4, steps=[1, 2, 5, 10]).tick_values(self.low, self.high)))
        slack = 0 if self.is_log else 1e-9 * (self.high - self.low)
        values = [x if abs(x) > slack else 0.0 for x in values if self.low - slack <= x <= self.high + slack]
        for digits in range(4, 16):
            texts = [f"{100 * x:.{digits}g}%" if self.is_percent else f"{x:.{digits}g}" for x in values]
            if len(set(texts)) == len(texts):
                break
        return [
            (x, text.replace("e+0", "e").replace("e-0", "e-").replace("-", "−"))
            for x, text in zip(values, texts, strict=True)
        ]


@dataclass
class Chart:
    """An SVG drawing of ``width`` by ``height`` pixels, to which marks are added in the units of its axes."""

    x: Axis
    y: Axis
    width: int = 240
    height: int = 170
    marks: list[str] = field(default_factory=list)

    def _across(self, x: float) -> str:
        return f"{_LEFT + self.x.share(x) * (self.width - _LEFT - _RIGHT):.1f}"

    def _down(self, y: float) -> str:
        return f"{self.height - _BOTTOM - self.y.share(y) * (self.height - _TOP - _BOTTOM):.1f}"

    def path(self, style: str, *strokes: tuple[Numbers, Numbers]) -> None:
        moves = ("M" + " ".join(f"{self._across(x)},{self._down(y)}" for x, y in zip(*s, strict=True)) for s in strokes)
        self.marks.append(f'<path class="{style}" d="{"".join(moves)}"/>')

    def svg(self, description: str) -> str:
        bottom, grid, texts = self.height - _BOTTOM, [], []
        across = self.x.ticks()
        is_crowded = _WIDTH_OF_A_DIGIT * sum(len(text) + 1 for _, text in across) > self.width - _LEFT
        for x, text in across[:: 1 + is_crowded]:
            grid.append(f"M{self._across(x)},{bottom}v4")
            texts.append(f'<text x="{self._across(x)}" y="{bottom + 16}">{text}</text>')
        for y, text in self.y.ticks():
            grid.append(f"M{_LEFT},{self._down(y)}H{self.width - _RIGHT}")
            texts.append(f'<text class="end" x="{_LEFT - 5}" y="{self._down(y)}" dy="3.5">{text}</text>')
        texts.append(
            f'<text x="{(_LEFT + self.width - _RIGHT) // 2}" y="{self.height - 5}">{escape(self.x.label)}</text>'
        )
        texts.append(f'<text transform="translate(10 {(_TOP + bottom) // 2})rotate(-90)">{escape(self.y.label)}</text>')
        return (
            f'<svg viewBox="0 0 {self.width} {self.height}" role="img" aria-label="{escape(description)}">'
            f'<path class="grid" d="{"".join(grid)}M{_LEFT},{bottom}H{self.width - _RIGHT}"/>'
            f"{''.join(self.marks)}{''.join(texts)}</svg>"
        )


def calibration_chart(name: str, levels: Numbers, curves: Mapping[str, Any]) -> str:
    """The ranks' distribution function and the intervals' coverage, each less its level, within their band."""
    x = [0.0, *levels, 1.0]
    gaps = {key: [0.0, *np.subtract(curves[key], levels), 0.0] for key in ("low", "high", "ranks", "coverage")}
    reach = 1.1 * max(abs(gap) for own in gaps.values() for gap in own)
    chart = Chart(Axis(0, 1, "level", is_percent=True), Axis(-reach, reach, "found − expected", is_percent=True))
    chart.path("band", ([*x, *x[::-1]], [*gaps["low"], *gaps["high"][::-1]]))
    chart.path("first line", (x, gaps["ranks"]))
    chart.path("second line dashed", (x, gaps["coverage"]))
    return chart.svg(f"Calibration of {name}: {'inside' if curves['passed'] else 'outside'} the band")


def recovery_chart(name: str, points: Mapping[str, Numbers]) -> str:
    """Posterior medians and intervals against the true values of simulations."""
    truth = Axis.around([*points["truth"], *points["q50"]], "true value")
    lower, upper = np.quantile(points["truth"], [0.25, 0.75])
    if not truth.is_log and lower < upper:  # one draw from a heavy tail would squeeze the rest into a dot
        is_near = np.abs(np.subtract(points["truth"], (lower + upper) / 2)) <= _FARTHEST * (upper - lower)
        points = {key: np.compress(is_near, values).tolist() for key, values in points.items()}
        truth = Axis.around([*points["truth"], *points["q50"]], truth.label)
    chart = Chart(truth, Axis(truth.low, truth.high, "estimate", truth.is_log), height=200)
    chart.path("rule", ([truth.low, truth.high], [truth.low, truth.high]))
    chart.path(
        "whisker", *(([x, x], ends) for x, *ends in zip(points["truth"], points["q5"], points["q95"], strict=True))
    )
    chart.path("first dots", *(([x, x], [y, y]) for x, y in zip(points["truth"], points["q50"], strict=True)))
    return chart.svg(f"Estimates of {name} against its true values")


def histogram_chart(
    label: str,
    simulated: Mapping[str, Any],
    yours: Mapping[str, Any] | None,
    is_percent: bool = False,
    limit: float | None = None,
) -> str:
    """A histogram over the ``simulated`` data sets, with that over the user's own if there is one."""
    series = [("first bars", simulated), *([("second bars", yours)] if yours else [])]
    low, high, top = simulated["low"], simulated["high"], 1.08 * max(max(x["shares"]) for _, x in series)
    chart = Chart(Axis(low, high, label, is_percent=is_percent), Axis(0, top, "data sets", is_percent=True), 380, 190)
    for style, x in series:
        edges = np.linspace(low, high, len(x["shares"]) + 1).repeat(2).tolist()
        chart.path(style, (edges, [0, *np.repeat(x["shares"], 2), 0]))
    if limit is not None:
        chart.path("rule", ([limit, limit], [0, top]))
    return chart.svg(f"Histogram of {label}")


def training_chart(steps: Numbers, scores: Numbers, score: str) -> str:
    """The held-out score against the step of training."""
    chart = Chart(Axis(0, max(1, steps[-1]), "training steps"), Axis.around(scores, score), 380, 190)
    chart.path("first line", (steps, scores))
    chart.path("first dots", *(([x, x], [y, y]) for x, y in zip(steps, scores, strict=True)))
    return chart.svg(f"{score} during training")
