import math
import signal

import pytest
import torch
from torch import nn

from sccnf.cnf.solve import Solver, SolverError, integrate
from sccnf.errors import SccnfError
from sccnf.training.average import Average
from sccnf.training.checkpoint import Checkpoint
from sccnf.training.loop import fit
from sccnf.training.schedule import Plateau, Record, Schedule
from sccnf.training.step import Step


class Regression:
    """Learn a convolution that sums its window. `mishap(call, loss)` may spoil a batch."""

    score_name = "error"

    def __init__(self, mishap=lambda call, loss: loss, device="cpu"):
        torch.manual_seed(0)
        self.model = nn.Conv2d(2, 3, 2, bias=False).to(device, memory_format=torch.channels_last)
        self.mishap, self.calls = mishap, 0

    def loss(self, done):
        self.calls += 1
        x = torch.randn(16, 2, 2, 2, device=self.model.weight.device)
        return self.mishap(self.calls, (self.model(x) - x.sum((1, 2, 3), keepdim=True)).square().mean())

    def score(self):
        return (self.model.weight - 1).abs().max().item()


class Momentum(torch.optim.Optimizer):
    """An optimiser whose state has every kind of entry that a checkpoint must bring back unchanged."""

    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self):
        (weight,) = self.param_groups[0]["params"]
        state = self.state[weight]
        if not state:
            state.update(count=0, moments=[None, (torch.zeros_like(weight).double(),)], order=torch.arange(3))
        state["count"] += 1
        moment = state["moments"][1][0].lerp_(weight.grad.double(), 0.1)
        weight -= self.param_groups[0]["lr"] * moment[state["order"]] * (1 + 1 / state["count"])


def fused_adam(weights, lr):
    return torch.optim.Adam(weights, lr, fused=True)


def train(task, schedule=None, optimizer=fused_adam, **options):
    optimizer = optimizer(task.model.parameters(), 0.05)
    return fit(task, optimizer, schedule or Schedule(steps=300), max_gradient_norm=10, progress=False, **options)


def at(when, action):
    def mishap(call, loss):
        if call == when:
            action()
        return loss

    return mishap


def crash():
    raise MemoryError


def test_training_finds_the_least_squares_solution():
    history = train(Regression())
    assert (history.steps, history.skipped, history.records[-1].step) == (300, 0, 300)
    assert history.records[-1].score < 1e-3


def give_up(loss):
    raise SolverError("stiff")


def fail_in_the_adjoint(loss):
    end = integrate(lambda t, z, _: -z, loss.view(1, 1), [0, 1], solver=Solver(adjoint=True)).z
    return end.sum() * math.nan


@pytest.mark.parametrize("spoil", [lambda x: x * math.nan, lambda x: x * math.inf, give_up, fail_in_the_adjoint])
def test_spoilt_batches_are_counted_and_do_no_harm(spoil):
    history = train(Regression(lambda call, loss: spoil(loss) if call % 10 == 0 else loss))
    assert history.skipped == 30
    assert history.records[-1].score < 1e-3


def test_training_fails_when_no_batch_is_finite():
    with pytest.raises(SccnfError, match="100 batches in a row"):
        train(Regression(lambda call, loss: loss * math.nan))


def test_gradients_are_clipped():
    weight = nn.Parameter(torch.zeros(2))
    Step(lambda done: weight @ torch.tensor([30.0, 40.0]), torch.optim.SGD([weight], 1.0), 5.0)(0.0)
    assert weight.tolist() == pytest.approx([-3, -4])


@pytest.mark.parametrize(("steps", "half_life"), [(100, 5), (10**6, 20)])
def test_the_average_forgets_half_in_a_half_life_that_ramps_up(steps, half_life):
    model = nn.BatchNorm1d(1)
    average = Average(model, max_half_life=20)
    nn.init.zeros_(model.weight)
    model.running_mean.fill_(3)
    for _ in range(half_life):
        average.update(steps)
    assert average.model.weight.item() == pytest.approx(0.5, rel=1e-5)
    assert average.model.running_mean.item() == 3


def run_with_checkpoint(path, task, optimizer=fused_adam, schedule=None, every_seconds=0.0, **options):
    average = Average(task.model, max_half_life=10)
    options = {"identity": {"data": "a", "sizes": (1, 2)}, "resume": True, **options}
    checkpoint = Checkpoint(path, {"model": task.model}, every_seconds=every_seconds, **options)
    history = train(task, schedule or Schedule(steps=70), optimizer, average=average, checkpoint=checkpoint)
    scores = [(record.step, record.score) for record in history.records]
    return task.model.weight.tolist(), average.model.weight.tolist(), scores


@pytest.mark.parametrize("optimizer", [fused_adam, torch.optim.Adam, Momentum])
def test_a_crashed_run_resumes_to_the_same_bits(tmp_path, optimizer):
    with pytest.raises(MemoryError):
        run_with_checkpoint(tmp_path / "run", Regression(at(60, crash)), optimizer)
    resumed = Regression()
    result = run_with_checkpoint(tmp_path / "run", resumed, optimizer)
    assert resumed.calls == 11
    assert result == run_with_checkpoint(tmp_path / "unbroken", Regression(), optimizer, every_seconds=1e9)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_step_in_hand_and_an_open_schedule_keeps_its_end(tmp_path, number):
    def run(name, task):
        schedule = Schedule(plateau=Plateau(min_steps=100, max_steps=100))
        return run_with_checkpoint(tmp_path / name, task, schedule=schedule, every_seconds=1e9)

    handler = signal.getsignal(number)
    with pytest.raises(KeyboardInterrupt):
        run("run", Regression(at(120, lambda: signal.raise_signal(number))))
    assert signal.getsignal(number) == handler
    assert run("run", resumed := Regression()) == run("unbroken", unbroken := Regression())
    assert resumed.calls == unbroken.calls - 120


@pytest.mark.parametrize(
    ("options", "message"),
    [({"resume": False}, "go on with --resume"), ({"identity": {"data": "b", "sizes": (1, 2)}}, "other data\\.")],
)
def test_a_checkpoint_is_neither_overwritten_nor_used_for_another_run(tmp_path, options, message):
    with pytest.raises(MemoryError):
        run_with_checkpoint(tmp_path / "run", Regression(at(3, crash)))
    before = (tmp_path / "run").read_bytes()
    with pytest.raises(SccnfError, match=message):
        run_with_checkpoint(tmp_path / "run", Regression(), **options)
    assert (tmp_path / "run").read_bytes() == before


@pytest.mark.parametrize("optimizer", [fused_adam, torch.optim.Adam])
def test_captured_steps_learn_and_skip_like_plain_ones(gpu, optimizer):
    def run(capture):
        task = Regression(lambda call, loss: loss / (torch.rand((), device=gpu) > 0.1), gpu)
        return task, train(task, optimizer=optimizer, capture=capture)

    (task, captured), (_, plain) = run(True), run(False)
    assert task.calls == 3  # two to warm up, one to record
    assert 10 < captured.skipped == plain.skipped < 60
    assert captured.records[-1].score < 0.01
    assert captured.records[0].score == pytest.approx(plain.records[0].score, abs=0.01)


@pytest.mark.parametrize(
    ("planned", "may_end_early", "expected"), [(1000, True, 167), (120, True, 120), (200, False, 200)]
)
def test_a_plateau_may_shorten_a_plan_but_never_lengthens_it(planned, may_end_early, expected):
    schedule = Schedule(steps=planned, plateau=Plateau(min_steps=100, max_steps=100), may_end_early=may_end_early)
    schedule.review([Record(100, 0.0, 1.0)])
    assert schedule.steps == expected  # cooling takes the last 40%
