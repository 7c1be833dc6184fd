"""The correlation between a score and a smooth function of each feature."""

import numpy as np

from covary.backend.arrays import Floats, compute_inverse_sqrt
from covary.linalg.column_chunks import split_columns

_DEGREE, _MAX_ROW_COUNT = 5, 20_000


def compute_nonlinear_correlations(table: Floats, scores: Floats) -> Floats:
    """Return (features, modes): each score's multiple correlation with a polynomial in a feature.

    `table` and `scores` are centred, and tanh bounds each feature. The result is corrected for
    the number of terms, as in the adjusted R².
    """
    step = -(-len(table) // _MAX_ROW_COUNT)
    table, scores = table[::step], scores[::step] - scores[::step].mean(axis=0)
    squares, n = np.vecdot(scores.T, scores.T), len(table)
    scores, adjusted_r_squared = scores * compute_inverse_sqrt(squares, squares > 0), []
    for column_slice in split_columns(n, table.shape[1]):
        bounded = np.tanh(
            table[:, column_slice] / (2 * table[:, column_slice].std(axis=0) + 1e-300)
        )
        terms = [np.full(bounded.shape, n**-0.5)]
        for _ in range(_DEGREE):
            term = bounded * terms[-1]
            for previous_term in terms:
                term -= previous_term * np.einsum("ij,ij->j", term, previous_term)
            squared_norms = np.einsum("ij,ij->j", term, term)
            terms.append(term * compute_inverse_sqrt(squared_norms, squared_norms > 1e-10))
        term_counts = np.sum([term.any(axis=0) for term in terms[1:]], axis=0)[:, None]
        r_squared = np.sum([(term.T @ scores) ** 2 for term in terms[1:]], axis=0)
        adjusted_r_squared.append(
            1 - (1 - r_squared) * (n - 1) / np.maximum(n - 1 - term_counts, 1)
        )
    return np.sqrt(np.clip(np.vstack(adjusted_r_squared), 0, 1))
