"""From the check's figures to plain words: what is wrong, and what to do about it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

_STATUSES = ("fail", "incomplete", "warn", "pass")  # the worst first
_OPENINGS = {"fail": "Do not rely on this guide yet:", "warn": "The guide works, but"}
_FEW_SETS = 100
_SMALL_KL, _KL_FOR_EACH_NODE = 0.25, 0.01
_LEAST_FLOW_SHARE = 0.75
_SOME_UNRELIABLE, _MOST_UNRELIABLE = 0.05, 0.5
_LEAST_CONTRACTION = 0.1
_TRAIN_LONGER = "Train for longer, with more --seconds and with your table as --data if you have one. Then check again."
_RESIDUALS = {
    "runs": (
        "stay on one side of the fit for too long",
        "The shape of the model's curve may be wrong, or the noise correlated.",
    ),
    "outliers": (
        "have outliers that the model does not expect",
        "Look for faulty values, or use heavier tails, such as StudentT.",
    ),
}

Found = Mapping[str, Any]


@dataclass(frozen=True)
class Finding:
    """One conclusion of the check. The ``title`` of the worst one completes the verdict's headline."""

    status: str
    code: str
    title: str
    detail: str
    advice: str = ""


def judge(found: Found) -> dict[str, Any]:
    """The check's verdict: its findings, worst first, with the status, headline and advice of the worst."""
    findings = [*_of_calibration(found), *_of_data(found), *_of_speed(found), *_of_flow(found), *_remarks(found)]
    findings.sort(key=lambda finding: (*_STATUSES, "note").index(finding.status))
    status, headline, advice = findings[0].status, findings[0].title, findings[0].advice
    if status in _OPENINGS:
        headline = f"{_OPENINGS[status]} {headline[0].lower()}{headline[1:]}"
    elif status == "pass":
        headline = "The guide passed every check."
        advice = "Go ahead with sccnf infer."
        if not found["model"]["has_density"]:
            advice += " Its answers will be marked unchecked, since this model has no density to check each one by."
        if found["data"] is None:
            advice += " To see whether the model suits your own data, check again with --data."
    return {"status": status, "headline": headline, "advice": advice, "findings": [asdict(x) for x in findings]}


def percent(share: float) -> str:
    """A share as a whole percentage, or with one significant digit below 1%."""
    return f"{100 * share:.1g}%" if 0 < share < 0.01 else f"{100 * share:.0f}%"


def _listed(names: Sequence[str], total: int = 0) -> str:
    return ", ".join(names) + (f" and {total - len(names):,} more" if total > len(names) else "")


def _such_as(ids: Sequence[str]) -> str:
    return f" ({'id' if len(ids) == 1 else 'ids such as'} {', '.join(f'“{name}”' for name in ids)})"


def _of_calibration(found: Found) -> Iterator[Finding]:
    has_density, left_out = found["model"]["has_density"], found["left_out"]
    if "simulations" in left_out:
        advice = "Check again with --data and a table of your data sets."
        if found["simulations"]:
            advice = "Narrow the priors, so that the model's simulations stay finite."
        yield Finding("incomplete", "not_simulated", "The guide could not be tested.", left_out["simulations"], advice)
        return
    kind = "checked" if has_density else "flow"
    if (own := found["calibration"].get(kind)) is None:
        advice = "Check again with more --simulations, or after longer training."
        yield Finding("incomplete", "too_few_answers", "Calibration could not be tested.", left_out[kind], advice)
    elif own["failed"]:
        advice = _TRAIN_LONGER
        if has_density:
            advice += " If that does not help, the posterior may have modes that are missed."
        yield Finding("fail", "miscalibrated", "The answers are miscalibrated.", _misses(own), advice)
    elif has_density or not found["unused_information"]["failed"]:
        detail = (
            f"On {own['data_sets']:,} simulated data sets, 90% intervals held the true value "
            f"{percent(own['coverage']['90'])} of the time, and no quantity strayed further than chance allows."
        )
        if own["data_sets"] < _FEW_SETS:
            detail += " So few show only gross errors: more --simulations would show finer ones."
        yield Finding("pass", "calibrated", "The answers are calibrated.", detail)


def _of_flow(found: Found) -> Iterator[Finding]:
    if (unused := found["unused_information"]) and unused["failed"]:
        detail = f"The data say things about {_listed(unused['worst'], unused['failed'])} that its answers leave out."
        yield Finding("fail", "unused_information", "The flow has not learned enough.", detail, _TRAIN_LONGER)
    if found["model"]["has_density"] and (flow := found["calibration"].get("flow")) and flow["failed"]:
        title, advice = (
            "The flow's uncorrected draws are miscalibrated.",
            "Do not use --raw, unless after longer training.",
        )
        yield Finding("warn", "flow_miscalibrated", title, _misses(flow), advice)


def _misses(calibration: Found) -> str:
    return (
        f"The intervals for {_listed(calibration['worst'], calibration['failed'])} are too narrow, too wide or off "
        f"centre. Overall, 90% intervals held the truth {percent(calibration['coverage']['90'])} of the time."
    )


def _of_speed(found: Found) -> Iterator[Finding]:
    if (answers := found["answers"]) is None:
        return
    yield from _unanswered(answers, "simulated data sets", "unreliable")
    kl, by_flow = found["divergences"]["symmetric"]["median"], _flow_share(answers)
    detail = (
        f"Typically {percent(answers['efficiency']['median'])} of its draws count, and it answered "
        f"{percent(by_flow)} of the simulations without the slower methods."
    )
    if by_flow < _LEAST_FLOW_SHARE or (kl or 0) > max(_SMALL_KL, _KL_FOR_EACH_NODE * found["model"]["nodes"]):
        yield Finding("warn", "slow", "The flow needs more training to be fast.", detail, _TRAIN_LONGER)
        return
    yield Finding("pass", "efficient", "The flow is close to the true posterior.", detail)
    if (own := found["data"] and found["data"]["answers"]) and _flow_share(own) < _LEAST_FLOW_SHARE * by_flow:
        detail = f"It answered only {percent(_flow_share(own))} of them without the slower methods."
        advice = "Train again with your table as --data."
        yield Finding("warn", "slow_on_data", "The flow is slower on your data than on simulations.", detail, advice)


def _flow_share(answers: Found) -> float:
    return answers["methods"]["flow"] / answers["data_sets"]


def _unanswered(answers: Found, whose: str, code: str) -> Iterator[Finding]:
    if (share := answers["unreliable"] / answers["data_sets"]) > _SOME_UNRELIABLE:
        status, amount = ("fail", "Most") if share > _MOST_UNRELIABLE else ("warn", "Some")
        detail = (
            f"{answers['unreliable']:,} of {answers['data_sets']:,} were unreliable, so their estimates were withheld."
        )
        advice = f"The commonest reason: {answers['reasons'][0]}."
        yield Finding(status, code, f"{amount} {whose} get no answer.", detail, advice)


def _of_data(found: Found) -> Iterator[Finding]:
    if (data := found["data"]) is None:
        return
    findings = list(_misfits(data, found["model"]["has_density"]))
    if data["answers"]:
        findings += _unanswered(data["answers"], "of your data sets", "data_unreliable")
    if not findings:
        is_sample = data["sampled"] < data["data_sets"] - data["invalid"]
        detail = f"Nothing stood out in a random {data['sampled']:,} of them." if is_sample else "Nothing stood out."
        findings.append(Finding("pass", "data_typical", "Your data look like the model's simulations.", detail))
    yield from findings
    if data["invalid"]:
        first = data["faults"][0]
        detail = f"That is {data['invalid']:,} of {data['data_sets']:,}. In “{first['id']}”, {first['reason']}."
        advice = "Mend those cells; sccnf infer gives the reason for each data set."
        yield Finding("warn", "data_invalid", "Some of your data sets cannot be used.", detail, advice)
    if count := data["outside_trained_sizes"]:
        covered = ", ".join(f"{size} from {low} to {high}" for size, (low, high) in found["training"]["sizes"].items())
        title, detail = "Some of your data sets have sizes that training did not cover.", f"That is {count:,} of them"
        advice = "Train again with your table as --data."
        yield Finding("warn", "data_sizes", title, f"{detail}; training covered {covered}.", advice)


def _misfits(data: Found, has_density: bool) -> Iterator[Finding]:
    def worst(features: Sequence[Found]) -> list[Found]:
        return sorted((x for x in features if not x["passed"]), key=lambda x: x["p_value"])[:1]

    for x in worst(data["ranges"]):
        detail = (
            f"In {x['unusual']:,} of {x['data_sets']:,} data sets{_such_as(x['examples'])}, the {x['feature']} of "
            f"{x['name']} lies beyond every simulation."
        )
        if not has_density:
            detail += " Without a density, nothing corrects the flow there."
        advice = "Check the units of your data, or widen the priors, and train again."
        title = "Your data lie outside what the model simulates."
        yield Finding("warn" if has_density else "fail", "data_out_of_range", title, detail, advice)
    if data["atypical"] and not data["atypical"]["passed"]:
        detail = (
            f"{data['answers']['atypical']:,} of {data['sampled']:,}{_such_as(data['atypical']['examples'])} are far "
            "from the priors, or noisier than the model allows."
        )
        advice = "Plot those data sets, and compare their units and noise with the model's."
        yield Finding("warn", "data_atypical", "The model finds some of your data sets surprising.", detail, advice)
    for feature, (fault, advice) in _RESIDUALS.items():
        for x in worst([x for x in data["residuals"] if x["feature"] == feature]):
            detail = (
                f"The values of {x['name']} {fault} in {x['unusual']:,} of {x['data_sets']:,} data sets"
                f"{_such_as(x['examples'])}, where chance would explain {percent(x['expected_share'])}."
            )
            yield Finding("warn", f"data_{feature}", "The model does not fit your data well.", detail, advice)


def _remarks(found: Found) -> Iterator[Finding]:
    vague = [
        x["name"] for x in found["quantities"] if x["contraction"] is not None and x["contraction"] < _LEAST_CONTRACTION
    ]
    if vague:
        detail = "A typical answer is almost as wide as the prior."
        advice = "" if found["model"]["has_density"] else "Without a density, too little training can look the same."
        yield Finding(
            "note", "uninformed", f"Such data say little about {_listed(vague[:4], len(vague))}.", detail, advice
        )
    if found["simulations"]:
        for failure in found["simulations"]["failures"][:3]:
            yield Finding("note", "overflow", "Some simulations were left out.", f"{failure}.")
