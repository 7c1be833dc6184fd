import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone

from covary import CCA, PLS, Prepare, RidgeCCA, SparseCCA, Views, simulate
from covary.fitting.arrangement import arrange_data
from covary.inference.held_out_scores import compute_held_out_scores


@pytest.mark.filterwarnings("ignore::covary.core.errors.CovaryWarning")
@pytest.mark.parametrize(
    ("model", "feature_count"),
    [
        (CCA(2), 6),
        (RidgeCCA(2, prepare=Prepare(distribution="rank")), 6),
        (CCA(2, prepare=Prepare("impute")), 6),
        (PLS(2), 150),
        (PLS(2), 1_000),
        (SparseCCA(1), 6),
    ],
    ids=["moments", "ranks", "imputed", "rows", "streamed", "clones"],
)
def test_scores_equal_those_of_a_fit_to_the_other_folds(model, feature_count, rng):
    data = simulate(120, (feature_count, 4), [0.9, 0.6], random_state=0).data
    arrays = {view: values.copy() for view, values in data.arrays.items()}
    if model.get_preprocessing().missing == "impute":
        arrays["X"][::7, 1] = np.nan
    # The last family is a site, which its fold's training subjects therefore lack.
    site = np.r_[np.tile(["a", "b"], 58), ["c"] * 4]
    confounds = pd.DataFrame({"age": rng.standard_normal(120), "site": site})
    data = arrange_data(model, Views(arrays, confounds=confounds, groups=np.arange(120) // 4))
    actual = compute_held_out_scores(model.fit(data), data, 0, 1)
    for train_rows, test_rows in data.splitter(5, 0).split():
        fold = clone(model).fit(data[train_rows])
        train, full = (m.variates(data[train_rows]) for m in (fold, model))
        signs = np.sign(sum((train[view] * full[view]).sum() for view in train)).to_numpy()
        test, unseen_confounds = fold.transform_held_out(data[test_rows])
        for view, expected in test.items():
            if unseen_confounds[view].size:
                design = np.c_[np.ones(len(test_rows)), unseen_confounds[view]]
                expected = expected - design @ np.linalg.lstsq(design, expected)[0]
            expected = expected * signs / train[view].std(ddof=0).to_numpy()
            assert_allclose(actual[view].iloc[test_rows], expected, atol=1e-4)
