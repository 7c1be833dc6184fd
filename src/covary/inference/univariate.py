"""Test each feature of one view against each feature of the other, without a model."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import stdtrit
from sklearn.base import clone

from covary.backend.arrays import Floats
from covary.core.correction_names import CORRECTION_DESCRIPTIONS, CorrectionName
from covary.core.errors import InputError
from covary.core.formatting import format_count, format_list
from covary.core.memory import check_memory
from covary.core.results import unify_labels
from covary.core.scheme_names import Scheme
from covary.core.seeds import RandomState, resolve_seed
from covary.core.validation import validate_choice, validate_count
from covary.data.spatial.region_rows import drop_spatial_blocks
from covary.data.spatial.spaces import Space
from covary.data.views import Views, check_views
from covary.execution import resampling_job
from covary.fitting.arrangement import arrange_data, nest_absorbed_levels
from covary.inference.map_results import MapResult
from covary.nulls.corrections import Correction, select_correction
from covary.nulls.corrections.correction import CLUSTER_FORMING_P
from covary.nulls.corrections.null_maps import MAX_MAP_COUNT, compare_with_maxima
from covary.nulls.distribution import ALPHA
from covary.nulls.scheme_selection import join_descriptions, select_resampling_scheme
from covary.nulls.statistics.univariate import PairwiseNullMaps, PairwiseStatistic
from covary.preprocessing.confounds.absorption import drop_absorption, list_level_codes
from covary.preprocessing.parameters import Prepare
from covary.resampling.bucket_flips import use_buckets
from covary.resampling.permutations import PermutationScheme, ResamplingScheme

_BYTES_PER_PAIR = 150
_DISPLAYED_PAIR_COUNT = 20
_MAX_FLIP_SKEWNESS = 0.05
"""Sign flips make a null symmetric. With more skewness, permutations must also reject."""


@dataclass(frozen=True, repr=False, eq=False)
class UnivariateResult(MapResult):
    """The outcome of `univariate_test`. Its tables are first-view x second-view features."""

    p_values: pd.DataFrame
    """Two-sided, and corrected over all pairs. NaN if a feature is constant or was dropped."""
    statistics: pd.DataFrame
    """The t of each partial correlation."""
    correlations: pd.DataFrame
    """The partial correlations."""
    views: tuple[str, str]
    correction: CorrectionName
    n_resamples: int
    description: str
    """How the null was generated."""
    seed: int
    spaces: dict[str, Space]
    """The space of the first view that was read from images, if any."""

    map_name: ClassVar[str] = "variable"

    def get_maps(self, view: str) -> tuple[pd.DataFrame, pd.DataFrame]:
        validate_choice("view", view, self.views)
        tables = self.statistics, self.p_values
        return tables if view == self.views[0] else (tables[0].T, tables[1].T)

    def to_frame(self) -> pd.DataFrame:
        """Return one row per pair of features, with the columns `first, second, r, t, p`."""
        return self._tabulate_pairs(np.arange(self.p_values.size))

    def find_strongest_pairs(self, count: int) -> pd.DataFrame:
        """Return the first `count` rows of `to_frame`, sorted by p and then by decreasing |t|."""
        keys = -np.abs(self.statistics.to_numpy().ravel()), self.p_values.to_numpy().ravel()
        return self._tabulate_pairs(np.lexsort(keys)[: validate_count("count", count)])

    def _tabulate_pairs(self, indices: NDArray[np.intp]) -> pd.DataFrame:
        rows, columns = np.divmod(indices, self.p_values.shape[1])
        first, second = (
            unify_labels(pd.Series(labels.to_numpy())).to_numpy() for labels in self.p_values.axes
        )
        tables = {"r": self.correlations, "t": self.statistics, "p": self.p_values}
        values = {name: table.to_numpy()[rows, columns] for name, table in tables.items()}
        return pd.DataFrame({"first": first[rows], "second": second[columns], **values})

    def _build_display_table(self) -> pd.DataFrame:
        return self.find_strongest_pairs(_DISPLAYED_PAIR_COUNT)

    def describe_outcome(self) -> str:
        """Return the number of significant pairs, as a phrase."""
        return (
            f"Univariate test, {CORRECTION_DESCRIPTIONS[self.correction]}: "
            f"{self.count_significant(self.views[0]).sum():,} of "
            f"{format_count(self.p_values.count().sum(), 'pair')} with p < {ALPHA}"
        )

    def _format_title(self) -> str:
        return f"{self.describe_outcome()} ({self.n_resamples:,} resamples, seed {self.seed})"


@resampling_job()
def univariate_test(
    data: Views,
    *,
    correction: CorrectionName = "max",
    prepare: Prepare | None = None,
    n_resamples: int = 4_999,
    random_state: RandomState = None,
    n_jobs: int | None = -1,
) -> UnivariateResult:
    """Test the partial correlation of every pair of features, one from each of two views.

    The null flips the signs of residual rows, so it is valid if the noise differs between subjects.
    If both views are skewed, as lesion maps and clinical scores are, the rows are also permuted,
    and the larger p-value counts. With `coordinates`, the null is a spatial one.

    Parameters
    ----------
    data : Views
        The confounds of either view, and the strata, are removed from both. Groups are the
        independent units. A pair is tested in the subjects with both features and all confounds.
    correction : "max", "fdr", "cluster" or "tfce"
        Max-T, the false discovery rate, cluster mass, or threshold-free cluster enhancement. The
        last two require a view of images or of connectivity matrices, and each feature of the other
        view gives one map. With "max", p-values below 0.05 are those of the step-down procedure.
    prepare : Prepare
        Its ranks, filters, harmonization and confound terms apply, but not its reductions.
    n_resamples : int
        The number of sign flips, and of any permutations.
    random_state, n_jobs
        The seed, and the number of cores. The result does not depend on `n_jobs`.

    Examples
    --------
    >>> import numpy as np, covary
    >>> x, y = np.random.default_rng(0).normal(size=(2, 300, 3))
    >>> data = covary.Views({"x": x, "y": y + x * [1, 0, 0]})
    >>> (univariate_test(data, random_state=0).p_values < 0.05).to_numpy().tolist()
    [[True, False, False], [False, False, False], [False, False, False]]
    """
    if len(names := check_views(data).names) != 2:
        raise InputError(
            f"univariate_test relates two views, but got {format_count(len(names), 'view')}: "
            f"{format_list(names)}."
        )
    resample_count = validate_count("n_resamples", n_resamples, maximum=MAX_MAP_COUNT)
    pair_count = len(data.columns[names[0]]) * len(data.columns[names[1]])
    check_memory(
        _BYTES_PER_PAIR * pair_count, f"Testing {pair_count:,} pairs", "Use fewer features."
    )
    map_view = next((view for view in names if view in data.spaces), names[0])
    selected_correction = select_correction(correction, data, [map_view])
    seed, features = resolve_seed(random_state), prepare_features(data, prepare)
    is_spatial = features.coordinates is not None
    features = drop_spatial_blocks(features) if is_spatial else features
    scheme_name: Scheme = "variogram" if is_spatial else "flip"
    scheme = select_resampling_scheme(None, features, scheme_name, None, seed)
    statistic = PairwiseStatistic(features, map_view)
    schemes = [use_buckets(scheme)]
    if is_spatial:
        basis = np.linalg.qr(statistic.basis.astype(float))[0]
        schemes = [scheme.fit_to_view(statistic.narrow.astype(float), basis)]
    elif statistic.null_skewness > _MAX_FLIP_SKEWNESS:
        permutations = PermutationScheme(features, seed)
        if permutations.log_distinct_count > np.log(MAX_MAP_COUNT):
            schemes.append(permutations)
    p_by_null = [
        _compute_p_values(statistic, selected_correction, scheme, resample_count, n_jobs)
        for scheme in schemes
    ]
    t, p = statistic.observed, np.max(p_by_null, axis=0)

    def build_table(values: Any) -> pd.DataFrame:
        return pd.DataFrame(values if map_view == names[0] else values.T, *data.columns.values())

    return UnivariateResult(
        p_values=build_table(p),
        statistics=build_table(t),
        correlations=build_table(t / np.sqrt(t**2 + statistic.dof)),
        views=(names[0], names[1]),
        correction=correction,
        n_resamples=resample_count,
        description=join_descriptions([scheme.description for scheme in schemes]),
        seed=seed,
        spaces={view: space for view, space in data.spaces.items() if view == map_view},
    )


def _compute_p_values(
    statistic: PairwiseStatistic,
    correction: Correction,
    scheme: ResamplingScheme,
    resample_count: int,
    n_jobs: int | None,
) -> Floats:
    """Return the corrected p-values of `statistic.observed` under one null."""
    t, null_maps = statistic.observed, PairwiseNullMaps(statistic, scheme, resample_count)
    tested_dof = statistic.dof[~np.isnan(t)]
    threshold = stdtrit(np.median(tested_dof) if tested_dof.size else 1, 1 - CLUSTER_FORMING_P / 2)
    corrected = correction.correct_maps(
        {statistic.map_view: t}, null_maps, n_jobs, "Univariate test", float(threshold)
    )
    p = corrected.p_values[statistic.map_view]
    if corrected.null_maxima is None:
        return p
    # The other p-values are single-step, so that they can be compared with other software.
    return np.where(p < ALPHA, p, compare_with_maxima(np.abs(t), corrected.null_maxima, null_maps))


def prepare_features(data: Views, prepare: Prepare | None) -> Views:
    """Return the subjects with complete confounds, arranged and transformed as in other tests."""
    if not isinstance(prepare, Prepare | None):
        raise InputError(f"prepare must be a covary.Prepare or None, not {prepare!r}.")
    steps = Prepare(missing="pairwise") if prepare is None else clone(prepare)
    steps.set_params(scale=True, pca=None, pca_l1_bound=None, lasso=None)
    parameters = steps.resolve_view_parameters(data.names).values()
    data.check_finite(allow_missing=steps.missing != "error")
    data = arrange_data(steps, data)
    partitions = list_level_codes(data)
    is_shared = len(partitions) == 2 and np.array_equal(partitions[0], partitions[1])
    data = nest_absorbed_levels(data, "auto") if is_shared else drop_absorption(data)
    data = data.drop_missing_confounds()
    settings = ((p.distribution, p.site_name, p.max_missing, p.max_dominant) for p in parameters)
    if any(set(values) != {None} for values in settings):
        return steps.build_layout(data).transform_distributions()
    return data
