"""The Python interface, on a table in awkward units."""

import dataclasses
import math

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.stats
import torch

from sccnf.errors import SccnfError
from sccnf.fields import FeatureNetwork, Field, Sampler, train_field
from sccnf.fields.evaluation import classifier_score, frechet_distance
from sccnf.fields.presets import choose_recipe
from sccnf.fields.task import FieldTask, Rows

MASS = {"cat": scipy.stats.norm(1e9, 2.0), "dog": scipy.stats.norm(1e9 + 12, 2.0)}
WIDTH = scipy.stats.norm(3e-7, 1e-8)


def animals(rows, seed):
    random = np.random.default_rng(seed)
    kind = random.choice(["cat", "dog"], rows, p=[0.75, 0.25])
    mass = np.where(kind == "cat", *(law.rvs(rows, random_state=random) for law in MASS.values()))
    return pd.DataFrame({"mass": mass, "legs": 4, "kind": kind, "width": WIDTH.rvs(rows, random_state=random)})


@pytest.fixture(scope="module")
def field():
    return train_field(animals(5000, 0), "kind", steps=600, progress=False)


def test_samples_are_in_the_users_units_and_classes(field):
    samples = field.sample(4000, sampler="rk45")
    mass, legs, width = np.asarray(samples).T
    assert (samples.labels == "cat").mean() == pytest.approx(0.75, abs=0.03)
    assert (legs == 4).all()
    for law, values in [(WIDTH, width), *((law, mass[samples.labels == kind]) for kind, law in MASS.items())]:
        assert abs(values.mean() - law.mean()) < 0.15 * law.std()
        assert values.std() == pytest.approx(law.std(), rel=0.1)
    assert field.sample(4, ["dog", "cat"]).labels.tolist() == ["dog", "dog", "cat", "cat"]


def test_densities_are_in_the_users_units_given_the_class_or_over_all(field):
    fresh = animals(200, 1)
    cat, dog = (law.logpdf(fresh["mass"]) + WIDTH.logpdf(fresh["width"]) for law in MASS.values())
    assert np.abs(field.log_prob(fresh) - np.where(fresh["kind"] == "cat", cat, dog)).mean() < 0.1
    overall = np.logaddexp(cat + math.log(0.75), dog + math.log(0.25))
    assert np.abs(field.log_prob(fresh[["width", "legs", "mass"]]) - overall).mean() < 0.1


def test_a_row_off_a_constant_has_no_density(field):
    result = field.likelihood(animals(3, 1).assign(legs=[4, 3, 4]))
    assert np.isneginf(result.log_prob).tolist() == [False, True, False]
    assert "1 rows of density 0" in str(result)


def test_decoding_undoes_encoding_and_an_interpolation_joins_its_rows(field):
    rows = animals(8, 2).sort_values("kind").iloc[[0, -1]]
    values, sd = rows[["mass", "legs", "width"]].to_numpy(float), np.array([2, 1, 1e-8])
    assert np.abs((field.decode(field.encode(rows), rows["kind"]).values - values) / sd).max() < 0.02
    path = field.interpolate(rows, frames=5)
    assert np.abs((path.values[[0, -1]] - values) / sd).max() < 0.02
    assert values[0, 0] + 1 < path.values[2, 0] < values[1, 0] - 1
    assert path.labels[[0, -1]].tolist() == ["cat", "dog"]


def test_a_saved_field_gives_the_same_samples_and_leaves_the_global_seed_alone(field, tmp_path):
    field.save(tmp_path / "a.sccnf")
    before = torch.get_rng_state()
    loaded = Field.load(tmp_path / "a.sccnf")
    assert np.array_equal(loaded.sample(9, seed=3), field.sample(9, seed=3))
    assert not np.array_equal(loaded.sample(9, seed=4), field.sample(9, seed=3))
    assert (loaded.history, repr(loaded)) == (field.history, repr(field))
    assert torch.equal(before, torch.get_rng_state())


def test_quantising_copies_the_field_and_costs_more_with_fewer_bits(field):
    exact = field.sample(200).values
    fine, coarse = (np.abs(field.quantised(bits).sample(200).values - exact)[:, 0].mean() for bits in (9, 4))
    assert 0 < 4 * fine < coarse
    assert np.array_equal(field.sample(200), exact)


def test_evaluation_tells_a_trained_field_from_an_untrained_one(field):
    data, untrained = animals(2000, 3), train_field(animals(500, 0), "kind", steps=0, progress=False)
    good, bad = field.evaluate(data), untrained.evaluate(data)
    assert 5 * good.frechet_distance < bad.frechet_distance
    assert good.label_agreement > 0.98 > bad.label_agreement
    assert good.classifier_score == pytest.approx(math.exp(scipy.stats.entropy([0.75, 0.25])), abs=0.08)
    assert "classifier of the data's 2 classes" in str(good)
    assert "k-means" in field.evaluate(data.drop(columns="kind"), n=100).features
    assert field.evaluate(data, features="raw").classifier_score is None


def test_only_inceptions_figures_are_called_fid(field):
    network = FeatureNetwork("my own", lambda values: (torch.tensor(values), torch.tensor(values)))
    data = animals(50, 3)
    mine = str(field.evaluate(data, features=network))
    assert "features: my own" in mine
    assert "FID" not in mine and "Inception" not in mine
    theirs = str(field.evaluate(data, features=dataclasses.replace(network, is_inception=True)))
    assert "FID" in theirs and "Inception score" in theirs


def test_the_frechet_distance_agrees_with_a_matrix_square_root():
    a, b = torch.randn(300, 4).double() @ torch.randn(4, 4).double(), torch.randn(200, 4).double() + 1
    first, second = np.cov(a.T), np.cov(b.T)
    spread = np.trace(first + second - 2 * scipy.linalg.sqrtm(first @ second).real)
    assert frechet_distance(a, b) == pytest.approx(spread + (a.mean(0) - b.mean(0)).square().sum().item())
    few = torch.randn(3, 10).double()
    assert frechet_distance(few, few + 2) == pytest.approx(40)


def test_the_classifier_score_counts_clear_and_varied_classes():
    assert classifier_score(100 * torch.eye(7)) == pytest.approx(7)
    assert classifier_score(100 * torch.eye(7)[[2, 2, 2]]) == pytest.approx(1)
    assert classifier_score(torch.zeros(5, 7)) == pytest.approx(1)


def test_references_share_a_rows_class_and_augmentation():
    images, labels = torch.randn(40, 4, 4), torch.arange(40) % 2
    design = train_field(images, labels, preset="tiny", augment=0.2, steps=1, progress=False).design
    recipe = dataclasses.replace(choose_recipe("tiny", (1, 4, 4)), augment=0.2)

    class Spy:
        def loss(self, batch):
            return batch

    batch = FieldTask(design, recipe, 64, Rows(images[:, None], labels), Spy(), None).loss(0)
    assert len(batch.points) == 64
    assert torch.equal(batch.alike[:, :32], (batch.condition[:, None] == batch.condition).all(2))


@pytest.mark.parametrize("method", ["pfgm++", "pfgm"])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((), "float16"), ((5, 6), "uint8"), ((3, 5, 6), "float32"), ((5, 6, 3), "int16"), ((4,), "bool")],
)
def test_samples_have_the_shape_and_dtype_of_the_data(method, shape, dtype):
    data = (np.random.default_rng(0).random((20, *shape)) * 9 // (4 if dtype == "bool" else 0.7)).astype(dtype)
    field = train_field(data, method=method, preset="tiny", steps=2, progress=False)
    values = field.sample(3).values
    assert (values.shape, values.dtype) == ((3, *shape), dtype)
    assert data.min() <= values.min() < values.max() <= data.max()
    assert np.isfinite(field.likelihood(data[:2], tolerance=1e-2).log_prob).all()


def test_a_small_d_is_warned_of():
    with pytest.warns(UserWarning, match="heavy tails"):
        train_field(np.eye(3), D=2, steps=1, progress=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "gan"}, "unknown method"),
        ({"method": "vp", "D": 8}, "only for pfgm"),
        ({"D": 0}, "above 0"),
        ({"objective": "flow"}, "only for ve"),
        ({"preset": "cifar10"}, "for images"),
        ({"references": 5}, "at least 256"),
        ({"augment": 0.1}, "only for images"),
        ({"batch": 0}, "must be positive"),
        ({"resume": True}, "give the `output`"),
        ({"columns": ["a"]}, "not a table"),
        ({"resize": 8}, "only a folder"),
        ({"execution": "warp"}, "unknown execution"),
        ({"labels": [0, 1]}, "3 rows, but there are 2 labels"),
        ({"labels": [0, 1, math.nan]}, "row 2 is missing"),
        ({"labels": "kind"}, "neither a file nor a column"),
    ],
)
def test_unsound_training_options_are_refused(options, message):
    with pytest.raises(SccnfError, match=message):
        train_field(np.eye(3), steps=1, progress=False, **options)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda field: field.sample(2, "cow"), "no class `cow`: its classes are cat, dog"),
        (lambda field: field.sample(1, ["cat", "dog"]), "cannot share"),
        (lambda field: field.sample(sampler=Sampler("rk45", noise=0.1)), "only on a fixed grid"),
        (lambda field: field.sample(sampler=Sampler(clip_prior=True)), "only the prior of pfgm"),
        (lambda field: field.log_prob(np.ones((2, 5))), r"shape \(5,\), but the field was trained on \(3,\)"),
        (lambda field: field.log_prob(animals(2, 0).drop(columns="width")), "no column `width`"),
        (lambda field: field.encode(np.ones((2, 3))), "need --labels"),
        (lambda field: field.interpolate(animals(2, 0), rows=[0, 2]), "has 2 rows"),
        (lambda field: field.evaluate(animals(9, 0), features="timm:resnet18"), "only grey or colour images"),
    ],
)
def test_unsound_uses_are_refused(field, use, message):
    with pytest.raises(SccnfError, match=message):
        use(field)
