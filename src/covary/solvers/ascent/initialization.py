"""Deterministic initial weights, and the multi-start search for successive modes."""

from collections.abc import Collection, Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Array, compute_inverse_sqrt, get_namespace
from covary.backend.decompositions import decompose_symmetric
from covary.backend.devices import copy_to_device_of, copy_to_host
from covary.solvers.ascent.loop import AscentResult, run_block_ascent
from covary.solvers.ascent.penalties import compute_norms
from covary.solvers.ascent.problem import AscentProblem, draw_probes

COARSE_TOLERANCE = 1e-3
"""The tolerance for comparing starts. The objective's error is about its square."""
_MAX_EXACT_FEATURE_COUNT, _OVERSAMPLING_COUNT, _POWER_ITERATION_COUNT = 300, 8, 4
_REPETITION_THRESHOLD = 0.8


def _average_visits(values: Array) -> Array:
    if values.shape[1] == 1:
        return values
    return get_namespace(values).mean(values, axis=1, keepdims=True)


def _multiply_by_gram(problem: AscentProblem, view: int, weights: Array) -> Array:
    """Return `weights` times the sum of MM' over the links of `view`, averaged over visits."""
    products = (
        problem.multiply_covariance(
            problem.multiply_covariance(weights, view, neighbor), neighbor, view
        )
        for neighbor in problem.get_linked_views(view)
    )
    return _average_visits(reduce(add, products))


def compute_singular_vectors(problem: AscentProblem, view: int, vector_count: int) -> Array:
    """Return the leading singular vectors of the covariances of `view` with its linked views.

    The shape is (problems, 1, at most `vector_count`, features).
    """
    xp, feature_count = get_namespace(problem.reference), problem.views[view].feature_count
    (neighbor, *other_neighbors) = problem.get_linked_views(view)
    if (
        not other_neighbors
        and problem.get_linked_views(neighbor) == [view]
        and problem.views[neighbor].feature_count < feature_count
    ):
        images = problem.multiply_covariance(
            compute_singular_vectors(problem, neighbor, vector_count), neighbor, view
        )
        images = _average_visits(images)
        return images / compute_norms(images)[..., None]
    if feature_count <= _MAX_EXACT_FEATURE_COUNT and all(
        len(factors) == 1 for factors in problem.covariance_factors.values()
    ):
        grams = (
            problem.compute_gram(view, linked_view) for linked_view in (neighbor, *other_neighbors)
        )
        basis, gram = None, _average_visits(reduce(add, grams))
    else:
        shape = 1, 1, min(feature_count, vector_count + _OVERSAMPLING_COUNT), feature_count
        basis = draw_probes(shape, problem.reference)
        for _ in range(_POWER_ITERATION_COUNT):
            basis = xp.linalg.qr(_multiply_by_gram(problem, view, basis).mT)[0].mT
        gram = _multiply_by_gram(problem, view, basis) @ basis.mT
    vectors = xp.flip(
        decompose_symmetric(gram)[1].mT[..., -min(vector_count, gram.shape[-1]) :, :], axis=-2
    )
    vectors = vectors * 1.0  # the copy undoes the reversed strides, which BLAS cannot read
    return vectors if basis is None else vectors @ basis


def build_initial_weights(
    problem: AscentProblem, start_count: int, svd_start: Array | None = None
) -> list[Array]:
    """Return `start_count` starts by view. Each start has non-zero weights in one view only.

    The first is the standard SVD start, `svd_start` if given. Leading singular vectors then
    alternate with their largest single features, since dense starts miss a small group of strong
    features. With more than two views, the starts cycle through all views.
    """
    xp, views, reference = get_namespace(problem.reference), problem.views, problem.reference
    is_nonnegative = any(view.is_nonnegative for view in views)
    narrow_view = min((1, 0), key=lambda view: views[view].feature_count)
    start_views = [narrow_view] if len(views) == 2 else list(reversed(range(len(views))))
    vectors = {
        view: _flip_to_positive_sum(compute_singular_vectors(problem, view, start_count))
        for view in start_views[:start_count]
    }
    last_view = len(views) - 1
    if svd_start is None:
        svd_start = (
            vectors[last_view]
            if last_view in vectors
            else _flip_to_positive_sum(compute_singular_vectors(problem, last_view, 1))
        )
    shape, options = (problem.shape[0], 1, start_count), {"device": reference.device}
    weights = [xp.zeros((*shape, v.feature_count), dtype=reference.dtype, **options) for v in views]
    weights[last_view][:, :, 0, :] = svd_start[:, :, 0, :]
    for start_index in range(1, start_count):
        order, view_position = divmod(start_index, len(start_views))
        order, is_flipped = divmod(order, 1 + is_nonnegative)
        (rank, is_single_feature) = divmod(order, 2)
        view_vectors = vectors[start_views[view_position]]
        vector = view_vectors[:, :, rank % view_vectors.shape[2], :] * (-1 if is_flipped else 1)
        if is_single_feature:
            magnitudes = vector if is_nonnegative else xp.abs(vector)
            is_largest = magnitudes == xp.max(magnitudes, axis=-1, keepdims=True)
            vector = xp.where(is_largest, xp.sign(vector), 0.0)
        weights[start_views[view_position]][:, :, start_index, :] = vector
    return weights


def _flip_to_positive_sum(vectors: Array) -> Array:
    xp = get_namespace(vectors)
    return xp.where(xp.sum(vectors, axis=-1, keepdims=True) < 0, -vectors, vectors)


def search_first_mode(problem: AscentProblem, start_count: int) -> AscentResult:
    """Return the best of `start_count` starts for the first mode, at the coarse tolerance."""
    return run_block_ascent(
        problem, build_initial_weights(problem, start_count), COARSE_TOLERANCE
    ).select_best_starts(start_count)


class AscentSolution(NamedTuple):
    """The modes of each problem."""

    weights: list[Array]
    """By view, (problems, visits, modes, features), on the original features."""
    objectives: Array
    """(problems, modes)."""
    converged: Array
    """(problems, modes)."""


def solve_penalized_modes(
    problem: AscentProblem,
    mode_count: int,
    initialization: int | Sequence[Array],
    regressed_views: Collection[int],
    tolerance: float,
) -> AscentSolution:
    """Fit `mode_count` modes one at a time, and deflate `problem` after each.

    `initialization` is a number of starts, or one (modes, features) array for each view. If
    `regressed_views` is empty, the covariances are deflated, and the first start of mode k is the
    k-th singular vector.
    """
    xp, last_view, results = get_namespace(problem.reference), len(problem.views) - 1, []
    svd_starts = (
        None
        if regressed_views or mode_count == 1
        else _flip_to_positive_sum(compute_singular_vectors(problem, last_view, mode_count))
    )
    for mode in range(mode_count):
        if isinstance(initialization, int):
            svd_start = (
                None
                if svd_starts is None or mode >= svd_starts.shape[2]
                else svd_starts[:, :, mode : mode + 1, :]
            )
            start = build_initial_weights(problem, initialization, svd_start)
            if initialization > 1:
                start = (
                    run_block_ascent(problem, start, max(COARSE_TOLERANCE, tolerance))
                    .select_best_starts(initialization)
                    .weights
                )
        else:
            start = [
                copy_to_device_of(w[None, None, [mode]], problem.reference) for w in initialization
            ]
        result = run_block_ascent(problem, start, tolerance)
        pairs = zip(problem.views, result.weights, strict=True)
        results.append(result._replace(weights=[view.undeflate_weights(w) for view, w in pairs]))
        if mode + 1 < mode_count:
            problem = problem.deflate_mode(result.weights, regressed_views)
    weights, objectives, converged = zip(*results, strict=True)
    return AscentSolution(
        [xp.concat(view_weights, axis=2) for view_weights in zip(*weights, strict=True)],
        xp.concat(objectives, axis=1),
        xp.concat(converged, axis=1),
    )


def find_repeated_modes(problem: AscentProblem, solution: AscentSolution) -> NDArray[np.intp]:
    """Return for each problem the number of the first mode that repeats an earlier one, or 0.

    A mode repeats if it correlates with an earlier mode nearly as strongly as its variates
    correlate with each other.
    """
    xp, (problem_count, mode_count) = get_namespace(problem.reference), solution.objectives.shape
    if mode_count == 1:
        return np.zeros(problem_count, np.intp)
    units = []
    for view, weights in zip(problem.views, solution.weights, strict=True):
        variances = xp.vecdot(view.multiply_gram(weights), weights)[..., None]
        units.append(weights * compute_inverse_sqrt(variances, variances > 0))
    products = (
        xp.abs(problem.multiply_covariance(units[i], i, j) @ units[j].mT)
        for i, j in problem.covariance_factors
    )
    r = copy_to_host(xp.mean(reduce(add, products), axis=1))
    earlier = np.tril(np.maximum(r, r.mT), -1).max(axis=-1)
    is_repeated = earlier > _REPETITION_THRESHOLD * np.linalg.diagonal(r)
    return np.where(is_repeated.any(axis=1), is_repeated.argmax(axis=1) + 1, 0)


def replace_solutions(
    solution: AscentSolution, is_replaced: NDArray[np.bool_], replacement: AscentSolution
) -> AscentSolution:
    """Return `solution`, with the problems of `replacement` where `is_replaced` is true."""
    xp, count = get_namespace(solution.objectives), len(is_replaced)
    positions = np.where(is_replaced, count - 1 + is_replaced.cumsum(), np.arange(count))
    indices = copy_to_device_of(positions, solution.objectives)

    def merge_problems(*arrays: Array) -> Array:
        return xp.take(xp.concat(arrays), indices, axis=0)

    return AscentSolution(
        list(map(merge_problems, solution.weights, replacement.weights)),
        *map(merge_problems, solution[1:], replacement[1:]),
    )
