"""A model file holds no subject's id or values, and still scores new subjects."""

import io
import re
import zipfile

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import covary
from covary import CCA, PLS, CovaryWarning, InputError, Prepare, Views, load, save
from covary.preprocessing.disclosure.smoothing import smooth_order_statistics

ROW_COUNT = 121
pytestmark = pytest.mark.filterwarnings("ignore:Not seen in training", "ignore:Constant in view")


def simulate_tables(seed, row_count=ROW_COUNT):
    rng = np.random.default_rng(seed)
    index = pd.Index([f"id{seed}x{row:03d}" for row in range(row_count)])
    people = pd.DataFrame({"age": rng.uniform(20, 90, row_count)}, index)
    people["site"] = rng.choice(["North", "South", "West"], row_count)
    shared = rng.normal(size=(row_count, 1)) + people[["age"]].to_numpy() / 30
    views = {
        name: pd.DataFrame(shared + rng.normal(size=(row_count, width)), index)
        for name, width in (("brain", 5), ("behavior", 3))
    }
    return views, people


def read_contents(path):
    """Return the JSON text, and all numbers in it and in the arrays."""
    with zipfile.ZipFile(path) as archive:
        text = archive.read("model.json").decode()
        names = [name for name in archive.namelist() if name.endswith(".npy")]
        arrays = [np.load(io.BytesIO(archive.read(name))).ravel() for name in names]
    return text, np.concatenate([np.array(re.findall(r"-?\d+\.\d+", text), float), *arrays])


def count_stored(path, *tables):
    values = np.concatenate([np.ravel(table) for table in tables])
    return np.isclose(values[:, None], read_contents(path)[1], 1e-11, 0).any(axis=1).sum()


@pytest.mark.filterwarnings("ignore:Ranks were taken after")
@pytest.mark.parametrize(
    ("prepare", "formula"),
    [
        (Prepare(distribution="rank"), None),
        (Prepare(distribution="rank_residuals"), None),
        (Prepare("impute", "inverse_normal", normalize_confounds=True), None),
        (None, "bs(age, df=4)"),
        (None, "cr(age, df=4):site"),
    ],
)
def test_quantiles_and_knots_are_no_subjects_values(tmp_path, prepare, formula):
    (views, people), (new_views, new_people) = simulate_tables(0), simulate_tables(1)
    model = CCA(1, prepare=prepare).fit(Views(views, confounds=people, formula=formula))
    path, cohort = save(model, tmp_path / "m"), Views(new_views, confounds=new_people)
    assert list(tmp_path.iterdir()) == [path]
    assert count_stored(path, *views.values(), people["age"]) == 0
    errors = load(path).transform(cohort) - model.transform(cohort)
    assert np.sqrt(np.mean(errors**2)) < 0.06
    assert save(load(path), tmp_path / "again").read_bytes() == path.read_bytes()
    exact = load(save(model, path, subject_data=True))
    assert_array_equal(exact.transform(cohort), model.transform(cohort))


@settings(max_examples=200, derandomize=True)
@given(st.lists(st.integers(1, 7), min_size=1, max_size=30), st.integers(0, 99))
def test_smoothed_values_keep_ties_and_omit_single_subjects(counts, seed):
    values = np.sort(np.random.default_rng(seed).lognormal(size=len(counts)))
    column, sizes = np.repeat(values, counts), np.repeat(counts, counts)
    smoothed = smooth_order_statistics(column)
    assert np.all(np.diff(smoothed) >= 0)
    assert_array_equal(smoothed[sizes >= 5], column[sizes >= 5])
    assert not np.isclose(smoothed[:, None], column[sizes == 1], 1e-12, 0).any()


@pytest.mark.parametrize("missing", ["error", "impute"])
@pytest.mark.parametrize("kind", ["text", "code", "indicator", "formula", "stratum"])
def test_level_of_one_subject_leaves_no_trace(tmp_path, kind, missing):
    """The file's confound effects do not depend on that subject's values."""
    views, people = simulate_tables(2)
    codes = pd.factorize(people["site"], sort=True)[0]
    views["brain"] += 4.0 * (codes == 1)[:, None]
    options = {"formula": "age:site"} if kind == "formula" else {}
    people.iloc[7, 1], codes[7] = "Tromsø", 9
    if kind == "code":
        people["site"] = codes
    elif kind == "indicator":
        people["site"], people["outlier"] = codes == 1, 1.0 * (codes == 9)
    elif kind == "stratum":
        options["strata"] = people.pop("site")
    means = []
    for shift in (0.0, 0.5):
        views["behavior"].iloc[7] += shift
        data = Views(views, confounds=people, **options)
        model = CCA(1, prepare=Prepare(missing)).fit(data)
        loaded, others = load(path := save(model, tmp_path / "m")), np.arange(ROW_COUNT) != 7
        assert "Troms" not in read_contents(path)[0]
        assert_allclose(loaded.transform(data[others]), model.transform(data[others]), atol=1e-9)
        means.append(read_contents(path)[1])
    is_digest = np.abs(means[0]) > 1e6
    assert_allclose(*(numbers[~is_digest] for numbers in means), atol=1e-7)


@pytest.mark.parametrize(("subject_count", "visit_count"), [(20, 6), (150, 2), (8, 30)])
def test_subjects_as_a_confound_are_not_named(tmp_path, subject_count, visit_count):
    views, people = simulate_tables(3, subject_count * visit_count)
    subjects = np.repeat(people.index[:subject_count], visit_count)
    people = people.drop(columns="site").assign(person=subjects)
    data = Views(views, confounds=people, groups=subjects)
    model = CCA(1).fit(data)
    loaded = load(path := save(model, tmp_path / "m"))
    assert "id3x" not in read_contents(path)[0]
    # Their means are then removed as those of new levels.
    assert_allclose(loaded.correlate(data), model.correlations_)


def test_features_of_single_subjects_are_omitted(tmp_path):
    views, _ = simulate_tables(4)
    views["brain"]["rim"] = np.where(np.arange(ROW_COUNT) == 3, 7.25, 2.0)
    views["behavior"]["titre"] = np.nan
    views["behavior"].iloc[[5, 9], -1] = 41.7319
    views["behavior"]["dose"] = np.r_[np.nan, 3.5, np.zeros(ROW_COUNT - 2)]
    model = PLS(2, prepare=Prepare("impute")).fit(Views(views))
    loaded = load(path := save(model, tmp_path / "m"))
    means = [views["brain"]["rim"].mean(), views["behavior"]["dose"].mean()]
    assert count_stored(path, [41.7319, 7.25, 3.5], means) == 0
    for tables in (loaded.weights_, loaded.loadings_, loaded.cross_loadings_):
        assert not tables["brain"].loc["rim"].any()
    assert_array_equal(loaded.weights_["brain"][:5], model.weights_["brain"][:5])
    assert_allclose(loaded.predict(Views(views), "brain")[:, -1], 2.0)


def test_marker_with_a_site_of_one_subject(tmp_path):
    views, people = simulate_tables(5)
    people.iloc[7, 1], profiles = "Tromsø", []
    for shift in (0.0, 3.0):
        views["brain"].iloc[7] += shift
        data = Views({"scans": views["brain"]}, confounds=people, labels=np.arange(ROW_COUNT) % 2)
        marker = covary.UnivariateMarker(scaling=None).fit(data)
        loaded = load(save(marker, tmp_path / "m"))
        assert_allclose(loaded.subject_scores(data[8:]), marker.subject_scores(data[8:]))
        profiles.append(loaded._scaling.profile)
    assert_allclose(*profiles)


def test_kernel_model_keeps_its_subjects_in_a_second_file(tmp_path):
    data = Views(simulate_tables(6)[0])
    model, private_path = covary.KernelCCA(1).fit(data), tmp_path / "model.private.covary"
    with pytest.warns(CovaryWarning, match="stored in model.private.covary"):
        path = save(model, tmp_path / "model.covary")
    assert path.stat().st_size < 1_000
    assert_array_equal(load(path).transform(data), model.transform(data))
    save(CCA().fit(data), private_path)
    with pytest.raises(InputError, match="contains another model"):
        load(path)
    private_path.unlink()
    with pytest.raises(InputError, match=r"opens only beside model\.private\.covary"):
        load(path)


@pytest.mark.parametrize("kind", ["LocalCCA", "AdaptiveKernelCCA"])
def test_activation_model_is_saved_as_subject_level_data(tmp_path, rng, kind):
    runs = [nib.Nifti1Image(rng.normal(100, 1, (5, 5, 1, 80)), np.diag([3, 3, 3, 1])) for _ in "ab"]
    events = pd.DataFrame({"onset": [20, 70, 120], "duration": 20, "trial_type": list("aba")})
    model = getattr(covary.fmri, kind)(t_r=2, n_jobs=1).fit(runs, [events, events])
    with pytest.warns(CovaryWarning, match="time series of each voxel"):
        loaded = load(save(model, tmp_path / "m"))
    assert set(vars(loaded)) == set(vars(model))
    actual, expected = (m.test("a - b", n_resamples=39, random_state=0) for m in (loaded, model))
    assert_array_equal(actual.cca.null_maxima, expected.cca.null_maxima)
    assert_array_equal(actual.cca.statistic, expected.cca.statistic)


def simulate_visits(seed, visit_count, **options):
    """Return 60 subjects whose age and first brain feature are constant over their visits."""
    views, people = simulate_tables(seed, 60 * visit_count)
    subjects = np.tile(np.arange(60), visit_count)
    people["age"] = people["age"].to_numpy()[subjects]
    for view in views.values():
        view += 2 * np.sin(people[["age"]].to_numpy() / 8)
    views["brain"][0] = views["brain"][0].to_numpy()[subjects]
    return Views(views, confounds=people, groups=subjects, **options), views, people


@pytest.mark.filterwarnings("ignore:Ranks were taken after")
@pytest.mark.parametrize(
    ("visit_count", "prepare", "formula"),
    [
        (6, None, None),
        (6, Prepare(expand_confounds=False), "bs(age, df=10)"),
        (4, Prepare(distribution="rank"), None),
        (25, None, None),
        (25, Prepare(expand_confounds=False), "bs(age, df=10)"),
        (25, Prepare(distribution="rank"), None),
        (25, Prepare(distribution="rank_residuals"), None),
        (25, Prepare("impute", "inverse_normal", normalize_confounds=True), None),
        (6, Prepare("impute", "inverse_normal", normalize_confounds=True), None),
    ],
)
def test_values_that_repeat_over_visits_are_omitted(tmp_path, visit_count, prepare, formula):
    data, views, people = simulate_visits(0, visit_count, formula=formula)
    model = CCA(1, prepare=prepare).fit(data)
    path = save(model, tmp_path / "m")
    assert list(tmp_path.iterdir()) == [path]
    assert count_stored(path, views["brain"][0], people["age"]) == 0
    assert np.std(load(path).transform(data) - model.transform(data)) < 0.15


@pytest.mark.parametrize("distribution", ["rank", "inverse_normal"])
def test_value_of_one_session_of_a_large_group_is_omitted(tmp_path, distribution):
    views, _ = simulate_tables(7, 600)
    views["brain"][0] = np.repeat(views["brain"][0].to_numpy()[:40], 15)
    data = Views(views, groups=np.arange(600) // 30)
    path = save(CCA(1, prepare=Prepare(distribution=distribution)).fit(data), tmp_path / "m")
    assert count_stored(path, views["brain"][0]) == 0


@pytest.mark.parametrize("distribution", ["rank", "inverse_normal"])
def test_sites_as_groups_retain_the_transform(tmp_path, distribution):
    views, people = simulate_tables(8, 600)
    people["site"] = np.repeat(list("abcdef"), 100)
    views["behavior"] = views["behavior"].round().clip(0, 4)
    views["behavior"].iloc[:40, 0] = -1.0  # a tie within one site
    views["brain"].iloc[200:, 0] = np.nan  # measured at two sites
    data = Views(views, confounds=people, groups=np.arange(600) // 100)
    model = CCA(1, prepare=Prepare("impute", distribution, max_missing=0.9)).fit(data)
    loaded = load(save(model, tmp_path / "m"))
    assert np.std(loaded.transform(data[40:]) - model.transform(data[40:])) < 0.06
    assert loaded.weights_["brain"].all(axis=None)


def test_values_of_few_groups_are_stored_as_a_line():
    values = np.repeat([2.0, 2.3, 2.45, 2.9, 3.1, 3.6], 30)
    smoothed = smooth_order_statistics(values, 30)
    assert np.corrcoef(values, smoothed)[0, 1] > 0.95
    assert not np.isclose(smoothed[:, None], values, 1e-9, 0).any()


@pytest.mark.parametrize("visit_count", [6, 25])
def test_feature_and_confound_of_one_subject_with_many_visits_are_omitted(tmp_path, visit_count):
    data, views, people = simulate_visits(1, visit_count)
    is_patient = data.group_codes() == 0
    views["behavior"]["titre"] = np.where(is_patient, 41.7319, np.nan)
    views["brain"]["rim"], people["dose"] = 7.25 * is_patient, 3.17 * is_patient
    data = Views(views, confounds=people, groups=data.group_codes())
    path = save(CCA(1, prepare=Prepare("impute")).fit(data), tmp_path / "m")
    assert count_stored(path, 41.7319, views["brain"]["rim"].mean(), people["dose"].mean()) == 0


@pytest.mark.filterwarnings("ignore:Dropped")
@pytest.mark.parametrize("prepare", [None, Prepare(max_dominant=0.9)])
def test_feature_level_of_one_subject_is_not_named(tmp_path, prepare):
    views, people = simulate_tables(5)
    views["behavior"]["job"] = pd.Categorical(["astronaut", *people["site"][1:]])
    model = CCA(1, prepare=prepare).fit(data := Views(views))
    loaded = load(path := save(model, tmp_path / "m"))
    assert "astronaut" not in read_contents(path)[0]
    assert np.std((loaded.transform(data) - model.transform(data))[1:], axis=0).max() < 1e-9


@pytest.mark.parametrize("visit_count", [1, 3])
@pytest.mark.parametrize("subject_count", [2, 4, 5])
def test_feature_level_is_named_from_five_subjects(tmp_path, subject_count, visit_count):
    views, people = simulate_tables(5, 60 * visit_count)
    subjects = np.arange(len(people)) // visit_count
    jobs = people["site"].mask(subjects < subject_count, "astronaut")
    views["behavior"]["job"] = pd.Categorical(jobs)
    path = save(PLS(1).fit(Views(views, groups=subjects)), tmp_path / "m")
    assert ("astronaut" in read_contents(path)[0]) == (subject_count == 5)
