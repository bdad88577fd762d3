"""Arrays of known shape, cut into spans along the lines in which they are stored."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import DataNode, GraphNode, List, Task

from dask_lda.core.arrays import Array, rounding_of
from dask_lda.core.rows import MessageNames
from dask_lda.core.statistics import columns_named
from dask_lda.errors import InputError
from dask_lda.sources.base import MiB, Plan, Request, Samples, SharedTasks, Sides, Source, SpanSize
from dask_lda.sources.grids.arrays import InDask, InMemory, InOpenFile, InputArray, in_dask
from dask_lda.sources.grids.axes import AND, Axes, align, find_feature_axes, names_along
from dask_lda.sources.grids.choosing import ALL_ROWS, RowChoice
from dask_lda.sources.grids.row_mask import RowMask
from dask_lda.sources.grids.shards import paired
from dask_lda.sources.grids.span import GridLayout, GridSpan, LoadedBlocks, along
from dask_lda.sources.grids.storage import STORED, Storage, width_of
from dask_lda.sources.grids.zarr_reader import InZarr
from dask_lda.stores.digest import digest
from dask_lda.stores.folder import Folder
from dask_lda.stores.regions import Grid, Region, shape_of, steps_for, with_axes, without_axes

LARGEST_DASK_SPAN = 128 * MiB  # all of its blocks are in memory at once


def open_grid(
    features: Sequence[InputArray],
    sides: Sides[InputArray | None],
    request: Request,
    *,
    names: Sequence[str] | None = None,
    rounding: Array | None = None,
    stacked: bool = False,
    rows: RowChoice = ALL_ROWS,
    samples_of: Callable[[dict[str, int]], Samples] = lambda sizes: Samples(tuple(sizes)),
    folders: tuple[Folder, ...] = (),
) -> "GridSource":
    """`features` is one array with feature axes or, if `stacked`, arrays of one feature each.

    samples_of : from the sample dimensions and their stored sizes, what the rows are called
    folders : where the input lies, beyond its arrays
    """
    first, asked = features[0], request.options.feature_dim
    feature_axes = () if stacked else find_feature_axes(first, sides.labels, asked, request.feature_dim)
    feature_dim = AND.join(first.dims[axis] for axis in feature_axes) if first.dims else ""
    shape, width = without_axes(first.shape, feature_axes), width_of(features, feature_axes)
    _require_features(features, width)
    if stacked and asked is not None and {*np.ravel(asked).tolist()} & {*(first.dims or ())}:
        raise InputError(
            f"feature_dim is {asked!r}, but the features are the variables {names}, one each. Name one "
            "variable with features (--features), or stack them first, as xarray's to_dataarray does."
        )
    if rounding is None:
        rounding = np.repeat([_rounding_of(array) for array in features], width // len(features))
    names = names_along(first, feature_axes) if names is None else names
    names, order = tuple(names) if names is not None and len(set(names)) == len(names) else None, None
    if names and request.feature_names and names != request.feature_names:
        names, order = request.feature_names, columns_named(request.feature_names, names)
        rounding = rounding[order]

    sides = Sides(*(side and paired(side, first, feature_axes) for side in sides))
    for other in (*features[1:], *rows.keys):
        paired(other, first, feature_axes)
    if rows.mask and sides.labels and sides.labels.shape == (rows.mask.count,) != shape and not shape[1:]:
        raise InputError(
            f"there are {rows.mask.count:,} labels, one for each selected row. Give one for each of the "
            f"{shape[0]:,} stored rows: the same are then selected of both."
        )
    axes = Sides(*(() if side is None else align(side, first, feature_axes) for side in sides))
    unnamed = ["sample"] if len(shape) == 1 else [f"dim_{i}" for i in range(len(shape))]
    dims = without_axes(first.dims, feature_axes) if first.dims else unnamed
    for key in rows.keys:
        if align(key, first, feature_axes) != (0,):
            raise InputError(
                f"{key.name} selects rows, so it must run along the first dimension, {dims[0]!r}."
            )
    selected = shape if rows.mask is None else (rows.mask.count, *shape[1:])
    are_joined = sides.labels in rows.joined.values()
    naming = MessageNames(selected, names, "" if rows.mask is None else "the selected rows", are_joined)
    label_axes = [each for each in axes.labels if each is not None]
    are_repeated = 0 < len(label_axes) < len(shape)

    if stacked and not all(isinstance(array, STORED) for array in features):
        features, feature_axes = [first := _stack(features)], (0,)
    if isinstance(first, InDask) and any(first.values.numblocks[axis] > 1 for axis in feature_axes):
        features = [replace(first, values=first.values.rechunk(dict.fromkeys(feature_axes, -1)))]
    arrays = [array for array in (*features, *sides) if array is not None]
    read = (*arrays, *rows.keys, *rows.joined.values())
    folders = (*(folder for array in read for folder in array.folders), *folders)
    is_private = isinstance(first, InMemory) or not all(folder.is_shared for folder in folders)
    return GridSource(
        features=features,
        feature_axes=feature_axes,
        sides=sides,
        mask=rows.mask,
        layout=GridLayout(naming, len(rounding), axes, order),
        dtype=np.result_type(*(array.dtype for array in features)),
        rounding=rounding,
        options=request.options,
        n_rows=math.prod(selected),
        feature_names=names,
        feature_dim=feature_dim or None,
        samples=samples_of(dict(zip(dims, shape, strict=True))),
        folders=folders,
        is_lazy=not isinstance(first, InMemory),
        is_local=isinstance(first, InOpenFile) or (is_private and not in_dask(arrays)),
        label_position=functools.partial(_position_along, selected, label_axes) if are_repeated else None,
    )


def _rounding_of(array: InputArray) -> float:
    shards = array.inner or [array]
    return max(rounding_of(getattr(shard.values, "stored_dtype", shard.dtype)) for shard in shards)


def _stack(arrays: Sequence[InputArray]) -> InputArray:
    """One array with the variables along a new first axis."""
    values: list[Any] = [
        each.to_dask(getattr(each, "dask_chunks", None)) if isinstance(each, STORED) else each.values
        for each in arrays
    ]
    dims, coordinate = ("", *(arrays[0].dims or ())), arrays[0].coordinate
    if any(isinstance(each, da.Array) for each in values):
        return InDask(da.stack(values), "features", dims, coordinate)
    stack = np.ma.stack if any(map(np.ma.isMaskedArray, values)) else np.stack
    return InMemory(stack(values), "features", dims, coordinate)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class GridSource(Source):
    features: Sequence[InputArray]
    feature_axes: tuple[int, ...]
    sides: Sides[InputArray | None]
    mask: RowMask | None
    layout: GridLayout

    @functools.cached_property
    def _storage(self) -> Storage:
        return Storage(self.features, self.feature_axes, self.dtype.itemsize)

    @property
    def n_bytes(self) -> int:
        return (self.n_rows or 0) * self._storage.row_bytes * self.n_features // self._storage.width

    def plan(self, size: SpanSize) -> Plan:
        first, shared, mask, storage = self.features[0], SharedTasks(), self.mask, self._storage
        lazy = in_dask(self.features) if self.reads_features else []
        # Results line up with the blocks of the user's Dask array.
        keeps_blocks = self.reads_features and size.threads is None and self._dask_chunks() is not None
        if lazy:
            size = replace(size, n_bytes=min(size.n_bytes, LARGEST_DASK_SPAN), most_spans=2**62)
        firsts, others, span_bytes = self._cut(size, keeps_blocks)
        regions = [(side, *others[index]) for side in firsts for index in others]

        features: Sequence[GraphNode | None] = [None] * len(regions)
        block_bytes = span_bytes if lazy else 0
        if self.reads_features and isinstance(first, STORED):
            blocks = [storage.blocks(region, as_one=keeps_blocks) for region in regions]
            features = [DataNode(None, each) for each in blocks]
            # Two blocks, and the stored bytes.
            block_bytes = max(each.block_bytes * (3 + each.lookahead) for span in blocks for each in span)
        elif self.reads_features:
            boxes = [with_axes(region, self.feature_axes, first.shape) for region in regions]
            parts = zip(regions, first.parts(boxes, shared), strict=True)
            features = [
                List(Task(None, LoadedBlocks, box, self.feature_axes, *nodes)) for box, nodes in parts
            ]
        sides = [
            [None] * len(regions) if side is None else self._side_nodes(side, axes, regions, shared)
            for side, axes in zip(self.sides, self.layout.side_axes, strict=True)
        ]
        spans = [
            Task(None, GridSpan, self.layout, self.options, region, mask and mask.within(region[0]), *nodes)
            for region, *nodes in zip(regions, features, *sides, strict=True)
        ]
        sizes = tuple(shape_of(mask.selected((side,)) if mask else (side,))[0] for side in firsts)
        lazy += in_dask(self.sides)
        return Plan(
            spans, (sizes, *others.chunks), block_bytes, shared, lazy, lambda: self._identities(regions)
        )

    def _side_nodes(
        self, side: InputArray, axes: Axes, regions: Sequence[Region], shared: SharedTasks
    ) -> Sequence[GraphNode]:
        """From a disk, with each block: threads that all read tiny files at once fight for the GIL."""
        first = self.features[0]
        if self.reads_features and isinstance(side, InZarr) and isinstance(first, InZarr):
            own, theirs = side.values.array, without_axes(first.values.array.chunks, self.feature_axes)
            are_alike = own.objects == theirs and axes == tuple(range(len(theirs)))
            if are_alike and not own.folder.is_remote and self._dask_chunks() is None:
                return [DataNode(None, side.values.within(region).read) for region in regions]
        return side.nodes([along(region, axes) for region in regions], shared)

    def _cut(self, size: SpanSize, keeps_blocks: bool) -> tuple[list[slice], Grid, int]:
        """The spans' extents along the first axis, the grid of their other axes, and the bytes of one."""
        storage, mask, chunks = self._storage, self.mask, self._dask_chunks()
        units = storage.units() if chunks is None else Grid.of_chunks(chunks)
        unit_rows = storage.unit_rows if chunks is None else math.prod(map(max, chunks))
        unit_bytes = unit_rows * (storage.row_bytes if self.reads_features else 8)
        used = None if mask is None else np.array(mask.counts(units), bool)
        n_used = (units.counts[0] if used is None else int(used.sum())) * math.prod(units.counts[1:])
        n_units = 1 if keeps_blocks else size.units(n_used, unit_bytes, unit_rows)
        first_step, *steps = steps_for(units.counts, n_units)
        # Spans that are to be reused end with a shard or a day, so that a window can move over them.
        cuts = [*storage.edges[1:-1], *([*mask.cuts, units.shape[0]] if mask else ())]
        firsts = _first_sides(units, first_step, cuts if size.threads is None else (), used)
        return firsts, Grid(units.edges[1:], units.shape[1:]).coarsen(steps), n_units * unit_bytes

    def _dask_chunks(self) -> tuple[tuple[int, ...], ...] | None:
        """Of the samples. A reduction need not keep to Dask's blocks where it reads the store behind them."""
        first = self.features[0]
        chunks = first.values.chunks if isinstance(first, InDask) else None
        if isinstance(first, InZarr) and (self.sides.labels is None or self.options.every_row):
            chunks = first.dask_chunks
        return chunks and without_axes(chunks, self.feature_axes)

    def _identities(self, regions: Sequence[Region]) -> list[str] | None:
        if not isinstance(self.features[0], STORED):
            return None
        layout, mask = self.layout, self.mask
        by_array = [
            array.identities([with_axes(region, self.feature_axes, array.shape) for region in regions])
            for array in self.features
        ]
        for side, axes in zip(self.sides, layout.side_axes, strict=True):
            own = [along(region, axes) for region in regions]
            # A chunk of labels may hold many days, and so change each night.
            by_array.append(
                [""] * len(own) if side is None else (side.digests if mask else side.identities)(own)
            )
        by_array.append([digest(np.packbits(mask.at(region[0]))) if mask else "" for region in regions])
        known = [identities for identities in by_array if identities is not None]
        if len(known) < len(by_array):
            return None
        common = digest(
            repr(self.options), self.feature_axes, layout.side_axes, layout.order, self.feature_names
        )
        return [digest(common, *identities) for identities in zip(*known, strict=True)]


def _first_sides(units: Grid, step: int, cuts: Sequence[int], used: Array | None) -> list[slice]:
    """The spans' extents along the first axis, without the units at their ends that are not `used`.

    A unit that a cut runs through is a span of its own.
    """
    edges, sides = units.edges[0], []
    starts = {
        at for cut in cuts for at in (bisect.bisect_right(edges, cut) - 1, bisect.bisect_left(edges, cut))
    }
    for start, stop in itertools.pairwise(sorted({0, *starts, units.counts[0]})):
        for at in range(start, stop, step):
            inside: Any = range(at, min(at + step, stop))
            if len(inside := inside if used is None else at + np.flatnonzero(used[at : inside.stop])):
                sides.append(slice(edges[inside[0]], min(edges[inside[-1] + 1], units.shape[0])))
    return sides


def _position_along(shape: tuple[int, ...], axes: Sequence[int], positions: Array) -> Array:
    cells = np.unravel_index(positions, shape)
    return np.asarray(np.ravel_multi_index([cells[axis] for axis in axes], [shape[axis] for axis in axes]))


def _require_features(features: Sequence[InputArray], width: int) -> None:
    first = features[0]
    for array in features:
        if array.dtype.kind == "c":
            raise InputError(f"Complex data not supported: {array.name} has type {array.dtype}.")
        if array.dtype.kind not in "biuf":
            raise InputError(f"{array.name} has type {array.dtype}, but features must be numbers.")
        if array is not first and align(array, first) != tuple(range(len(first.shape))):
            raise InputError(f"{array.name} has dimensions {array.dims}, but {first.name} has {first.dims}.")
    if not width:
        raise InputError(
            f"{first.name} has 0 feature(s) (shape={first.shape}) while a minimum of 1 is required."
        )
