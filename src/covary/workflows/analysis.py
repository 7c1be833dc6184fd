"""`analyze`: the fit, the tests and the out-of-sample checks in one step."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from sklearn.base import clone

from covary.core.correction_names import CorrectionName
from covary.core.diagnostics import collect_warnings, emit_warning
from covary.core.errors import InputError, prefix_errors
from covary.core.scheme_names import ModeStatistic, Scheme
from covary.core.seeds import RandomState, resolve_seed
from covary.core.validation import validate_choice, validate_count
from covary.data.spatial.region_rows import find_undeclared_atlas
from covary.data.time_series import as_series
from covary.data.views import Views, check_views
from covary.estimators.base import LinearModel
from covary.execution import resampling_job
from covary.fitting.arrangement import arrange_data
from covary.fitting.protocol import is_batch_model
from covary.fitting.sources.selection import select_source, share_fitted_model
from covary.fitting.sources.shared_source import share_solved_source
from covary.fitting.wrappers import check_no_cells, check_not_marker, fit_clone
from covary.inference.feature_test import feature_test
from covary.inference.held_out_scores import compute_held_out_scores
from covary.inference.holdout import holdout
from covary.inference.parametric import parametric_test
from covary.inference.permutation import run_permutation_test
from covary.inference.published import compute_published_figures
from covary.inference.stability.bootstrap import bootstrap, get_unsupported_reason
from covary.inference.stability.comparison import compare
from covary.inference.stability.split_half import split_half
from covary.io.writing import write_atomically
from covary.nulls.corrections import select_correction
from covary.nulls.corrections.null_maps import MAX_MAP_COUNT
from covary.nulls.distribution import ALPHA, check_null_memory
from covary.nulls.permutation_setup import build_permutation_setups, sample_noise_correlations
from covary.report.manuscript.saving import save_files
from covary.report.tables.tabulation import TabulatedAnalysis
from covary.resampling.streams import MAX_RESAMPLE_COUNT
from covary.resampling.surrogates import SURROGATE_SCHEMES
from covary.summary import checks
from covary.workflows.optional_analyses.subgroups import SubgroupPlan
from covary.workflows.optional_analyses.univariate import run_univariate_test

if TYPE_CHECKING:  # it imports matplotlib, which is slow
    from covary.report.manuscript.document import Manuscript
    from covary.report.page import ReportMetadata

_DEFAULT_SPLIT_HALF_COUNT, _DEFAULT_HALF_PERMUTATION_COUNT = 200, 99
_MIN_DETAILED_MODE_COUNT = 10
"""Noise and stability are computed for this many modes, or to the first non-significant one."""


@dataclass(frozen=True, repr=False, eq=False)
class Analysis(TabulatedAnalysis):
    """The outcome of `analyze`. `modes`, `features` and `scores` are its main tables."""

    metadata: "ReportMetadata | None" = None
    """For a study file's analysis: its title, its exclusions and the software that ran it."""

    def save_report(self, path: str | PathLike[str], title: str | None = None) -> Path:
        """Write one HTML file that needs no network, and return its path."""
        from covary.report.page import (  # matplotlib is slow to import
            ReportMetadata,
            render_analysis,
        )

        metadata = self.metadata or ReportMetadata()
        page = render_analysis(self, replace(metadata, title=title or metadata.title))
        write_atomically(Path(path), page.html.encode())
        return Path(path)

    def _render_manuscript(self) -> "Manuscript":
        from covary.report.page import ReportMetadata, render_manuscript

        return render_manuscript(self, self.metadata or ReportMetadata())

    def format_methods(self) -> str:
        """Return the contents of methods.md: the methods, results and references as Markdown."""
        return self._render_manuscript().format_markdown()

    def format_references(self) -> str:
        """Return the contents of references.bib: the works that `format_methods` cites."""
        return self._render_manuscript().format_bibtex()

    def save_methods(self, output_directory: str | PathLike[str]) -> list[Path]:
        """Write methods.md and references.bib, and return their paths.

        The unmodified files of an earlier call are replaced. Any other file raises InputError.
        """
        return save_files(output_directory, self._render_manuscript().encode_files())


@resampling_job()
def analyze(
    model: LinearModel,
    data: Views,
    *,
    n_permutations: int | None = None,
    n_splits: int | None = None,
    test_size: float = 0.2,
    statistic: ModeStatistic = "auto",
    scheme: Scheme = "auto",
    permutations: Any = None,
    n_bootstraps: int | None = None,
    n_split_halves: int | None = None,
    n_half_permutations: int | None = None,
    n_feature_splits: int | None = None,
    correction: CorrectionName = "max",
    n_feature_permutations: int = 999,
    univariate: bool | None = None,
    leave_out: Any = None,
    compare_with: Any = None,
    compare_groups: bool = False,
    outcomes: Any = None,
    published: bool = False,
    sensitivity: Mapping[str, tuple[LinearModel, Views]] | None = None,
    excluded: Views | None = None,
    random_state: RandomState = None,
    n_jobs: int | None = -1,
    device: str | None = None,
) -> Analysis:
    """Fit a copy of `model`, test it, check it out of sample, and give each mode a verdict.

    A mode is `not significant` if its corrected p is at least 0.05. A significant one is
    `replicable` if its held-out correlation is positive in at least 95% of the splits, and else
    `significant only`. That is validation inside one sample, not an independent replication.

    Parameters
    ----------
    n_permutations, statistic, scheme, permutations
        For `permutation_test`.
    n_splits, test_size
        For `holdout`.
    n_bootstraps, n_split_halves, n_half_permutations, n_feature_splits : int
        For `bootstrap`, `split_half` and its test, and the folds of `feature_test`, which runs on
        the significant modes. 0 skips one. By default 1,000, 200, 99 and 10; for costly data 100,
        100, 0 and 10. For a model that `feature_test` tests by the jackknife, the last is 20.
        With `shrinkage="cv"`, `n_half_permutations` is 0 by default.
    correction, n_feature_permutations
        The correction and the number of resamples of `feature_test` and `univariate_test`.
    univariate : bool
        Whether to run `univariate_test` too. By default it runs for two views, unless they are time
        series, a design or kernels, `permutations` are given, or it would take several seconds.
    leave_out : a confound's name, or one label per subject
        Also hold out each site in turn.
    compare_with : estimator
        Also run `compare` against it.
    compare_groups : bool
        Also run `compare_groups` on the two groups in the labels, with `n_bootstraps` unless it is
        0. Like the next, it covers the significant modes, or else mode 1.
    outcomes : data frame
        Also run `outcome_test` on these variables, with `n_feature_permutations` resamples.
    published : bool
        Also give `published_figures`.
    sensitivity : dict of name -> (model, data)
        Repeat the analysis with each, and show them side by side.
    excluded : Views
        The excluded subjects, who may have missing values, to compare with those in `data`.
    random_state, n_jobs
        The seed of every part, and the number of cores.
    device : "cpu" or "cuda"
        Where CCA, PLS, ridge and sparse CCA run. A GPU needs PyTorch; results are NumPy's.

    Examples
    --------
    >>> import covary
    >>> data = covary.simulate(400, correlations=[0.7], random_state=0).data
    >>> analyze(covary.CCA(2), data, n_splits=200, random_state=0).modes["verdict"].tolist()
    ['replicable', 'not significant']
    """
    counts = _ResampleCounts(n_bootstraps, n_split_halves, n_half_permutations, n_feature_splits)
    if published and (n_split_halves == 0 or not model.get_tags().is_spectral):
        raise InputError("published=True requires split halves, and CCA, PLS or ridge CCA.")
    run_options: dict[str, Any] = {"random_state": resolve_seed(random_state), "n_jobs": n_jobs}
    validate_choice("statistic", statistic, get_args(ModeStatistic))
    validate_count("n_feature_permutations", n_feature_permutations, maximum=MAX_MAP_COUNT)
    if not isinstance(univariate, bool | None):
        raise InputError(f"univariate must be True, False or None, not {univariate!r}.")
    feature_options = {"correction": correction, "n_permutations": n_feature_permutations}
    split_options = {"n_resamples": n_splits, "test_size": test_size, **run_options}

    def prepare_data(model: LinearModel, input_data: Views) -> Views:
        """Check the model, and select the confound terms once for all inference functions."""
        _check_model(model)
        if univariate:
            check_no_cells(model, "The test that univariate requests")
        select_correction(correction, check_views(input_data))  # fail before any resampling
        return arrange_data(model, input_data, scheme if permutations is None else "permute")

    @share_solved_source()
    def run_analysis(model: LinearModel, input_data: Views, sample: Views) -> Analysis:
        supplied = permutations if sample.index.equals(data.index) else None
        if permutations is not None and supplied is None:
            raise InputError(
                "Supplied permutations require each sensitivity analysis to have the same subjects."
            )
        share_fitted_model(model, sample)
        result = _run_main_tests(
            model, sample, n_permutations, statistic, scheme, supplied, split_options
        )
        result = _add_stability_results(result, counts, scheme, feature_options, run_options)
        if published and result.split_half is not None:
            detailed_model: Any = _clone_with_mode_count(result.model, result.n_detailed)
            figures = compute_published_figures(
                detailed_model, sample, result.holdout, result.split_half, n_permutations, n_jobs
            )
            result = replace(result, published=figures)
        is_series = scheme in SURROGATE_SCHEMES and not model.get_tags().is_time_series
        return replace(result, data=as_series(input_data) if is_series else input_data)

    with collect_warnings() as notes:
        sample = prepare_data(model, data)
        subgroups = SubgroupPlan.from_inputs(model, data, compare_groups, outcomes, scheme)
        model = fit_clone(model, sample)
        if n_permutations is not None:
            validate_count("The number of permutations", n_permutations, maximum=MAX_RESAMPLE_COUNT)
            check_null_memory(n_permutations, model.n_components_)
        for name, pair in (sensitivity or {}).items():  # validate before any resampling
            with prefix_sensitivity_errors(name), collect_warnings():
                if not isinstance(pair, tuple | list) or len(pair) != 2:
                    raise InputError("Expected a pair (model, data).")
                _check_model(pair[0])
                fit_clone(*pair)
        if permutations is not None and find_undeclared_atlas(data):
            emit_warning(
                "The rows are brain regions, and only the test of the modes uses permutations. The "
                "other results treat the regions as independent. Give their coordinates too."
            )
        optional_results: dict[str, Any] = {}
        if univariate or permutations is None:  # sign flips ignore the structure that they encode
            options = {"correction": correction, "n_resamples": n_feature_permutations}
            optional_results["univariate"] = run_univariate_test(
                model, sample, univariate, options | run_options
            )
        if leave_out is not None:
            optional_results["sites"] = holdout(model, data, leave_out=leave_out, **run_options)
        if compare_with is not None:
            optional_results["comparison"] = compare(
                model, compare_with, sample.with_terms(data.terms), **split_options
            )
        if excluded is not None and len(check_views(excluded)):
            optional_results["exclusions"] = checks.compare_samples(data, excluded)
        others = {}
        for name, (other_model, other_data) in (sensitivity or {}).items():
            with prefix_sensitivity_errors(name), collect_warnings() as other_notes:
                other_sample = prepare_data(other_model, other_data)
                other = run_analysis(fit_clone(other_model, other_sample), other_data, other_sample)
                others[name] = replace(other, notes=tuple(other_notes))
        analysis = run_analysis(model, data, sample)
        optional_results |= subgroups.run_tests(
            analysis, n_bootstraps, n_feature_permutations, n_jobs
        )
        others = {name: other.align_signs(analysis) for name, other in others.items()}
        analysis = replace(analysis, sensitivity=others, **optional_results)
    notes += [
        f"{name}: {n}" for name, other in others.items() for n in other.notes if n not in notes
    ]
    for note in notes:
        emit_warning(note)
    return replace(analysis, notes=tuple(notes))


def prefix_sensitivity_errors(name: str) -> AbstractContextManager[None]:
    """Return a context that prefixes each InputError with the sensitivity analysis's name."""
    return prefix_errors(f"Sensitivity analysis {name!r}")


@dataclass(frozen=True)
class _ResampleCounts:
    """The resample count of each stability check: None for the default, 0 to skip it."""

    bootstraps: int | None
    split_halves: int | None
    half_permutations: int | None
    feature_splits: int | None

    def __post_init__(self) -> None:
        for name, count in vars(self).items():
            if count is not None:
                validate_count(f"n_{name}", count, minimum=0, maximum=MAX_RESAMPLE_COUNT)


def _check_model(model: LinearModel) -> None:
    check_not_marker(model)
    if not is_batch_model(model):
        raise InputError(
            f"analyze takes one of covary's estimators, as in analyze(covary.CCA(), data), not "
            f"{model!r}. Pass preprocessing steps as its `prepare`, or call the individual "
            "inference functions, which accept any estimator."
        )


def _clone_with_mode_count(model: LinearModel, mode_count: int) -> LinearModel:
    return clone(model).set_params(n_components=mode_count)


def _run_main_tests(
    model: LinearModel,
    data: Views,
    n_permutations: int | None,
    statistic: ModeStatistic,
    scheme: Scheme,
    permutations: Any,
    split_options: dict[str, Any],
) -> Analysis:
    """Run the tests that determine the verdicts. `model` must be fitted to `data`."""
    seed, n_jobs = split_options["random_state"], split_options["n_jobs"]
    setups = build_permutation_setups(
        model, data, n_permutations, scheme, permutations, seed, statistic
    )
    test = run_permutation_test(setups, n_jobs)
    if len(test.p_values) < model.n_components_:  # the subjects with all confounds have fewer
        model = fit_clone(_clone_with_mode_count(model, len(test.p_values)), data)
    if 1 / (1 + test.n_resamples) >= ALPHA:
        emit_warning(f"With {test.n_resamples} permutations no p can be below {ALPHA}. Use more.")
    detailed_count = max(_MIN_DETAILED_MODE_COUNT, 1 + test.last_significant)
    noise = sample_noise_correlations(setups[0], min(detailed_count, model.n_components_), n_jobs)
    del setups  # they hold several copies of the data
    splits = holdout(model, data, **split_options)
    has_null_moments = not isinstance(getattr(model, "_null_moments", ""), str)
    is_parametric = has_null_moments and model.get_tags().is_spectral
    parametric = parametric_test(model) if is_parametric else None
    scores = compute_held_out_scores(model, data, seed, n_jobs)
    return Analysis(model, data, test, splits, parametric, noise, scores, seed)


def _add_stability_results(
    analysis: Analysis,
    counts: _ResampleCounts,
    scheme: Scheme,
    feature_options: dict[str, Any],
    run_options: dict[str, Any],
) -> Analysis:
    """Return `analysis` with the results of the bootstrap, the split halves and the feature
    test.
    """
    model, data = _clone_with_mode_count(analysis.model, analysis.n_detailed), analysis.data
    results: dict[str, Any] = {}
    if counts.split_halves != 0:
        source, permutation_count = select_source(model, data), counts.half_permutations
        split_count = source.resolve_resample_count(counts.split_halves, _DEFAULT_SPLIT_HALF_COUNT)
        # The test fits 40,000 halves, which is too many if each runs a search.
        is_costly = source.is_costly or bool(model.list_cross_validated_views(data.names))
        del source  # it holds a copy of the data
        results["split_half"] = split_half(
            model,
            data,
            n_resamples=split_count,
            n_permutations=(0 if is_costly else _DEFAULT_HALF_PERMUTATION_COUNT)
            if permutation_count is None
            else permutation_count,
            scheme=scheme,
            **run_options,
        )
    tags = model.get_tags()
    # The feature test ignores lags, so for a time-series model it runs only on request.
    tests_features = counts.feature_splits or (
        counts.feature_splits is None and not tags.is_time_series
    )
    if tests_features and analysis.n_significant:
        significant_model = _clone_with_mode_count(model, analysis.n_significant)
        results["feature_test"] = feature_test(
            significant_model,
            data,
            n_resamples=counts.feature_splits,
            mode_p_values=analysis.permutation.p_values,
            **feature_options,
            **run_options,
        )
    if counts.bootstraps != 0 and (reason := get_unsupported_reason(data)):
        emit_warning(f"The bootstrap was skipped. {reason}")
    elif counts.bootstraps != 0:  # last, because its result is the largest
        results["bootstrap"] = bootstrap(model, data, n_resamples=counts.bootstraps, **run_options)
    return replace(analysis, **results)
