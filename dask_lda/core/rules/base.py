"""What a fitted model does to rows, and the one loop that does it to a block."""

import functools
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import DTypeLike

from dask_lda.core.arrays import Array, convert, dense, tiles, widen_halves
from dask_lda.core.labels import with_missing_label
from dask_lda.core.recycling import recycled
from dask_lda.core.rows import RowBlock
from dask_lda.core.rules.screening import Screen

TILE_VALUES = 2**18
TILE_BYTES = 2**24  # about the most that a rule's temporaries take
LEAST_TILE_ROWS = 128
LEAST_SCREENED = 64  # rows, and classes or features: with fewer, float64 alone is quicker
SCREENED_WIDTH = 128
BATCH_COLUMNS = 512


class NotFiniteError(Exception):
    pass


def _require_finite(*arrays: Array) -> None:
    if not all(np.isfinite(each).all() for each in arrays if each.dtype.kind == "f"):
        raise NotFiniteError


class Rule(ABC):
    """A function of each row alone: `shape` values of type `dtype`, or `fill` if a feature is missing."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fill: Any = np.nan
    working_width: int  # the most values that one row needs on the way
    sparse_width: int = 0  # the same for a sparse row; 0 if the rule takes only dense ones
    part_of: "Rule | None" = None  # if given, this rule takes that one's results, and not features
    # If given, NaN and infinity in all but these features show in the results, which are far fewer to search.
    unwatched: Array | None = None

    @abstractmethod
    def __call__(self, features: Array) -> Array:
        """The results for a finite tile."""

    def apply(self, block: RowBlock, allow_missing: bool = False) -> Array:
        results = np.empty((len(block), *self.shape), self.dtype)
        if (
            self.sparse_width
            and scipy.sparse.issparse(block.features)
            and np.isfinite(block.features.data).all()
        ):
            for tile in tiles(len(block), max(LEAST_TILE_ROWS, TILE_VALUES // self.sparse_width)):
                results[tile] = self(block.features[tile])
            return results
        most_rows = max(1, TILE_BYTES // block.features.shape[1])  # made dense
        for tile in tiles(
            len(block), min(most_rows, max(LEAST_TILE_ROWS, TILE_VALUES // self.working_width))
        ):
            features = widen_halves(dense(block.features[tile]))
            if self.unwatched is not None:
                with suppress(NotFiniteError), np.errstate(invalid="ignore"):
                    results[tile] = found = self(features)
                    _require_finite(found, features[:, self.unwatched])
                    continue
            incomplete = block.take(tile).incomplete_rows(allow_missing)
            if incomplete is None:
                results[tile] = self(features)
            else:
                results[tile][incomplete] = self.fill
                results[tile][~incomplete] = self(features[~incomplete])
        return results


class Affine(Rule):
    """(x − centre) @ matrix + offsets. Centring comes first, or a large mean would swallow the digits."""

    def __init__(
        self, centre: Array | None, matrix: Array, offsets: Any = 0.0, dtype: Any = np.float64
    ) -> None:
        self.dtype = np.dtype(dtype)
        self.shape = matrix.shape[1:]
        self.working_width = max(1, len(matrix) // 4, *self.shape)  # BLAS itself keeps the rows in the cache
        self.sparse_width = max(1, *self.shape)
        self.centre = None if centre is None else centre.astype(dtype, copy=False)
        self.matrix = matrix.astype(dtype, copy=False)
        if centre is not None and self.dtype != centre.dtype:
            offsets = offsets + (self.centre - centre) @ matrix
        self.offsets = np.asarray(offsets, dtype)
        if 0 < 4 * matrix.shape[1] <= len(matrix):
            unused = np.flatnonzero(~self.matrix.any(axis=1))
            self.unwatched = unused if 16 * len(unused) <= len(matrix) else None

    @functools.cached_property
    def screen(self) -> Screen | None:
        screen = None if self.centre is None else Screen(self.centre, self.matrix, self.offsets)
        return screen if screen is not None and screen.is_safe else None

    @functools.cached_property
    def _uncentred(self) -> tuple[Array, Array]:
        """Centring would fill sparse rows. In float64, the digits suffice without it."""
        matrix = np.ascontiguousarray(self.matrix, self.dtype if self.centre is None else float)
        return matrix, self.offsets if self.centre is None else self.offsets - self.centre @ matrix

    def __call__(self, features: Array) -> Array:
        if type(features) is not np.ndarray and scipy.sparse.issparse(features):
            product: Array = features @ self._uncentred[0]
            return np.add(product, self._uncentred[1], out=product)
        results = recycled((len(features), *self.shape), self.dtype)
        np.matmul(convert(features, self.dtype, self.centre), self.matrix, out=results)
        results += self.offsets
        return results


class QuadraticScores(Rule):
    """offsets[k] − ‖(x − means[k]) @ whitenings[k]‖² / 2. Classes share each product, to fill a BLAS call."""

    dtype = np.dtype(np.float64)

    def __init__(self, whitenings: Array, offsets: Array, means: Array, centre: Array) -> None:
        n_classes, n_features, self._rank = whitenings.shape
        self._centre, self._offsets, self.shape = centre, offsets, (n_classes,)
        self.working_width = max(n_classes, n_features, min(BATCH_COLUMNS, n_classes * self._rank))
        self._batches = []
        for classes in tiles(n_classes, max(1, BATCH_COLUMNS // max(1, self._rank))):
            shifts = (centre - means[classes])[:, None, :] @ whitenings[classes]  # meets a column of ones
            self._batches.append(
                (classes, np.hstack(list(np.concatenate([whitenings[classes], shifts], axis=1))))
            )

    def __call__(self, features: Array) -> Array:
        rows = recycled((len(features), features.shape[1] + 1), float)
        np.subtract(features, self._centre, out=rows[:, :-1])
        rows[:, -1] = 1
        distances = np.empty((len(rows), *self.shape))
        for classes, matrix in self._batches:
            whitened = np.matmul(rows, matrix, out=recycled((len(rows), matrix.shape[1]), float))
            whitened = whitened.reshape(len(rows), classes.stop - classes.start, self._rank)
            distances[:, classes] = np.vecdot(whitened, whitened)
        scores: Array = self._offsets - distances / 2
        return scores


class DiagonalScores(Rule):
    """offsets[k] − ‖(x − means[k]) · scales[k]‖² / 2, by products of the features and their squares."""

    dtype = np.dtype(np.float64)

    def __init__(self, scales: Array, offsets: Array, means: Array, centre: Array) -> None:
        precisions, self.shape = scales**2, (len(means),)
        self.working_width, self.sparse_width = max(means.shape), len(means)
        # Only a feature far from 0 needs centring, and in sparse rows that is one which nearly all hold.
        self._centre = np.where(
            np.abs(centre) > 8 * (np.ptp(means, axis=0) + 1 / np.maximum(scales.max(axis=0), 1e-300)),
            centre,
            0,
        )
        means = means - self._centre
        self._linear = Affine(None, (means * precisions).T, offsets - np.vecdot(means**2, precisions) / 2)
        self._square = Affine(None, precisions.T / -2)

    def __call__(self, features: Array) -> Array:
        if scipy.sparse.issparse(features):
            centres = scipy.sparse.csr_array(self._centre[None])[np.zeros(features.shape[0], np.intp)]
            centred = scipy.sparse.csr_array(features, dtype=float) - centres
        else:
            centred = convert(features, float, self._centre)
        scores: Array = self._linear(centred) + self._square(centred**2)
        return scores


class UnitLength(Rule):
    """Rows of length 1. One of zeros stays as it is."""

    def __init__(self, width: int, dtype: DTypeLike) -> None:
        self.shape, self.dtype, self.working_width = (width,), np.dtype(dtype), width

    def __call__(self, features: Array) -> Array:
        lengths = np.sqrt(np.einsum("nk,nk->n", features, features, dtype=float))
        unit: Array = features / np.where(lengths == 0, 1, lengths).astype(features.dtype)[:, None]
        return unit


class Chain(Rule):
    """Each rule on the results of the one before, with the last one's stored as `dtype`."""

    def __init__(self, *rules: Rule, dtype: DTypeLike = np.float64) -> None:
        self._rules, self.shape, self.dtype = rules, rules[-1].shape, np.dtype(dtype)
        self.working_width = max(rule.working_width for rule in rules)
        self.sparse_width, self.unwatched = rules[0].sparse_width, rules[0].unwatched

    def __call__(self, features: Array) -> Array:
        for rule in self._rules:
            features = rule(features)
        return features


class Prediction(Rule):
    """The class with the highest score."""

    shape = ()
    rejects = False  # whether a complete row may get the missing label

    def __init__(self, scores: Rule, classes: Array, allow_missing: bool) -> None:
        self.scores = scores
        self.labels = with_missing_label(classes) if allow_missing else classes
        self.dtype, self.fill = self.labels.dtype, self.labels[-1]
        self._screened = isinstance(scores, Affine) and max(scores.matrix.shape) >= LEAST_SCREENED
        self.working_width = (
            min(2 * SCREENED_WIDTH, max(SCREENED_WIDTH, len(classes)))
            if self._screened
            else scores.working_width
        )
        self.sparse_width = scores.sparse_width
        self.unwatched = np.empty(0, np.intp) if self._screened else None  # `choose` raises for them

    def __call__(self, features: Array) -> Array:
        labels: Array = self.labels[self.choose(features)]
        return labels

    def choose(self, features: Array) -> Array:
        """The position of each row's class."""
        scores = self.scores
        if not self._screened or not isinstance(features, np.ndarray):
            best: Array = scores(features).argmax(axis=1)
            return best
        best, doubtful = np.zeros(len(features), np.intp), np.ones(len(features), bool)
        if isinstance(scores, Affine) and len(features) >= LEAST_SCREENED and scores.screen is not None:
            best, doubtful = scores.screen.best(features)
        unsettled = np.flatnonzero(doubtful)
        for tile in tiles(len(unsettled), LEAST_TILE_ROWS):
            _require_finite(rows := features[unsettled[tile]])
            best[unsettled[tile]] = scores(rows).argmax(axis=1)
        return best


class Posterior(Rule):
    """The probability of each class, or its logarithm, from scores that are logarithms up to a constant."""

    def __init__(self, scores: Rule, dtype: Any, temperature: float = 1, logarithm: bool = False) -> None:
        self.scores, self.temperature, self.logarithm = scores, temperature, logarithm
        self.sparse_width = scores.sparse_width
        self.shape, self.dtype, self.working_width = scores.shape, np.dtype(dtype), scores.working_width

    def __call__(self, features: Array) -> Array:
        scores = self.scores(features)
        scores -= scores.max(axis=1, keepdims=True)
        if self.temperature != 1:
            scores /= self.temperature
        odds = np.exp(scores)
        total = odds.sum(axis=1, keepdims=True)
        # Rounded as the probabilities are, so that a probability of 1 has a logarithm of 0.
        posterior: Array = scores - np.log(total.astype(self.dtype)) if self.logarithm else odds / total
        return posterior


class Decision(Rule):
    """Class scores as scikit-learn gives them: for two classes, the log odds of the second."""

    def __init__(self, scores: Rule, dtype: Any, temperature: float) -> None:
        self.temperature, self.sparse_width = temperature, scores.sparse_width
        self.scores, self.dtype, self.working_width = scores, np.dtype(dtype), scores.working_width
        self.shape = () if scores.shape == (2,) else scores.shape

    def __call__(self, features: Array) -> Array:
        scores: Array = self.scores(features) / self.temperature
        return scores if self.shape else scores[:, 1] - scores[:, 0]
