"""Inside a task: a box of samples, read as aligned row blocks."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias

import numpy as np

from dask_lda.core.arrays import Array
from dask_lda.core.row_selection import RowOptions, keep_rows, wanted_rows
from dask_lda.core.rows import MessageNames, RowBlock
from dask_lda.errors import InputError
from dask_lda.sources.base import MiB, Sides, Span, ahead, select_labels
from dask_lda.sources.grids.arrays import Part, density
from dask_lda.sources.grids.axes import Axes
from dask_lda.sources.grids.row_mask import RowMask
from dask_lda.stores.regions import (
    Index,
    Region,
    overlap,
    row_positions,
    shape_of,
    size_of,
    with_axes,
    within,
    without_axes,
)

MEMORY_BLOCK_VALUES = 8 * MiB

# Finishes reading a block. Gives its rows, and the number of absent chunks.
Load: TypeAlias = Callable[[], tuple[Array, int]]
# Starts to read a block. Rows outside the mask, if there is one, may come back as anything.
Start: TypeAlias = Callable[[Region, Array | None], Load]
# Labels, weights or groups: those of a whole span, or a way to read those of a block.
Side: TypeAlias = Part | Callable[[Region], Part] | None


class FeatureBlocks(Protocol):
    """The features of one span, or those of them that lie in one shard."""

    @property
    def lookahead(self) -> int:
        """How many blocks to request before they are needed."""

    def regions(self) -> Iterable[Region]: ...

    def opened(self) -> AbstractContextManager[Start]:
        """On leaving, it raises if what was read proves not to be what was opened."""


class LoadedBlocks:
    """Features that the task is handed, in parts."""

    lookahead = 0

    def __init__(self, span: Region, feature_axes: Sequence[int], *parts: Part) -> None:
        self._axes = feature_axes
        self._blocks: dict[Index, tuple[Region, Part]] = {}
        for part in parts:
            if hasattr(part.values, "tocsr"):
                part = Part(part.region, part.values.tocsr())
            first, *others = overlap(span, without_axes(part.region, feature_axes))
            slab_values = size_of((*others, *(part.region[axis] for axis in feature_axes)))
            step = max(
                1 if others else 1024, int(MEMORY_BLOCK_VALUES / max(1, slab_values * density(part.values)))
            )
            for start in range(first.start, first.stop, step):
                block = (slice(start, min(start + step, first.stop)), *others)
                self._blocks[tuple(side.start for side in block)] = block, part

    def regions(self) -> list[Region]:
        return [region for region, _ in self._blocks.values()]

    def opened(self) -> AbstractContextManager[Start]:
        return nullcontext(self._request)

    def _request(self, region: Region, wanted: Array | None) -> Load:
        _, part = self._blocks[tuple(side.start for side in region)]
        full = with_axes(region, self._axes, shape_of(part.region))
        is_all = full == part.region and hasattr(part.values, "tocsr")  # slicing would copy it
        values = part.values if is_all else part.values[within(full, part.region)]
        return lambda: (as_rows(values, self._axes), 0)


@dataclass(frozen=True, repr=False)
class GridLayout:
    """What all the spans of a source have in common. `order` lists the features to take, if not all."""

    naming: MessageNames
    n_features: int
    side_axes: Sides[Axes]
    order: Array | None


@dataclass(frozen=True, repr=False)
class GridSpan(Span):
    """Without `features`, it gives all its labels in one block.

    With a `mask`, its blocks and positions are those of an input that has only the selected rows.
    """

    layout: GridLayout
    options: RowOptions
    region: Region
    mask: RowMask | None
    features: Sequence[FeatureBlocks] | None
    labels: Side
    weights: Side
    groups: Side

    def __iter__(self) -> Iterator[RowBlock]:
        if self.features is None:
            yield select_labels(self._sides_in(self.region)[0], self.options)
            return
        if isinstance(self.labels, Part) and self.labels.absent and not self.options.every_row:
            yield self._nothing(Counter(absent_label_chunks=len(self.labels.absent)))
        for features in self.features:
            if regions := self._regions_of(features):
                with features.opened() as start:
                    for finish in ahead(functools.partial(self._begin, start), regions, features.lookahead):
                        yield finish()

    def _begin(self, start: Start, region: Region) -> Callable[[], RowBlock]:
        block, selected = self._sides_in(region)
        wanted, left_out = wanted_rows(block, self.options)
        if wanted is not None and not wanted.any():
            return lambda: self._nothing(block.left_out + left_out)
        needed = wanted if selected is None else selected.copy()
        if wanted is not None and needed is not None and selected is not None:
            needed[selected] = wanted
        load, order = start(region, needed), self.layout.order

        def finish() -> RowBlock:
            rows, n_absent = load()
            if n_absent:
                left_out["absent_feature_chunks"] = n_absent
            rows = rows if selected is None else rows[np.flatnonzero(selected)]
            rows = rows if order is None else rows[:, order]
            return keep_rows(replace(block, features=rows), wanted, left_out, self.options)

        return finish

    def _nothing(self, left_out: Counter[str]) -> RowBlock:
        return RowBlock(np.empty((0, self.layout.n_features)), range(0), np.empty(0), left_out=left_out)

    def _selected(self, region: Region) -> Region:
        return region if self.mask is None else self.mask.selected(region)

    def _regions_of(self, features: FeatureBlocks) -> list[Region]:
        return [each for each in features.regions() if self.mask is None or size_of(self._selected(each))]

    def _sides_in(self, region: Region) -> tuple[RowBlock, Array | None]:
        """The selected rows; and which of the region's rows they are, unless they are all."""
        naming, selected = self.layout.naming, None
        if self.mask is not None and not (along_first := self.mask.at(region[0])).all():
            selected = along_first.repeat(size_of(region[1:]))
        parts = [
            side(region) if callable(side) else side for side in (self.labels, self.weights, self.groups)
        ]
        n_absent = (
            len(parts[0].absent) if parts[0] and callable(self.labels) and not self.options.every_row else 0
        )
        sides = zip(parts, self.layout.side_axes, strict=True)
        labels, weights, groups = (
            None if part is None else _by_row(part, axes, region)[... if selected is None else selected]
            for part, axes in sides
        )
        positions = row_positions(self._selected(region), naming.sample_shape)
        left_out = +Counter(absent_label_chunks=n_absent)
        return RowBlock(None, positions, labels, as_weights(weights), groups, naming, left_out), selected

    def arrange(self, results: Sequence[Array]) -> Array:
        span = self._selected(self.region)
        shape = (*shape_of(span), *results[0].shape[1:])
        if len(results) == 1 or self.features is None:
            return results[0].reshape(shape)
        arranged = np.empty(shape, results[0].dtype)
        regions = [self._selected(each) for features in self.features for each in self._regions_of(features)]
        for region, result in zip(regions, results, strict=True):
            arranged[within(region, span)] = result.reshape(*shape_of(region), *result.shape[1:])
        return arranged


def along(region: Region, axes: Axes) -> Region:
    """The region of the labels, weights or groups that goes with a region of the samples."""
    return tuple(slice(0, 1) if axis is None else region[axis] for axis in axes)


def _by_row(part: Part, axes: Axes, region: Region) -> Array:
    """One value for each row of the region, repeated along the dimensions that the part lacks."""
    values = part.at(along(region, axes))
    real = [axis for axis in axes if axis is not None]
    if real == list(range(len(region))):
        return values.reshape(-1)
    cells = (
        np.arange(values.size).reshape([shape_of(region)[axis] for axis in real]).transpose(np.argsort(real))
    )
    lacking = [axis for axis in range(len(region)) if axis not in real]
    return values.reshape(-1)[np.broadcast_to(np.expand_dims(cells, lacking), shape_of(region)).ravel()]


def as_rows(values: Any, feature_axes: Sequence[int]) -> Any:
    """(rows, features), without a copy where the layout allows. Masked values become NaN."""
    if hasattr(values, "tocsr"):
        return (values.T if feature_axes[0] == 0 else values).tocsr()
    if np.ma.isMaskedArray(values):
        values = np.ma.filled(values.astype(values.dtype if values.dtype.kind == "f" else float), np.nan)
    if values.dtype == np.longdouble:
        values = values.astype(float)
    if values.ndim == 2:
        return values.T if feature_axes[0] == 0 else values
    width = math.prod(values.shape[axis] for axis in feature_axes)
    return np.moveaxis(values, feature_axes, range(-len(feature_axes), 0)).reshape(-1, width)


def as_weights(values: Array | None) -> Array | None:
    if values is None:
        return None
    try:
        weights: Array = np.ma.filled(values.astype(float, copy=False), np.nan)
    except (TypeError, ValueError) as error:
        raise InputError(f"the weights must be numbers: {error}") from None
    return weights
