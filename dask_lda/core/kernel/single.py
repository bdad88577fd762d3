"""Float32 products, at twice the speed of float64, with their rounding kept out of the eigenvalues.

A float32 product errs by a share of each feature's own squares, which matters only along axes of far less
variance than the features have. So a tile gets a further column for each such axis, whose products are
accurate in their own right. Where weak axes are many because the features move together, as the bands of a
spectrum do, a few leading features are first regressed out of the others.
"""

from collections.abc import Callable

import numkong
import numpy as np

from dask_lda.core.arrays import (
    Array,
    arithmetic_noise,
    column_squares,
    convert,
    is_definite,
    less_centres,
    sum_by_class,
    tiles,
    with_diagonal_added,
)
from dask_lda.core.kernel.products import CodedRows, Multiplier, UnsuitedRowsError
from dask_lda.core.recycling import recycled
from dask_lda.core.symmetric import Symmetric

PROMISE = 1e-5
# Errors of a product, as shares of its squares, measured with OpenBLAS:
TILE_ERROR = 2e-7  # two deviations for one tile, which averages out over the tiles
STEADY_ERROR = 2e-8  # what may not average out on ordinary data
REPEAT_ERROR = 2e-6  # of adding the same value again and again
OUTLIER_ERROR = 8e-7  # of a tile in which one row outweighs the others

MARGIN = 1.25  # the first check is the stricter, so that chance alone seldom makes a task start again
ROOMS = (2, 1.25, 1)  # times the errors so far, for which `vouch` tries to vouch
OUTLYING = 16  # times a feature's usual squares
FEW_COLUMNS = 8  # cost BLAS little more than two
N_LEADERS = 4
LEAST_SHARE = 1e-6  # of its features' variance; a weaker axis needs its column summed in float64
LEAST_SPREAD, TINY_SPREAD, LARGEST_SPREAD = 1e-36, 1e-12, 1e15  # squares of tiny values would underflow
MOST_REPEATS = 0.02  # past this, the rounding of a further column or of a regression is no longer random
SUMMED_ROWS = 512
STRIP_ROWS = 1024  # which stay in the cache between two steps
REPEAT_ROWS, REPEAT_LAG = 192, 61  # neighbouring rows are often alike for other reasons


class CheckedFloat32(Multiplier):
    """`pilot` holds some rows less their class means. `n_rows` counts the rows of all tasks.

    With `spare_rows` too few to show the weak axes, features that are all but uncorrelated are taken to have
    none. The last check still decides.
    """

    name, dtype = "float32", np.float32

    def __init__(self, pilot: Array, spread: Array, spare_rows: int, n_rows: float) -> None:
        super().__init__(len(spread))
        varies, units = spread > 0, np.where(spread > 0, spread, 1)
        if not (units.min() > LEAST_SPREAD and units.max() < LARGEST_SPREAD):
            raise UnsuitedRowsError("the features are too large or too small for float32")
        self._n_tiles = max(1, n_rows / self.tile_rows)
        # Centres on this grid bias neither the sums, as a finer one would, nor the squares of whole numbers.
        self._grid = np.where(varies, np.exp2(np.floor(np.log2(units)) - 15), 2.0**-149)
        self._tiny = np.flatnonzero(units < TINY_SPREAD)
        self._tiny_scales = np.exp2(-np.floor(np.log2(units[self._tiny])))

        standard = convert(np.divide(pilot, units, out=pilot), np.float32)
        if column_squares(standard.T).max() > standard.size / OUTLYING:
            raise UnsuitedRowsError("some rows lie far from the others")
        self._leaders, self._sums_in_double = np.empty(0, np.intp), False
        self._weights = self._axis_shares = np.empty((self.n_features, 0))
        self._loadings = self._weights.T
        if spare_rows >= 2 * self.n_features:
            self._choose_columns(standard, units, varies)
        elif _spectral_variance(standard, spare_rows) > 1:
            raise UnsuitedRowsError(
                "the features are correlated, and the rows too few to find their weak axes"
            )

        self._usual = spread**2 * (not len(self._leaders))  # a row's squares, by which an outlier shows
        self._usual[self._tiny] *= self._tiny_scales**2
        self._squares, self._peak, self._repeats, self._vouched = np.zeros((4, self.width))
        self._n_rows = self._longest = 0

    def _choose_columns(self, standard: Array, units: Array, varies: Array) -> None:
        """The leaders and the further columns, from the pilot in units of each feature's spread."""
        correlation = (standard.T @ standard).astype(float) / len(standard)
        correlation[~varies, ~varies] = 1
        slopes = np.empty((0, self.n_features))
        axes = self._weak_axes(correlation, _repeats(standard), min(FEW_COLUMNS, self.n_features // 4 + 2))
        if axes is None and self.n_features >= 4 * FEW_COLUMNS:
            self._leaders, slopes, left = _regress_on_leaders(correlation)
            axes = self._weak_axes(left, np.zeros(self.n_features), self.n_features // 8)
        if axes is None:
            raise UnsuitedRowsError("too many axes have little variance")

        weights, loadings = axes[0] * varies[:, None], axes[1] * varies
        # The axes were found with the leaders regressed out, but are applied before that.
        weights[self._leaders] -= slopes @ weights
        loadings += loadings[:, self._leaders] @ slopes
        variances = np.einsum("jm,jm->m", weights, correlation @ weights)
        self._sums_in_double = bool((variances < LEAST_SHARE * column_squares(weights)).any())
        # The further columns are residuals @ weights, and their part of the residuals is columns @ loadings.
        self._weights = np.asfortranarray(weights / units[:, None], np.float32)
        self._loadings = loadings * units
        self.width += len(loadings)
        self._slopes = (slopes * units / units[self._leaders, None]).astype(np.float32)
        self._axis_shares = weights**2 / column_squares(weights)

    def _error(self, repeats: Array) -> Array:
        steady = np.sqrt(STEADY_ERROR**2 + REPEAT_ERROR**2 * repeats)
        error: Array = TILE_ERROR / np.sqrt(self._n_tiles) + steady
        return error

    def _weak_axes(self, scatter: Array, repeats: Array, most: int) -> tuple[Array, Array] | None:
        """The weights and loadings of the axes that rounding would spoil, unless they are too many."""
        scale = 1 / np.sqrt(scatter.diagonal() * self._error(repeats) / PROMISE)[:, None]
        _, axes = Symmetric(scatter * scale * scale.T, MARGIN / 64).weak_axes(MARGIN, gap=2, most=most)
        if axes.shape[1] > most:
            return None
        lengths = np.linalg.norm(axes * scale, axis=0)
        return axes * scale / lengths, (axes / scale * lengths).T

    def centres_near(self, means: Array) -> Array:
        centres = ((np.floor(means / self._grid) + 0.5) * self._grid).astype(np.float32).astype(float)
        # Along the weakest axes even the grid is coarse, so their columns have centres of their own.
        return np.hstack([centres, (means if self._sums_in_double else centres) @ self._weights])

    def products(self, rows: CodedRows, centres: Array) -> tuple[Array, Array]:
        if rows.weights is not None and not 1e-6 < rows.weights.mean() < 1e6:
            raise UnsuitedRowsError("the weights are too large or too small for float32")
        self._further_centres = centres[:, self.n_features :]
        self._has_fractions = rows.features.dtype.kind == "f"
        return super().products(rows, centres)

    def _residuals(self, features: Array, codes: Array, centres: Array) -> list[Array]:
        own = less_centres(features, codes, np.ascontiguousarray(centres[:, : self.n_features]))
        panels = [own]
        if self._sums_in_double:  # as NumKong's products of float32 are
            rows = np.ascontiguousarray(convert(features, np.float32))
            exact = numkong.dots_packed(rows, numkong.dots_pack(self._weights.T))
            panels.append((np.asarray(exact) - self._further_centres[codes]).astype(np.float32))
        elif len(self._loadings):
            panels.append(own @ self._weights)
        if len(self._leaders):
            leaders, room = own.take(self._leaders, 1), recycled((STRIP_ROWS, self.n_features), np.float32)
            for strip in tiles(len(own), STRIP_ROWS):
                own[strip] -= np.matmul(leaders[strip], self._slopes, out=room[: strip.stop - strip.start])
        for column, scale in zip(self._tiny, self._tiny_scales, strict=True):
            own[:, column] *= np.float32(scale)
        self._repeats += len(own) * np.concatenate([_repeats(panel[:REPEAT_ROWS]) for panel in panels])
        return panels

    def _class_sums(self, panels: list[Array], codes: Array, n_classes: int, roots: Array | None) -> Array:
        """A class with many rows is summed in short runs, since a long float32 sum loses the last digits."""
        are_repeated = self._repeats.max() > (self._n_rows + len(codes)) * MOST_REPEATS
        if self._has_fractions and are_repeated:  # each rounds alike
            return super()._class_sums([convert(panel, float) for panel in panels], codes, n_classes, roots)
        is_long = np.bincount(codes, minlength=n_classes) > SUMMED_ROWS
        if not is_long.any():
            return super()._class_sums(panels, codes, n_classes, roots)
        n_runs = np.where(is_long, -(-len(codes) // SUMMED_ROWS), 1)
        starts = np.cumsum(n_runs) - n_runs
        runs = starts.take(codes) + is_long.take(codes) * (np.arange(len(codes)) // SUMMED_ROWS)
        by_run = super()._class_sums(panels, runs, n_runs.sum(), roots)
        return sum_by_class(by_run, np.repeat(np.arange(n_classes), n_runs), n_classes)

    def _inspect(self, n_rows: int, squares: Array) -> None:
        own = squares[: self.n_features]
        if ((own > 0) & (own < n_rows * TINY_SPREAD**2 / OUTLYING)).any():
            raise UnsuitedRowsError("the features are too small for float32")
        # In one feature alone, an outlier makes no axis weak.
        if np.count_nonzero((own > OUTLYING * max(n_rows, 1024) * self._usual) & (self._usual > 0)) > 1:
            raise UnsuitedRowsError("some rows lie far from the others")
        self._n_rows += n_rows
        self._n_tiles = max(self._n_tiles, self._n_rows / self.tile_rows)  # a stream may outrun its guess
        self._longest = max(n_rows, self._longest)
        self._squares += squares
        repeats = self._repeats[: self.n_features] / self._n_rows
        if max([0, *repeats[self._leaders], *(repeats @ self._axis_shares)]) > MOST_REPEATS:
            raise UnsuitedRowsError("the features have weak axes, and values that repeat")
        np.maximum(self._peak, squares, out=self._peak)
        np.maximum(self._usual, self._squares[: self.n_features] / self._n_rows, out=self._usual)

    def about_means(self, centres: Array, counts: Array, sums: Array, products: Array) -> tuple[Array, Array]:
        own, further = centres[:, : self.n_features], centres[:, self.n_features :]
        origins = np.hstack([np.zeros_like(own), further - own @ self._weights])
        offsets, scatter = super().about_means(origins, counts, sums, products)
        return own + self._to_features(offsets), self._on_both_sides(scatter)

    def _errors(self) -> Array:
        outlying = np.maximum(self._peak - 2 * self._longest / self._n_rows * self._squares, 0)
        errors: Array = self._error(self._repeats / self._n_rows) * self._squares + OUTLIER_ERROR * outlying
        return errors

    def doubt(self) -> Array:
        return self._on_both_sides(np.diag(self._errors() / PROMISE))

    def vouch(self, scatter: Callable[[], Array]) -> None:
        """A scatter only grows, so one that has room to spare vouches for later rows too."""
        if ((errors := self._errors()) <= self._vouched).all():
            return
        found, doubt = scatter(), self.doubt()
        if (room := next((room for room in ROOMS if exceeds(found, room * doubt)), None)) is None:
            raise UnsuitedRowsError("some axis has become too weak for float32")
        self._vouched = room * errors

    def _to_features(self, rows: Array) -> Array:
        """Undo the scaling and the regression, and let the further columns correct the features."""
        own, further = rows[:, : self.n_features].copy(), rows[:, self.n_features :]
        own[:, self._tiny] /= self._tiny_scales
        if len(self._leaders):
            own += own[:, self._leaders] @ self._slopes
        if further.size:
            own += (further - own @ self._weights) @ self._loadings
        return own

    def _on_both_sides(self, matrix: Array) -> Array:
        if not len(self._leaders) + len(self._loadings) + len(self._tiny):
            return matrix
        both = self._to_features(self._to_features(matrix).T)
        symmetric: Array = (both + both.T) / 2
        return symmetric


def exceeds(scatter: Array, doubt: Array) -> bool:
    """Along every axis. What float64 could not resolve either does not count."""
    squares = scatter.diagonal()
    floor = np.where(squares > 0, arithmetic_noise(len(scatter)) * squares, 1)
    return is_definite(with_diagonal_added(scatter - doubt, floor))


def _spectral_variance(standard: Array, spare_rows: int) -> float:
    """That of the eigenvalues of the features' correlation, less what so few rows add by chance."""
    gram = standard @ standard.T / len(standard)
    return float(np.vdot(gram, gram) / standard.shape[1] - 1 - standard.shape[1] / spare_rows)


def _repeats(residuals: Array) -> Array:
    """For each column, the chance that two rows have the same value, other than 0."""
    later = residuals[REPEAT_LAG:]
    same = (later == residuals[:-REPEAT_LAG]) & (later != 0)
    chance: Array = same.sum(axis=0, dtype=np.uint32) / max(1, len(later))
    return chance


def _regress_on_leaders(correlation: Array) -> tuple[Array, Array, Array]:
    """The few features that explain most, the others' slopes on them, and the scatter of what is left."""
    left, leaders = correlation.copy(), list[int]()
    for _ in range(N_LEADERS):
        shares = np.where(left.diagonal() > 0.05, left.diagonal(), np.inf)
        leader = int((column_squares(left) / shares).argmax())
        if np.isfinite(shares[leader]):
            leaders.append(leader)
            left -= np.outer(left[leader], left[leader] / shares[leader])
    among = np.ix_(leaders, leaders)
    slopes = np.linalg.solve(correlation[among], correlation[leaders])
    slopes[:, leaders], left[among] = 0, correlation[among]
    if left.diagonal().min() < 10 * LEAST_SHARE:  # the subtraction would lose too many digits
        raise UnsuitedRowsError("a few features all but determine another")
    return np.array(leaders), slopes, left
