"""The best of many linear scores, found in float32 and settled in float64 only where it is close."""

import numpy as np

from dask_lda.core.arrays import Array, tiles

CLASSES_AT_ONCE = 1024


class Screen:
    """For scores centred @ matrix + offsets, over more classes than fit a cache."""

    def __init__(self, matrix: Array, offsets: Array) -> None:
        # The features are scaled so that no coefficient exceeds 1, which float32 holds in any units.
        self._scale = np.abs(matrix).max(axis=1)
        with np.errstate(over="ignore"):
            stacked = np.vstack(
                [matrix / np.where(self._scale > 0, self._scale, 1)[:, None], np.maximum(offsets, -1e30)]
            )
            self._parts = [
                (classes.start, np.ascontiguousarray(stacked[:, classes], np.float32))
                for classes in tiles(len(offsets), CLASSES_AT_ONCE)
            ]
        self._largest_offset = np.abs(offsets[np.isfinite(offsets)]).max()
        # Twice what rounding can plausibly do to a sum of this many terms, as a share of their sizes.
        self._tolerance = float(np.finfo(np.float32).eps) * max(8, len(stacked) ** 0.5)

    @np.errstate(over="ignore", invalid="ignore")
    def best(self, centred: Array) -> tuple[Array, Array]:
        """The index of each row's best class, and a mask of the rows where float32 may have erred."""
        rows = np.ones((len(centred), centred.shape[1] + 1), np.float32)
        np.multiply(centred, self._scale, out=rows[:, :-1])
        every_row = np.arange(len(rows))
        best = np.zeros(len(rows), np.intp)
        first, second = np.full((2, len(rows)), -np.inf, np.float32)
        for start, matrix in self._parts:
            scores = rows @ matrix
            winners = scores.argmax(axis=1)
            highest = scores[every_row, winners]
            scores[every_row, winners] = -np.inf
            runner_up = scores[every_row, scores.argmax(axis=1)]
            second = np.maximum(np.maximum(second, runner_up), np.minimum(first, highest))
            best = np.where(highest > first, start + winners, best)
            first = np.maximum(first, highest)
        doubt = self._tolerance * (np.abs(rows).sum(axis=1) + self._largest_offset)
        return best, ~(np.isfinite(first) & (first - second > doubt))
