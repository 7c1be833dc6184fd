"""Impute missing confounds, and add their normal scores and squares."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from covary.backend.arrays import Floats
from covary.data.columns.missing_values import find_nonfinite_cells
from covary.data.confound_terms import Term
from covary.execution import memoize_per_batch
from covary.linalg.sorted_columns import SortedColumns
from covary.preprocessing.confounds.coding import ConfoundCoding
from covary.preprocessing.steps.quantiles import QuantileMap, compute_quantiles
from covary.preprocessing.steps.row_steps import RowSteps, fit_row_steps
from covary.preprocessing.view_parameters import ViewParameters

MISSING_LEVEL = "(missing)"

_IMPUTATION_PARAMETERS = ViewParameters(
    is_pairwise=True, max_missing=None, max_dominant=None, distribution=None, scale=True, pca=None
)


def _add_missing_level(confounds: pd.DataFrame) -> pd.DataFrame:
    if not find_nonfinite_cells(confounds)[0].any():
        return confounds
    frame = confounds.copy()
    for name, column in confounds.items():
        if column.dtype == "category" and column.hasnans:
            levels = column.cat.categories.astype(object).union([MISSING_LEVEL], sort=False)
            frame[name] = pd.Categorical(column.astype(object).fillna(MISSING_LEVEL), levels)
    return frame


@dataclass(frozen=True)
class ConfoundSteps:
    """The imputation and the derived columns of a table of confounds.

    A missing category becomes a separate level. A missing number is predicted from the other
    confounds.
    """

    coding: ConfoundCoding
    """The coding of the input columns."""
    imputation: RowSteps | None
    quantile_map: QuantileMap | None
    nonbinary_names: pd.Index
    """The numeric confounds with more than two values, which get normal scores and squares."""
    centers: Floats | None
    """The values that are subtracted before squaring, or None without squares."""

    @classmethod
    @memoize_per_batch
    def from_confounds(
        cls,
        confounds: pd.DataFrame,
        absorption: tuple[Term, ...],
        impute: bool,
        normalize: bool,
        square: bool,
    ) -> Self:
        """Fit the steps to the training confounds. An absorbed confound is not used as a
        predictor.
        """
        frame = _add_missing_level(confounds)
        coding = ConfoundCoding.from_confounds(frame, None, absorption)
        coded = coding.encode_confounds(frame)
        imputation = fit_row_steps(coded, _IMPUTATION_PARAMETERS, None).steps if impute else None
        is_nonbinary = (
            compute_quantiles(coded[:, : len(coding.numeric_names)], None).distinct_counts > 2
        )
        summary = compute_quantiles(
            coded[:, np.flatnonzero(is_nonbinary)], "inverse_normal" if normalize else None
        )
        quantile_map = summary.quantile_map
        centers = np.nanmean(summary.values, axis=0) if square else None
        return cls(coding, imputation, quantile_map, coding.numeric_names[is_nonbinary], centers)

    @memoize_per_batch
    def transform_confounds(self, confounds: pd.DataFrame) -> pd.DataFrame:
        """Return `confounds` with missing values imputed, and with the derived columns."""
        if not (
            self.quantile_map
            or self.centers is not None
            or find_nonfinite_cells(confounds)[0].any()
        ):
            return confounds
        frame, numeric_names = _add_missing_level(confounds), self.coding.numeric_names
        coded = self.coding.encode_confounds(frame)
        values, new_columns = coded[:, : len(numeric_names)], dict[Any, Floats]()
        if self.imputation and np.isnan(values).any():
            no_confounds = pd.DataFrame()
            predictions = self.imputation.inverse_transform(
                self.imputation.transform_features(coded, no_confounds), no_confounds
            )
            values = np.where(np.isnan(values), predictions[:, : len(numeric_names)], values)
            new_columns |= zip(numeric_names, values.T, strict=True)
        values = values[:, numeric_names.get_indexer(self.nonbinary_names)]
        if self.quantile_map:
            values = self.quantile_map.transform_values(SortedColumns.from_table(values))
            new_columns |= zip(
                map("{} (normal score)".format, self.nonbinary_names), values.T, strict=True
            )
        if self.centers is not None:
            squares = (values - self.centers) ** 2
            new_columns |= zip(
                map("{} (squared)".format, self.nonbinary_names), squares.T, strict=True
            )
        input_columns = {name: column.array for name, column in frame.items()}
        return pd.DataFrame(input_columns | new_columns, frame.index)
