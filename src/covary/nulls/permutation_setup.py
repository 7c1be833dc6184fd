"""Prepare a permutation test: arrange the data, select the scheme, and build the statistics."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

import numpy as np

from covary.backend.arrays import Floats
from covary.core.diagnostics import collect_warnings, resample_context
from covary.core.errors import InputError
from covary.core.scheme_names import ModeStatistic, Scheme
from covary.core.tags import StatisticKind
from covary.core.validation import validate_choice, validate_count
from covary.data.alignment.visits import GroupOrigin
from covary.data.connections import ConnectionGraph
from covary.data.views import Views, check_views
from covary.execution import get_device, run_as_job, run_resamples
from covary.execution.reducers import Concatenation
from covary.fitting.arrangement import arrange_data
from covary.fitting.engine import warn_if_on_host
from covary.fitting.protocol import is_batch_model
from covary.fitting.wrappers import fit_clone, get_connection_graph, get_tags
from covary.nulls.distribution import NullDistribution, check_null_memory
from covary.nulls.missing_values import (
    drop_missing_confounds,
    has_correlated_missingness,
    select_complete_cases,
    warn_of_correlated_missingness,
)
from covary.nulls.scheme_selection import (
    DataArrangement,
    prewhiten_sample,
    select_data_arrangements,
)
from covary.nulls.statistic_selection import build_secondary_statistics, build_statistics
from covary.nulls.statistics.protocol import NullStatistic
from covary.nulls.statistics.split_rank import MIN_GROUP_COUNT, SplitRankTest, run_split_rank_test
from covary.resampling.permutations import SuppliedScheme
from covary.resampling.streams import MAX_RESAMPLE_COUNT

_MAX_NOISE_BATCH_SIZE = 50


@dataclass(frozen=True)
class PermutationSetup:
    """The statistics of one model under one resampling scheme."""

    mode_statistics: list[NullStatistic]
    """The test must reject the null of each. There are several only if the model uses labels."""
    pair_statistic: NullStatistic | None
    """With three or more views. Its last columns belong to the pairs of `links`."""
    guide_statistic: NullStatistic | None
    """For a model that is guided by labels or a reference."""
    links: ConnectionGraph
    resample_count: int
    seed: int
    withholds_later_modes: bool
    """Whether correlated missingness invalidates the tests of the modes after the first."""
    complete_case_setups: list["PermutationSetup"]
    """If not empty, they test the withheld modes in the subjects who have all of one view."""
    run_split_rank_test: Callable[[int | None], SplitRankTest | None] | None
    """If the main statistic tests only mode 1, it tests the later modes, given `n_jobs`."""
    build_unfiltered_statistics: Callable[[], list[NullStatistic]] | None
    """If the data were prewhitened, it returns `mode_statistics` for the original data."""
    checkpoint_identity: Any
    """Everything that determines the value of a resample."""

    @property
    def main_statistic(self) -> NullStatistic:
        """The statistic whose name and resampling scheme are reported."""
        return self.mode_statistics[0]

    def sample_distribution(
        self, statistic: NullStatistic, n_jobs: int | None, label: str
    ) -> NullDistribution:
        """Evaluate one of its statistics under `resample_count` null transforms."""
        log_distinct_count = self.main_statistic.resampling_scheme.log_distinct_count
        return statistic.sample_distribution(self.resample_count, n_jobs, label, log_distinct_count)


def build_permutation_setups(
    model: Any,
    data: Views,
    n_resamples: int | None,
    scheme: Scheme,
    permutations: Any,
    seed: int,
    statistic: ModeStatistic = "auto",
) -> list[PermutationSetup]:
    """Validate the arguments of `permutation_test`, and return a setup for each null sample."""
    validate_choice("statistic", statistic, get_args(ModeStatistic))
    if n_resamples is not None:
        validate_count("The number of permutations", n_resamples, maximum=MAX_RESAMPLE_COUNT)
    if permutations is not None and not check_views(data).get_complete_confound_mask().all():
        raise InputError(
            "permutations requires complete confounds. Drop the subjects with a missing confound."
        )
    identity = (model, data, scheme, permutations, seed, statistic)
    data = arrange_data(model, data, scheme if permutations is None else "permute")
    if is_batch_model(model):
        model = model.fix_mode_count(data)  # all null samples must have the same modes
    samples = select_data_arrangements(
        model, drop_missing_confounds(model, data), scheme, seed, permutations
    )
    return [
        _build_setup(model, sample, n_resamples, scheme, seed, statistic, (identity, index))
        for index, sample in enumerate(samples)
    ]


def _build_setup(
    model: Any,
    sample: DataArrangement,
    n_resamples: int | None,
    scheme: Scheme,
    seed: int,
    statistic: ModeStatistic,
    checkpoint_identity: Any,
) -> PermutationSetup:
    tags, build_unfiltered_statistics = get_tags(model), None
    if sample.resampling_scheme.is_time_series and not tags.prewhitens_scores:
        fit_clone(model, sample.data)  # raises InputError for data that prewhitening would hide
        build_unfiltered_statistics = partial(
            build_statistics, model, sample.data, sample.resampling_scheme, scheme, seed
        )
        sample = prewhiten_sample(model, sample, scheme, seed)
        if tags.null_statistic is not StatisticKind.HELD_OUT:
            # The rows are uncorrelated now, so inner folds may mix them.
            sample.data.runs = sample.data.groups = None

    data = sample.data
    # Random halves would ignore the dependence that surrogates, row blocks or supplied
    # permutations allow for.
    is_supplied = isinstance(sample.resampling_scheme, SuppliedScheme)
    has_split_rank_test = (
        tags.supports_split_rank_test
        and not (is_supplied or sample.resampling_scheme.is_time_series or data.is_time_series)
        and data.group_origin is not GroupOrigin.ROW_BLOCKS
        and not sample.resampling_scheme.is_spatial
        and len(data.get_group_strata()) >= MIN_GROUP_COUNT
    )
    statistics = build_statistics(
        model, data, sample.resampling_scheme, scheme, seed, statistic, has_split_rank_test
    )
    main_statistic, links = statistics[0], get_connection_graph(model, data.names)
    resampling_scheme = (
        main_statistic.resampling_scheme
    )  # a statistic may replace the selected scheme
    is_stepwise = main_statistic.kind is StatisticKind.STEPWISE
    warn_if_on_host(get_device() if is_stepwise else main_statistic.device)
    pair_statistic, guide_statistic = build_secondary_statistics(
        model, data, resampling_scheme, main_statistic
    )

    if isinstance(resampling_scheme, SuppliedScheme):
        resample_count = min(len(resampling_scheme), n_resamples or MAX_RESAMPLE_COUNT)
    else:
        resample_count = n_resamples or main_statistic.default_resample_count
    check_null_memory(resample_count, len(main_statistic.observed) + len(links.pairs) - 1)

    tests_later_modes = not np.isnan(main_statistic.observed[1:]).all()
    withholds_later_modes = tests_later_modes and has_correlated_missingness(data)
    complete_case_setups = []
    if withholds_later_modes and tags.is_spectral:
        complete_case_setups = _build_complete_case_setups(
            model, data, resample_count, scheme, seed, statistic, is_supplied
        )
    mode_count = len(main_statistic.observed)
    lacks_later_modes = not tests_later_modes or (withholds_later_modes and not tags.is_spectral)
    test_rank = None
    if has_split_rank_test and mode_count > 1 and lacks_later_modes:
        test_rank = partial(run_split_rank_test, model, data, mode_count, seed)
    return PermutationSetup(
        mode_statistics=statistics,
        pair_statistic=pair_statistic,
        guide_statistic=guide_statistic,
        links=links,
        resample_count=resample_count,
        seed=seed,
        withholds_later_modes=withholds_later_modes,
        complete_case_setups=complete_case_setups,
        run_split_rank_test=test_rank,
        build_unfiltered_statistics=build_unfiltered_statistics,
        checkpoint_identity=checkpoint_identity,
    )


def _build_complete_case_setups(
    model: Any,
    data: Views,
    resample_count: int,
    scheme: Scheme,
    seed: int,
    statistic: ModeStatistic,
    is_supplied: bool,
) -> list[PermutationSetup]:
    """Return setups for the subjects who have all of one view, or none if they are too few."""
    subjects, setups = select_complete_cases(data), []
    if not is_supplied and subjects is not None:
        with suppress(InputError), collect_warnings():
            setups = build_permutation_setups(
                model, subjects, resample_count, scheme, None, seed, statistic
            )
    warn_of_correlated_missingness(subjects if setups else None)
    return setups


def sample_noise_correlations(
    setup: PermutationSetup, mode_count: int, n_jobs: int | None
) -> Floats:
    """Return (resamples, modes): the in-sample correlations under the first null transforms."""
    with resample_context():
        build_unfiltered = setup.build_unfiltered_statistics
        statistic = (
            build_unfiltered()[0] if build_unfiltered else setup.main_statistic
        ).get_noise_statistic()
    resample_count = min(statistic.noise_resample_count, setup.resample_count)
    batch_size = min(statistic.batch_size, _MAX_NOISE_BATCH_SIZE)
    task = partial(statistic.compute_correlations, mode_count=mode_count)
    with run_as_job(("noise", setup.checkpoint_identity, mode_count), resample_count, n_jobs):
        return run_resamples(
            task, Concatenation(), resample_count, batch_size, n_jobs, "Noise level", True
        )
