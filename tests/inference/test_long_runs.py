"""Tables of many shards: threads, checkpoints, kills, full disks and `torchrun` all give a plain run's answers."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import sccnf
from sccnf.batch import answerer as run
from sccnf.batch.threads import run_in_threads
from sccnf.cli.main import main
from sccnf.data.samples import SampleLimits, sample_of
from sccnf.devices import choose_device
from sccnf.files.locks import claimed

LINE = "size N\nmu ~ Normal(0, 2)\nfor i in range(N) {\n input x[i]\n observe y[i] ~ Normal(mu * x[i], 1)\n}"
SQUARED = "theta ~ Normal(1, 1)\nobserve y ~ Normal(theta**2, 0.2)"
ROWS, SHARD = 400, 50
LIMITS = sccnf.Limits(shard_sets=SHARD)
# The command, with a log of the shards that it begins, and a pause before the one that $HOLD numbers.
SCRIPT = f"""
import os, signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits "ignore"
from sccnf.cli.main import run_and_exit
from sccnf.batch import answerer as run
answer = run.Answerer.__call__
def held(self, table, advance):
    index = int(table.ids[0]) // {SHARD}
    with open("answered", "a") as log:
        print(index, file=log)
    if str(index) == os.environ.get("HOLD"):
        with open("held", "w") as file:
            print(os.getpid(), file=file)
        time.sleep(600)
    return answer(self, table, advance)
run.Answerer.__call__ = held
run_and_exit()
"""
INFER = ["infer", "line.sccnf", "data.csv", "-o", "out.csv", "--shard-size", str(SHARD)]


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
    table.to_csv("data.csv", index=False)
    guide.save("line.sccnf")
    Path("line.ppl").write_text(LINE)
    Path("script.py").write_text(SCRIPT)
    guide.infer("data.csv", limits=LIMITS).save("plain.csv")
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
    assert not Path("out.csv.checkpoint").exists() and not Path(".out.csv.lock").exists()


def test_shards_give_every_data_set_its_exact_posterior_in_order(folder, table):
    summary = pd.read_csv("plain.csv", dtype={"id": str}).set_index("id")
    sums = table.assign(xx=table["x"] ** 2, xy=table["x"] * table["y"]).groupby("id").sum()
    precision = sums["xx"] + 1 / 4
    assert summary.index.tolist() == sums.index.tolist() and summary.loc["123", "verdict"] == "invalid"
    errors = ((summary["mu.mean"] - sums["xy"] / precision) * np.sqrt(precision)).drop("123")
    assert errors.notna().all() and errors.abs().max() < 0.25  # five Monte Carlo errors


@pytest.fixture
def three_threads():
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)


def test_the_number_of_threads_changes_no_answer(folder, guide, monkeypatch, three_threads):
    seen, answer = set(), run.Answerer.__call__

    def watched(*arguments):
        seen.add((threading.get_ident(), torch.get_num_threads()))
        return answer(*arguments)

    monkeypatch.setattr(run.Answerer, "__call__", watched)
    guide.infer("data.csv", limits=LIMITS).save("out.csv")
    assert len(seen) > 1 and {threads for _, threads in seen} == {1} and torch.get_num_threads() == 3
    assert_done()


def test_a_short_table_is_shared_among_threads_and_a_tiny_one_is_not(tmp_path):
    guide = sccnf.train(sccnf.compile_source(SQUARED), steps=0)
    for rows, shards in [(10, 1), (4000, 4)]:
        limits = sccnf.Limits(least_work=500)
        result = guide.infer({"y": np.ones(rows)}, raw=True, ess=2, checkpoint=tmp_path / "kept", limits=limits)
        assert len(list((tmp_path / "kept").iterdir())) == shards
        result.discard()


def test_tasks_run_side_by_side_and_few_results_wait():
    together, begun, kept = threading.Barrier(3, timeout=60), [], {}

    def work(task, _):
        begun.append(task)
        if task < 3:
            together.wait()
        return task**2

    def keep(task, result):
        assert len(begun) - len(kept) <= 4
        kept[task] = result

    run_in_threads(work, range(200), keep, 3)
    assert kept == {k: k**2 for k in range(200)}


def test_a_failed_task_stops_the_others_and_is_the_error_raised():
    together, begun = threading.Barrier(2, timeout=60), []

    def work(task, check_cancelled):
        begun.append(task)
        together.wait()
        if task == 1:
            raise sccnf.SccnfError("the cause")
        while True:
            check_cancelled()
            time.sleep(0.01)

    with pytest.raises(sccnf.SccnfError, match="the cause"):
        run_in_threads(work, range(9), lambda *_: pytest.fail("nothing was finished"), 2)
    assert sorted(begun) == [0, 1]


def test_a_thread_without_memory_is_a_clear_error_and_costs_no_finished_shard(
    folder, monkeypatch, three_threads, capsys
):
    answer, finished = run.Answerer.__call__, []

    def failing(self, table, advance):
        if table.ids[0] == "300":
            raise MemoryError
        finished.append(answer(self, table, advance))
        return finished[-1]

    with monkeypatch.context() as patch:
        patch.setattr(run.Answerer, "__call__", failing)
        assert main(INFER) == 1
    assert "out of memory in the shard that starts with data set '300'" in capsys.readouterr().err
    assert finished_parts() == len(finished) >= 3 and main(INFER) == 0
    assert_done()


def test_ctrl_c_does_not_wait_for_a_busy_thread(folder):
    process = launch(INFER, HOLD="1", OMP_NUM_THREADS="2")
    wait_for(held_process, process)
    process.send_signal(signal.SIGINT)
    message = process.communicate(timeout=120)[1]  # the thread sleeps for 600 s
    assert process.returncode == 130 and "interrupted" in message and "Traceback" not in message


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_run_keeps_others_out_and_once_stopped_goes_on_where_it_was(folder, guide, stop, capsys):
    Path("out.csv").write_text("earlier results")
    process = launch(INFER, HOLD="5")
    wait_for(held_process, process)
    checkpoint = sorted(Path("out.csv.checkpoint").iterdir())
    assert main(INFER) == 1 and "another run is writing out.csv" in capsys.readouterr().err
    with pytest.raises(sccnf.SccnfError, match="another run is writing"):
        guide.infer("data.csv", checkpoint="out.csv.checkpoint")
    assert sorted(Path("out.csv.checkpoint").iterdir()) == checkpoint
    process.send_signal(stop)
    assert ("same command goes on" in process.communicate()[1]) == (stop == signal.SIGINT)
    assert Path("out.csv").read_text() == "earlier results" and answered() == [0, 1, 2, 3, 4, 5]

    assert main([*INFER, "--seed", "1", "--resume"]) == 1 and finished_parts() == 5
    assert launch(INFER).wait() == 0 and answered() == [5, 6, 7]
    assert_done()


def test_the_whole_job_does_not_train_twice(folder, monkeypatch):
    command, answer = ["infer", "line.ppl", *INFER[2:], "--steps", "5"], run.Answerer.__call__
    assert main([*command[:4], "plain.csv", *command[5:]]) == 0

    def interrupted(self, table, advance):
        if table.ids[0] == "150":
            raise KeyboardInterrupt
        return answer(self, table, advance)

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


def test_a_damaged_part_is_named_and_results_too_large_are_refused_at_once(folder, guide):
    guide.infer("data.csv", checkpoint="kept")
    part = min(Path("kept").iterdir())
    part.write_bytes(part.read_bytes()[:-100])
    with pytest.raises(sccnf.SccnfError, match=f"{part.name} is damaged"):
        guide.infer("data.csv", checkpoint="kept").save("out.csv")
    with pytest.raises(sccnf.SccnfError, match="give a `checkpoint` folder, or do without draws"):
        guide.infer("data.csv", limits=sccnf.Limits(shard_sets=SHARD, memory_bytes=500_000))
    with pytest.raises(sccnf.SccnfError, match="results of 50 data sets would take"):
        guide.infer("data.csv", checkpoint="kept", limits=sccnf.Limits(shard_sets=SHARD, memory_bytes=10_000))


def test_a_mode_that_only_one_data_set_of_a_table_has_is_found():
    y = np.full(100, -0.5)  # which has just one mode
    y[77] = 4
    summary = sccnf.infer(sccnf.compile_source(SQUARED), {"y": y}, ess=2000, steps=0, start="anchor").summary
    assert summary["theta.sd"][77] > 0.35  # 0.536, and 0.05 without the small mode


def test_memory_does_not_grow_with_the_table(tmp_path):
    limits = sccnf.Limits(shard_sets=500)
    guide, peaks = sccnf.train(sccnf.compile_source(SQUARED), steps=0), []
    for rows in (1000, 1000, 20_000):  # the first run imports things
        data = {"y": np.ones(rows)}
        tracemalloc.start()
        result = guide.infer(data, raw=True, ess=20, checkpoint=tmp_path / "kept", limits=limits)
        result.save(tmp_path / "out.csv")
        result.save_draws(tmp_path / "out.parquet")
        assert result.verdicts == {"unchecked": rows}
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        result.discard()
    assert peaks[2] < 1.3 * peaks[1]


def test_the_sample_of_a_long_table_is_fair_and_has_every_size():
    rows = [{"x": np.full(9 if k == 2500 else 2, float(k))} for k in range(3000)]
    blocks = sccnf.compile_source(LINE)._binder("cpu").pieces(rows, 128, designs_only=True)
    sample = sample_of(blocks, SampleLimits(sets=300))
    places = np.array(sample.ids, int)
    assert 200 < len(places) <= 300 and 2500 in places and abs(places.mean() - 1500) < 200
    assert all((group.data[0].numpy() == places[group.rows]).all() for group in sample.groups)


def test_a_process_group_answers_each_shard_once_and_a_killed_member_loses_none(folder):
    process = launch(INFER, torchrun(), HOLD="5")
    wait_for(lambda: held_process() and finished_parts() == 6, process)
    os.kill(held_process(), signal.SIGKILL)
    assert process.wait() != 0 and not Path("out.csv").exists() and answered() == [0, 1, 2, 3, 4, 5, 6]
    process = launch(INFER, torchrun())
    message = process.communicate()[1]
    assert message.count("1 invalid, 399 ok") == 1, message
    assert process.returncode == 0 and answered() == [5, 7]
    assert_done()


GROUP = f"""
import os, numpy as np, torch, sccnf
from sccnf.training.loop import fit
from sccnf.training.schedule import Schedule
rank, limits = os.environ["RANK"], sccnf.Limits(shard_sets={SHARD})
sccnf.load("line.sccnf").infer("data.csv", checkpoint=f"disk{{rank}}", limits=limits).save(f"summary{{rank}}.csv")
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


def test_a_process_group_keeps_equal_weights_and_needs_no_shared_disk(folder):
    Path("group.py").write_text(GROUP)
    process = launch([], torchrun(), "group.py")
    message = process.communicate()[1]
    assert process.returncode == 0, message
    for name in ("guide{}.sccnf", "field{}.sccnf", "summary{}.csv"):
        assert Path(name.format(0)).read_bytes() == Path(name.format(1)).read_bytes(), name
    assert Path("summary1.csv").read_text() == Path("plain.csv").read_text()

    (*first, weight), (*second, other) = np.load("pull0.npy"), np.load("pull1.npy")
    assert first != second and weight == other
    assert -weight == pytest.approx((first[0] + second[0]) / 2 + second[1] + (first[2] + second[2]) / 2)


def test_a_groups_training_loses_no_step_when_a_member_is_killed(folder):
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


def test_results_that_share_a_folder_keep_their_own_answers(tmp_path, guide):
    first, second = (guide.infer({"x": [1.0], "y": [y]}, checkpoint=tmp_path) for y in (-5.0, 5.0))
    assert first.summary["mu.mean"][0] == pytest.approx(-4, abs=0.2)
    first.discard()
    assert second.summary["mu.mean"][0] == pytest.approx(4, abs=0.2)


@pytest.mark.parametrize(
    "command", [["train", "line.ppl", "--data", "data.csv"], ["field", "train", "data.csv", "--columns", "y"]]
)
def test_a_second_training_with_the_same_output_is_refused(folder, command, capsys):
    before = set(folder.iterdir())
    Path("link.sccnf").symlink_to("new.sccnf")
    with claimed("link.sccnf"):
        assert main([*command, "-o", "new.sccnf", "--steps", "1"]) == 1
    assert "another run is writing new.sccnf" in capsys.readouterr().err
    assert main([*command, "-o", "new.sccnf", "--steps", "1"]) == 0
    assert {path.name for path in set(folder.iterdir()) - before} == {"new.sccnf", "link.sccnf"}


def test_each_rank_gets_a_gpu_of_its_own_or_a_clear_error(monkeypatch):
    def device(name, rank, ranks, gpus):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        return str(choose_device(name))

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert [device("auto", rank, 2, 4) for rank in (0, 1)] == ["cuda:0", "cuda:1"]
    assert device("cpu", 1, 2, 1) == "cpu" and device("cuda:3", 0, 1, 4) == "cuda:3"
    for rank, ranks, gpus in [(0, 2, 1), (1, 2, 1), (0, 4, 2)]:
        with pytest.raises(sccnf.SccnfError, match=f"started {ranks} processes.*--nproc-per-node {gpus}"):
            device("cuda", rank, ranks, gpus)
    with pytest.raises(sccnf.SccnfError, match="not `cuda:0`"):
        device("cuda:0", 1, 2, 2)
    monkeypatch.setenv("SCCNF_ALONE", "1")
    assert device("cuda", 3, 4, 2) == "cuda:1"
