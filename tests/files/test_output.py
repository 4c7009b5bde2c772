"""What is written opens in the user's own tools, and is whole or absent."""

import io
import os
import signal
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from sccnf.errors import SccnfError
from sccnf.files.atomic import check_outputs, replacing
from sccnf.files.draws import Dimension, DrawsSchema, writing_draws
from sccnf.files.output import writing_table

IDS = ["007", "=1+1", 'a,"b"\nc', "-5", "größe", "007"]
NUMBERS = np.array([0.1 + 0.2, np.nan, -1e-300, np.inf, 3, 123456789012345])
FLAGS = np.ma.array([True, False, True, False, True, False], mask=[0, 0, 1, 0, 0, 1])


def write_summary(path):
    with writing_table(path) as write:
        for rows in (slice(4), slice(4, 4), slice(4, 6)):
            write({"id": np.array(IDS, object)[rows], "x[0,1].mean": NUMBERS[rows], "atypical": FLAGS[rows]})


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.parquet", None])
def test_a_table_reads_back_exactly(tmp_path, capsys, name):
    write_summary(name and tmp_path / name)
    if name == "a.parquet":
        frame, ids = pd.read_parquet(tmp_path / name), IDS
        assert pq.read_table(tmp_path / name)["x[0,1].mean"].null_count == 1
    else:
        source = tmp_path / name if name else io.StringIO(capsys.readouterr().out)
        frame = pd.read_csv(source, sep="\t" if name == "a.tsv" else ",", dtype={"id": str})
        ids = [x.replace("=", "'=") for x in IDS]
    assert frame["id"].tolist() == ids
    np.testing.assert_allclose(frame["x[0,1].mean"], NUMBERS, rtol=3e-16)  # older pandas parses inexactly
    assert [None if pd.isna(x) else x for x in frame["atypical"]] == FLAGS.tolist()


GROUPS, PLATE = Dimension(("north", "south"), "J"), Dimension(3, "N")
AXES = {
    "mu": [],
    "a": [GROUPS],
    "cov": [GROUPS, GROUPS],
    "chain": [],
    "draw": [Dimension(2)],
    "id": [],
    "id_": [],
    "file": [],
}
SCHEMA = DrawsSchema(len(IDS), 40, AXES | {"y": [PLATE]})
RNG = np.random.default_rng(0)
DRAWS = {name: RNG.normal(size=(6, 40, *(len(x.ticks) for x in axes))) for name, axes in AXES.items()}
PREDICTIVE, OBSERVED = {"y": RNG.normal(size=(6, 40, 3))}, {"y": RNG.normal(size=(6, 3))}
CHECKS = {"verdict": np.array(["ok"] * 5 + ["invalid"], object), "ess": NUMBERS}
DRAWS["a"][5] = np.nan


def write_draws(path, chunks=(slice(4), slice(4, 6))):
    with writing_draws(path, SCHEMA) as write:
        for rows in chunks:
            write(IDS[rows], *({k: x[rows] for k, x in part.items()} for part in (DRAWS, PREDICTIVE, OBSERVED, CHECKS)))
    return path


def test_draws_as_npz(tmp_path):
    expected = DRAWS | {"id": IDS, "id__": DRAWS["id"], "labels.J": GROUPS.labels, "predictive.y": PREDICTIVE["y"]}
    np.testing.assert_equal(dict(np.load(write_draws(tmp_path / "a.npz"))), expected)


def test_draws_as_parquet(tmp_path):
    frame = pd.read_parquet(write_draws(tmp_path / "a.parquet"))
    assert frame["id"].tolist() == np.repeat(IDS, 40).tolist() and frame["draw"].tolist() == list(range(40)) * 6
    for column, x in {
        "cov[south,north]": DRAWS["cov"][..., 1, 0],
        "a[north]": DRAWS["a"][..., 0],
        "draw_[1]": DRAWS["draw"][..., 1],
        "id__": DRAWS["id"],
        "predictive.y[2]": PREDICTIVE["y"][..., 2],
    }.items():
        np.testing.assert_array_equal(frame[column], x.ravel())


def test_arviz_opens_and_summarises_the_netcdf(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import arviz as az

        data = az.from_netcdf(write_draws(tmp_path / "a.nc"))
        summary = az.summary(data, round_to=12)
    assert data.posterior["id"].values.tolist() == [*IDS[:5], "007#5"]
    assert data.posterior["a"].dims == ("chain", "draw", "id", "J")
    assert len(summary) == 6 * 13
    assert summary.loc["a[größe, south]", "mean"] == pytest.approx(DRAWS["a"][4, :, 1].mean())
    assert summary.loc["chain_[007#5]", "mean"] == pytest.approx(DRAWS["chain"][5].mean())
    np.testing.assert_array_equal(data.posterior["cov"][0], DRAWS["cov"].swapaxes(0, 1))
    np.testing.assert_array_equal(data.posterior_predictive["y"][0], PREDICTIVE["y"].swapaxes(0, 1))
    np.testing.assert_array_equal(data.observed_data["y"], OBSERVED["y"])
    assert data.sample_stats["verdict"].sel(id="007#5") == "invalid"
    np.testing.assert_array_equal(data.sample_stats["ess"], NUMBERS)


@pytest.mark.parametrize("chunks", [[slice(4)], [slice(6), slice(1)]])
def test_draws_for_another_number_of_data_sets_are_not_kept(tmp_path, chunks):
    with pytest.raises(SccnfError, match="not 6"):
        write_draws(tmp_path / "a.nc", chunks)
    assert not list(tmp_path.iterdir())


WRITER = """
import os, resource, signal, sys
import numpy as np
from sccnf.errors import SccnfError
from sccnf.files.draws import DrawsSchema, writing_draws
from sccnf.files.output import writing_table
import h5netcdf, pyarrow.parquet

def write(name, is_killed):
    ids, x = np.arange(500).astype(str).astype(object), np.random.default_rng(0).normal(size=(500, 2))
    is_table = name.startswith("table")
    with writing_table(name) if is_table else writing_draws(name, DrawsSchema(4000, 2, {"x": []})) as write:
        for chunk in range(8):
            write({"id": ids, "x": x[:, 0]}) if is_table else write(ids.tolist(), {"x": x}, {}, {}, {"verdict": ids})
            if is_killed and chunk == 4:
                os.kill(os.getpid(), signal.SIGKILL)

if sys.argv[1] == "kill":
    for name in sys.argv[2:]:
        if not os.fork():
            write(name, True)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
else:
    most = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    for name in sys.argv[2:]:
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
        write(whole := name.replace(".", "-whole."), False)
        size = os.path.getsize(whole)
        os.remove(whole)
        for room in (0, 100, size // 3, size * 9 // 10, size - 1):
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, most))
            try:
                write(name, False)
            except SccnfError as error:
                print(error)
"""
OUTPUTS = ["draws.nc", "draws.npz", "draws.parquet", "table.csv", "table.parquet"]


def run_writers(folder, mishap):
    for name in OUTPUTS:
        (folder / name).write_text("previous")
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", WRITER, mishap, *OUTPUTS]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert all((folder / name).read_bytes() == b"previous" for name in OUTPUTS)
    return done.stdout.splitlines()


def test_a_full_disk_at_any_point_keeps_the_previous_file_and_says_why(tmp_path):
    assert run_writers(tmp_path, "fill") == [f"cannot write {x}: File too large" for x in OUTPUTS for _ in range(5)]
    assert sorted(os.listdir(tmp_path)) == OUTPUTS


def test_a_kill_keeps_the_previous_file_and_the_next_run_clears_up(tmp_path):
    assert run_writers(tmp_path, "kill") == [str(-signal.SIGKILL)] * len(OUTPUTS)
    assert len(list(tmp_path.glob(".*.partial"))) == len(OUTPUTS)
    for partial in tmp_path.glob(".*.partial"):
        os.utime(partial, (0, 0))  # an empty one is spared while its writer may be about to lock it
    for name in OUTPUTS:
        (write_summary if name.startswith("table") else write_draws)(tmp_path / name)
    assert sorted(os.listdir(tmp_path)) == OUTPUTS


def test_the_partial_file_of_a_live_run_is_left_alone(tmp_path):
    with replacing(tmp_path / "a.csv") as stream:
        stream.write(b"slow")
        stream.flush()
        write_summary(tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_bytes() == b"slow"


def test_a_full_standard_output_gets_a_message(monkeypatch):
    class Full(io.StringIO):
        def flush(self):
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(sys, "stdout", Full())
    with pytest.raises(SccnfError, match="standard output: No space left"):
        write_summary(None)


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_output_that_is_a_link_to_an_input_is_refused(tmp_path, link):
    (source := tmp_path / "data.xlsx").write_text("")
    link(source, tmp_path / "out.csv")
    for name in (source, f"{source}:Plate 2"):
        with pytest.raises(SccnfError, match="also an input"):
            check_outputs([tmp_path / "out.csv"], [name])
