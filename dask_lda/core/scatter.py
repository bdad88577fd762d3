"""A scatter matrix, held whole or as a factor."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dask_lda.core.arrays import Array, column_squares, tiles
from dask_lda.core.limits import require_memory


@dataclass(frozen=True, eq=False)
class Scatter:
    """A d × d matrix S. If `is_factor`, `values` is F with S = FᵀF, and S itself is never formed."""

    values: Array
    is_factor: bool = False

    def matrix(self) -> Array:
        if not self.is_factor:
            return self.values
        n_features = self.values.shape[1]
        require_memory(8 * n_features**2, f"a scatter matrix of {n_features:,} features", "Select fewer.")
        return self.values.T @ self.values

    def diagonal(self) -> Array:
        return column_squares(self.values) if self.is_factor else self.values.diagonal().copy()

    def select(self, columns: Array) -> "Scatter":
        if self.is_factor:
            return Scatter(self.values[:, columns], is_factor=True)
        return Scatter(self.values[np.ix_(columns, columns)])

    def times(self, matrix: Array) -> Array:
        """S @ matrix."""
        product: Array = self.values @ matrix
        return self.values.T @ product if self.is_factor else product

    def scaled_gram(self, scale: Array) -> Array:
        """D S D for the diagonal D of `scale`; or, for a factor, the small (F D)(F D)ᵀ.

        The two have the same non-zero eigenvalues.
        """
        if not self.is_factor:
            scaled: Array = self.values * scale
            scaled *= scale[:, None]
            return scaled
        n_rows, n_features = self.values.shape
        gram = np.zeros((n_rows, n_rows))
        for columns in tiles(n_features, 4096):
            part = self.values[:, columns] * scale[columns]
            gram += part @ part.T
        return gram


def add_scatters(parts: Sequence[Scatter], as_factor: bool) -> Scatter:
    factors = [part.values for part in parts if part.is_factor]
    if as_factor and len(factors) == len(parts):
        return Scatter(np.concatenate(factors), is_factor=True)
    stacked = factors[0] if len(factors) == 1 else np.concatenate(factors)
    total = Scatter(stacked, is_factor=True).matrix()
    for part in parts:
        if not part.is_factor:
            total += part.values
    return Scatter(total)
