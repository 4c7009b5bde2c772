"""A GPU gives the CPU's results, and its steps never wait for the host."""

import signal

import numpy as np
import pytest
import torch

from benchmarks.fields.mixture import SPREAD, WEIGHTS, draw, weights_and_spreads
from sccnf.fields import Field, train_field
from sccnf.training.average import Average
from sccnf.training.step import Step


def bars():
    """Images of one bright row or column, with that as the class."""
    random = np.random.default_rng(0)
    images = random.integers(0, 30, (512, 12, 12), dtype=np.uint8)
    for k, image in enumerate(images):
        (image.T if k % 2 else image)[random.integers(12)] += 200
    return images, np.arange(512) % 2


@pytest.mark.parametrize("method", ["pfgm++", "pfgm", "linear"])
def test_a_field_trained_on_a_gpu_recovers_a_mixture(gpu, method):
    field = train_field(draw(20_000, 0), method=method, steps=2000, device=gpu, progress=False)
    weights, spreads = weights_and_spreads(field.sample(10_000, sampler="rk45").values)
    np.testing.assert_allclose(weights, WEIGHTS, atol=0.03)
    np.testing.assert_allclose(spreads, SPREAD, rtol=0.12)


@pytest.mark.parametrize("method", ["pfgm++", "pfgm"])
def test_images_and_latents_agree_with_the_cpus(gpu, tmp_path, method):
    images, labels = bars()
    on_gpu = train_field(
        images, labels, method=method, preset="small", steps=300, device=gpu, output=tmp_path / "a", progress=False
    )
    on_cpu = Field.load(tmp_path / "a")
    latents = on_cpu.encode(images[:8], labels[:8])
    assert np.linalg.norm(on_gpu.encode(images[:8], labels[:8]) - latents) < 0.01 * np.linalg.norm(latents)
    for rows in (8, 8, 5):  # recorded, replayed, padded
        fast, exact = (
            field.decode(latents[:rows], labels[:rows], sampler="ipndm").values for field in (on_gpu, on_cpu)
        )
        assert np.abs(fast.astype(float) - exact).mean() < 1  # grey levels, of 255


def test_densities_agree_with_the_cpus(gpu, tmp_path):
    images = np.random.default_rng(0).gamma(2, size=(500, 4, 4))
    on_gpu = train_field(images, preset="small", steps=100, device=gpu, output=tmp_path / "a", progress=False)
    np.testing.assert_allclose(on_gpu.log_prob(images[:8]), Field.load(tmp_path / "a").log_prob(images[:8]), atol=0.02)


def test_fast_training_learns_as_much_as_plain(gpu):
    fast, plain = (
        train_field(*bars(), preset="small", steps=300, device=gpu, execution=mode, progress=False).history.records
        for mode in ("fast", "plain")
    )
    assert fast[-1].score == pytest.approx(plain[-1].score, rel=0.1)
    assert fast[-1].score < 0.8 * fast[0].score


@pytest.mark.parametrize("options", [{"method": "pfgm"}, {"augment": 0.1, "references": 64}, {"method": "vp"}])
def test_no_step_waits_for_the_gpu(gpu, monkeypatch, options):
    def forbidding_waits(method):
        def call(self, argument):
            calls.append(argument)
            torch.cuda.set_sync_debug_mode("error" if len(calls) > 8 else "default")  # past the recording
            try:
                method(self, argument)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        return call

    calls = []
    monkeypatch.setattr(Step, "__call__", forbidding_waits(Step.__call__))
    monkeypatch.setattr(Average, "update", forbidding_waits(Average.update))
    field = train_field(*bars(), preset="tiny", steps=20, device=gpu, progress=False, **options)
    assert (len(calls), field.history.skipped) == (40, 0)


def test_an_interrupted_run_resumes_on_a_gpu(gpu, tmp_path, monkeypatch):
    def train(name):
        return train_field(draw(2000, 0), steps=120, device=gpu, output=tmp_path / name, resume=True, progress=False)

    update = Average.update
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            Average,
            "update",
            lambda self, steps: update(self, steps) or (steps == 70 and signal.raise_signal(signal.SIGINT)),
        )
        train("a")
    np.testing.assert_allclose(train("a").sample(), train("b").sample(), atol=1e-3)
