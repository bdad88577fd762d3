"""What follows from the total scatter: principal components, alignment, and the trace-ratio directions."""

import math

import numpy as np
import scipy.linalg

from dask_lda.core.arrays import Array, arithmetic_noise, stable_signs
from dask_lda.core.scatter import Scatter, add_scatters
from dask_lda.core.solvers.directions import Directions
from dask_lda.core.solvers.regularise import RegularisedScatter
from dask_lda.core.solvers.whitening import principal_axes
from dask_lda.core.statistics import ClassStatistics

MOST_ITERATIONS = 100


def total_scatter(statistics: ClassStatistics) -> Scatter:
    return add_scatters(
        [statistics.scatter, Scatter(statistics.between_factor, is_factor=True)], as_factor=True
    )


def principal_components(statistics: ClassStatistics, count: int) -> Array:
    """(d, count) the orthonormal directions of most variance; zero columns past the rank."""
    return _leading(total_scatter(statistics), count)[1]


def _leading(scatter: Scatter, count: int, noise: float = 0) -> tuple[Array, Array]:
    ones = np.ones(scatter.values.shape[-1])
    values, vectors = principal_axes(scatter, ones, noise * ones)
    values, vectors = values[::-1][:count], vectors[:, ::-1][:, :count]
    return values, np.pad(vectors * stable_signs(vectors, ones), ((0, 0), (0, count - len(values))))


def residual_directions(statistics: ClassStatistics, scalings: Array, count: int) -> Array:
    """(d, count) the leading principal components of what the scores do not explain, of mean variance 1."""
    statistics.scatter.require_whole("residual_components")
    total = total_scatter(statistics)
    with_scores = total.times(scalings)
    slopes = regression_on(scalings, with_scores)
    explained = (total.values @ scalings if total.is_factor else with_scores) @ slopes
    noise = arithmetic_noise(statistics.n_features) * total.diagonal().max(initial=0)
    values, axes = _leading(Scatter(total.values - explained, total.is_factor), count, noise)
    directions: Array = axes - scalings @ (slopes @ axes)
    return directions / math.sqrt(values.sum() / count / statistics.total_weight or 1)


def regression_on(scalings: Array, with_scores: Array) -> Array:
    """(k, d) the slopes of the features on some scores, given the total scatter between the two."""
    among = scalings.T @ with_scores
    spread = np.sqrt(np.where(among.diagonal() > 0, among.diagonal(), 1))[:, None]
    slopes: Array = (
        np.linalg.pinv(among / spread / spread.T, hermitian=True) @ (with_scores.T / spread) / spread
    )
    return slopes


def best_rotation(statistics: ClassStatistics, own: tuple[Array, Array], other: tuple[Array, Array]) -> Array:
    """The orthogonal R that brings the rows' scores nearest to the others. Each is a centre and a matrix."""
    (centre, matrix), (other_centre, other_matrix) = own, other
    scatter, between, mean = statistics.scatter, statistics.between_factor, statistics.mean
    within = scatter.values[:, None] * matrix if scatter.is_diagonal else scatter.times(matrix)
    shift = statistics.total_weight * np.outer(mean - other_centre, (mean - centre) @ matrix)
    left, _, right = np.linalg.svd((within + between.T @ (between @ matrix) + shift).T @ other_matrix)
    rotation: Array = left @ right
    return rotation


def trace_ratio_directions(used: Directions, within: RegularisedScatter, between: Array, count: int) -> Array:
    """The orthonormal W, in the range of the total scatter, that maximises tr(WᵀSbW) / tr(WᵀSwW).

    The ratio r is the root of the sum of the leading eigenvalues of Sb − r Sw, and this is Newton's
    method on it, which climbs to the global maximum. `between` is the factor of Sb.
    """
    statistics, spread = used.statistics, np.sqrt(used.total)
    statistics.scatter.require_whole("the trace ratio")
    if used.left_out.size:
        basis = np.linalg.qr(used.left_out, "complete")[0][:, used.left_out.shape[1] :]
    else:
        _, axes = principal_axes(total_scatter(statistics), 1 / spread, used.noise)
        basis = (
            np.eye(len(spread)) if axes.shape[1] == len(spread) else np.linalg.qr(axes * spread[:, None])[0]
        )
    rank = basis.shape[1]
    small_within = (1 - within.shrinkage) * basis.T @ statistics.scatter.times(basis)
    small_within += (basis.T * within.added) @ basis
    small_between = Scatter(between @ basis, is_factor=True).matrix()

    ratio, leading = 0.0, (max(0, rank - count), rank - 1)
    for _ in range(MOST_ITERATIONS):
        vectors = scipy.linalg.eigh(small_between - ratio * small_within, subset_by_index=leading)[1][:, ::-1]
        before = ratio
        ratio = np.vdot(vectors, small_between @ vectors) / np.vdot(vectors, small_within @ vectors)
        if ratio <= before * (1 + 1e-14):
            break
    directions: Array = basis @ vectors
    return directions * stable_signs(directions, used.total)
