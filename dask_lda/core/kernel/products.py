"""The kernel: class sums and scatter of rows about given centres, a cache-sized tile at a time.

`Multiplier` holds the loop and multiplies in float64. Each subclass is a quicker way to multiply a tile.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from dask_lda.core.arrays import Array, convert, dense, less_centres, rows_by_class, sum_by_class, tiles
from dask_lda.core.devices import array_library, is_on_gpu
from dask_lda.core.recycling import recycled

TILE_ROWS = 8192
LEAST_TILE_VALUES = 2**19
CACHED_VALUES = 2**21
MOST_TILE_VALUES = 2**24


class UnsuitedRowsError(Exception):
    """These rows cannot be multiplied accurately in the way that was chosen for those before them."""


@dataclass(frozen=True)
class CodedRows:
    """Rows, each with the number of its class."""

    features: Any
    codes: Array
    weights: Array | None

    def __len__(self) -> int:
        return len(self.codes)

    def take(self, rows: slice | Array) -> "CodedRows":
        weights = None if self.weights is None else self.weights[rows]
        return CodedRows(self.features[rows], self.codes[rows], weights)


class Multiplier:
    """Multiplies in float64, on the host or on a GPU."""

    name: ClassVar[str] = "float64"
    dtype: ClassVar[type] = np.float64
    is_exact: ClassVar[bool] = False

    def __init__(self, n_features: int, device: str = "cpu") -> None:
        self.n_features = self.width = n_features  # `width` counts any columns that are added to a tile
        self._xp = array_library(device)
        self._empty = recycled if self._xp is np else self._xp.empty
        # A tile must outweigh the d × d result that is added up after it.
        self.tile_rows = max(
            min(TILE_ROWS, CACHED_VALUES // n_features),
            LEAST_TILE_VALUES // n_features,
            n_features,
            min(16 * n_features, MOST_TILE_VALUES // n_features),
        )

    def centres_near(self, means: Array) -> Array:
        """(K, width) the points about which to multiply classes that have these means."""
        return means

    def products(self, rows: CodedRows, centres: Array) -> tuple[Array, Array]:
        """Σ w (x − c) for each class, and Σ w (x − c)(x − c)ᵀ. More than two tiles are summed in float64."""
        centres, n_tiles = self._xp.asarray(centres, self.dtype), math.ceil(len(rows) / self.tile_rows)
        first, *others = map(rows.take, tiles(len(rows), math.ceil(len(rows) / n_tiles)))
        sums, gram = self._multiply(first, centres)
        if others:
            sums = convert(sums, float)
            # BLAS rounds a dozen partial sums in a tile, so one more for a second tile is no loss.
            if len(others) > 1 or self.is_exact:
                gram = convert(gram, float)
        for tile in others:
            tile_sums, product = self._multiply(tile, centres)
            sums += tile_sums
            gram += product
        return dense(sums), dense(gram)

    def products_by_class(self, rows: CodedRows, centres: Array) -> tuple[Array, Array]:
        """As `products`, but with one scatter for each class, (K, d, d)."""
        sums, grams = np.zeros(centres.shape), np.zeros((*centres.shape, self.width))
        for code, members in enumerate(rows_by_class(rows.codes, len(centres))):
            one_class = replace(rows.take(members), codes=np.zeros_like(members))
            sums[code], grams[code] = self.products(one_class, centres[[code]])
        return sums, grams

    def about_means(self, centres: Array, counts: Array, sums: Array, products: Array) -> tuple[Array, Array]:
        """From the totals about the centres, the class means and the scatter about those."""
        offsets = sums / counts[:, None]
        means = centres + offsets
        offsets *= np.sqrt(counts)[:, None]
        by_class = products.ndim == 3
        return means, products - (
            offsets[:, :, None] * offsets[:, None, :] if by_class else offsets.T @ offsets
        )

    def doubt(self) -> Array | None:
        """(d, d) a matrix that the final scatter must exceed for these products to be accurate enough."""
        return None

    def vouch(self, scatter: Callable[[], Array]) -> None:
        """Raise `UnsuitedRowsError` unless the scatter so far exceeds the doubt so far."""

    def _multiply(self, tile: CodedRows, centres: Array) -> tuple[Array, Array]:
        xp = self._xp
        features = tile.features if is_on_gpu(tile.features) else xp.asarray(dense(tile.features))
        codes, product = xp.asarray(tile.codes), self._empty((self.width, self.width), self.dtype)
        panels, roots = self._residuals(features, codes, centres), None
        if tile.weights is not None:
            roots = xp.asarray(np.sqrt(tile.weights), self.dtype)
            for panel in panels:
                panel *= roots[:, None]
        sums = self._class_sums(panels, codes, len(centres), roots)
        (own, *further) = panels
        d = self.n_features
        for columns in further:  # `@` would hold the GIL for so small a result
            product[d:, :d], product[d:, d:] = np.dot(columns.T, own), np.dot(columns.T, columns)
            product[:d, d:] = product[d:, :d].T
        # Last, since it drives the tile from the cache. NumPy's syrk, unlike SciPy's, frees the GIL.
        xp.matmul(own.T, own, out=product[:d, :d])
        self._inspect(len(tile), product.diagonal())
        return sums, product

    def _residuals(self, features: Array, codes: Array, centres: Array) -> list[Array]:
        """The features' own; and any further columns, which would slow each step if they lay beside them."""
        return [less_centres(features, codes, centres)]

    def _class_sums(self, panels: list[Array], codes: Array, n_classes: int, roots: Array | None) -> Array:
        sums = [sum_by_class(panel, codes, n_classes, roots) for panel in panels]
        return np.hstack(sums) if sums[1:] else sums[0]

    def _inspect(self, n_rows: int, squares: Array) -> None:
        """Raise `UnsuitedRowsError` if a tile's product is not to be trusted."""
