import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import orthogonal_procrustes
from scipy.stats import ortho_group

from covary import CCA, EnsembleCCA, InputError, Prepare, simulate
from covary.solvers.mode_matching import solve_procrustes


def compute_expected_scores(ensemble, training, new):
    """Fit each member, rotate its scores onto the single fit's, and average the scores."""
    single = CCA(prepare=ensemble.prepare).fit(training).variates(training)
    folds, member_count = ensemble.build_folds(training)
    sums = dict.fromkeys(single, 0)
    for left_out in folds.draw_batch(range(member_count)):
        member = CCA(prepare=ensemble.prepare).fit(training[~left_out])
        train_scores, scores = member.variates(training), member.variates(new)
        for view, target in single.items():
            sums[view] += (
                scores[view].to_numpy() @ orthogonal_procrustes(train_scores[view], target)[0]
            )
    return np.hstack(list(sums.values()))


def compute_agreement(ensemble, data):
    actual = ensemble.fit(data[:200]).transform(data[200:])
    expected = compute_expected_scores(ensemble, data[:200], data[200:])
    return np.abs([np.corrcoef(a, b)[0, 1] for a, b in zip(actual.T, expected.T, strict=True)])


@pytest.mark.parametrize(("scale", "tolerance"), [(False, 1e-9), (True, 2e-3)])
def test_the_ensemble_is_the_average_of_its_members_scores(scale, tolerance):
    data, prepare = simulate(300, (12, 5), [0.6], random_state=0).data, Prepare(scale=scale, pca=4)
    assert_allclose(
        compute_agreement(EnsembleCCA(n_repeats=3, prepare=prepare), data), 1, atol=tolerance
    )


def test_one_outlier_does_no_more_harm_than_in_a_single_fit(xy, rng):
    x = np.column_stack([xy[0], np.append(9999, rng.standard_normal(99))])
    assert_allclose(*(m.fit(x, xy[1]).correlations_ for m in (EnsembleCCA(1), CCA(1))), atol=0.01)


def test_approximates_the_average_with_missing_values_and_normal_scores(rng):
    data = simulate(300, (12, 5), [0.6], n_confounds=3, skew=2, family_size=2, random_state=0).data
    data = data.with_values({"X": np.where(rng.random((300, 12)) < 0.1, np.nan, data["X"])})
    prepare = Prepare("pairwise", "inverse_normal", pca=4)
    assert compute_agreement(EnsembleCCA(n_repeats=3, prepare=prepare), data).min() > 0.995


def test_a_rotation_is_undone_and_not_repeated(rng):
    target, rotation = rng.standard_normal((30, 4)), ortho_group.rvs(4, random_state=0)
    member = target @ rotation
    assert_allclose(member @ solve_procrustes(member.T @ target), target, atol=1e-12)


def test_folds_partition_the_families_in_each_repeat():
    data = simulate(100, family_size=4, random_state=0).data
    folds, member_count = EnsembleCCA(n_folds=4, n_repeats=3).build_folds(data)
    masks, groups = folds.draw_batch(range(member_count)), data.group_codes()
    assert (masks.reshape(3, 4, 100).sum(axis=1) == 1).all()
    assert not any(set(groups[mask]) & set(groups[~mask]) for mask in masks)
    assert (folds.draw_batch(range(3, 9)) == masks[3:9]).all()


def test_fewer_modes_are_the_first_of_all(xy):
    first, all_modes = (EnsembleCCA(count, n_repeats=2).fit(*xy) for count in (1, None))
    assert_allclose(first.weights_["X"][1], all_modes.weights_["X"][1])
    assert_allclose(all_modes.transform(xy[0]).std(axis=0, ddof=1), 1)
    with pytest.raises(InputError, match="n_folds"):
        EnsembleCCA(n_folds=1).fit(*xy)
