"""The output files of a model that predicts its second view."""

from covary.fitting.wrappers import get_final_estimator
from covary.io.writing import encode_csv, encode_ranking
from covary.summary.results import AnalysisSummary


def encode_regression_files(analysis: AnalysisSummary) -> dict[str, bytes]:
    """Return coefficients.csv, and a .rnk file for each component that has bootstrap ratios."""
    if not analysis.model.get_tags().predicts_targets:
        return {}
    table = get_final_estimator(analysis.model).tabulate_coefficients()
    files = {"coefficients.csv": encode_csv(table)}
    if analysis.bootstrap is not None:
        for mode in range(1, analysis.n_detailed + 1):
            if len(ranking := analysis.bootstrap.rank_features(analysis.data.names[0], mode)):
                files[f"ranking_mode{mode}.rnk"] = encode_ranking(ranking)
    return files
