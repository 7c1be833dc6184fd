"""The cluster tables and thresholded images of the results that hold maps."""

from numbers import Real
from typing import Any, ClassVar

import pandas as pd

from covary.core.errors import InputError
from covary.core.results import Result, concat_labeled
from covary.data.spatial.adjacency import describe_missing_adjacency
from covary.data.spatial.clusters import build_cluster_table, format_cluster_regions
from covary.data.spatial.images import select_space_view, to_image
from covary.data.spatial.spaces import Space
from covary.nulls.distribution import ALPHA


class MapResult(Result):
    """A result with a signed statistic and a corrected p-value for each feature of each map."""

    spaces: dict[str, Space]
    map_name: ClassVar[str]
    """What one map is, as the name of a column."""

    def get_maps(self, view: str) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the statistics and the p-values of `view`, each as features x maps."""
        raise NotImplementedError

    def count_significant(self, view: str) -> pd.Series:
        """Return, by map, the number of features of `view` with p below 0.05."""
        return (self.get_maps(view)[1] < ALPHA).sum()

    def threshold_maps(self, view: str, alpha: float = ALPHA) -> pd.DataFrame:
        """Return features x maps: the statistics where p is below `alpha`, and 0 elsewhere."""
        if not (isinstance(alpha, Real) and 0 < float(alpha) <= 1):
            raise InputError(f"alpha must be above 0 and at most 1, not {alpha!r}.")
        statistics, p_values = self.get_maps(view)
        return statistics.where(p_values.to_numpy() < alpha, 0.0)

    def build_thresholded_image(self, view: str | None = None, *, alpha: float = ALPHA) -> Any:
        """Return `threshold_maps` as an image, as from `to_image`, with one volume for each map.

        `view` is needed only if several views have images.
        """
        view = select_space_view(self.spaces, view, self)
        return to_image(self.threshold_maps(view, alpha), self.spaces[view])

    def find_clusters(
        self,
        view: str | None = None,
        *,
        alpha: float = ALPHA,
        label_atlas: Any = None,
        atlas_names: Any = None,
    ) -> pd.DataFrame:
        """Return a table of the connected features of one sign with p below `alpha`.

        It has a row for each of up to three peaks of each cluster. `label_atlas` and `atlas_names`
        name the regions, if they were not given to `read_images`. `view` is needed only if several
        views have images.
        """
        view = select_space_view(self.spaces, view, self)
        space = self.spaces[view]
        if label_atlas is not None or atlas_names is not None:
            from covary.io.images.anatomy import attach_anatomy  # the readers are slow to import

            space = attach_anatomy(space, label_atlas=label_atlas, atlas_names=atlas_names)
        return format_cluster_regions(self._build_cluster_records(view, space, alpha))

    def _build_cluster_records(self, view: str, space: Space, alpha: float) -> pd.DataFrame:
        maps, p_values = self.threshold_maps(view, alpha), self.get_maps(view)[1]
        table = build_cluster_table(maps, p_values, space, view)
        return table.rename(columns={"map": self.map_name})

    def tabulate_clusters(self) -> pd.DataFrame | None:
        """Return `find_clusters` of all views whose adjacency is known, or None if none is."""
        table = self.collect_cluster_records()
        return None if table is None else format_cluster_regions(table)

    def collect_cluster_records(self) -> pd.DataFrame | None:
        """As `tabulate_clusters`, with `regions` as pairs of a name and a fraction."""
        tables = [
            self._build_cluster_records(view, space, ALPHA).assign(view=view)
            for view, space in self.spaces.items()
            if not describe_missing_adjacency(space)
        ]
        if not tables:
            return None
        table = concat_labeled(tables)
        return table[["view", *table.columns.drop("view")]]
