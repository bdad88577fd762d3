"""Which directions of the feature space a model uses.

The solve is free of units, so it would give a dead feature or a direction of almost no variance a huge
weight, and rounding in later rows would then swamp the scores. Such directions stay only if they matter.
"""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np
import scipy.linalg

from dask_lda.core.arrays import EPSILON, Array, with_diagonal_added
from dask_lda.core.statistics import ClassStatistics
from dask_lda.core.symmetric import Symmetric

Tolerance: TypeAlias = float | Literal["auto"]

WEAK_DEVIATION = 1e-4  # of the median's
WEAK_EIGENVALUE = 1e-4  # of the within-class correlation
LEAST_ALIKE, ALIKE_SHARE, ALIKE_FACTOR = 32, 0.9, 30
LAST_BITS = 2  # steps of the stored type
MOST_LOSS = 0.02  # of Σ log(1 + λ)
APART = 3  # within-class deviations between a class and the rest


@dataclass(frozen=True)
class Directions:
    """Statistics of the features in use, and the axes among those that are left out.

    total, within : the diagonals of the scatters
    noise : the most scatter that may be mere rounding, and so does not count toward the rank
    stored_noise : the same, allowing for the type in which the values were stored
    left_out : (d, m) the weights of each axis, scaled to a scatter of 1 were the features independent
    is_regular : whether the within scatter is known to be far from singular, apart from those axes
    """

    columns: Array
    statistics: ClassStatistics
    total: Array
    within: Array
    noise: Array
    stored_noise: Array
    left_out: Array
    is_regular: bool = False

    def select(self, kept: Array) -> "Directions":
        if kept.all():
            return self
        vectors = {
            name: vars(self)[name][kept] for name in ("columns", "total", "within", "noise", "stored_noise")
        }
        return Directions(**vectors, statistics=self.statistics.select(kept), left_out=self.left_out[kept])

    def dropped(self, n_features: int) -> Array:
        is_dropped = np.ones(n_features, bool)
        is_dropped[self.columns] = False
        return np.flatnonzero(is_dropped)

    def widen(self, rows: Array, n_features: int) -> Array:
        """Give each row a zero for every feature that is left out."""
        if len(self.columns) == n_features:
            return rows
        wide = np.zeros((len(rows), n_features))
        wide[:, self.columns] = rows
        return wide


def choose_directions(statistics: ClassStatistics, tol: Tolerance) -> Directions:
    within = np.maximum(statistics.scatter.diagonal(), 0)
    mean = statistics.mean
    total = within + statistics.counts @ (statistics.means - mean) ** 2
    squares = total + statistics.total_weight * mean**2
    noise, steps = (EPSILON / 2) ** 2 * squares, statistics.rounding**2 * squares
    # However coarse the stored type, it is no reason to take a direction that is not weak for noise.
    stored_noise = np.maximum(noise, np.minimum(steps / 4, WEAK_EIGENVALUE * within))
    no_axes = np.empty((len(total), 0))
    every = Directions(np.arange(len(total)), statistics, total, within, noise, stored_noise, no_axes)
    varying = every.select(total > 16 * noise)
    n_features = len(varying.columns)
    if tol == 0 or not n_features:
        return varying

    # With few rows, axes are weak for want of rows. That is for shrinkage to mend.
    spare_rows = (
        0 if statistics.scatter.is_factor or statistics.scatter.is_diagonal else statistics.spare_rows
    )
    has_axes = spare_rows >= (2 * n_features if tol == "auto" else n_features)
    if tol != "auto":
        return _without_weak_axes(varying, _correlation(varying), tol**2)[0] if has_axes else varying
    if not has_axes:
        varying = replace(varying, noise=varying.stored_noise)
    in_last_bits = (total <= np.maximum(LAST_BITS**2 * steps, 1e6 * noise))[varying.columns]
    is_weak = in_last_bits | _is_dead(np.sqrt(varying.total))
    strong, variances, correlation = varying.select(~is_weak), np.empty(0), None
    if has_axes and not is_weak.all():
        strong, variances = _without_weak_axes(strong, correlation := _correlation(strong), WEAK_EIGENVALUE)
    if not is_weak.any() and not len(variances):
        return strong

    axes = np.zeros((n_features, len(variances)))
    axes[~is_weak] = strong.left_out
    order = np.argsort(is_weak, kind="stable")  # weak features come last, for what they add to the others
    if has_axes and is_weak.any():
        correlation = Symmetric(_correlation(varying).matrix[np.ix_(order, order)])
    goes = _Trial(varying, is_weak, order, axes, variances, correlation).dispensable()
    if goes.all():
        return strong
    kept = ~is_weak
    kept[is_weak] = ~goes[len(variances) :]
    return replace(varying, left_out=axes[:, goes[: len(variances)]]).select(kept)


def _is_dead(deviations: Array) -> Array:
    """Only among many features of like size does a tiny one stand out: elsewhere it may be in other units."""
    if len(deviations) < LEAST_ALIKE:
        return np.zeros(len(deviations), bool)
    ratios = deviations / np.median(deviations)
    are_alike = np.mean((ratios > 1 / ALIKE_FACTOR) & (ratios < ALIKE_FACTOR)) >= ALIKE_SHARE
    dead: Array = are_alike & (ratios < WEAK_DEVIATION)
    return dead


def _within_scale(directions: Directions) -> Array:
    """1 over each feature's root within scatter, which stays finite for one that gives the class away."""
    scale: Array = 1 / np.sqrt(np.maximum(directions.within, 1e-12 * directions.total))
    return scale


def _correlation(directions: Directions) -> Symmetric:
    correlation = directions.statistics.scatter.scaled_gram(_within_scale(directions))
    np.fill_diagonal(correlation, 1)
    return Symmetric(correlation)


def _without_weak_axes(
    directions: Directions, correlation: Symmetric, limit: float
) -> tuple[Directions, Array]:
    """Also the eigenvalues of the axes."""
    values, vectors = correlation.weak_axes(limit, gap=32)
    is_regular = limit >= WEAK_EIGENVALUE and bool(
        (limit * directions.within > 1e-12 * directions.total).all()
    )
    left_out = vectors * _within_scale(directions)[:, None]
    return replace(directions, left_out=left_out, is_regular=is_regular), np.maximum(values, 0)


class _Trial:
    """How far apart the classes lie, with and without the weak directions: the axes, and then the features.

    Without a `correlation`, in this `order`, the rows are too few to tell how the features go together.
    """

    def __init__(
        self,
        varying: Directions,
        is_weak: Array,
        order: Array,
        axes: Array,
        variances: Array,
        correlation: Symmetric | None,
    ) -> None:
        statistics, scale = varying.statistics, _within_scale(varying)
        seen, mean = statistics.counts > 0, statistics.mean
        self._shares = statistics.counts[seen] / statistics.total_weight
        self._n_rows = statistics.effective_rows
        self._spare_rows = max(1, statistics.spare_rows - len(scale) * (correlation is not None))
        self._n_axes, self._n_strong = len(variances), int((~is_weak).sum())

        offsets = statistics.means[seen] - mean
        offsets[np.abs(offsets) <= 4 * EPSILON * np.abs(mean)] = 0  # the means are themselves rounded
        self._offsets = (offsets * scale * np.sqrt(statistics.total_weight))[:, order]
        self._axes = (axes / scale[:, None])[order]
        self._upper: Array | None
        self._upper, ridge = (None, 0) if correlation is None else correlation.cholesky

        points = self._whiten(self._offsets)
        self._whole = self._separation(points)
        # (K, weak directions) each class's squared distance from the centre, in within-class deviations
        self._squares = np.hstack(
            [(self._offsets @ self._axes) ** 2 / (variances + ridge), points[:, self._n_strong :] ** 2]
        )

    def dispensable(self) -> Array:
        """One that alone sets a class apart stays. The others go together, or else just the features."""
        others: Array = ~self._sets_apart(self._squares, 1)
        for goes in (others, others & (np.arange(len(others)) >= self._n_axes)):
            if not goes.any() or not self._matter(goes):
                return goes
        return np.zeros_like(others)

    def _matter(self, goes: Array) -> bool:
        axes, n_going = self._axes[:, goes[: self._n_axes]], int(goes.sum())
        points = self._whiten(self._offsets - self._offsets @ axes @ axes.T)
        loss = self._whole - self._separation(
            np.delete(points, self._n_strong + np.flatnonzero(goes[self._n_axes :]), 1)
        )
        chance = (np.sqrt(n_going * (len(self._shares) - 1)) + 3) ** 2 / self._spare_rows
        together = self._squares[:, goes].sum(axis=1, keepdims=True)
        return bool(loss > MOST_LOSS * self._whole + chance or self._sets_apart(together, n_going).any())

    def _sets_apart(self, squares: Array, n_directions: int) -> Array:
        rest = np.maximum(1 - self._shares, EPSILON)
        from_the_rest = np.sqrt(squares) / rest[:, None]
        chance = (np.sqrt(n_directions) + 4) / np.sqrt(self._n_rows * self._shares * rest)
        apart: Array = (from_the_rest > APART + chance[:, None]).any(axis=0)
        return apart

    def _whiten(self, rows: Array) -> Array:
        if self._upper is not None:
            rows = scipy.linalg.solve_triangular(self._upper, rows.T, "T", check_finite=False).T
        return rows

    def _separation(self, points: Array) -> float:
        """Σ log(1 + λ). A direction that gives the class away must not drown the others in rounding."""
        factor = np.sqrt(self._shares)[:, None] * np.clip(points, -1e4, 1e4)
        gram = factor @ factor.T if len(factor) < factor.shape[1] else factor.T @ factor
        return float(np.linalg.slogdet(with_diagonal_added(gram, 1))[1])
