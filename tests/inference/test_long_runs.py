"""Tables of many pieces: workers, checkpoints, kills, full disks and teams all give the answers of a plain run."""

import os
import signal
import socket
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import sccnf
from sccnf.batch import answerer as run
from sccnf.batch import crew
from sccnf.batch import shards as spool
from sccnf.batch.study import Study
from sccnf.cli.main import main
from sccnf.data import samples

LINE = "size N\nmu ~ Normal(0, 2)\nfor i in range(N) {\n input x[i]\n observe y[i] ~ Normal(mu * x[i], 1)\n}"
SQUARED = "theta ~ Normal(1, 1)\nobserve y ~ Normal(theta**2, 0.2)"
ROWS, PIECE = 400, 50
# The command, with small pieces, and a pause before the piece that $HOLD numbers.
SCRIPT = f"""
import os, signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits "ignore"
from sccnf.cli.main import main
from sccnf.batch import answerer as run
from sccnf.batch import shards as spool
spool.SETS_READ_AT_ONCE, answer = {PIECE}, run.Answerer.__call__
def held(self, table, share, advance):
    with open("answered", "a") as log:
        print(share.index, file=log)
    if str(share.index) == os.environ.get("HOLD"):
        with open("held", "w") as file:
            print(os.getpid(), file=file)
        time.sleep(600)
    return answer(self, table, share, advance)
run.Answerer.__call__ = held
sys.exit(main(sys.argv[1:]))
"""
INFER = ["infer", "line.sccnf", "data.csv", "-o", "out.csv"]


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    ids = np.repeat([f"{k:03}" for k in range(ROWS)], rng.integers(1, 6, ROWS))
    frame = pd.DataFrame({"id": ids, "x": rng.normal(size=len(ids)), "y": rng.normal(size=len(ids))}).round(3)
    frame.loc[frame["id"] == "123", "x"] = np.nan
    return frame


@pytest.fixture(scope="module")
def guide(table):
    return sccnf.train(sccnf.compile_source(LINE), data=table, steps=5)


@pytest.fixture
def folder(tmp_path, monkeypatch, table, guide):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(spool, "SETS_READ_AT_ONCE", PIECE)
    table.to_csv("data.csv", index=False)
    guide.save("line.sccnf")
    Path("line.ppl").write_text(LINE)
    Path("script.py").write_text(SCRIPT)
    guide.infer("data.csv").save("plain.csv")
    return tmp_path


def launch(arguments, launcher=(), script="script.py", **variables):
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"} | variables
    command = [sys.executable, *launcher, script, *arguments]
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)


def torchrun():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    return ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", port]


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)


def held_process():
    return Path("held").exists() and int(Path("held").read_text() or 0)


def answered():
    indices = sorted(map(int, Path("answered").read_text().split()))
    Path("answered").unlink()
    return indices


def finished_parts():
    return len(list(Path("out.csv.checkpoint").glob("answers-*")))


def assert_done():
    assert Path("out.csv").read_text() == Path("plain.csv").read_text()
    assert not Path("out.csv.checkpoint").exists()


def test_pieces_give_every_data_set_its_exact_posterior_in_order(folder, table):
    summary = pd.read_csv("plain.csv", dtype={"id": str}).set_index("id")
    sums = table.assign(xx=table["x"] ** 2, xy=table["x"] * table["y"]).groupby("id").sum()
    precision = sums["xx"] + 1 / 4
    assert summary.index.tolist() == sums.index.tolist() and summary.loc["123", "verdict"] == "invalid"
    errors = ((summary["mu.mean"] - sums["xy"] / precision) * np.sqrt(precision)).drop("123")
    assert errors.notna().all() and errors.abs().max() < 0.25  # five Monte Carlo errors


def test_a_worker_process_gives_the_same_answers_and_its_loss_costs_none(folder, guide, monkeypatch):
    asked, ask, answer = [], crew.Worker.ask, run.Answerer.__call__

    def dying(self, parcel):
        asked.append(self.is_ready)
        if sum(asked) == 3:
            self.stop()
        return ask(self, parcel)

    def patient(*arguments):
        while sum(asked) < 3:
            time.sleep(0.05)
        return answer(*arguments)

    monkeypatch.setattr(crew.Worker, "ask", dying)
    monkeypatch.setattr(run.Answerer, "__call__", patient)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with pytest.warns(sccnf.SccnfWarning, match="worker process stopped"):
            guide.infer("data.csv").save("out.csv")
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)
    assert_done()


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_run_keeps_the_old_output_and_goes_on_where_it_was(folder, stop):
    Path("out.csv").write_text("earlier results")
    process = launch(INFER, HOLD="5")
    wait_for(held_process, process)
    process.send_signal(stop)
    assert ("same command goes on" in process.communicate()[1]) == (stop == signal.SIGINT)
    assert Path("out.csv").read_text() == "earlier results" and answered() == [0, 1, 2, 3, 4, 5]

    assert main([*INFER, "--seed", "1", "--resume"]) == 1 and finished_parts() == 5
    assert launch(INFER).wait() == 0 and answered() == [5, 6, 7]
    assert_done()


def test_the_whole_job_does_not_train_twice(folder, monkeypatch):
    command, answer = ["infer", "line.ppl", "data.csv", "-o", "out.csv", "--steps", "5"], run.Answerer.__call__
    assert main([*command[:4], "plain.csv", *command[5:]]) == 0

    def interrupted(self, table, share, advance):
        if share.index == 3:
            raise KeyboardInterrupt
        return answer(self, table, share, advance)

    with monkeypatch.context() as patch:
        patch.setattr(run.Answerer, "__call__", interrupted)
        assert main(command) == 130
    monkeypatch.setattr("sccnf.guide.training.train", lambda *_, **__: pytest.fail("trained again"))
    assert main([*command, "--resume"]) == 0
    assert_done()


def test_a_disk_that_fills_at_the_end_loses_no_answer(folder):
    Path("out.csv").write_text("earlier results")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))\n"
    Path("full.py").write_text(limit + SCRIPT)
    assert "cannot write out.csv" in (message := launch(INFER, script="full.py").communicate()[1]), message
    assert Path("out.csv").read_text() == "earlier results" and len(answered()) == 8 and "Traceback" not in message
    assert launch(INFER).wait() == 0 and not Path("answered").exists()
    assert_done()


def test_a_damaged_part_is_named_and_results_too_large_are_refused_at_once(folder, guide, monkeypatch):
    guide.infer("data.csv", checkpoint="kept")
    part = min(Path("kept").iterdir())
    part.write_bytes(part.read_bytes()[:-100])
    with pytest.raises(sccnf.SccnfError, match=f"{part.name} is damaged"):
        guide.infer("data.csv", checkpoint="kept").save("out.csv")
    monkeypatch.setattr("sccnf.results.store.MOST_IN_MEMORY", 10_000)
    with pytest.raises(sccnf.SccnfError, match="give a `checkpoint` folder, or do without draws"):
        guide.infer("data.csv")


def test_a_mode_lost_in_the_last_piece_is_searched_for_in_the_first(monkeypatch):
    monkeypatch.setattr(spool, "SETS_READ_AT_ONCE", PIECE)
    monkeypatch.setattr("sccnf.samplers.stages.TRUSTED_KL", np.inf)
    monkeypatch.setattr(run, "_FEWEST_AUDITED", 3)
    calls, answer = [], run.Answerer.__call__
    monkeypatch.setattr(run.Answerer, "__call__", lambda *x: calls.append((x[2].index, x[2].search_all)) or answer(*x))
    y = np.concatenate([np.full(2 * PIECE - 4, -0.5), np.full(PIECE + 4, 4.0)])  # -0.5 has just one mode
    summary = sccnf.infer(sccnf.compile_source(SQUARED), {"y": y}, ess=2000, steps=0, start="anchor").summary
    assert calls == [(0, False), (1, False), (2, False), (0, True), (1, True)]
    assert (summary["theta.sd"][y == 4] > 0.35).all()  # 0.536, and 0.05 without the small mode


def test_memory_does_not_grow_with_the_table(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "SETS_READ_AT_ONCE", 500)
    guide, peaks = sccnf.train(sccnf.compile_source(SQUARED), steps=0), []
    for rows in (1000, 1000, 20_000):  # the first run imports things
        data = {"y": np.ones(rows)}
        tracemalloc.start()
        result = guide.infer(data, raw=True, ess=20, checkpoint=tmp_path / "kept")
        result.save(tmp_path / "out.csv")
        result.save_draws(tmp_path / "out.parquet")
        assert result.verdicts == {"unchecked": rows}
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        result.discard()
    assert peaks[2] < 1.3 * peaks[1]


def test_the_sample_of_a_long_table_is_fair_and_has_every_size(monkeypatch):
    monkeypatch.setattr(samples, "_MOST_SETS", 300)
    rows = [{"x": np.full(9 if k == 2500 else 2, float(k))} for k in range(3000)]
    sample = samples.sample_of(sccnf.compile_source(LINE)._binder("cpu").pieces(rows, 128, designs_only=True))
    places = np.array(sample.ids, int)
    assert 200 < len(places) <= 300 and 2500 in places and abs(places.mean() - 1500) < 200
    assert all((group.data[0].numpy() == places[group.rows]).all() for group in sample.groups)


def test_a_team_answers_each_piece_once_and_a_killed_member_loses_none(folder):
    process = launch(INFER, torchrun(), HOLD="5")
    wait_for(lambda: held_process() and finished_parts() == 6, process)
    os.kill(held_process(), signal.SIGKILL)
    assert process.wait() != 0 and not Path("out.csv").exists() and answered() == [0, 1, 2, 3, 4, 5, 6]
    process = launch(INFER, torchrun())
    assert process.communicate()[1].count("1 invalid, 399 ok") == 1
    assert process.returncode == 0 and answered() == [5, 7]
    assert_done()


TEAM = f"""
import os, numpy as np, torch, sccnf
from sccnf.batch import shards as spool
from sccnf.training.loop import fit
from sccnf.training.schedule import Schedule
rank, spool.SETS_READ_AT_ONCE = os.environ["RANK"], {PIECE}
sccnf.load("line.sccnf").infer("data.csv", checkpoint=f"disk{{rank}}").save(f"summary{{rank}}.csv")
model = sccnf.compile("line.ppl")
sccnf.train(model, data="data.csv", seconds=0.5, start="prior").save(f"guide{{rank}}.sccnf")
sccnf.train_field(np.random.default_rng(0).normal(size=(200, 2)), steps=12).save(f"field{{rank}}.sccnf")

class Pull:
    score_name, weight, seen = "", torch.zeros(1, requires_grad=True), []
    def loss(self, done):
        self.seen.append(float(torch.rand(())))
        is_spoiled = rank == "0" and len(self.seen) == 2
        return self.weight.sum() * (np.nan if is_spoiled else self.seen[-1])
    def score(self):
        return 0.0
fit(Pull(), torch.optim.SGD([Pull.weight], 1), Schedule(steps=3, warmup_steps=1, cooling_share=1e-9),
    max_gradient_norm=9, progress=False)
np.save(f"pull{{rank}}.npy", [*Pull.seen, Pull.weight.item()])
"""


def test_a_team_keeps_equal_weights_and_needs_no_shared_disk(folder):
    Path("team.py").write_text(TEAM)
    process = launch([], torchrun(), "team.py")
    message = process.communicate()[1]
    assert process.returncode == 0, message
    for name in ("guide{}.sccnf", "field{}.sccnf", "summary{}.csv"):
        assert Path(name.format(0)).read_bytes() == Path(name.format(1)).read_bytes(), name
    assert Path("summary1.csv").read_text() == Path("plain.csv").read_text()

    (*first, weight), (*second, other) = np.load("pull0.npy"), np.load("pull1.npy")
    assert first != second and weight == other
    assert -weight == pytest.approx((first[0] + second[0]) / 2 + second[1] + (first[2] + second[2]) / 2)


def test_a_teams_training_loses_no_step_when_a_member_is_killed(folder):
    pause = "from sccnf.guide.task import GuideTask as T\nimport os, signal\nloss = T.loss\n"
    pause += "def stopping(self, done):\n    if done == 0.5 and os.environ['RANK'] == os.environ.get('STOP'):\n"
    pause += "        os.kill(os.getpid(), signal.SIGKILL)\n    print(done, file=open('done', 'a'))\n"
    Path("stop.py").write_text(pause + "    return loss(self, done)\nT.loss = stopping\n" + SCRIPT)
    command = ["train", "line.ppl", "--data", "data.csv", "-o", "new.sccnf", "--steps", "10", "--resume"]
    assert launch(command, torchrun(), "stop.py", STOP="1").wait() != 0 and not Path("new.sccnf").exists()
    assert launch(command, torchrun(), "stop.py").wait() == 0
    begun = sorted(map(float, Path("done").read_text().split()))  # by each member; the survivor began one in vain
    assert begun == sorted([0.5, *(k // 2 / 10 for k in range(20))])
    assert sccnf.load("new.sccnf").history.steps == 10 and not Path("new.sccnf.checkpoint").exists()


def test_runs_that_share_a_folder_keep_their_own_data_and_answers(tmp_path, guide):
    first, second, others = {"x": [1.0], "y": [-5.0]}, {"x": [1.0], "y": [5.0]}, []

    def trained():  # by now the first table is on the store
        others.append(guide.infer(second, checkpoint=tmp_path))
        return guide._trained

    result = Study(guide._binder, run.Request(), tmp_path, False, False).answer(first, None, trained)
    assert result.summary["mu.mean"][0] == pytest.approx(-4, abs=0.2)
    result.discard()
    assert others[0].summary["mu.mean"][0] == pytest.approx(4, abs=0.2)
