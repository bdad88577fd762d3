"""The best of many linear scores, found in float32, with the close calls left to float64."""

import math

import numpy as np

from dask_lda.core.arrays import Array, column_squares, convert, tiles
from dask_lda.core.recycling import recycled

CLASSES_AT_ONCE = 1024
SAFE_RANGE = 1e18
SMALL_DOUBT = 0.01  # beside the log odds of the best two classes


def rounding_share(n_terms: int) -> float:
    """Twice what float32 can plausibly do to a sum of this many terms, as a share of their sizes."""
    return float(np.finfo(np.float32).eps) * max(8, math.sqrt(n_terms))


def best_two(scores: Array) -> tuple[Array, Array, Array]:
    """Each row's best column, its score, and the next best. The scores are spoilt."""
    flat, starts = scores.reshape(-1), np.arange(0, scores.size, scores.shape[-1]).reshape(scores.shape[:-1])
    winners = scores.argmax(axis=-1)
    highest = flat[starts + winners]
    flat[starts + winners] = -np.inf
    return winners, highest, flat[starts + scores.argmax(axis=-1)]


class Screen:
    """For the scores (x − centre) @ matrix + offsets. It is of use only if `is_safe`."""

    @np.errstate(over="ignore", invalid="ignore")
    def __init__(self, centre: Array, matrix: Array, offsets: Array) -> None:
        self._centre = centre.astype(np.float32)
        # The offsets, with the rows centred and as they are.
        both = np.stack([offsets + (self._centre - centre) @ matrix, offsets - centre @ matrix])
        self._largest_offsets = np.abs(both[:, np.isfinite(offsets)]).max(axis=1, initial=0)
        self._offsets = np.maximum(both, -1e30).astype(np.float32)
        # `_sizes` bounds what each feature can add to a score, and `_length` what a row of length 1 can.
        self._sizes, self._length = np.abs(matrix).max(axis=1), np.sqrt(column_squares(matrix).max())
        sizes = np.append(self._sizes, self._largest_offsets[0])
        self.is_safe = bool(((sizes == 0) | ((sizes > 1 / SAFE_RANGE) & (sizes < SAFE_RANGE))).all())
        self._parts = [
            (classes, np.ascontiguousarray(matrix[:, classes], np.float32))
            for classes in tiles(len(offsets), CLASSES_AT_ONCE)
        ]

    @np.errstate(over="ignore", invalid="ignore")
    def best(self, features: Array) -> tuple[Array, Array]:
        """The index of each row's best class, and a mask of the rows where float32 may have erred."""
        rows, share = convert(features, np.float32), rounding_share(features.shape[1] + 1)
        # Where the features are alike and near the origin, the rows' lengths spare a copy and two passes.
        doubt = share * (
            (np.sqrt(np.vecdot(rows, rows)) + 1 / SAFE_RANGE) * self._length + self._largest_offsets[1]
        )
        offsets = self._offsets[1]
        if not doubt.mean() < SMALL_DOUBT:
            rows = np.subtract(features, self._centre, out=recycled(rows.shape, np.float32))
            offsets = self._offsets[0]
        best = np.zeros(len(rows), np.intp)
        first, second = np.full((2, len(rows)), -np.inf, np.float32)
        for classes, matrix in self._parts:
            scores = np.matmul(rows, matrix, out=recycled((len(rows), matrix.shape[1]), np.float32))
            scores += offsets[classes]
            winners, highest, runner_up = best_two(scores)
            second = np.maximum(np.maximum(second, runner_up), np.minimum(first, highest))
            best = np.where(highest > first, classes.start + winners, best)
            first = np.maximum(first, highest)
        if not doubt.mean() < SMALL_DOUBT:
            doubt = share * (
                np.abs(rows, out=rows) @ self._sizes.astype(np.float32) + self._largest_offsets[0]
            )
        return best, ~(np.isfinite(first) & (first - second > doubt))
