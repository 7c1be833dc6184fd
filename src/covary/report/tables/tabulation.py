"""The methods of `Analysis` that return and write the tables of a manuscript."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import pandas as pd

from covary.core.errors import InputError
from covary.data.characteristics import Grouping
from covary.data.columns.missing_codes import check_table_codes
from covary.report.manuscript.saving import save_files
from covary.report.tables.results import DEFAULT_TOP_COUNT, build_feature_table, build_mode_table
from covary.report.tables.sample import build_sample_table
from covary.report.tables.table import TABLE_NAMES, ManuscriptTable
from covary.summary.results import AnalysisSummary


@dataclass(frozen=True, repr=False, eq=False)
class TabulatedAnalysis(AnalysisSummary):
    """The base class of `Analysis` with its rounded tables."""

    table_options: Mapping[str, Any] = field(default_factory=dict)
    """The defaults of `by` and `top`, from the section [tables] of a study file."""

    def with_variables(self, variables: Mapping[Any, Any]) -> Self:
        """Return the same results with further display names, given as in `Views(variables=)`."""
        return replace(self, data=self.data.with_variables(variables))

    def with_characteristics(self, table: Any) -> Self:
        """Return the same results with more variables for the sample table, matched by index."""
        data = self.data.with_characteristics(table)
        check_table_codes(pd.DataFrame(table), "characteristics")
        return replace(self, data=data)

    def _build_sample_table(self, by: Grouping) -> ManuscriptTable:
        return build_sample_table(self.data, self.table_options.get("by") if by is None else by)

    def _build_feature_table(self, top: int | None) -> ManuscriptTable:
        default_count = self.table_options.get("top", DEFAULT_TOP_COUNT)
        return build_feature_table(self, default_count if top is None else top)

    def tabulate_sample(self, by: Grouping = None) -> pd.DataFrame:
        """Return the characteristics of the sample as text: mean (SD), n (%) and missing counts.

        `by` is the name or display name of the variable whose levels get a column each, or False
        for none. By default it is the labels, a design, the strata or a site, if that has at most 6
        levels. Counts from 1 to 4 are withheld.
        """
        return self._build_sample_table(by).to_frame()

    def tabulate_modes(self) -> pd.DataFrame:
        """Return the correlations, corrected p and verdict of each mode as rounded text."""
        return build_mode_table(self).to_frame()

    def tabulate_features(self, top: int | None = None) -> pd.DataFrame:
        """Return as rounded text each significant mode's `top` features by view, 10 by default."""
        return self._build_feature_table(top).to_frame()

    def encode_tables(self, by: Grouping = None, top: int | None = None) -> dict[str, bytes]:
        """Return the contents of the files that `save_tables` writes, by name."""
        from covary.report.tables.files import encode_table_files  # imports the Office libraries

        tables = (
            self._build_sample_table(by),
            build_mode_table(self),
            self._build_feature_table(top),
        )
        return encode_table_files(dict(zip(TABLE_NAMES, tables, strict=True)))

    def save_tables(
        self, directory: str | PathLike[str], by: Grouping = None, top: int | None = None
    ) -> Path:
        """Write the three tables to `directory` as CSV, Excel and Word files, and return its path.

        The unmodified files of an earlier call are replaced. Any other file raises InputError.
        """
        path = Path(directory).expanduser()
        if (path / "run.json").exists():
            raise InputError(
                f"{path} is the output directory of a run, whose full-precision modes.csv and "
                "features.csv the rounded tables would replace. Choose another directory."
            )
        save_files(path, self.encode_tables(by, top))
        return path
