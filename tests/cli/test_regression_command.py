"""PLS regression on the command line."""

from pathlib import Path

import pandas as pd
from numpy.testing import assert_allclose

import covary as cv


def test_command_writes_coefficients_q2_and_rankings(covary, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = cv.simulate(80, {"genes": 12, "map": 1}, [0.9], random_state=0).data
    for view in data.names:
        data[view].rename(index="s{:02d}".format).to_csv(f"{view}.csv", index_label="id")
    options = "--method plsr --components auto --seed 0 --jobs 1 --permutations 99 --splits 5"
    covary("analyze", "genes.csv", "map.csv", *options.split(), "--bootstraps", 10)

    model = cv.PLSRegression("auto").fit(data)
    coefficients = pd.read_csv("results/coefficients.csv")
    assert_allclose(coefficients[["coefficient", "vip"]].T, [model.coef_[0], model.vip_])
    assert_allclose(cv.load("results/model.covary").coef_, model.coef_)
    q2 = cv.holdout(model, data, n_resamples=5, random_state=0).q2.mean(axis=0)
    assert_allclose(pd.read_csv("results/modes.csv")["q2"], q2)
    ranking = pd.read_csv("results/ranking_mode1.rnk", sep="\t", header=None, index_col=0)[1]
    features = pd.read_csv("results/features.csv").query("view == 'genes' and mode == 1")
    expected = features.set_index("feature")["weight_ratio"].sort_values(ascending=False)
    assert ranking.index.tolist() == expected.index.tolist()
    assert_allclose(ranking, expected)
    report = Path("results/report.html").read_text()
    assert f"<td>1</td><td>{q2[0]:.2f}</td>" in report
    assert "We tested the first mode" in report
