"""`covary analyze`: build a study from command-line options and run it."""

from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from covary.cli import arguments
from covary.cli.options import OutputDirectory, SubjectData
from covary.cli.recommend import show_recommendation
from covary.cli.resource_options import DEFAULT_RESOURCES, ResourceOptions
from covary.core.correction_names import CorrectionName
from covary.core.errors import InputError
from covary.core.scheme_names import ModeStatistic, Scheme

_CellValues = Annotated[list[str] | None, Parameter(allow_leading_hyphen=True)]


def run_analyze_command(
    first: str,
    second: str,
    /,
    *more: str,
    out: OutputDirectory = Path("results"),
    confounds: str | None = None,
    categorical: list[str] | None = None,
    formula: str | None = None,
    expand_confounds: Annotated[bool, Parameter(negative="--no-expand-confounds")] = True,
    harmonize: str | None = None,
    groups: str | None = None,
    strata: str | None = None,
    labels: str | None = None,
    reference: str | None = None,
    coordinates: str | None = None,
    coordinates_mesh: str | None = None,
    coordinates_names: str | None = None,
    no_coordinates: bool = False,
    exclude: list[str] | None = None,
    id: str | None = None,
    id_pattern: str | None = None,
    by_position: bool = False,
    relate_visits: str | None = None,
    min_overlap: float = 0.5,
    where: list[str] | None = None,
    header: str | None = None,
    missing: _CellValues = None,
    replace: _CellValues = None,
    decimal: str | None = None,
    ids: str | None = None,
    mask: str | None = None,
    atlas: str | None = None,
    atlas_names: str | None = None,
    label_atlas: str | None = None,
    mesh: str | None = None,
    connectivity: bool = False,
    method: str | None = None,
    contrast: _CellValues = None,
    criterion: str | None = None,
    connections: str | None = None,
    kernel: str | None = None,
    lags: int | None = None,
    components: str | None = None,
    shrinkage: str | None = None,
    l1_bound: Annotated[str | None, Parameter(name="--l1-bound")] = None,
    distribution: Literal["rank", "inverse_normal", "rank_residuals"] | None = None,
    gaps: Literal["drop", "impute", "pairwise"] = "drop",
    pca: str | None = None,
    permutations: int | None = None,
    statistic: ModeStatistic = "auto",
    scheme: Scheme = "auto",
    splits: int | None = None,
    bootstraps: int | None = None,
    split_halves: int | None = None,
    feature_splits: int | None = None,
    correction: CorrectionName = "max",
    feature_permutations: int = 999,
    univariate: Annotated[bool | None, Parameter(negative="--no-univariate")] = None,
    leave_out: str | None = None,
    compare: str | None = None,
    compare_groups: str | None = None,
    outcomes: str | None = None,
    categorical_outcomes: list[str] | None = None,
    published: bool = False,
    recommend: bool = False,
    seed: int = 0,
    subject_data: SubjectData = False,
    computing: ResourceOptions = DEFAULT_RESOURCES,
) -> None:
    """Relate tables or sets of images, and write a report and a study file that reproduces it.

    Example: covary analyze brain.csv 'people.tsv:iq,memory_*' --confounds people.tsv:age,sex

    Parameters
    ----------
    first
        A view, as FILE or FILE:COLUMN,COLUMN. Columns may be wildcard patterns. Separate several
        files with commas, and name the view with the prefix NAME=. For images, pass one 4-D file
        or a quoted file pattern.
    second
        The second view.
    more
        Additional views.
    confounds
        FILE:COLUMN,COLUMN of confounds to regress out of all views.
    categorical
        Numeric confounds to treat as categorical.
    formula
        Additional confound terms, such as 'I(age**2) + age:sex'.
    expand_confounds
        Also remove nonlinear, interaction and categorical effects of the confounds.
    harmonize
        A categorical confound, such as site, whose differences in scale ComBat removes too.
    groups
        FILE:COLUMN of groups, such as families, that are resampled as units.
    strata
        FILE:COLUMN that is removed as a confound, and balanced in every split.
    labels
        FILE:COLUMN of class labels, for supervised_local and discriminant. For behavioral_pls and
        multiblock_pls, FILE:COLUMN,COLUMN of the factors whose combinations are the cells.
    reference
        FILE:COLUMN of a score with which the modes should correlate.
    coordinates
        For rows that are brain regions: a table with the columns x, y, z and hemisphere, or the
        label files of an atlas. Tests then use a spatial null, and splits are by distance.
    coordinates_mesh
        For surface labels in --coordinates: the sphere or other surface of each hemisphere.
    coordinates_names
        For labels in --coordinates: a table of their numbers and names.
    no_coordinates
        Treat the rows as independent, although their ids are the regions of an atlas.
    exclude
        Columns or patterns to exclude from the views.
    id
        The column of subject ids, or SUBJECT,VISIT, if it cannot be detected.
    id_pattern
        A regular expression that extracts the id from longer text, such as 'sub-[0-9]+'.
    by_position
        Join the files by row position, if they have no ids.
    relate_visits
        For repeated visits: between, within, change, or VISIT,VISIT for the change between them.
    min_overlap
        The minimum fraction of the smaller file's ids that must also be in the other file.
    where
        COLUMN=VALUE, such as visit=1: use only those rows, in every file that has the column.
    header
        true, false, or the line number of the header, if a file is ambiguous.
    missing
        A missing-value code, such as -9999, or age=99 for one column. May be repeated.
    replace
        Replace a cell value: OLD=NEW, such as 89+=89. May be repeated.
    decimal
        The decimal separator, if a file is ambiguous.
    ids
        For several scans in one file: a file that lists their subject ids, in order.
    mask
        For images: the voxels or vertices to use.
    atlas
        For images: an atlas, whose region means become the features.
    atlas_names
        A table of the atlas's label numbers and names.
    label_atlas
        For images: an atlas that only names the regions in the tables of clusters.
    mesh
        For surfaces and CIFTI: the .surf.gii or FreeSurfer surfaces, which clusters require.
    connectivity
        The first view's files are connectivity matrices.
    method
        cca, pls, ridge, sparse, multiset, bayesian, kernel, or another in docs/study-file.md. By
        default cca, unless additional views or other options imply a method.
    contrast
        For contrast_pls: NAME:CELL=VALUE,CELL=VALUE, such as 'dose:high=1,none=-1'. Repeatable.
    criterion
        For multiset: sumcor, ssqcor, maxvar, minvar or genvar.
    connections
        The name of a view. Only the pairs that include this view are fitted.
    kernel
        For kernel and temporal_kernel: rbf, linear, poly or another, or VIEW=VALUE.
    lags
        For time series: the maximum lag of the first view, in rows, in both directions.
    components
        The number of modes; by default all for cca, pls, ridge and bayesian, and otherwise 1.
        For pls_regression it is 2, and auto chooses it by cross-validation.
    shrinkage
        For ridge, sparse and multiset: auto, a number from 0 to 1, or VIEW=VALUE,VIEW=VALUE.
        Ridge also accepts cv, which is its default.
    l1_bound
        For sparse: a fraction up to 1, or VIEW=VALUE. A list, such as 0.1,0.3,1, is tuned.
    distribution
        Replace values by their ranks, or by normal scores.
    gaps
        How to handle missing values: drop the incomplete subjects, or retain them.
    pca
        A number of components, a fraction of variance such as 0.9, or VIEW=VALUE.
    permutations
        The number of permutations; by default 10,000.
    statistic
        The statistic of the permutation test. wilks is Wilks' lambda alone, as in PermCCA.
    scheme
        How null data are generated. shift, phase and wavelet are for time series; spin, moran and
        variogram are for regions with --coordinates.
    splits
        The number of train-test splits; by default 1,000.
    bootstraps
        The number of bootstrap samples; by default 1,000, and 0 skips them.
    split_halves
        The number of split-half resamples; by default 200, and 0 skips them.
    feature_splits
        The number of folds in the test of single features; by default 10 or 20, and 0 skips it.
    correction
        The correction over features. cluster and tfce require images or connectivity matrices.
    feature_permutations
        The number of resamples in the feature test and in the univariate test.
    univariate
        Also test each pair of features. By default this runs for two views, if it is quick.
    leave_out
        A confound, such as site, whose levels are each held out in turn.
    compare
        A second method to run on the same splits.
    compare_groups
        FILE:COLUMN of two groups, such as patients and controls, whose modes are compared.
    outcomes
        FILE:COLUMN,COLUMN of variables outside the views, to test against the held-out scores.
    categorical_outcomes
        Numeric outcomes to treat as categorical.
    published
        Also report the statistics of a published protocol, which are not valid tests.
    recommend
        Only recommend a method for these data, as `covary recommend` does for a study file.
    seed
        The random seed for all resampling.
    """
    from covary.study.schema import Study

    sources = {"confounds": confounds, "groups": groups, "strata": strata}
    sources |= {"labels": labels, "reference": reference}
    sources |= {"compare-groups": compare_groups, "outcomes": outcomes}
    for name, spec in sources.items():
        if spec and not set(spec) & set(":./"):
            raise InputError(f"--{name} takes FILE:COLUMN,COLUMN, as in people.csv:{spec}.")
    settings: dict[str, Any] = {
        name: arguments.parse_source(spec)[1] for name, spec in sources.items() if spec
    }
    if compare_groups and labels:
        raise InputError("--compare-groups sets the labels, so omit --labels.")
    if compare_groups:
        settings["labels"] = settings.pop("compare-groups")
    if outcomes:
        settings["outcomes"]["categorical"] = arguments.split_items(categorical_outcomes or [])
    elif categorical_outcomes:
        raise InputError("--categorical-outcomes requires --outcomes.")
    if confounds:
        settings["confounds"] |= {
            "categorical": arguments.split_items(categorical or []),
            "formula": formula,
        }
    elif categorical or formula:
        raise InputError("--categorical and --formula require --confounds.")
    settings["coordinates"] = arguments.parse_coordinates(
        coordinates, coordinates_mesh, coordinates_names, no_coordinates
    )
    visit_items = arguments.split_items([relate_visits] if relate_visits else [])
    default_method = "supervised_local" if labels else "multiset" if more else "cca"
    default_method = "reference" if reference else "kernel" if kernel else default_method
    default_method = "contrast_pls" if contrast else default_method
    default_method = default_method if lags is None else "temporal_kernel"
    settings |= {
        "seed": seed,
        "subject_data": subject_data,
        "views": (views := arguments.parse_views([first, second, *more], exclude or [])),
        "input": {
            "id": arguments.parse_id_columns(id),
            "id_pattern": id_pattern,
            "by_position": by_position,
            "relate_visits": visit_items[0] if len(visit_items) == 1 else visit_items or None,
            "min_overlap": min_overlap,
            "header": header and arguments.parse_scalar(header),
            "missing": arguments.split_cell_values(missing or []),
            "replace": arguments.parse_assignments(
                "--replace", arguments.split_cell_values(replace or [])
            ),
            "decimal": decimal,
        },
        "model": {
            "method": method or default_method,
            "contrasts": arguments.parse_contrasts(contrast or []) or None,
            "criterion": criterion,
            "connections": connections,
            "kernel": arguments.parse_per_view("--kernel", kernel),
            "lags": lags,
            "n_components": arguments.parse_numbers(components),
            "shrinkage": arguments.parse_per_view("--shrinkage", shrinkage),
            **arguments.parse_tunable_parameter("l1_bound", l1_bound, list(views)),
        },
        "prepare": {
            "missing": gaps,
            "expand_confounds": None if expand_confounds else False,
            "distribution": distribution,
            "harmonize": harmonize,
            "pca": arguments.parse_per_view("--pca", pca),
        },
        "inference": {
            "permutations": permutations,
            "statistic": statistic,
            "scheme": scheme,
            "splits": splits,
            "bootstraps": bootstraps,
            "split_halves": split_halves,
            "feature_splits": feature_splits,
            "correction": correction,
            "feature_permutations": feature_permutations,
            "univariate": univariate,
            "leave_out": leave_out,
            "compare_groups": bool(compare_groups),
            "published": published,
        },
        "compare": compare and {"method": compare},
    }
    image_options = {"ids": ids, "atlas_names": atlas_names, "mask": mask, "atlas": atlas}
    image_options |= {"label_atlas": label_atlas, "mesh": mesh}
    table_sections = arguments.apply_image_options(
        list(settings["views"].values()), connectivity, image_options
    )
    if where:
        # A file of the subset must list every subject, which that of the outcomes need not.
        names = [name for name in sources if name != "outcomes"]
        sections = [*table_sections, *map(settings.get, names)]
        files = [file for section in sections if section for file in section["files"]]
        conditions = arguments.parse_conditions(where)
        settings["subset"] = {"files": list(dict.fromkeys(files)), "where": conditions}
    study = Study.from_settings(settings, "The options").rebase_paths(Path(), Path())
    if recommend:
        show_recommendation(study)
        return
    with computing.open_run(out) as (jobs, process):
        from covary.cli.run import run_and_show

        run_and_show(study, out, jobs, process)
