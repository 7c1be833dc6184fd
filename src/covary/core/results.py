"""The base class of inference results, and the tables that results share."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.core.formatting import format_p_columns


def compute_minimum_p(resample_count: int) -> float:
    """Return the smallest p-value that `resample_count` resamples can give."""
    return 1 / (1 + resample_count)


class Result:
    """A result that prints as a title above its table."""

    def to_frame(self) -> pd.DataFrame:
        """Return a table with one row per mode."""
        raise NotImplementedError

    @property
    def minimum_p(self) -> float:
        """The smallest p-value that the resamples can give, or 0 if there are none."""
        count = getattr(self, "n_permutations", getattr(self, "n_resamples", 0))
        return compute_minimum_p(count) if count else 0.0

    def _format_title(self) -> str:
        raise NotImplementedError

    def _build_display_table(self) -> pd.DataFrame:
        return self.to_frame()

    def __repr__(self) -> str:
        table = self._build_display_table()
        if self.minimum_p:
            table = format_p_columns(table, self.minimum_p).replace("^≤ ", "<=", regex=True)
        return f"{self._format_title()}\n{format_table(table.replace('–', 'NaN'))}"


def format_table(table: pd.DataFrame) -> str:
    """Format `table` as plain text, with four significant digits and at most 30 rows."""
    return table.to_string(index=False, float_format="{:.4g}".format, max_rows=30)


def unify_labels(labels: pd.Series) -> pd.Series:
    """Return `labels` as text if they mix types, which Parquet and Arrow cannot store."""
    if labels.dtype != object:
        return labels
    has_tuples = all(isinstance(label, tuple) for label in labels)
    is_mixed = pd.api.types.infer_dtype(labels.explode() if has_tuples else labels).startswith(
        "mixed"
    )
    return labels.map(str) if is_mixed else labels


def concat_labeled(tables: Iterable[pd.DataFrame], label_column: str = "feature") -> pd.DataFrame:
    """Concatenate the rows of `tables`, with labels of one type in `label_column`."""
    table = pd.concat(tables, ignore_index=True)
    return table.assign(**{label_column: unify_labels(table[label_column])})


def build_feature_table(
    features: Mapping[str, pd.Index], values: Mapping[str, Mapping[str, NDArray[np.float64]]]
) -> pd.DataFrame:
    """Return a table with the columns `view`, `feature` and `mode`, and one column per array.

    `values` maps each view to its named arrays of shape (features, modes).
    """
    view_tables = []
    for view, columns in values.items():
        feature_names, mode_count = features[view].to_numpy(), next(iter(columns.values())).shape[1]
        labels = {
            "view": view,
            "feature": np.tile(feature_names, mode_count),
            "mode": np.arange(1, mode_count + 1).repeat(len(feature_names)),
        }
        view_tables.append(
            pd.DataFrame(labels | {name: array.ravel("F") for name, array in columns.items()})
        )
    return concat_labeled(view_tables)


def build_score_table(scores_by_suffix: Mapping[str, Mapping[str, pd.DataFrame]]) -> pd.DataFrame:
    """Return a table of `subject` and a column `VIEW_modeN` + suffix for each view and mode."""
    tables = [
        scores.set_axis([f"{view}_mode{mode}{suffix}" for mode in scores.columns], axis=1)
        for suffix, scores_by_view in scores_by_suffix.items()
        for view, scores in scores_by_view.items()
    ]
    table = pd.concat(tables, axis=1)
    table = table.set_axis(table.index.to_flat_index().rename("subject")).reset_index()
    return table.assign(subject=unify_labels(table["subject"]))


def build_mode_index(count: int) -> pd.Index:
    """Return the index of `count` modes, which are numbered from 1."""
    return pd.RangeIndex(1, count + 1, name="mode")
