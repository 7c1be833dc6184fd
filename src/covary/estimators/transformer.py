"""scikit-learn's `transform` and `set_output`, for tables and for `Views`."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn import get_config
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted

from covary.data.views import Views
from covary.preprocessing.fitted import FittedView


class _TableTransformer(TransformerMixin):
    """scikit-learn wraps this class's `transform`, and names its columns."""

    fitted_views_: dict[str, FittedView]
    n_components_: int

    def variates(self, X: Any, y: Any = None) -> dict[str, pd.DataFrame]:
        raise NotImplementedError

    def get_feature_names_out(self, input_features: Any = None) -> NDArray[np.object_]:
        """Return the column names of `transform` for a table of the first view, such as
        "X_mode1".
        """
        check_is_fitted(self)
        return np.array(self._name_variates(next(iter(self.fitted_views_))), object)

    def _name_variates(self, view: str) -> list[str]:
        return [f"{view}_mode{mode + 1}" for mode in range(self.n_components_)]

    def transform(self, X: Any, y: Any = None) -> Any:
        (scores,) = self.variates(X).values()
        return scores.to_numpy(copy=True)


class VariateTransformer(_TableTransformer, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Names the output columns itself, because a `Views` gives more columns than a table."""

    def transform(self, X: Any, y: Any = None) -> Any:
        """Return the concatenated variates of all views in `X`, or of one table. `y` is ignored.

        The result is an array, or a data frame after `set_output(transform="pandas")`.
        """
        if not isinstance(X, Views):
            return super().transform(X)
        scores = self.variates(X)
        values = np.hstack([table.to_numpy() for table in scores.values()])
        config = getattr(self, "_sklearn_output_config", {})
        if config.get("transform", get_config()["transform_output"]) != "pandas":
            return values
        return pd.DataFrame(values, X.index, [n for v in scores for n in self._name_variates(v)])

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """Fit the model, and return `transform(X)`."""
        return self.fit(X, y).transform(X)
