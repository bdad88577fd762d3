"""The row block: the one form in which every input reaches the mathematics."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import scipy.sparse

from dask_lda.core.arrays import Array, dense, tiles
from dask_lda.errors import InputError


@dataclass(frozen=True)
class MessageNames:
    """What to call a row and a feature in a message."""

    sample_shape: tuple[int, ...] = ()
    feature_names: tuple[str, ...] | None = None
    part: str = ""
    are_labels_joined: bool = False

    def row(self, position: int) -> str:
        text = f"row {position:,}"
        if len(self.sample_shape) > 1:
            text += f" at {tuple(map(int, np.unravel_index(position, self.sample_shape)))}"
        return f"{text} of {self.part}" if self.part else text

    def feature(self, column: int) -> str:
        return (
            f"feature {column}" if self.feature_names is None else f"feature {self.feature_names[column]!r}"
        )


@dataclass(frozen=True, repr=False)
class RowBlock:
    """Aligned rows. `features` may be sparse, or on a GPU.

    `positions` are the rows' numbers in the whole input, in C order. `left_out` counts, by reason,
    what the reader set aside on the way to these rows.
    """

    features: Any
    positions: range | Array
    labels: Any = None
    weights: Array | None = None
    groups: Any = None
    naming: MessageNames = MessageNames()
    left_out: Counter[str] = field(default_factory=Counter)

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def row_numbers(self) -> Array:
        positions = self.positions
        if isinstance(positions, range):
            return np.arange(positions.start, positions.stop, positions.step)
        return positions

    def take(self, rows: slice | Array) -> "RowBlock":
        def pick(values: Any) -> Any:
            return None if values is None else values[rows]

        return replace(
            self,
            features=pick(self.features),
            positions=self.positions[rows] if isinstance(rows, slice) else self.row_numbers[rows],
            labels=pick(self.labels),
            weights=pick(self.weights),
            groups=pick(self.groups),
        )

    def incomplete_rows(self, allowed: bool) -> Array | None:
        """A mask of the rows with NaN, or None if there are none. Raises for infinity, and unless allowed."""
        incomplete = None
        if self.features.dtype.kind != "f":
            return None
        if scipy.sparse.issparse(self.features) and np.isfinite(self.features.data).all():
            return None
        for tile in tiles(len(self), max(1, 2**20 // self.features.shape[1])):
            values = dense(self.features[tile])
            flat = values.ravel("K")
            if flat.itemsize > 2 and np.isfinite(np.vdot(flat, flat)):  # one BLAS call clears a tile
                continue
            bad = np.isinf(values) if allowed else ~np.isfinite(values)
            if bad.any():
                row, column = np.argwhere(bad)[0]
                raise self._bad_value(tile.start + row, column, values[row, column])
            if (found := np.isnan(values).any(axis=1)).any():
                incomplete = np.zeros(len(self), bool) if incomplete is None else incomplete
                incomplete[tile] = found
        return incomplete

    def require_finite(self) -> None:
        self.incomplete_rows(allowed=False)

    def _bad_value(self, row: int, column: int, value: float) -> InputError:
        place = f"{self.naming.row(self.positions[row])}, {self.naming.feature(column)}"
        if np.isnan(value):
            return InputError(
                f"{place} is missing (NaN or no-data). "
                'Fill it in, or leave such rows out with missing="drop" (--missing drop).'
            )
        return InputError(f"{place} is infinite ({value}). Features must be finite.")


def concatenate(blocks: Sequence[RowBlock], dtype: type | None = None) -> RowBlock:
    """Join labelled blocks, all dense or all sparse, with the features in a new array."""
    features = [block.features for block in blocks]
    is_sparse = scipy.sparse.issparse(features[0])
    weights = [block.weights for block in blocks if block.weights is not None]
    return RowBlock(
        scipy.sparse.vstack(features, "csr") if is_sparse else np.concatenate(features, dtype=dtype),
        np.concatenate([block.row_numbers for block in blocks]),
        np.concatenate([block.labels for block in blocks]),
        np.concatenate(weights) if weights else None,
    )
