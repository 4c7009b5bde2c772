"""The report as one HTML page. Every text goes through ``_tag``, which escapes whatever is not yet markup."""

import base64
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from importlib.resources import files
from typing import Any

from PIL import Image

from sccnf.compiler.analysis.masks import Mask
from sccnf.compiler.analysis.plot import draw
from sccnf.diagnostics import charts
from sccnf.diagnostics.verdict import percent
from sccnf.errors import SccnfError
from sccnf.samplers.weights import HIGHEST_K_HAT

_STATUS = {"pass": "Passed", "warn": "Caution", "incomplete": "Not tested", "fail": "Failed", "note": "Note"}
_KINDS = {"checked": "Checked answers", "flow": "The flow alone"}
_DIVERGENCES = {
    "forward": "misses plausible values",
    "backward": "proposes implausible values",
    "symmetric": "does either",
}
_RESIDUALS = {"runs": "Long runs on one side of the fit", "outliers": "Outliers"}
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_LONGEST_LISTING = 20_000

Found = Mapping[str, Any]


class _Markup(str):
    """Text that is HTML already."""


def render(found: Found, mask: Mask | None) -> str:
    """The page for a check's figures. With a ``mask``, it includes the picture of the graph."""
    name, training = found["model"]["name"], found["training"]
    sections: dict[str, list[str]] = {
        "Your data": list(_data(found)),
        "Calibration": list(_calibration(found)),
        "Recovery": list(_recovery(found)),
        "Efficiency": list(_efficiency(found)),
        "Training": list(_training(found)),
        "Model": list(_model(found, mask)),
        "Left out": [_tag("p", reason) for reason in found["left_out"].values()],
    }
    anchors = {title: title.lower().replace(" ", "-") for title, parts in sections.items() if parts}
    about = f"{training['settings']['flow']} flow, trained for {training['steps']:,} steps"
    body = _tag(
        "main",
        _tag("header", _tag("p", "sccnf check", css="eyebrow"), _tag("h1", name), _tag("p", about, css="quiet")),
        _verdict(found["verdict"]),
        _tag("nav", *(_tag("a", title, href=f"#{anchor}") for title, anchor in anchors.items())),
        *(_tag("section", _tag("h2", title), *sections[title], id=anchor) for title, anchor in anchors.items()),
    )
    style = files("sccnf.diagnostics").joinpath("page.css").read_text(encoding="utf-8")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"{_tag('title', f'Check of {name}')}<style>{style}</style></head><body>{body}</body></html>\n"
    )


def _tag(name: str, *children: str, css: str = "", **attributes: str) -> _Markup:
    shown = "".join(f' {key}="{escape(value)}"' for key, value in {"class": css, **attributes}.items() if value)
    inside = "".join(child if isinstance(child, _Markup) else escape(child) for child in children)
    if name == "img":
        return _Markup(f"<img{shown}>")
    return _Markup(f"<{name}{shown}>{inside}</{name}>")


def _prose(text: str) -> list[str]:
    """With commands and options set as code, so that they do not break across lines."""
    pieces = re.split(r"(sccnf infer|--[a-z]+)", text)
    return [_tag("code", piece) if k % 2 else piece for k, piece in enumerate(pieces)]


def _badge(status: str, text: str = "") -> _Markup:
    return _tag("span", text or _STATUS[status], css=f"badge {status}")


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> _Markup:
    body = (_tag("tr", _tag("th", row[0], scope="row"), *(_tag("td", cell) for cell in row[1:])) for row in rows)
    head = _tag("thead", _tag("tr", *(_tag("th", heading, scope="col") for heading in headings)))
    return _tag("div", _tag("table", head, _tag("tbody", *body)), css="scroll")


def _figure(svg: str, title: str, *remarks: str) -> _Markup:
    return _tag("figure", _tag("figcaption", _tag("b", title), _tag("span", *remarks)), _Markup(svg))


def _legend(*entries: tuple[str, str]) -> _Markup:
    return _tag("p", *(_tag("span", _tag("i", css=style), text) for style, text in entries), css="legend")


def _number(value: float | None, digits: int = 2) -> str:
    if value is None:
        return "–"
    return (f"{round(value, digits) + 0:.{digits}f}" if abs(value) < 1000 else f"{value:.3g}").replace("-", "−")


def _verdict(verdict: Found) -> _Markup:
    items = []
    for x in verdict["findings"]:
        advice = "" if x["advice"] in verdict["advice"] else x["advice"]
        text = _tag("p", _tag("b", *_prose(x["title"])), " ", *_prose(f"{x['detail']} {advice}"))
        items.append(_tag("li", _badge(x["status"]), text))
    next_step = _tag("p", _tag("b", "What to do: "), *_prose(verdict["advice"]))
    top = _tag("div", _tag("h2", *_prose(verdict["headline"])), next_step)
    return _tag("section", top, _tag("ul", *items), css=f"verdict {verdict['status']}")


def _data(found: Found) -> Iterator[str]:
    if (data := found["data"]) is None:
        return
    valid = data["data_sets"] - data["invalid"]
    scope = f"A random {data['sampled']:,} of your {valid:,}" if data["sampled"] < valid else f"Your {valid:,}"
    scope = "Your valid data set was" if valid == 1 else f"{scope} valid data sets were each"
    yield _tag(
        "p",
        f"{scope} set beside simulations with the same sizes and inputs. Your data may fill only a small part of "
        "the simulated range, but should not lie outside it.",
    )
    yield _legend(("first box", "simulated"), ("second box", "your data"))
    figures = []
    for x in data["ranges"]:
        svg = charts.histogram_chart(x["feature"], x["simulated"], x["yours"])
        remark = f"{x['unusual']:,} of {x['data_sets']:,} outside"
        figures.append(
            _figure(
                svg, f"{x['feature'].capitalize()} of {x['name']}", remark if x["passed"] else _badge("warn", remark)
            )
        )
    yield _tag("div", *figures, css="grid wide")
    if data["atypical"]:
        rows = [("Atypical for the model", data["answers"]["atypical"] / data["sampled"], data["atypical"])]
        rows += [
            (f"{_RESIDUALS[x['feature']]} ({x['name']})", x["unusual"] / x["data_sets"], x) for x in data["residuals"]
        ]
        yield _tag("h3", "Signs of a poor fit")
        yield _tag("p", "The share of data sets that show each sign. A right model shows them too, by chance.")
        yield _table(
            ("Sign", "Your data", "By chance", "Result"),
            (
                (sign, percent(share), percent(x["expected_share"]), _badge("pass" if x["passed"] else "warn"))
                for sign, share, x in rows
            ),
        )
    if data["invalid"]:
        yield _tag("h3", f"Invalid data sets: {data['invalid']:,}")
        yield _tag("ul", *(_tag("li", _tag("b", x["id"]), f": {x['reason']}") for x in data["faults"]))


def _calibration(found: Found) -> Iterator[str]:
    if not (kinds := {kind: found["calibration"][kind] for kind in _KINDS if kind in found["calibration"]}):
        return
    yield _tag(
        "p",
        "Simulated data sets have known true values, so we can count how often an interval holds the truth. "
        "A 90% interval should do so 90% of the time.",
    )
    yield _table(
        ("Interval", *(f"{level}%" for level in next(iter(kinds.values()))["coverage"]), "Result"),
        (
            (_KINDS[kind], *map(percent, x["coverage"].values()), _badge("fail" if x["failed"] else "pass"))
            for kind, x in kinds.items()
        ),
    )
    tested, shown = max(x["tested"] for x in kinds.values()), len(found["quantities"])
    yield _tag(
        "p",
        "Each chart below does the same for one quantity at every level. Both lines should stay in the grey band: "
        "for exact answers, all the lines of all the charts do so in 999 checks of 1,000. A dashed line below the "
        "band means intervals that are too narrow, and above it too wide. A solid line that arches above the band "
        "means estimates that are too high, and below it too low.",
        f" All {tested:,} quantities were tested; these {shown} are the worst of each array, then of the rest."
        if tested > shown
        else "",
    )
    for kind, x in kinds.items():
        is_given = kind == "checked" or not found["model"]["has_density"]
        source = "What sccnf infer gives" if is_given else "What --raw gives, before any correction"
        yield _tag("h3", _KINDS[kind])
        yield _tag("p", *_prose(f"{source}, on {x['data_sets']:,} simulations."))
        yield _legend(
            ("first stroke", "rank of the truth"), ("second stroke dashed", "coverage"), ("band box", "chance")
        )
        figures = (
            _figure(
                charts.calibration_chart(own["name"], found["levels"], own[kind]),
                own["name"],
                "" if own[kind]["passed"] else _badge("fail", "Outside"),
            )
            for own in found["quantities"]
            if kind in own
        )
        yield _tag("div", *figures, css="grid")


def _recovery(found: Found) -> Iterator[str]:
    if not (quantities := [x for x in found["quantities"] if x["recovery"]["truth"]]):
        return
    yield _tag(
        "p",
        "How much can such data tell you? Each dot is the estimate (the median, with its 90% interval) for one "
        "simulated data set, extremes aside. Dots along the diagonal mean that the quantity is well determined. "
        "Contraction is the share of the prior's variance that a typical data set removes, and r is the rank "
        "correlation of estimate and truth. "
        "If the answers passed the tests above, low values are a limit of the experiment.",
    )
    figures = (
        _figure(
            charts.recovery_chart(x["name"], x["recovery"]),
            x["name"],
            f"contraction {_number(x['contraction'])} · r {_number(x['correlation'])}",
        )
        for x in quantities
    )
    yield _tag("div", *figures, css="grid stacked")


def _efficiency(found: Found) -> Iterator[str]:
    if (simulated := found["answers"]) is None:
        return
    yours = found["data"]["answers"] if found["data"] else None
    yield _tag(
        "p",
        "The flow proposes draws and the model weighs them. The effective sample size (ESS) is the share of draws "
        f"that still count afterwards: higher is faster. Where k̂ is above {HIGHEST_K_HAT}, the weights cannot be "
        "trusted. Data sets that fall short go on to slower methods, adapted and then SMC, or get no answer.",
    )
    if yours:
        yield _legend(("first box", "simulated"), ("second box", "your data"))
    ess = charts.histogram_chart("share of the draws", simulated["efficiency"], yours and yours["efficiency"], True)
    k_hat = charts.histogram_chart("k̂", simulated["k_hat"], yours and yours["k_hat"], limit=HIGHEST_K_HAT)
    yield _tag(
        "div",
        _figure(ess, "ESS", f"simulated: median {percent(simulated['efficiency']['median'])}"),
        _figure(k_hat, "k̂", f"simulated: {percent(simulated['k_hat']['too_high'])} too high"),
        css="grid wide",
    )
    yield _table(
        ("Answered by", "Flow", "Adapted", "SMC", "No answer"),
        (
            (whose, *(percent(count / x["data_sets"]) for count in (*x["methods"].values(), x["unreliable"])))
            for whose, x in (("Simulated", simulated), ("Your data", yours))
            if x
        ),
    )
    yield _tag("h3", "Distance from the true posterior")
    yield _tag(
        "p",
        "KL divergences of the flow before correction, in nats. Exact is 0, and with a few latents a symmetric KL "
        "below 0.25 is good. A mean far above the median comes from a few wild simulations.",
        " With augmenting dimensions these are upper bounds." if found["training"]["settings"]["augment"] else "",
    )
    yield _table(
        ("KL", "Median", "Mean", "Grows if the flow"),
        (
            (name.capitalize(), _number(x["median"], 3), _mean(x), _DIVERGENCES[name])
            for name, x in found["divergences"].items()
        ),
    )
    if infinite := found["divergences"]["symmetric"]["infinite"]:
        yield _tag(
            "p",
            f"On {infinite:,} simulations the flow drew values that the model rules out. The backward and symmetric "
            "KL are infinite there, and the medians leave those out. Checked answers give such draws no weight.",
        )


def _mean(average: Found) -> str:
    if average["infinite"]:
        return "infinite"
    mean = _number(average["mean"], 3)
    if average["mean"] is None:
        return mean
    return f"{mean} ±\N{NO-BREAK SPACE}{_number(average['standard_error'], 3)}"


def _training(found: Found) -> Iterator[str]:
    training = found["training"]
    curve = [(x["step"], x["score"]) for x in training["curve"] if x["score"] is not None]
    yield _tag(
        "p",
        f"Training took {training['steps']:,} steps and {training['seconds']:,.0f} seconds.",
        f" It skipped {training['skipped']:,} batches that were not finite." if training["skipped"] else "",
        " The curve is its score on data that it did not learn from, and lower is better." if curve else "",
    )
    settings = [(name, str(value)) for name, value in training["settings"].items() if value or name == "seed"]
    settings += [
        (f"size {size}", f"{low} to {high}" if high > low else str(low))
        for size, (low, high) in training["sizes"].items()
    ]
    parts = [_table(("Setting", "Value"), settings)]
    if curve:
        svg = charts.training_chart([step for step, _ in curve], [score for _, score in curve], training["score"])
        parts.insert(0, _figure(svg, "Held-out score", f"last: {_number(curve[-1][1], 3)}"))
    yield _tag("div", *parts, css="grid wide")


def _model(found: Found, mask: Mask | None) -> Iterator[str]:
    model = found["model"]
    if mask is not None:
        sizes = ", ".join(f"{size} = {value}" for size, value in model["shown_at"].items())
        yield _tag(
            "p",
            "The model's graph runs from causes to data, which are grey. Its inverse runs back from the data, and "
            "the mask shows what the flow may read for each latent.",
            f" They are drawn at {sizes}." if sizes else "",
        )
        yield _tag("p", "Scroll sideways to see all three.", css="quiet narrow")
        yield _picture(mask)
    for title, text in (("Source", model["source"]), ("Inverse factorisation", model["inverse"])):
        shown = (
            text if len(text) <= _LONGEST_LISTING else f"{text[:_LONGEST_LISTING]}\n… the rest is in the JSON report"
        )
        yield _tag("details", _tag("summary", title), _tag("pre", shown))


def _picture(mask: Mask) -> _Markup:
    picture, smaller = io.BytesIO(), io.BytesIO()
    try:
        draw(mask.inverse, mask).savefig(picture, format="png", dpi=110)
    except SccnfError as error:
        return _tag("p", f"They cannot be drawn here: {error}.")
    Image.open(picture).convert("RGB").quantize(64).save(smaller, "png")
    source = f"data:image/png;base64,{base64.b64encode(smaller.getvalue()).decode()}"
    return _tag("div", _tag("img", src=source, alt="The model's graph, its inverse and the mask"), css="scroll picture")
