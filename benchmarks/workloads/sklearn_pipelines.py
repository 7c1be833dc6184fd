"""The scikit-learn pipelines that sample-size curves and markers are compared with."""

import time
import warnings

import numpy as np
from scipy.linalg import orthogonal_procrustes
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import QuantileTransformer, RobustScaler, StandardScaler

from benchmarks.designs.cohorts import COMPONENT_COUNT, SUBJECT_COUNT


class PipelineCCA:
    """Scaling, confound regression and PCA before cca-zoo, as in the published study's code."""

    def __init__(self, has_missing_values):
        from sklearn.experimental import enable_iterative_imputer  # noqa: F401
        from sklearn.impute import IterativeImputer

        def build_scaler(*initial_steps):
            normal = [QuantileTransformer(output_distribution="normal"), RobustScaler()]
            return (
                make_pipeline(*initial_steps, *normal) if has_missing_values else StandardScaler()
            )

        self.has_missing_values = has_missing_values
        self.scalers = [build_scaler(), build_scaler(), build_scaler(IterativeImputer())]
        self.regressions = [LinearRegression(), LinearRegression()]
        self.reductions = [PCA(COMPONENT_COUNT), PCA(COMPONENT_COUNT)]

    def preprocess_tables(self, tables, should_fit):
        method_name, views = "fit_transform" if should_fit else "transform", []
        *scaled, z = (
            getattr(step, method_name)(t) for step, t in zip(self.scalers, tables, strict=True)
        )
        z = np.hstack([z, z**2]) if self.has_missing_values else z
        fill_missing = np.nan_to_num if self.has_missing_values else np.asarray
        for values, regression, pca in zip(scaled, self.regressions, self.reductions, strict=True):
            if should_fit:
                regression.fit(z, fill_missing(values))
            views.append(getattr(pca, method_name)(fill_missing(values - regression.predict(z))))
        return views

    def fit(self, tables):
        from cca_zoo.linear import CCA

        views = self.preprocess_tables(tables, True)
        self.cca = CCA(COMPONENT_COUNT).fit(views)
        self.train_scores = self.cca.transform(views)
        return self

    def transform(self, tables):
        return self.cca.transform(self.preprocess_tables(tables, False))


def time_pipeline(tables, size, is_ensemble, has_missing_values):
    """Return the seconds to fit one model or ensemble member to `size` rows and score it."""
    warnings.simplefilter("ignore")
    train_tables, test_tables = (
        [t[rows] for t in tables] for rows in (slice(size), slice(SUBJECT_COUNT // 2, None))
    )
    start = time.perf_counter()
    if is_ensemble:
        rows = next(KFold(5, shuffle=True, random_state=0).split(train_tables[0]))[0]
        member = PipelineCCA(has_missing_values).fit([t[rows] for t in train_tables])
        for train_scores, test_scores in zip(
            member.transform(train_tables), member.transform(test_tables), strict=True
        ):
            test_scores @ orthogonal_procrustes(train_scores, train_scores)[0]
    else:
        np.corrcoef(
            *(
                scores[:, 0]
                for scores in PipelineCCA(has_missing_values)
                .fit(train_tables)
                .transform(test_tables)
            )
        )
    return time.perf_counter() - start


def run_marker_simulation(table, label, seed):
    """Run the published procedure, without the 20 extra fits of a leave-one-out threshold."""
    from sklearn.decomposition import PCA
    from sklearn.linear_model import LinearRegression
    from sklearn.metrics import roc_auc_score

    rng = np.random.default_rng(seed)
    rows = np.concatenate([rng.choice(np.flatnonzero(label == k), 20, False) for k in (0, 1)])
    pca = PCA(5, random_state=0)
    regression = LinearRegression().fit(pca.fit_transform(table[rows]), label[rows])
    scores = table @ (regression.coef_ @ pca.components_)
    is_test = ~np.isin(np.arange(len(label)), rows)
    is_misclassified = (scores > np.sort(scores[rows[:20]])[-2]) != label
    return roc_auc_score(label[is_test], scores[is_test]), is_misclassified[is_test].mean()
