"""Fuse six descriptions of handwritten digits, and classify held-out ones.

    python examples/six_views.py DIRECTORY [report.html]

DIRECTORY holds mfeat-fac.csv and the five others of UCI's Multiple Features (R. Duin, 1998), as the
mvlearn package has them: with a numeric header, and the digit in the last column.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import covary

VIEWS = ("fac", "fou", "kar", "mor", "pix", "zer")
MODELS = {
    "MultisetCCA": covary.MultisetCCA(6, shrinkage="auto"),
    "MultisetCCA with labels": covary.MultisetCCA(6, shrinkage="auto", discrimination=5),
    "SupervisedLocalCCA": covary.SupervisedLocalCCA(6, n_neighbors=[20, 10]),
}


def read_digits(directory):
    tables = {view: pd.read_csv(Path(directory) / f"mfeat-{view}.csv").to_numpy() for view in VIEWS}
    return covary.Views(
        {view: table[:, :-1] for view, table in tables.items()}, labels=tables["fac"][:, -1]
    )


def compute_accuracies(data, n_splits=5):
    """Return held-out accuracies. Each model and classifier is fitted on the training half only."""
    digits, records = data.labels[0].to_numpy(), []
    halves = StratifiedShuffleSplit(n_splits, test_size=0.5, random_state=0)
    for train, test in halves.split(digits, digits):
        features = data.arrays | {"all six, concatenated": np.hstack(list(data.arrays.values()))}
        for name, model in MODELS.items():
            features[name] = clone(model).fit(data[train]).transform(covary.Views(data.arrays))
        for name, values in features.items():
            classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
            classifier.fit(values[train], digits[train])
            records.append((name, values.shape[1], classifier.score(values[test], digits[test])))
    table = pd.DataFrame(records, columns=["features", "count", "accuracy"])
    return table.groupby(["features", "count"], sort=False)["accuracy"].agg(["mean", "std"])


if __name__ == "__main__":
    data = read_digits(sys.argv[1])
    print(compute_accuracies(data).round(3))
    for report in sys.argv[2:]:
        # The rows are sorted by digit, and would otherwise be treated as a time series.
        analysis = covary.analyze(MODELS["MultisetCCA"], data, scheme="permute", random_state=0)
        analysis.save_report(report)
