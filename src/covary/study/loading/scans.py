"""Read a study's views of images for the included subjects."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.core.errors import InputError
from covary.core.formatting import format_count, format_list
from covary.data.spatial.spaces import Space
from covary.io.files import is_glob_pattern
from covary.io.images.reading import read_feature_table
from covary.io.images.scans import Scans
from covary.io.tables.typed import build_table_from_columns
from covary.study.data_sections import IMAGE_LIST_KEYS, Input, View
from covary.study.loading.column_selection import TableSelection


class ScanSource:
    """A view of scans. `origin` is a table of the scans' ids, which is joined like any other."""

    def __init__(self, view: View, input_settings: Input, is_only_input: bool) -> None:
        self._view, column = view, view.id
        self._scans = scans = Scans(
            view.files, view.ids, view.id_pattern, view.connectivity, column, keeps_sessions=True
        )
        if input_settings.by_position and any(map(is_glob_pattern, view.files)):
            raise InputError(
                "by_position requires a list of files, since a pattern does not define their order."
            )
        if scans.ids is None and not (input_settings.by_position or is_only_input):
            raise InputError(
                f"{scans.name} holds {format_count(len(scans), 'scan')}, but no subject ids. Add "
                'ids = "ids.txt" to its view (or use --ids), with one id on each line. If the '
                "scans are in the order of the tables' rows, put by_position = true under [input]."
            )
        ids = np.array(range(len(scans)) if scans.ids is None else scans.ids, dtype=object)
        table = build_table_from_columns(scans.name, "scans", ["id"], [ids])
        pattern = None if view.id_pattern else input_settings.id_pattern
        self.origin = TableSelection(table, None if scans.ids is None else 0, pattern, ())

    def read_features(
        self,
        rows: NDArray[np.intp],
        index: pd.Index,
        space: Space | None,
        keep_missing: bool = False,
    ) -> pd.DataFrame:
        """Read only the scans at `rows`, which alone determine the elements that are features."""
        view = self._view
        options = {} if space else view.model_dump(include={*IMAGE_LIST_KEYS, "atlas_names"})
        options |= {"zeros": view.zeros or "auto", "keep_missing": keep_missing}
        return read_feature_table(self._scans, rows.tolist(), index, space, **options)

    def describe_scans(self, table: pd.DataFrame) -> str:
        """Return a description of how the scans were read."""
        scans, space = self._scans, table.attrs["space"]
        unit = "regions" if space.is_regional else "connections" * (space.grid.kind == "matrix")
        ids = (
            "by position"
            if scans.ids is None
            else f"with ids such as {format_list(scans.ids[-1:])}"
        )
        return (
            f"{scans.name}: {format_count(len(scans), 'scan')} {ids}; {space.grid}; "
            f"{table.shape[1]:,} {unit or 'of them'} used."
        )
