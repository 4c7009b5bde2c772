"""Tables on which healthy-looking weights can hide a wrong answer. The first line of each model says how.

`truth.csv` holds closed forms, quadrature or importance sampling with an ESS above 40,000, each with a range of
about five Monte Carlo errors at an ESS of 400.
"""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import sccnf

KNOWN = Path(__file__).parent / "known"
FOLDERS = sorted(x.name for x in KNOWN.iterdir())


def read(folder, name):
    return pd.read_csv(KNOWN / folder / name, dtype={"id": str})


def guide_for(folder, steps, device="cpu"):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sccnf.SccnfWarning)
        return sccnf.train(
            sccnf.compile(KNOWN / folder / "model.ppl"), data=read(folder, "data.csv"), steps=steps, device=device
        )


def assert_right(folder, device):
    truth = read(folder, "truth.csv")
    summary = guide_for(folder, 60, device).infer(read(folder, "data.csv"), draws=False).summary.set_index("id")
    assert (summary["verdict"] == "ok").all()
    truth["found"] = [summary.at[key, column] for key, column in zip(truth["id"], truth["column"], strict=True)]
    assert truth[~truth["found"].between(truth["low"], truth["high"])].empty
    sds = truth[truth["column"].str.endswith(".sd")]
    assert (sds["found"] / sds["exact"]).mean() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("folder", FOLDERS)
def test_every_row_is_right_and_the_sds_are_unbiased(folder):
    assert_right(folder, "cpu")


@pytest.mark.parametrize("folder", FOLDERS)
def test_every_row_is_right_on_a_gpu(gpu, folder):
    assert_right(folder, gpu)


@pytest.mark.parametrize("folder", ["decay", "mirror", "many_signs"])
def test_an_answer_does_not_depend_on_the_other_rows(folder):
    data, guide = read(folder, "data.csv"), guide_for(folder, 20)
    ids = data["id"].unique()[:12]
    together = guide.infer(data[data["id"].isin(ids)]).summary.set_index("id")
    few = guide.infer(pd.concat([data[data["id"] == key] for key in ids[::-5]])).summary.set_index("id")
    assert few["method"].tolist() == together.loc[few.index, "method"].tolist()
    estimates = few.filter(like=".").columns
    np.testing.assert_allclose(few[estimates], together.loc[few.index, estimates], rtol=1e-4, atol=1e-6)
