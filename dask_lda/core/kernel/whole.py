"""Exact products of small whole numbers, whatever their conditioning."""

import functools

import numkong
import numpy as np

from dask_lda.core.arrays import Array, convert, dense, sum_by_class, tiles
from dask_lda.core.kernel.products import TILE_ROWS, CodedRows, Multiplier, UnsuitedRowsError
from dask_lda.core.recycling import recycled

FLOAT32_WHOLE = 2**24  # up to here, float32 holds every whole number
LARGEST_SPREAD = 128  # which leaves tiles of about 1,000 rows
LEAST_TILE_ROWS = 256
TRANSPOSED_ROWS = 256
# NumKong's names for the processors that have dot products of bytes. Elsewhere float32 is quicker.
BYTE_INSTRUCTIONS = ("alder", "sierra", "icelake", "sapphireamx", "neonsdot", "svesdot", "sme")


@functools.cache
def has_byte_instructions() -> bool:
    return any(map(numkong.get_capabilities().get, BYTE_INSTRUCTIONS))


class _Exact(Multiplier):
    is_exact = True

    def about_means(self, centres: Array, counts: Array, sums: Array, products: Array) -> tuple[Array, Array]:
        # Moving to the whole numbers nearest the means is exact, and leaves nothing large to cancel.
        steps = np.rint(sums / counts[:, None])
        moved = steps.T @ (sums - counts[:, None] / 2 * steps)
        sums = sums - counts[:, None] * steps
        return super().about_means(centres + steps, counts, sums, products - moved - moved.T)


class WholeFloat32(_Exact):
    """Float32 about whole centres, in tiles short enough that no sum is rounded."""

    name, dtype = "float32", np.float32

    def __init__(self, spread: Array, means: Array) -> None:
        super().__init__(len(spread))
        room = 0.85 * FLOAT32_WHOLE
        self._centred = TILE_ROWS / 2 * (spread**2 + (means**2).mean(axis=0)).max() > room
        squares = spread**2 + (0 if self._centred else (means**2).mean(axis=0))
        self.tile_rows = int(min(self.tile_rows, room / max(1, squares.max())))

    def centres_near(self, means: Array) -> Array:
        return np.rint(means).astype(np.float32) if self._centred else np.zeros_like(means)

    def _residuals(self, features: Array, codes: Array, centres: Array) -> list[Array]:
        if self._centred:
            return super()._residuals(features, codes, centres)
        return [np.ascontiguousarray(convert(features, np.float32))]

    def products(self, rows: CodedRows, centres: Array) -> tuple[Array, Array]:
        while self.tile_rows >= LEAST_TILE_ROWS:
            try:
                sums, products = super().products(rows, centres)
            except OverflowError:
                self.tile_rows = min(self.tile_rows, len(rows)) // 2
                continue
            if rows.features.dtype.kind != "f" or (sums == np.rint(sums)).all():
                return sums, products
            break
        raise UnsuitedRowsError("the features are no longer small whole numbers")

    def _inspect(self, n_rows: int, squares: Array) -> None:
        if squares.max() >= FLOAT32_WHOLE:  # no other entry, nor any partial sum, exceeds the largest square
            raise OverflowError


class Bytes(_Exact):
    """The processor's dot products of bytes. Bytes cannot be centred, and exact sums need not be."""

    name, dtype = "int8", np.float32

    def __init__(self, n_features: int) -> None:
        super().__init__(n_features)
        self.tile_rows = min(self.tile_rows, 2**31 // 255**2)

    def centres_near(self, means: Array) -> Array:
        return np.zeros_like(means)

    def about_means(self, centres: Array, counts: Array, sums: Array, products: Array) -> tuple[Array, Array]:
        return super().about_means(centres, counts, sums, np.triu(products) + np.triu(products, 1).T)

    def _multiply(self, tile: CodedRows, centres: Array) -> tuple[Array, Array]:
        features = dense(tile.features)
        if features.dtype.itemsize > 1:
            raise UnsuitedRowsError("the features are no longer bytes")
        columns = recycled(features.shape[::-1], np.int8 if features.dtype == np.int8 else np.uint8)
        for strip in tiles(len(tile), TRANSPOSED_ROWS):
            columns[:, strip] = features[strip].T
        sums = sum_by_class(convert(features, np.float32), tile.codes, len(centres))
        return sums, np.asarray(numkong.dots_symmetric(columns))  # only the upper triangle is set
